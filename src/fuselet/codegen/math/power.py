"""pow and hypot."""

from __future__ import annotations

import math

from fuselet.codegen.builder import Value
from fuselet.codegen.math import floats
from fuselet.codegen.math.exponential import LOG2_E, Power, exp_near_zero, residue
from fuselet.codegen.math.floats import by_width, choose, exponent_bias
from fuselet.codegen.math.logarithm import log_pair


def _is_integer(x: Value) -> Value:
    return x.intrinsic("trunc").eq(x)


def pow(base: Value, exponent: Value) -> Value:
    """With the special cases of C's pow."""
    size = abs(base)
    high, low = log_pair(size).times(exponent)
    power = Power.nearest(high, LOG2_E)
    in_range = power.times(exp_near_zero(residue(high, power.n) + low))
    ordinary = (abs(high) < by_width(base, 110, 760)) & (size > 0) & (size < math.inf)
    limit = ((size > 1) ^ (exponent > 0)).select(0, base.like(math.inf))
    result = choose(limit, (ordinary, in_range), (size.eq(1), 1))

    whole = _is_integer(exponent)
    return choose(
        result,
        (exponent.eq(0) | base.eq(1), 1),
        (base.unordered(exponent) | ((base < 0) & (size < math.inf) & ~whole), math.nan),
        (whole & ~_is_integer(exponent * 0.5), floats.copysign(result, base)),
    )


def hypot(a: Value, b: Value) -> Value:
    a, b = abs(a), abs(b)
    larger, smaller = a.max(b), b.min(a)
    # Each scale keeps the larger square far from both ends of the range.
    edge = 2.0 ** (exponent_bias(a.dtype) // 3)
    huge, tiny = larger > edge, larger < 1 / edge
    scale = choose(a.like(1), (huge, edge**-2), (tiny, edge**2))
    unscale = choose(a.like(1), (huge, edge**2), (tiny, edge**-2))
    larger, smaller = larger * scale, smaller * scale
    length = larger.fma(larger, smaller * smaller).intrinsic("sqrt") * unscale
    return (a.eq(math.inf) | b.eq(math.inf)).select(math.inf, length)
