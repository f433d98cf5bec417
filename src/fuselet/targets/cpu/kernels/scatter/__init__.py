"""Scatters on the CPU: a sort and a segmented sum for rows of floats, and else one pass in order."""

from __future__ import annotations

from fuselet.loops.plan import Plan
from fuselet.loops.scatter import ScatterPart, ScatterPlanner
from fuselet.targets.cpu.kernels.scatter import in_order, segmented_sum


def plan_scatter(plan: Plan, part: ScatterPart, features: frozenset[str]) -> None:
    # A half type is rounded once, which takes all of an element's terms together.
    is_sorted = part.is_float_sum and (part.has_columns or part.table.dtype.is_half)
    (segmented_sum if is_sorted else in_order).plan(ScatterPlanner(plan), part, features)
