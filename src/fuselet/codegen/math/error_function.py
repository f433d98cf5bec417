"""The error function, its complements and its inverse."""

from __future__ import annotations

import math

from fuselet.codegen.builder import Value
from fuselet.codegen.math import floats
from fuselet.codegen.math.exponential import LOG2_E, Power, expm1_near_zero, residue
from fuselet.codegen.math.floats import at_most, by_width, copysign, polynomial
from fuselet.codegen.math.logarithm import log
from fuselet.codegen.math.pairs import Pair
from fuselet.ir.dtypes import float64


def erf(x: Value) -> Value:
    """-expm1(log(erfc(x))): one polynomial serves the whole range, with no division and no select."""
    size = at_most(abs(x), by_width(x, 4, 6))
    log_erfc = polynomial("erf", size).fma(-size, -size)
    n, field = floats.nearest(log_erfc, LOG2_E, floats.exponent_bias(x.dtype))
    power = floats.from_exponent(field, x.dtype)
    return copysign(power.fma(expm1_near_zero(n.fma(-math.log(2), log_erfc)), power - 1), x)


def _erfcx_positive(x: Value) -> Pair:
    """For x from 0 to 2^60."""
    t = Pair.sum(x, -2).over(Pair.sum(x, 2)).rounded()
    return Pair.ordered_sum(x.like(1), polynomial("erfcx", t)).over(Pair.sum(x * 2, 1))


def _exp_parts(x: Pair) -> tuple[Power, Value]:
    """2^n and q, for which exp(x) = 2^n (1 + q)."""
    power = Power.nearest(x.high, LOG2_E)
    return power, expm1_near_zero(residue(x.high, power.n) + x.low)


def erfc(x: Value) -> Value:
    size = at_most(abs(x), by_width(x, 10.5, 27.5))
    high, low = _erfcx_positive(size)
    power, q = _exp_parts(Pair.product(size, -size))
    positive = power.times(high + high.fma(q, low.fma(q, low)))
    return (x < 0).select(2 - positive, positive)


def erfcx(x: Value) -> Value:
    size, limit = abs(x), 2.0**60
    positive = _erfcx_positive(at_most(size, limit)).rounded()
    clamped = at_most(size, by_width(x, 10, 27))
    power, q = _exp_parts(Pair.product(clamped, clamped))
    negative = power.times(q + 1).fma(2, -positive)
    return floats.choose(positive, (x < 0, negative), (x > limit, 1 / math.sqrt(math.pi) / x))


def erfinv(x: Value) -> Value:
    """x times a function of w = -log(1 - x^2), which is close to linear in w, and further out in sqrt(w)."""
    w = -log((-x).fma(x, 1))
    root = w.intrinsic("sqrt")
    tail = polynomial("erfinv_tail", root - 3)
    if x.dtype is float64:
        tail = (root < 4).select(tail, polynomial("erfinv_far", root - 5))
    result = (w < 4).select(polynomial("erfinv", w).fma(x, x), root.fma(x, tail * x))
    return copysign(w.eq(math.inf).select(w, result), x)
