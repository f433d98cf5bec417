"""Logarithms, and the inverse hyperbolic functions that are made of them."""

from __future__ import annotations

import math

from fuselet.codegen.builder import Value
from fuselet.codegen.math import floats
from fuselet.codegen.math.floats import choose, copysign, exponent_bias, polynomial, words
from fuselet.codegen.math.pairs import Pair

# From here on, x * x + 1 rounds to x * x in either precision.
_LARGE = 2.0**30


def _split_normal(x: Value) -> tuple[Value, Value]:
    """The integer k and the m in [sqrt(1/2), sqrt(2)) for which x = 2^k m."""
    bits, shift = x.signed_bits(), x.dtype.mantissa_bits
    root_half = ((exponent_bias(x.dtype) - 1) << shift) + int((math.sqrt(2) - 1) * 2**shift)
    k = (bits - root_half) >> shift
    return k, (bits - (k << shift)).bitcast(x.dtype)


def _split(x: Value) -> tuple[Value, Value]:
    """The floats k and f for which a positive x is 2^k (1 + f)."""
    denormal = x < 2.0 ** (1 - exponent_bias(x.dtype))
    k, m = _split_normal(denormal.select(x * 2.0**60, x))
    exponent = floats.small_to_float(k, x.dtype)
    return denormal.select(exponent - 60, exponent), m - 1


def _natural(k: Value, f: Value) -> Value:
    return k.fma(math.log(2), (polynomial("log1p", f) * f).fma(f, f))


def _with_limits(result: Value, x: Value) -> Value:
    """`result`, which is log(x) in some base wherever that is finite."""
    return choose(x, (x.eq(0), -math.inf), (x < 0, math.nan), (x < math.inf, result))


def log(x: Value) -> Value:
    return _with_limits(_natural(*_split(x)), x)


def _rebased(f: Value, log_e: str) -> Value:
    high, low, _ = words(log_e, f)
    return f.fma(high, f * (polynomial("log1p", f) * f).fma(high, low))


def log2(x: Value) -> Value:
    k, f = _split(x)
    return _with_limits(k + _rebased(f, "log2_e"), x)


def log10(x: Value) -> Value:
    k, f = _split(x)
    high, low, _ = words("log10_2", x)
    return _with_limits(k.fma(high, k.fma(low, _rebased(f, "log10_e"))), x)


def log1p(x: Value, doubled: Value | None = None) -> Value:
    """log(1 + x), plus log(2) in the lanes that are `doubled`."""
    whole = x + 1
    k, m = _split_normal(whole)
    inverse_power = floats.from_exponent(exponent_bias(x.dtype) - k, x.dtype)
    f = (x < 2.0**60).select(x.fma(inverse_power, inverse_power - 1), m - 1)
    exponent = floats.small_to_float(k if doubled is None else doubled.select(k + 1, k), x.dtype)
    return _with_limits(copysign(_natural(exponent, f), x), whole)


def log_pair(x: Value) -> Pair:
    """log(x) for a finite, positive x, with about a dozen extra bits."""
    k, f = _split(x)
    s = Pair(f, f.like(0)).over(Pair.ordered_sum(f.like(2), f))  # log(1 + f) = 2 atanh(s)
    square = s.times(s)
    third = Pair.constant("third", x)
    series = Pair.ordered_sum(third.high, polynomial("atanh_tail", square.high).fma(square.high, third.low))
    atanh_s = s.plus(square.times(s).times(series))
    return Pair.ordered_sum(*Pair.constant("ln2", x).times(k).plus(atanh_s.scaled(2)))


def asinh(x: Value) -> Value:
    size = abs(x)
    large = size > _LARGE
    moderate = size.fma(size / (size.fma(size, 1).intrinsic("sqrt") + 1), size)
    return copysign(log1p(large.select(size - 1, moderate), doubled=large), x)


def acosh(x: Value) -> Value:
    excess, large = x - 1, x > _LARGE
    moderate = excess + excess.fma(excess, excess * 2).intrinsic("sqrt")
    return (x < 1).select(math.nan, log1p(large.select(excess, moderate), doubled=large))


def atanh(x: Value) -> Value:
    size = abs(x)
    return (size > 1).select(math.nan, copysign(log1p(size.fma(size / (1 - size), size) * 2) * 0.5, x))
