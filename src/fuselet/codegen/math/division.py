"""Exact remainders of floats, and the division that goes with them."""

from __future__ import annotations

import math

from fuselet.codegen.builder import Value
from fuselet.codegen.math.floats import choose, copysign, unless_rare


def _reach(x: Value) -> float:
    """Quotients below this are integers that the type holds exactly."""
    return 2.0**x.dtype.mantissa_bits


def _step(a: Value, b: Value) -> Value:
    """a mod b for positive operands within reach. The rounded quotient is right, or one too large."""
    left = (-(a / b).intrinsic("trunc")).fma(b, a)
    return (left < 0).select(left + b, left)


def _long_division(a: Value, b: Value) -> Value:
    """Scales b up until a is within reach, then takes a remainder at each scale on the way back."""
    fn, reach = a.fn, _reach(a)
    left, divisor = fn.variable(a), fn.variable(b)
    with fn.repeat(lambda: (left.value >= b).any(), left, divisor):
        larger = divisor.value * reach
        climbing = larger <= left.value
        left.value = climbing.select(left.value, _step(left.value, divisor.value))
        divisor.value = climbing.select(larger, (divisor.value * (1 / reach)).max(b))
    return left.value


def _out_of_reach(a: Value, b: Value) -> Value:
    return (b * _reach(a) <= a) & (a < math.inf) & (b > 0)


def _far_remainder(a: Value, b: Value) -> Value:
    wanted = _out_of_reach(a, b)
    return _long_division(wanted.select(a, 0), wanted.select(b, 1))


def fmod(a: Value, b: Value) -> Value:
    size, modulus = abs(a), abs(b)
    near = (size < modulus).select(size, _step(size, modulus))
    near = size.eq(math.inf).select(math.nan, near)
    return copysign(unless_rare(near, _out_of_reach(size, modulus), "fmod", _far_remainder, size, modulus), a)


def _wraps(left: Value, b: Value) -> Value:
    return left.ne(0) & ((left < 0) ^ (b < 0))


def remainder(a: Value, b: Value) -> Value:
    left = fmod(a, b)
    return _wraps(left, b).select(left + b, left)


def floor_div(a: Value, b: Value) -> Value:
    """Python's `a // b`, which is not always floor(a / b)."""
    left, ratio = fmod(a, b), a / b
    whole = (a - left) / b
    whole = _wraps(left, b).select(whole - 1, whole)
    floor = whole.intrinsic("floor")
    nearest = (whole - floor > 0.5).select(floor + 1, floor)
    return choose(nearest, (b.eq(0), ratio), (whole.eq(0), copysign(a.like(0), ratio)))


def trunc_div(a: Value, b: Value) -> Value:
    return (a / b).intrinsic("trunc")
