"""Sums of squares of widened floats. Widening is their slow part, so they are first tried in float32."""

from __future__ import annotations

import math

from fuselet.codegen.builder import Value
from fuselet.ir import ops
from fuselet.ir.dtypes import float64
from fuselet.loops.nest import Nest
from fuselet.targets.cpu.emit.reduction_loop import Pass, Sum

# Beside a float32 sum this large, the squares that underflowed are too small to matter.
_LEAST_SAFE_SUM = 2.0**-70


def narrowed(nest: Nest, each: Pass) -> tuple[Pass, dict[int, Pass]]:
    """The pass to try, and by the position of each sum that it narrows, a pass that does that sum exactly."""
    if each.stores and nest.overwrites:
        return each, {}
    narrow = {at: root for at, one in enumerate(each.sums) if (root := _narrowed(nest, one))}
    sums = [narrow.get(at, one) for at, one in enumerate(each.sums)]
    quick = each._replace(sums=sums, wanted=[*(one.value for one in narrow.values()), *each.wanted])
    return quick, {
        at: Pass([], [each.sums[at]], [each.sums[at].value], [], False, each.finds) for at in narrow
    }


def is_in_range(total: Value) -> Value:
    """Whether float32 was enough for a narrowed sum."""
    return (total >= _LEAST_SAFE_SUM) & (total < math.inf)


def _narrowed(nest: Nest, one: Sum) -> Sum | None:
    step = nest.steps[one.value]
    if (one.kind, step.op, step.dtype) != ("add", ops.SQUARE, float64):
        return None
    widened = nest.steps[step.args[0]]
    is_narrow = widened.op is ops.CAST and nest.steps[widened.args[0]].dtype.is_float
    return Sum("add", widened.args[0], of_squares=True) if is_narrow else None
