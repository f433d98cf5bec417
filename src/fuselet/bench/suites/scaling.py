"""How the first call's time and memory grow with a function's ops and arguments, and a list's tensors."""

from __future__ import annotations

import itertools
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import torch

import fuselet
from fuselet.bench.checking import close_to
from fuselet.bench.meters import SELF_TIMED, Call, Meter
from fuselet.bench.suite import FUSELET, Suite, Workload

_COUNTS = (100, 1000, 10_000)
_PYTHON_MEMORY = Meter("peak of Python's heap", "bytes", lambda call, device: call)


def suites(device: torch.device) -> Iterator[Suite]:
    builders = {"ops": _ops, "arguments": _arguments, "tensors": _tensors}
    for name, meter, measure in [("time", SELF_TIMED, _seconds), ("memory", _PYTHON_MEMORY, _bytes)]:
        cases = {
            f"{count}_{noun}": partial(_workload, partial(build, count, device), measure)
            for (noun, build), count in itertools.product(builders.items(), _COUNTS)
        }
        yield Suite(f"scaling/{name}", "a first call", meter, cases, peers=[])


def _ops(count: int, device: torch.device) -> tuple[Call, Call]:
    """In an order that is new on each run and never repeats, so that no cache helps."""
    generator = torch.Generator().manual_seed(time.perf_counter_ns())
    choices = [torch.add, torch.sub, torch.maximum, torch.minimum]
    steps = [choices[k] for k in torch.randint(len(choices), (count,), generator=generator)]

    def chain(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        for step in steps:
            x = step(x, y)
        return x

    args = torch.randn(2, 64, 64, device=device)
    return partial(fuselet.fuse(chain, strict=True), *args), partial(chain, *args)


def _arguments(count: int, device: torch.device) -> tuple[Call, Call]:
    def total(*terms: torch.Tensor) -> torch.Tensor:
        return sum(terms[1:], terms[0])

    terms = [torch.randn(64, device=device) for _ in range(count)]
    return partial(fuselet.fuse(total, strict=True), *terms), partial(total, *terms)


def _tensors(count: int, device: torch.device) -> tuple[Call, Call]:
    xs = [torch.randn(2 + k % 50, device=device) for k in range(count)]
    return partial(fuselet.foreach(lambda x: x * 2 + 1), xs), lambda: [x * 2 + 1 for x in xs]


def _workload(build: Callable[[], tuple[Call, Call]], measure: Callable[[Call], float]) -> Workload:
    def contender() -> Call:
        first, reference = build()
        figure = measure(first)
        close_to(reference)(first())
        return lambda: figure

    return Workload({FUSELET: contender}, check=lambda figure: None)


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _bytes(call: Call) -> float:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
