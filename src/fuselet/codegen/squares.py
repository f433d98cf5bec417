"""When a float64 sum of the squares of widened floats may be taken in float32, which is quicker."""

from __future__ import annotations

import math

from fuselet.codegen.builder import Value
from fuselet.ir import ops
from fuselet.ir.dtypes import float64
from fuselet.loops.nest import Nest

# Beside a float32 sum this large, the squares that underflowed are too small to matter.
_LEAST_SAFE_SUM = 2.0**-70


def narrow_root(nest: Nest, kind: str, number: int) -> int | None:
    """If reducing the step `number` by `kind` is such a sum: the step that it widens."""
    step = nest.steps[number]
    if (kind, step.op, step.dtype) != ("add", ops.SQUARE, float64):
        return None
    widened = nest.steps[step.args[0]]
    return widened.args[0] if widened.op is ops.CAST and nest.steps[widened.args[0]].dtype.is_float else None


def is_in_range(total: Value) -> Value:
    """Whether float32 was enough for this sum."""
    return (total >= _LEAST_SAFE_SUM) & (total < math.inf)
