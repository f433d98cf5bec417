"""Inverse sine, cosine and tangent."""

from __future__ import annotations

import math

from fuselet.codegen.builder import Value
from fuselet.codegen.math import floats
from fuselet.codegen.math.floats import copysign, odd_polynomial, polynomial


def _plus_quarter_turns(angle: Value, quarters: Value) -> Value:
    high, low, _ = floats.words("half_pi", angle)
    return quarters.fma(high, quarters.fma(low, angle))


def _small_asin(x: Value) -> tuple[Value, Value]:
    """Whether |x| <= 1/2, and asin(|x|) if so, else acos(|x|) / 2."""
    size = abs(x)
    near = size <= 0.5
    square = near.select(size * size, size.fma(-0.5, 0.5))
    root = near.select(size, square.intrinsic("sqrt"))
    return near, (polynomial("asin", square) * square).fma(root, root)


def asin(x: Value) -> Value:
    near, angle = _small_asin(x)
    high, low, _ = floats.words("half_pi", x)
    return copysign(near.select(angle, angle.fma(-2, high) + low), x)


def acos(x: Value) -> Value:
    near, angle = _small_asin(x)
    signed = copysign(angle, x)
    quarters = floats.choose(x.like(0), (near, 1), (x < 0, 2))
    return _plus_quarter_turns(near.select(-signed, signed * 2), quarters)


def atan(x: Value) -> Value:
    size = abs(x)
    steep = size > 1
    angle = odd_polynomial("atan", steep.select(-1 / size, size))
    return copysign(_plus_quarter_turns(angle, steep.select(x.like(1), 0)), x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep, leftwards = rise > run, floats.signbit(x)
    slope = steep.select(run, rise) / steep.select(rise, run)
    slope = floats.choose(slope, (rise.eq(0) & run.eq(0), 0), (rise.eq(math.inf) & run.eq(math.inf), 1))
    angle = odd_polynomial("atan", (steep ^ leftwards).select(-slope, slope))
    return copysign(_plus_quarter_turns(angle, floats.choose(x.like(0), (steep, 1), (leftwards, 2))), y)
