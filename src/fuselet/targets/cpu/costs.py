"""Rough costs, in simple vector instructions, for deciding what to keep and when threads pay."""

from __future__ import annotations

from fuselet.codegen.terms import MEMORY_READS
from fuselet.ir import ops
from fuselet.schedule.nest import Nest, Step

_MEMORY_ACCESS = 2
_MATH_FUNCTION = 16
_HALF_ROUNDING = 4


def step_cost(step: Step) -> int:
    if not step.axes:
        return 0
    if step.op in MEMORY_READS:
        return _MEMORY_ACCESS
    return _MATH_FUNCTION if step.op in ops.COSTLY else _HALF_ROUNDING if step.dtype.is_half else 1


def element_cost(nest: Nest) -> int:
    return sum(map(step_cost, nest.steps)) + _MEMORY_ACCESS * (len(nest.stores) + 2 * len(nest.partials))
