"""Weight normalisation, against the kernels behind torch's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import fuselet
from fuselet.bench.checking import close_to, size_in_bytes
from fuselet.bench.contenders import Function, compiled
from fuselet.bench.meters import PEAK_MEMORY, WALL_TIME, Call, run_time
from fuselet.bench.suite import COMPILE, FLOOR, FUSELET, Suite, Workload
from fuselet.bench.targets import faster, within

_TORCH = "torch"
_Layout = tuple[tuple[int, ...], int]


def suites(device: torch.device) -> Iterator[Suite]:
    side = 8192 if device.type == "cuda" else 4096
    layouts: dict[str, _Layout] = {
        "conv": ((512, 512, 7), 0),
        "wav2vec2": ((768, 48, 128), 2),
        "rows": ((side, side), 0),
        "columns": ((side, side), 1),
    }
    if device.type == "cuda":
        targets = [faster(10, _TORCH, "wav2vec2/*"), faster(1, COMPILE, "wav2vec2/*")]
        targets += [within(1.1, FLOOR, "rows/*"), within(1.75, FLOOR, "columns/*")]
    else:
        bounds = {"conv": 1.2, "wav2vec2": 1, "rows": 1.7, "columns": 1.5}
        targets = [faster(times, _TORCH, f"{name}/*") for name, times in bounds.items()]

    def cases(build: Callable[..., Workload], *names: str) -> dict[str, Callable[[], Workload]]:
        return {
            f"{name}/{str(dtype).removeprefix('torch.')}": partial(build, layouts[name], dtype, device)
            for name in names or layouts
            for dtype in (torch.float32, torch.bfloat16)
        }

    shapes = ", ".join(f"{name} {list(shape)} dim {dim}" for name, (shape, dim) in layouts.items())
    for name, build in {"forward": _forward, "backward": _backward}.items():
        title = f"weight norm, {name}: {shapes}"
        yield Suite(f"weight_norm/{name}", title, run_time(device), cases(build), targets, [_TORCH, COMPILE])
    if device.type == "cuda":
        title, calls = "weight norm, forward, with its launch", cases(_launch, "conv")
        yield Suite("weight_norm/call", title, WALL_TIME, calls, [faster(1.3, _TORCH)], [_TORCH])
    title, held = "weight norm, during a forward call", cases(_memory, "wav2vec2", "rows", "columns")
    yield Suite("weight_norm/memory", title, PEAK_MEMORY, held, [within(1.05, FLOOR)], [_TORCH])


def _formula(v: Tensor, g: Tensor, dim: int) -> Tensor:
    others = [other for other in range(v.ndim) if other != dim]
    return (v * (g / v.float().square().sum(others, keepdim=True).sqrt())).to(v.dtype)


def _workload(
    use: Callable[..., Call], layout: _Layout, dtype: torch.dtype, device: torch.device
) -> Workload:
    """`use` makes a call from a weight norm and its arguments. The floor is `v`, read and written once."""
    shape, dim = layout
    v = torch.randn(shape, dtype=dtype, device=device)
    g = v.new_empty([size if other == dim else 1 for other, size in enumerate(shape)]).uniform_(1, 2)
    contenders = {
        _TORCH: lambda: use(torch._weight_norm, v, g, dim),
        COMPILE: lambda: use(compiled(_formula), v, g, dim),
        FUSELET: lambda: use(fuselet.weight_norm, v, g, dim),
    }
    return Workload(
        contenders, 2 * size_in_bytes(v), close_to(lambda: use(_formula, v.float(), g.float(), dim)())
    )


def _forward(layout: _Layout, dtype: torch.dtype, device: torch.device) -> Workload:
    return _workload(partial, layout, dtype, device)


def _backward(layout: _Layout, dtype: torch.dtype, device: torch.device) -> Workload:
    incoming = torch.randn(layout[0], dtype=dtype, device=device)

    def use(fn: Function, v: Tensor, g: Tensor, dim: int) -> Call:
        leaves = [x.detach().requires_grad_() for x in (v, g)]
        return partial(torch.autograd.grad, fn(*leaves, dim), leaves, incoming.to(v), retain_graph=True)

    return replace(_workload(use, layout, dtype, device), floor_bytes=3 * size_in_bytes(incoming))


def _launch(layout: _Layout, dtype: torch.dtype, device: torch.device) -> Workload:
    return replace(_forward(layout, dtype, device), floor_bytes=0)


def _memory(layout: _Layout, dtype: torch.dtype, device: torch.device) -> Workload:
    workload = _forward(layout, dtype, device)
    return replace(workload, floor_bytes=workload.floor_bytes // 2)
