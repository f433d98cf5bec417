"""Sine, cosine and tangent, with exact reduction of any angle to a multiple of pi / 2 and a rest."""

from __future__ import annotations

import math
from collections.abc import Callable

from fuselet.codegen.builder import Value
from fuselet.codegen.math import floats
from fuselet.codegen.math.coefficients import TWO_OVER_PI
from fuselet.codegen.math.floats import by_width, odd_polynomial, polynomial
from fuselet.codegen.math.pairs import Pair
from fuselet.ir.dtypes import SIGNED, DType, float64, int32, int64, uint64

_uint128 = DType("uint128", "unsigned", 128)

# A function of an angle, given its rest and an integer whose low bits count its quarter turns.
OfAngle = Callable[[Pair, Value], Value]


def _cody_waite(x: Value) -> tuple[Pair, Value]:
    first, second, third = floats.words("half_pi", x)
    n, quarters = floats.nearest(x, 2 / math.pi)
    exact = n.fma(-first, x)
    rest = n.fma(-third, n.fma(-second, exact))
    high, low = Pair.product(n, -second).plus(exact)  # dead code, except in the tangent
    return Pair(rest, n.fma(-third, (high - rest) + low)), quarters


def _payne_hanek(x: Value) -> tuple[Pair, Value]:
    """For one lane of at least 2^-10: multiplies by the 192 bits of 2 / pi that matter at its exponent."""
    bits = x.cast(float64).unsigned_bits()
    mantissa = ((bits & (2**52 - 1)) | 2**52).cast(_uint128)
    skipped = ((bits >> 52) & 2047).max(1013) - 1013  # the bits before these only add whole turns
    table = x.fn.table("two_over_pi", TWO_OVER_PI, uint64) + (skipped >> 6)
    loaded = [(table + i).load() for i in range(4)]
    top, middle, bottom = (
        mantissa * loaded[i].intrinsic("fshl", loaded[i + 1], skipped).cast(_uint128) for i in range(3)
    )
    turns = (top << 64) + middle + (bottom >> 64)
    quarters = ((turns + 2**125) >> 126).cast(SIGNED[x.dtype.bits])

    # The signed fraction of a quarter turn, in pieces that convert exactly.
    leading = ((turns >> 62).cast(int64) >> 22).cast(float64) * 2.0**-42
    second, third = (
        ((turns >> shift).cast(int64) & (2**42 - 1)).cast(float64) * 2.0 ** (shift - 126) for shift in (42, 0)
    )
    fraction = Pair.ordered_sum(leading, second).plus(third)
    high, low = Pair.ordered_sum(*fraction.times(Pair.constant("half_pi", leading)))
    rest = high.cast(x.dtype)
    return Pair(rest, ((high - rest.cast(float64)) + low).cast(x.dtype)), quarters


def _of_size(name: str, function: OfAngle, x: Value) -> Value:
    """The function at |x|."""

    def of_huge(size: Value) -> Value:
        result = size.fn.variable(size)
        with size.fn.loop(size.fn.constant(0, int32), size.lanes, carry=[result]) as i:
            result.value = result.value.with_lane(i, function(*_payne_hanek(size.lane(i))))
        return result.value

    size = abs(x)
    huge = (size > by_width(x, 2.0**17, 2.0**40)) & (size < math.inf)
    return floats.unless_rare(function(*_cody_waite(size)), huge, name, of_huge, size)


def sine_of(rest: Pair, quarters: Value) -> Value:
    square = rest.high * rest.high
    value = (
        (quarters & 1)
        .ne(0)
        .select(polynomial("cos", square).fma(square, 1), odd_polynomial("sin", rest.high))
    )
    return floats.flip_sign(value, quarters << (quarters.dtype.bits - 2))


def tangent_of(rest: Pair, quarters: Value) -> Value:
    r, square = rest.high, rest.high * rest.high
    high, low = Pair.ordered_sum(
        r, (polynomial("tan", square) * square).fma(r, rest.low.fma(square, rest.low))
    )
    inverse = -1 / high
    cotangent = inverse.fma(inverse.fma(low, inverse.fma(high, 1)), inverse)
    return (quarters & 1).ne(0).select(cotangent, high)


def sin(x: Value) -> Value:
    return floats.flip_sign(_of_size("sin", sine_of, x), x.signed_bits())


def cos(x: Value) -> Value:
    return _of_size("cos", lambda rest, quarters: sine_of(rest, quarters + 1), x)


def tan(x: Value) -> Value:
    return floats.flip_sign(_of_size("tan", tangent_of, x), x.signed_bits())


def half_turns(x: Value) -> tuple[Pair, Value]:
    """The angle pi * x, give or take a multiple of pi."""
    fraction = x - x.intrinsic("roundeven")
    n, quarters = floats.nearest(fraction, 2)
    return Pair.ordered_sum(*Pair.constant("half_pi", x).times(fraction.fma(2, -n))), quarters
