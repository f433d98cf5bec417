"""Rough costs, in simple vector instructions, for deciding what to keep and when threads pay."""

from __future__ import annotations

from fuselet.loops.nest import Nest, Step

_MEMORY_ACCESS = 2
_STRIDED_ACCESS = 16
_MATH_FUNCTION = 16
_HALF_ROUNDING = 4

# What one more thread must have to do before it pays for its start.
WORK_PER_THREAD = 100_000


def step_cost(step: Step, lane_axis: int | None = None) -> int:
    if not step.axes:
        return 0
    if step.op.reads_memory:
        is_strided = lane_axis is not None and step.attr.strides[lane_axis] not in (0, 1)
        return _STRIDED_ACCESS if is_strided else _MEMORY_ACCESS
    return _MATH_FUNCTION if step.op.is_costly else _HALF_ROUNDING if step.dtype.is_half else 1


def element_cost(nest: Nest, lane_axis: int | None = None) -> int:
    steps = sum(step_cost(step, lane_axis) for step in nest.steps)
    return steps + _MEMORY_ACCESS * (len(nest.stores) + 2 * len(nest.partials))
