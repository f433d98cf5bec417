"""Turns a graph into CUDA launches: the independent nests of each level share one kernel's blocks."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fuselet.codegen.builder import Module, Value
from fuselet.ir.dtypes import int64
from fuselet.ir.graph import Graph
from fuselet.ir.reals import Number
from fuselet.ir.sizes import Size, Symbol
from fuselet.loops.nest import Limits, Part
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.loops.scatter import ScatterPart
from fuselet.records import NamedTuple
from fuselet.schedule.scheduler import schedule
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import BlockSchedule, BlockSize, NestLayout, NestTask
from fuselet.targets.cuda.kernels import column as columns
from fuselet.targets.cuda.kernels import map as maps
from fuselet.targets.cuda.kernels import row as rows
from fuselet.targets.cuda.kernels import row_config, scan

if TYPE_CHECKING:
    from fuselet.loops.product import Levels

_SCHEDULES = {
    **{"map": maps, "row": rows, "row_pieces": rows, "column": columns, "column_pieces": columns},
    **{"row_scan": scan, "column_scan": scan},
}

# Every driver takes 4 KB of parameters.
_MOST_PARAMS = 512

# A work, how many parameters it takes, and how many tasks of the launch run it.
_SharedWork = tuple[BlockSchedule, int, int]


class _Grid(NamedTuple):
    most_threads: int
    cluster: int
    backwards: bool
    resident: int


LIMITS = Limits(
    row_config.LONGEST,
    row_config.PIECE,
    columns.LONGEST,
    columns.piece,
    rows.LONGEST_WITH_PARTIALS,
    rows.partial_piece,
    elements_for_reshapes=2**20,
    longest_softmax=row_config.LONGEST_SOFTMAX,
    softmax_piece=row_config.SOFTMAX_PIECE,
    longest_scan=scan.LONGEST,
)


def plan(graph: Graph, hints: dict[Symbol, int], features: frozenset[str]) -> Plan:
    result, levels = schedule(graph, hints, LIMITS)
    add_launches(result, levels, features)
    return result


def add_launches(result: Plan, mixed: Levels, features: frozenset[str]) -> None:
    levels = [[part for part in level if isinstance(part, Part)] for level in mixed]
    # What is cut into pieces is often read again. Passes that go to and fro start on what is still in cache.
    cuts = [any(part.nest.partials and part.nest.kind != "row" for part in level) for level in levels]
    for number, level in enumerate(levels):
        backwards = cuts[number] and sum(cuts[number:]) % 2 == 1
        result.launches.extend(_launches(level, result, features, backwards))
        for scatter in (part for part in mixed[number] if isinstance(part, ScatterPart)):
            from fuselet.targets.cuda.kernels.scatter.planning import plan_scatter

            plan_scatter(result, scatter, features)


def _launches(
    level: Sequence[Part], plan: Plan, features: frozenset[str], backwards: bool
) -> Iterator[Launch]:
    groups: dict[tuple[Size, ...], list[tuple[NestLayout, BlockSize]]] = {}
    for part in level:
        layout = NestLayout(part, plan, features)
        size = _SCHEDULES[part.nest.kind].block_size(layout)
        kind = (size.most,) if size.cluster == 1 else (size.most, size.threads)
        groups.setdefault(kind, []).append((layout, size))
    for group in groups.values():
        layouts, sizes = zip(*group, strict=True)
        block_threads = functools.reduce(plan.shapes.max, (size.threads for size in sizes))
        grid = _Grid(sizes[0].most, sizes[0].cluster, backwards, min(size.resident for size in sizes))
        tasks = [_SCHEDULES[layout.nest.kind].lay_out(layout, block_threads) for layout in layouts]
        for batch in _batches(tasks):
            yield _launch(batch, block_threads, grid, features)


def _batches(tasks: Sequence[NestTask]) -> list[list[NestTask]]:
    batches: list[list[NestTask]] = []
    room = 0
    for task in tasks:
        if len(task.params) >= room:
            batches.append([])
            room = _MOST_PARAMS
        batches[-1].append(task)
        room -= len(task.params) + 1
    return batches


def _launch(tasks: Sequence[NestTask], block_threads: Size, grid: _Grid, features: frozenset[str]) -> Launch:
    alike: dict[BlockSchedule, list[NestTask]] = {}
    for task in tasks:
        alike.setdefault(task.work, []).append(task)
    params: list[Number] = []
    blocks: Size = 0
    for group in alike.values():
        for task in group:
            blocks += task.blocks
            params += [*task.params, blocks]
    bodies = tuple((work, len(group[0].params), len(group)) for work, group in alike.items())
    name = "fused_" + "_".join(dict.fromkeys(work.code.nest.kind for work in alike))
    kernel = Kernel(name, (bodies, grid), lambda: _emit(name, bodies, grid, features))
    return Launch(kernel, params, blocks, block_threads)


def _emit(name: str, bodies: Sequence[_SharedWork], grid: _Grid, features: frozenset[str]) -> Module:
    """Each task's parameters are followed by the number of the first block that is not its own."""
    directives = {"cluster_dim": grid.cluster} if grid.cluster > 1 else {}
    directives |= {"minctasm": grid.resident} if grid.resident else {}
    fn = threads.entry_point(name, features, grid.most_threads, **directives)
    block = threads.block_index(fn)
    if grid.backwards:
        block = (threads.block_count(fn) - 1 - block) ^ (grid.cluster - 1)  # a block keeps its rank
    start: Value = block.like(0)
    for work, count, copies in bodies:
        first, *others = ([fn.parameter(int64) for _ in range(count + 1)] for _ in range(copies))
        chosen = [fn.variable(value) for value in (*first[:-1], start)]
        stop = first[-1].cast(block.dtype)
        for params in others:
            with fn.when(block >= stop):
                for variable, value in zip(chosen, (*params[:-1], stop), strict=True):
                    variable.value = value
            stop = params[-1].cast(block.dtype)
        *values, own_start = (variable.value for variable in chosen)
        if len(bodies) == 1:
            work.emit(fn, values, block - own_start)
        else:
            with fn.when((block >= start) & (block < stop)):
                work.emit(fn, values, block - own_start)
        start = stop
    fn.finish()
    return fn.module
