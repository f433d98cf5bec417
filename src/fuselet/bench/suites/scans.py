"""Running sums, linear recurrences and `topk`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import fuselet
from fuselet.bench.checking import close_to, size_in_bytes
from fuselet.bench.contenders import Function, three_ways, with_backward
from fuselet.bench.meters import run_time
from fuselet.bench.suite import COMPILE, EAGER, FLOOR, FUSELET, Suite, Workload
from fuselet.bench.targets import faster, within

_LOOP = "Python loop"


def suites(device: torch.device) -> Iterator[Suite]:
    meter, on_gpu = run_time(device), device.type == "cuda"
    rows = 8192 if on_gpu else 2048
    cases = {name: partial(_cumsum, rows, dim, device) for name, dim in (("rows", 1), ("columns", 0))}
    near_floor = [within(1.15, FLOOR, "rows"), within(1.6, FLOOR, "columns")]
    goals = near_floor if on_gpu else [faster(2, COMPILE), faster(2, EAGER)]
    yield Suite("scans/cumsum", f"exp, then cumsum, {rows}×4096", meter, cases, goals)

    shape = (8 if on_gpu else 2, 4096, 1024)
    title = f"linear_scan along the middle of {'×'.join(map(str, shape))}, forward + backward"
    goal, peers = (within(1.6, FLOOR), []) if on_gpu else (faster(5, _LOOP), [_LOOP])
    yield Suite("scans/linear", title, meter, {"float32": partial(_linear, shape, device)}, [goal], peers)

    sizes = {"8 of 64": (4096, 64, 8), "50 of 128256": (1, 128256, 50), "64 of 1024": (1024, 1024, 64)}
    cases = {name: partial(_topk, *size, device) for name, size in sizes.items()}
    yield Suite("scans/topk", "softmax, then topk", meter, cases, [], [EAGER])


def _cumsum(rows: int, dim: int, device: torch.device) -> Workload:
    x = torch.randn(rows, 4096, device=device)
    return Workload(three_ways(lambda x: x.exp().cumsum(dim), lambda f: partial(f, x)), 2 * size_in_bytes(x))


def _loop(a: Tensor, b: Tensor) -> Tensor:
    states = [torch.zeros_like(b[:, 0])]
    for factor, term in zip(a.unbind(1), b.unbind(1), strict=True):
        states.append(torch.addcmul(term, factor, states[-1]))
    return torch.stack(states[1:], 1)


def _linear(shape: tuple[int, ...], device: torch.device) -> Workload:
    args = [torch.rand(shape, device=device, requires_grad=True) for _ in range(2)]
    incoming = [torch.randn(shape, device=device)]
    functions: dict[str, Function] = {_LOOP: _loop, FUSELET: partial(fuselet.linear_scan, dim=1)}
    contenders = {name: partial(with_backward, fn, args, incoming) for name, fn in functions.items()}
    # Forward reads a and b and writes h. Backward reads a, h and the cotangent, and writes two gradients.
    return Workload(contenders, 8 * size_in_bytes(incoming), close_to(with_backward(_loop, args, incoming)))


def _topk(rows: int, length: int, k: int, device: torch.device) -> Workload:
    x = torch.randn(rows, length, device=device)
    return Workload(three_ways(lambda x: x.softmax(-1).topk(k).values, lambda f: partial(f, x)))
