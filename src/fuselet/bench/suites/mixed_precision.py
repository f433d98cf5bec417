"""The mixed-precision step, against torch's fastest: `foreach` ops and `fused=True` optimizers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fuselet
from fuselet.bench.checking import compare
from fuselet.bench.meters import PEAK_MEMORY, WALL_TIME, Call, run_time
from fuselet.bench.suite import FLOOR, FUSELET, Suite, Workload
from fuselet.bench.targets import at_most, faster, within

Shapes = Sequence[tuple[int, ...]]

_TORCH = "torch"
_NORM = [(768,), (768,)]
_ATTENTION = [(768, 2304), (2304,), (768, 768), (768,)]
_MLP = [(768, 3072), (3072,), (3072, 768), (768,)]
GPT2 = [(50257, 768), (1024, 768), *[*_NORM, *_ATTENTION, *_NORM, *_MLP] * 12, *_NORM]
LORA = [(16, 4096), (4096, 16)] * 224

UNSCALE, MASTERS, CLIP, STEP = "unscale", "float16 to float32 masters", "clip", "unscale + clip + AdamW"


def suites(device: torch.device) -> Iterator[Suite]:
    makers = {UNSCALE: _unscale, MASTERS: _masters, CLIP: _clip, STEP: _step}
    cases = {name: partial(make, GPT2, device) for name, make in makers.items()}
    if device.type == "cuda":
        targets = [within(1.1, FLOOR, UNSCALE), faster(2.3, _TORCH, MASTERS), faster(1.5, _TORCH, "*AdamW")]
    else:
        targets = [faster(1.2, _TORCH, UNSCALE), faster(1.8, _TORCH, MASTERS), faster(1.4, _TORCH, "*AdamW")]
    yield Suite("mixed_precision/gpt2", "GPT-2's 148 gradients", run_time(device), cases, targets, [_TORCH])

    many = {STEP: partial(_step, LORA, device)}
    targets = [faster(5 if device.type == "cuda" else 1.5, _TORCH)]
    yield Suite("mixed_precision/lora", "448 tensors of 65,536", WALL_TIME, many, targets, [_TORCH])

    # Partial results take at most 16 bytes for each 4,096 elements.
    cases = {name: partial(_without_floor, make) for name, make in cases.items()}
    title = "beyond GPT-2's parameters, gradients and state"
    yield Suite("mixed_precision/memory", title, PEAK_MEMORY, cases, [at_most(2**19)], [_TORCH])


def _without_floor(make: Callable[[], Workload]) -> Workload:
    workload = make()
    return Workload(workload.contenders, check=workload.check)


def _random(shapes: Shapes, device: torch.device, seed: int = 0) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    return [torch.rand(shape, device=device, generator=generator).sub_(0.5) for shape in shapes]


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _unscale(shapes: Shapes, device: torch.device) -> Workload:
    def contender(unscale: Callable[..., Any]) -> Call:
        # Close to 1, so that values stay normal however often it runs.
        grads, inv_scale, flag = _random(shapes, device), torch.tensor(0.999, device=device), _flag(device)
        return lambda: (unscale(grads, inv_scale, flag), grads, flag)

    contenders = {_TORCH: partial(contender, _torch_unscale), FUSELET: partial(contender, fuselet.unscale)}
    return Workload(contenders, floor_bytes=8 * _elements(shapes))


def _torch_unscale(
    grads: list[Tensor], inv_scale: Tensor, flag: Tensor, out: list[Tensor] | None = None
) -> None:
    if out is not None:
        torch._foreach_copy_(out, grads)
    torch._amp_foreach_non_finite_check_and_unscale_(out or grads, flag, inv_scale)


def _masters(shapes: Shapes, device: torch.device) -> Workload:
    def contender(unscale: Callable[..., Any]) -> Call:
        out, inv_scale, flag = _random(shapes, device), torch.tensor(2.0**-12, device=device), _flag(device)
        grads = [x.half() for x in out]
        return lambda: (unscale(grads, inv_scale, flag, out=out), out, flag)

    contenders = {_TORCH: partial(contender, _torch_unscale), FUSELET: partial(contender, fuselet.unscale)}
    return Workload(contenders, floor_bytes=6 * _elements(shapes))


def _flag(device: torch.device) -> Tensor:
    return torch.zeros((), device=device)


def _parameters(shapes: Shapes, device: torch.device) -> list[Tensor]:
    params = _random(shapes, device, seed=1)
    for p, grad in zip(params, _random(shapes, device), strict=True):
        p.grad = grad
    return params


def _clip(shapes: Shapes, device: torch.device) -> Workload:
    def contender(clip: Callable[..., Tensor]) -> Call:
        params = _parameters(shapes, device)
        return lambda: (clip(params, 1.0, foreach=True), [p.grad for p in params])

    def check(result: Any) -> None:
        grads = _random(shapes, device)
        norm = math.hypot(*(torch.linalg.vector_norm(grad, dtype=torch.float64).item() for grad in grads))
        compare(result, (torch.ones((), device=device), [grad.div_(norm) for grad in grads]))

    peers = {_TORCH: torch.nn.utils.clip_grad_norm_, FUSELET: fuselet.clip_grad_norm_}
    contenders = {name: partial(contender, clip) for name, clip in peers.items()}
    return Workload(contenders, floor_bytes=12 * _elements(shapes), check=check)


def _step(shapes: Shapes, device: torch.device) -> Workload:
    """Torch unscales `.grad` in place, so the scale is 1: otherwise its gradients would dwindle."""

    def scaler_of(kind: type[torch.amp.GradScaler]) -> torch.amp.GradScaler:
        scaler = kind(device.type, init_scale=1.0, growth_interval=2**30)
        scaler.scale(_flag(device))
        return scaler

    def with_torch() -> Call:
        params, scaler = _parameters(shapes, device), scaler_of(torch.amp.GradScaler)
        optimizer = torch.optim.AdamW(params, fused=True, capturable=device.type == "cuda")

        def step() -> list[Tensor]:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            scaler.step(optimizer)
            scaler.update()
            return params

        return step

    def with_fuselet() -> Call:
        params, scaler = _parameters(shapes, device), scaler_of(fuselet.GradScaler)
        optimizer = fuselet.optim.AdamW(params, max_grad_norm=1.0)

        def step() -> list[Tensor]:
            scaler.step(optimizer)
            scaler.update()
            return params

        return step

    return Workload({_TORCH: with_torch, FUSELET: with_fuselet}, floor_bytes=32 * _elements(shapes))
