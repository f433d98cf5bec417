"""Plans a graph for the CPU: one kernel for each level of nests."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from fuselet.ir import sizes
from fuselet.ir.graph import Graph
from fuselet.ir.sizes import Size, Symbol
from fuselet.loops import summation
from fuselet.loops.nest import Limits, Part
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.loops.scatter import ScatterPart
from fuselet.schedule.scheduler import schedule
from fuselet.targets.cpu import variants
from fuselet.targets.cpu.emit.costs import WORK_PER_THREAD, element_cost
from fuselet.targets.cpu.kernels.entry_point import emit_kernel

if TYPE_CHECKING:
    from fuselet.loops.product import Levels

LIMITS = Limits(
    longest_row=summation.LONGEST_ROW,
    row_piece=summation.ROW_PIECE,
    longest_column=summation.LONGEST_COLUMN,
    column_piece=summation.column_piece,
    partials_in_rows=summation.LONGEST_ROW,
    row_partial_piece=summation.column_piece,
    elements_for_reuse=1 << 17,
    elements_for_reshapes=variants.LARGE,
    short_row=12,
    longest_softmax=summation.LONGEST_ROW,
    softmax_piece=4096,
)


def plan(
    graph: Graph,
    hints: dict[Symbol, int],
    features: frozenset[str],
    limits: Limits = LIMITS,
    large: int = variants.LARGE,
) -> Plan:
    result, levels = schedule(graph, hints, limits)
    add_launches(result, levels, features, large)
    return result


def add_launches(result: Plan, levels: Levels, features: frozenset[str], large: int = variants.LARGE) -> None:
    for level in levels:
        for scatter in (part for part in level if isinstance(part, ScatterPart)):
            from fuselet.targets.cpu.kernels.scatter import plan_scatter

            plan_scatter(result, scatter, features)
        if not (parts := [part for part in level if isinstance(part, Part)]):
            continue
        bodies = tuple(variants.choose(part, result.shapes, features, large) for part in parts)
        name = "fused_" + "_".join(dict.fromkeys(part.nest.kind for part in parts))
        kernel = Kernel(
            name, (bodies, sorted(features)), functools.partial(emit_kernel, name, bodies, features)
        )
        threads = sizes.total(map(divisible_work, parts)) // WORK_PER_THREAD + 1
        result.launches.append(Launch(kernel, [param for part in parts for param in part.params], threads))


def divisible_work(part: Part) -> Size:
    nest = part.nest
    kept = sizes.product(map(part.size, nest.kept))
    if kept == 1 and not nest.partials:
        return 0
    return kept * sizes.product(map(part.size, nest.reduced)) * element_cost(nest, nest.lane_axis)
