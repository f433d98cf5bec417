"""Finds the steps whose values are small whole numbers, such as unpacked codes, which convert exactly."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from fuselet.ir import ops
from fuselet.ir.dtypes import DType
from fuselet.loops.nest import Step

Interval = tuple[int, int]

_MONOTONIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def fits(interval: Interval | None, dtype: DType) -> bool:
    """Whether `dtype` holds every whole number of the interval."""
    most = 2 << dtype.mantissa_bits
    low, high = (-most, most) if dtype.is_float else (dtype.lowest, dtype.highest)
    return interval is not None and low <= interval[0] and interval[1] <= high


def intervals(steps: Sequence[Step]) -> list[Interval | None]:
    """For each step, the least and the greatest value if all are whole numbers."""
    found: list[Interval | None] = []
    for step in steps:
        interval = _interval(step, [found[arg] for arg in step.args])
        whole = None if step.dtype.is_float else (int(step.dtype.lowest), int(step.dtype.highest))
        found.append(interval if fits(interval, step.dtype) and not step.dtype.is_float8 else whole)
    return found


def _interval(step: Step, args: list[Interval | None]) -> Interval | None:
    name, known = step.op.name, [arg for arg in args if arg]
    if step.op is ops.CONST and float(step.attr).is_integer():
        return (int(float(step.attr)),) * 2 if abs(float(step.attr)) < 2**53 else None
    if step.op is ops.LOOKUP:
        return args[0]
    if len(known) < len(args) or not args:
        return None
    if step.op in (ops.CAST, ops.SHUFFLE):
        return min(low for low, _ in known), max(high for _, high in known)
    if name in _MONOTONIC:
        corners = list(itertools.starmap(_MONOTONIC[name], itertools.product(*known)))
        return min(corners), max(corners)
    unsigned = [high for low, high in known if low >= 0]
    if step.op is ops.AND and unsigned:
        return 0, min(unsigned)
    if name in ("or", "shl", "shr") and len(unsigned) == 2:
        (_, high), (least, most) = known
        shifted = high >> least if name == "shr" else high << min(most, 64)
        return 0, (1 << max(high, most).bit_length()) - 1 if name == "or" else shifted
    return None
