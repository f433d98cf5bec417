"""Exponentials, and the sigmoid and hyperbolic functions that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable

from fuselet.codegen.builder import Value
from fuselet.codegen.math import floats
from fuselet.codegen.math.floats import at_least, at_most, by_width, copysign, exponent_bias, polynomial
from fuselet.ir.dtypes import float32
from fuselet.records import NamedTuple

LOG2_E = 1 / math.log(2)


class Power(NamedTuple):
    """2^n, which need not be representable. The low bits of `field` hold n plus twice the exponent bias."""

    n: Value
    field: Value

    @staticmethod
    def nearest(x: Value, factor: float) -> Power:
        return Power(*floats.nearest(x, factor, 2 * exponent_bias(x.dtype)))

    def halved(self) -> Power:
        return Power(self.n - 1, self.field - 1)

    def times(self, x: Value) -> Value:
        """x * 2^n, rounded once, for x not far from 1."""
        if floats.fills_avx512(x):
            return floats.avx512("scalef", x, self.n)
        shift = x.dtype.mantissa_bits
        first = (self.field << (shift - 1)) & -(1 << shift)
        return x * first.bitcast(x.dtype) * ((self.field << shift) - first).bitcast(x.dtype)


def residue(x: Value, n: Value) -> Value:
    """x - n log(2)"""
    high, low, _ = floats.words("ln2", x)
    return n.fma(-low, n.fma(-high, x))


def exp_near_zero(r: Value) -> Value:
    return polynomial("expm1", r).fma(r, 1).fma(r, 1)


def expm1_near_zero(r: Value) -> Value:
    return polynomial("expm1", r).fma(r * r, r)


def _unless_zero(x: Value, zero_below: float, function: Callable[[Value], Value]) -> Value:
    if floats.has(x, "cuda"):
        return function(at_least(x, zero_below))
    # An underflow costs x86 over a hundred cycles, and a masked softmax is full of them.
    vanishes = x < zero_below
    return vanishes.select(0, function(vanishes.select(0, x)))


def exp(x: Value) -> Value:
    def in_range(x: Value) -> Value:
        power = Power.nearest(x, LOG2_E)
        return power.times(exp_near_zero(residue(x, power.n)))

    return _unless_zero(at_most(x, by_width(x, 89, 710)), by_width(x, -104, -746), in_range)


def exp_up_to_one(x: Value) -> Value:
    """The bits of `exp` for x <= 0 or NaN. With no overflow to fear, one power of two is enough."""
    headroom = 64

    def in_range(x: Value) -> Value:
        n, field = floats.nearest(x, LOG2_E, exponent_bias(x.dtype) + headroom)
        r, scale = residue(x, n), 2.0**-headroom
        lowered = polynomial("expm1", r, scale).fma(r, scale).fma(r, scale)
        return lowered * floats.from_exponent(field, x.dtype)

    return _unless_zero(x, by_width(x, -104, -746), in_range)


def exp_for_sum(x: Value) -> Value:
    """For x <= 0 or NaN, in a sum that has a term of 1. A GPU's own estimate is then as good as any."""
    if not (floats.has(x, "sm_80") and x.dtype is float32):
        return exp_up_to_one(x)
    return floats.each_lane(lambda lane: x.fn.call("llvm.nvvm.ex2.approx.ftz.f", [lane], float32), x * LOG2_E)


def exp2(x: Value) -> Value:
    def in_range(x: Value) -> Value:
        power = Power.nearest(x, 1)
        r = x - power.n
        return power.times(polynomial("exp2", r).fma(r, 1))

    return _unless_zero(at_most(x, by_width(x, 128, 1024)), by_width(x, -151, -1076), in_range)


def expm1(x: Value) -> Value:
    clamped = at_least(at_most(x, by_width(x, 89, 710)), -40)
    n, field = floats.nearest(clamped, LOG2_E, exponent_bias(x.dtype) - 1)
    half_power = floats.from_exponent(field, x.dtype)  # 2^n itself may overflow
    near_zero = expm1_near_zero(residue(clamped, n))
    return copysign(n.eq(0).select(near_zero, half_power.fma(near_zero, half_power - 0.5) * 2), x)


def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x)), with the divisor scaled down to stay finite while the result is denormal."""
    headroom = 64
    minus_x = at_least(at_most(-x, by_width(x, 104, 746)), by_width(x, -18, -38))
    n, field = floats.nearest(minus_x, LOG2_E, exponent_bias(x.dtype) - headroom)
    divisor = exp_near_zero(residue(minus_x, n)).fma(floats.from_exponent(field, x.dtype), 2.0**-headroom)
    return floats.reciprocal(divisor) * 2.0**-headroom


def tanh(x: Value) -> Value:
    """By the addition formula at multiples of log(2) / 2, where tanh is (2^n - 1) / (2^n + 1)."""
    size = at_most(abs(x), by_width(x, 10, 20))
    n, field = floats.nearest(size, 2 * LOG2_E, exponent_bias(x.dtype))
    # One word of log(2) is enough: tanh flattens faster than the error grows.
    rest = floats.odd_polynomial("tanh", n.fma(-math.log(2) / 2, size))
    power = floats.from_exponent(field, x.dtype)
    below, above = power - 1, power + 1
    return copysign(floats.quotient(above.fma(rest, below), below.fma(rest, above)), x)


def _half_exp(size: Value) -> Value:
    size = at_most(size, by_width(size, 90, 711))
    power = Power.nearest(size, LOG2_E)
    return power.halved().times(exp_near_zero(residue(size, power.n)))


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    size = abs(x)
    half = _half_exp(size)
    return copysign((size < 1).select(floats.odd_polynomial("sinh", size), half - 0.25 / half), x)
