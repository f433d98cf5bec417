"""What a call costs when there is next to nothing to compute."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fuselet.bench import functions, workloads
from fuselet.bench.contenders import Function, rotating, three_ways
from fuselet.bench.meters import COUNTED_CALLS, PYTHON_CALLS, WALL_TIME
from fuselet.bench.suite import Suite, Workload
from fuselet.bench.targets import at_most, within
from fuselet.bench.workloads import TINY
from fuselet.runtime import native

_ADD = "one eager add"


class _Norm(torch.nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight, requires_grad=False)
        self.eps = 1e-6

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


def suites(device: torch.device) -> Iterator[Suite]:
    cases = {fn.__name__: partial(_tiny, fn, device) for fn in functions.DETERMINISTIC}
    cases["bound_method"] = partial(_bound_method, device)
    targets = [
        within(1.0, _ADD, "bias_gelu", "swiglu", "rms_norm", "softmax"),
        within(1.5, _ADD, "lstm_gates", "bound_method"),
    ]
    yield Suite("calls/tiny", "a call on 64 elements", WALL_TIME, cases, targets)

    resized = (functions.bias_gelu, functions.lstm_gates, functions.rms_norm)
    cases = {fn.__name__: partial(_new_sizes, fn, device) for fn in resized}
    # Tracing and compiling are both done in Python, so a count of zero rules them out too.
    yield Suite(
        "calls/new_sizes", "a call with a leading size not seen before", PYTHON_CALLS, cases, [at_most(0)]
    )


def _tiny(fn: Function, device: torch.device) -> Workload:
    return _beside_an_add(workloads.forward(fn, TINY, torch.float32, device), device)


def _bound_method(device: torch.device) -> Workload:
    x, weight = functions.arguments(functions.rms_norm, *TINY, torch.float32, device)
    return _beside_an_add(Workload(three_ways(_Norm(weight).forward, lambda f: partial(f, x))), device)


def _beside_an_add(workload: Workload, device: torch.device) -> Workload:
    a, b = torch.randn(TINY, device=device), torch.randn(TINY, device=device)
    return replace(workload, floor_bytes=0, yardsticks={_ADD: partial(torch.add, a, b)})


def _new_sizes(fn: Function, device: torch.device) -> Workload:
    native.load()  # or, in a fresh process, the counted calls would be the ones to load it
    row_counts = range(33, 33 + 2 + COUNTED_CALLS)  # the check takes the first two
    argument_sets = [functions.arguments(fn, rows, TINY[1], torch.float32, device) for rows in row_counts]
    return Workload(three_ways(fn, lambda f: rotating(f, argument_sets), dynamic=True))
