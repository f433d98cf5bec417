"""Ways to measure a call: wall time, device time, memory, and the Python that it runs."""

from __future__ import annotations

import gc
import os
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from statistics import median
from typing import Any, Literal

import torch

from fuselet import collector

Call = Callable[[], Any]
Sampler = Callable[[], float]
Unit = Literal["seconds", "bytes", "count"]

_SAMPLE_SECONDS = 0.004
_CASE_SECONDS = 1.0
_FEWEST_ROUNDS = 5
_CALLS_PER_GRAPH = 200
_GPU_COPY_BYTES = 2**31

COUNTED_CALLS = 24
"""How many calls `PYTHON_CALLS` makes."""


@dataclass(frozen=True)
class Meter:
    name: str
    unit: Unit
    sampler: Callable[[Call, torch.device], Sampler]
    rounds: int = 1

    def floor(self, nbytes: int, device: torch.device) -> Sampler:
        """The time that copying takes to move `nbytes`, reads and writes together."""
        if self.unit == "bytes":
            return lambda: nbytes
        # A CPU's bandwidth depends on the cache that the data fits; a GPU's is taken at its peak.
        moved = _GPU_COPY_BYTES if device.type == "cuda" else max(nbytes, 8)
        source = torch.rand(moved // 8, device=device)
        sample = _wall_time(partial(torch.empty_like(source).copy_, source), device)
        return lambda: sample() * nbytes / moved

    def medians(self, samplers: Mapping[str, Sampler]) -> dict[str, float]:
        """Takes turns, in a rotating order, so that drift and noise fall on all contenders alike."""
        samples: dict[str, list[float]] = {name: [] for name in samplers}
        order = list(samplers)
        deadline = time.perf_counter() + _CASE_SECONDS
        for done in range(self.rounds):
            if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for name in order:
                samples[name].append(samplers[name]())
            order = order[1:] + order[:1]
        return {name: median(values) for name, values in samples.items()}


def capturable_stream(device: torch.device) -> AbstractContextManager[Any]:
    """A whole case runs here: autograd nodes left over from the default stream would spoil a capture."""
    return torch.cuda.stream(_side_stream(device)) if device.type == "cuda" else nullcontext()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _wall_time(call: Call, device: torch.device) -> Sampler:
    timer = timeit.Timer(call)

    def seconds(calls: int) -> float:
        _synchronize(device)
        start = time.perf_counter()
        timer.timeit(calls)
        _synchronize(device)
        return time.perf_counter() - start

    calls = 1
    while min(seconds(calls) for _ in range(2)) < _SAMPLE_SECONDS:
        calls *= 2
    return lambda: seconds(calls) / calls


def _device_time(call: Call, device: torch.device) -> Sampler:
    """Replays a CUDA graph of several calls, which leaves out Python and the gaps between launches."""
    graph = torch.cuda.CUDAGraph()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    with capturable_stream(device):
        for _ in range(4):  # One of a process's first calls builds the native launcher.
            call()
        start.record()
        call()
        end.record()
        end.synchronize()
        calls = min(_CALLS_PER_GRAPH, 1 + int(_SAMPLE_SECONDS * 1e3 / max(start.elapsed_time(end), 1e-3)))
        graph.capture_begin()
        try:
            for _ in range(calls):
                call()
        finally:
            graph.capture_end()

    def sample(keep_alive: Call = call) -> float:  # the graph holds only the addresses of the call's tensors
        graph.replay()  # keeps the device busy, so that the timed replay does not wait for its launch
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls

    return sample


def _allocations(call: Call, device: torch.device) -> tuple[int, int]:
    """The most bytes that the call had allocated at once, and those still held by its result."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        _result = call()
        after = torch.cuda.memory_stats(device)
        return after["requested_bytes.all.peak"] - before, after["requested_bytes.all.current"] - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _result = call()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    levels = list(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))
    return max(levels), levels[-1]


def _python_calls(call: Call) -> float:
    events: list[str] = []
    previous = sys.getprofile()
    with collector.paused():  # finalizers are not the call's doing
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            for _ in range(COUNTED_CALLS):
                call()
        finally:
            sys.setprofile(previous)
    return events.count("call") / COUNTED_CALLS


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


WALL_TIME = Meter("wall time", "seconds", _wall_time, rounds=31)
DEVICE_TIME = Meter("device time", "seconds", _device_time, rounds=11)
PEAK_MEMORY = Meter("peak memory", "bytes", lambda call, device: lambda: _allocations(call, device)[0])
HELD_MEMORY = Meter("memory held", "bytes", lambda call, device: lambda: _allocations(call, device)[1])
PYTHON_CALLS = Meter("Python functions entered", "count", lambda call, device: partial(_python_calls, call))
SELF_TIMED = Meter("wall time", "seconds", lambda call, device: call)
"""For calls that return their own time, such as that of a step in another process."""


def run_time(device: torch.device) -> Meter:
    """The meter for throughput on `device`."""
    return DEVICE_TIME if device.type == "cuda" else WALL_TIME
