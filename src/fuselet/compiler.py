"""The stages from a graph to running kernels, in order: plan, emit, compile, load, launch."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping

import torch

from fuselet import collector, config, counters
from fuselet.ir.graph import Buffer, Graph
from fuselet.ir.reals import Number, Real
from fuselet.ir.sizes import Polynomial, Symbol
from fuselet.loops.plan import Plan
from fuselet.records import NamedTuple
from fuselet.runtime import kernels as loader
from fuselet.runtime.kernels import target_for as target_for
from fuselet.runtime.kernels import unsupported as unsupported
from fuselet.runtime.region import Region
from fuselet.targets.target import Target

PlanFor = Callable[[dict[Symbol, int], Target], Plan]
"""Makes a plan from example values of the symbols and the target."""


class Listing(NamedTuple):
    """A kernel as text: `source` is its LLVM IR, and `assembly` is PTX for a GPU."""

    name: str
    source: str
    assembly: str
    description: str = ""
    """What has joined its products, if it has any."""


def compile_graph(graph: Graph, device: torch.device, name: str = "") -> Region:
    """Nothing is planned or compiled until the region runs. The profiler shows `name` with its kernels."""
    allocated = [buffer for _, buffer in graph.outputs if buffer.address is None]
    plan_for, numbers = functools.partial(_plan, graph), list(_numbers(graph))
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return Region(numbers, allocated, device, functools.partial(_plan_and_load, plan_for, device), name)


def run(graph: Graph, values: Mapping[Symbol, int], device: torch.device | str) -> list[torch.Tensor]:
    """The outputs that the graph allocates, in order."""
    return compile_graph(graph, torch.device(device)).run(values)


def kernels(graph: Graph, hints: Mapping[Symbol, int], device: str | torch.device) -> list[Listing]:
    """One listing for each launch. `device` may also be a CPU level such as "avx2", or one like "sm_90"."""
    target = target_for(device)
    listings = []
    for launch in _plan(graph, dict(hints), target).launches:
        source = str(launch.kernel.emit())
        with loader.llvm_lock:
            listings.append(
                Listing(launch.kernel.name, source, target.assembly(source), launch.kernel.description)
            )
    return listings


def _plan(graph: Graph, hints: dict[Symbol, int], target: Target) -> Plan:
    if config.debug_level() >= 2:
        _log(f"graph\n{graph}")
    return target.plan(graph, hints)


@collector.paused()
def _plan_and_load(
    plan_for: PlanFor, device: torch.device, hints: dict[Symbol, int]
) -> tuple[Plan, list[int]]:
    start, compiled, level = time.perf_counter(), counters.stats().compiled, config.debug_level()
    target = target_for(device)
    plan = plan_for(hints, target)
    planned = time.perf_counter()
    for kernel, params, blocks, *_ in plan.launches:
        if level >= 2:
            _log(f"{kernel.name}{params} on {blocks} blocks\n{kernel.key}")
        if level >= 3:
            _log(f"LLVM IR of {kernel.name}\n{kernel.emit()}")
    entries = [loader.entry_point(launch.kernel, target) for launch in plan.launches]
    end = time.perf_counter()
    counters.count("compile_seconds", end - start)
    if level >= 1:
        names = ", ".join(launch.kernel.name for launch in plan.launches) or "no kernel"
        _log(
            f"{names} on {device}: {1e3 * (planned - start):.1f} ms to plan, "
            f"{1e3 * (end - planned):.1f} ms to compile {counters.stats().compiled - compiled} and load"
        )
    return plan, entries


def _log(message: str) -> None:
    print(f"fuselet: {message}", file=sys.stderr)


def _numbers(graph: Graph) -> Iterator[Number]:
    parts: list[object] = [buffer for _, buffer in graph.outputs]
    for node in graph.nodes():
        parts += node.shape
        parts.append(node.attr)
    while parts:
        part = parts.pop()
        if isinstance(part, Polynomial | Real):
            yield part
        elif isinstance(part, tuple):
            parts += part
        elif isinstance(part, Buffer):
            parts += (*part.shape, *part.strides, part.address)
