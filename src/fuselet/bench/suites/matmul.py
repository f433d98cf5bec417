"""Skinny products against torch's BLAS, and LoRA against PEFT's formula, on weights that are in no cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fuselet
from fuselet.bench.checking import close_to
from fuselet.bench.contenders import rotating
from fuselet.bench.meters import DEVICE_TIME, PEAK_MEMORY, WALL_TIME, Call, Sampler
from fuselet.bench.suite import FLOOR, FUSELET, Suite, Workload
from fuselet.bench.targets import Goal, faster, within

TORCH, READ = "torch", "reading the weights"
PEFT, TWO_CALLS = "PEFT's formula", "two calls"

_HALVES = (torch.float16, torch.bfloat16)
_ROTATED_ELEMENTS, _MOST_ROTATED = 200_000_000, 2000
_CALLS_AT_ONCE = 4
_WIDTH, _RANK, _SCALE = 4096, 16, 2.0


class ProductCase(NamedTuple):
    rows: int
    depth: int
    columns: int
    dtype: torch.dtype
    layout: str
    """How the weights are stored: "NK" as by `nn.Linear`, or "KN"."""

    def __str__(self) -> str:
        return f"{self.rows}×{self.depth} to {self.columns}, {_name(self.dtype)}, {self.layout}"


def suites(device: torch.device) -> Iterator[Suite]:
    on_gpu = device.type == "cuda"
    meter = replace(DEVICE_TIME, sampler=_long_graph) if on_gpu else WALL_TIME

    def cases(*shapes: tuple[int, int, int]) -> dict[str, Callable[[], Workload]]:
        problems = (
            ProductCase(*shape, dtype, layout)
            for shape, dtype, layout in product(shapes, _HALVES, ("NK", "KN"))
        )
        return {str(problem): partial(_matmul, problem, device) for problem in problems}

    large = cases(*((rows, 4096, columns) for rows in (1, 3, 8) for columns in (4096, 11008)))
    yield Suite("matmul/large", "a few rows times large weights", meter, large, _targets(on_gpu), [TORCH])
    targets = [faster(1.7 if on_gpu else 1, TORCH)]
    yield Suite("matmul/tall", "one row to 16 columns", meter, cases((1, 4096, 16)), targets, [TORCH])
    targets = [faster(2 if on_gpu else 1.2, TORCH)]
    yield Suite("matmul/small", "a small layer's call", WALL_TIME, cases((1, 576, 1536)), targets, [TORCH])
    # The floor is the result; partial sums come on top of it only for a long depth.
    memory = {name: partial(_memory, make) for name, make in cases((8, 4096, 4096)).items()}
    targets = [within(1 if on_gpu else 9, FLOOR)]
    yield Suite("matmul/memory", "a product's memory", PEAK_MEMORY, memory, targets, [TORCH])

    adapters = {
        f"{rows} × {_name(dtype)}, {_name(kind)} adapter": partial(_lora, rows, dtype, kind, device)
        for rows, dtype in product((1, 8), _HALVES)
        for kind in (dtype, torch.float32)
    }
    title = f"LoRA of rank {_RANK}, {_WIDTH} wide"
    yield Suite("lora/call", title, WALL_TIME, adapters, [faster(6 if on_gpu else 2, PEFT)], [PEFT])
    if on_gpu:
        # The two calls leave out the conversions that a float32 adapter needs.
        targets = [faster(2.3, TWO_CALLS, "*16 adapter")]
        yield Suite("lora/device", title, meter, adapters, targets, [PEFT])


def _targets(on_gpu: bool) -> list[Goal]:
    if on_gpu:
        return [within(1.15, FLOOR, "1×*"), faster(1.1, TORCH, "1×*NK"), faster(1, TORCH, "3×*", "8×*")]
    return [
        within(1.15, READ, "1×*"),
        within(1.3, READ, "3×*"),
        faster(3, TORCH, "8×*, float16*"),
        faster(1, TORCH, "8×*, bfloat16*"),
    ]


def _long_graph(call: Call, device: torch.device) -> Sampler:
    """A graph of the usual length would hold too few small weights to overflow the cache."""
    sample = DEVICE_TIME.sampler(lambda: [call() for _ in range(_CALLS_AT_ONCE)], device)
    return lambda: sample() / _CALLS_AT_ONCE


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _weights(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    count = min(_ROTATED_ELEMENTS // (rows * columns), _MOST_ROTATED)
    return [*torch.randn(rows, columns, device=device).div_(64).to(dtype).repeat(count, 1, 1)]


def _matmul(problem: ProductCase, device: torch.device) -> Workload:
    rows, depth, columns, dtype, layout = problem
    x = torch.randn(rows, depth, device=device).to(dtype)
    theirs: Callable[..., Tensor]
    ours: Callable[..., Tensor]
    if layout == "NK":
        weights, theirs, ours = _weights(columns, depth, dtype, device), F.linear, fuselet.linear
    else:
        weights, theirs, ours = _weights(depth, columns, dtype, device), torch.matmul, fuselet.matmul
    sets = [(x, w) for w in weights]
    contenders = {TORCH: lambda: rotating(theirs, sets), FUSELET: lambda: rotating(ours, sets)}
    check = close_to(lambda: theirs(x.float(), weights[0].float()))
    if device.type == "cuda":
        return Workload(contenders, weights[0].nbytes, check)
    # Out of step with the contenders, so that it leaves nothing in the cache for them.
    words = [(w.view(torch.float32),) for w in _weights(depth, columns, dtype, device)]
    return Workload(contenders, check=check, yardsticks={READ: rotating(torch.sum, words)})


def _memory(make: Callable[[], Workload]) -> Workload:
    workload = make()
    return replace(workload, floor_bytes=workload.contenders[FUSELET]()().nbytes, yardsticks={})


def _lora(rows: int, dtype: torch.dtype, kind: torch.dtype, device: torch.device) -> Workload:
    x = torch.randn(rows, _WIDTH, device=device).to(dtype)
    sets = [*zip(_weights(_RANK, _WIDTH, kind, device), _weights(_WIDTH, _RANK, kind, device))]
    converted = x.to(kind)

    def peft(a: Tensor, b: Tensor) -> Tensor:
        return (F.linear(F.linear(x.to(kind), a), b) * _SCALE).to(dtype)

    contenders = {
        PEFT: lambda: rotating(peft, sets),
        FUSELET: lambda: rotating(partial(fuselet.lora, x, scale=_SCALE), sets),
    }
    check = close_to(lambda: _SCALE * x.float() @ sets[0][0].float().T @ sets[0][1].float().T)
    two_calls = rotating(lambda a, b: F.linear(F.linear(converted, a), b), sets)
    return Workload(contenders, check=check, yardsticks={TWO_CALLS: two_calls} if x.is_cuda else {})
