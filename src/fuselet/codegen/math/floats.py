"""The steps that math functions share. A target's own instruction serves only if the bits are the same."""

from __future__ import annotations

import math
from collections.abc import Callable

from fuselet.codegen.builder import Operand, Value
from fuselet.codegen.math.coefficients import CONSTANTS, POLYNOMIALS
from fuselet.ir.dtypes import UNSIGNED, DType, float32, int32


def has(x: Value, feature: str) -> bool:
    return feature in x.fn.module.features


def by_width(x: Value, single: float, double: float) -> float:
    return single if x.dtype is float32 else double


def exponent_bias(dtype: DType) -> int:
    return (1 << (dtype.bits - dtype.mantissa_bits - 2)) - 1


def words(name: str, x: Value) -> tuple[float, ...]:
    """A constant as a sum of numbers of x's type, largest first."""
    return CONSTANTS[name, x.dtype.bits]


def polynomial(name: str, x: Value, scale: float = 1) -> Value:
    *rest, last = (coefficient * scale for coefficient in POLYNOMIALS[name, x.dtype.bits])
    total = x.like(last)
    for coefficient in reversed(rest):
        total = total.fma(x, coefficient)
    return total


def odd_polynomial(name: str, x: Value) -> Value:
    """x + x^3 P(x^2). It may lose the sign of a zero."""
    square = x * x
    return (polynomial(name, square) * square).fma(x, x)


def copysign(magnitude: Value, sign: Value) -> Value:
    return magnitude.intrinsic("copysign", sign)


def signbit(x: Value) -> Value:
    return x.signed_bits() < 0


def flip_sign(x: Value, bits: Value) -> Value:
    """-x where the top bit of the integer `bits` is set."""
    return (x.signed_bits() ^ (bits & (1 << (x.dtype.bits - 1)))).bitcast(x.dtype)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def has_nan_maximum(x: Value) -> bool:
    """Whether IEEE's maximum and minimum, which pass NaN on, are one instruction."""
    return has(x, "neon") or (has(x, "sm_80") and x.dtype is float32)


def at_most(x: Value, limit: float) -> Value:
    """NaN stays NaN."""
    return x.intrinsic("minimum", limit) if has_nan_maximum(x) else x.like(limit).min(x)


def at_least(x: Value, limit: float) -> Value:
    """NaN stays NaN."""
    return x.intrinsic("maximum", limit) if has_nan_maximum(x) else x.like(limit).max(x)


def nearest(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """The integer n nearest to x * factor, as a float, and an integer whose low bits hold n + offset."""
    shifter = 1.5 * 2.0**x.dtype.mantissa_bits + offset
    shifted = x.fma(factor, shifter)
    return shifted - shifter, shifted.signed_bits()


def from_exponent(field: Value, dtype: DType) -> Value:
    """The power of two whose biased exponent is in the low bits of `field`."""
    return (field << dtype.mantissa_bits).bitcast(dtype)


def small_to_float(integer: Value, dtype: DType) -> Value:
    """For integers that fit 32 bits: AVX2 has no conversion from 64."""
    return integer.cast(int32).cast(dtype)


def fills_avx512(x: Value) -> bool:
    return has(x, "avx512") and x.lanes * x.dtype.bits in (512, 1024, 2048, 4096)


def avx512(name: str, a: Value, b: Value, *immediates: int) -> Value:
    """An AVX-512 instruction of two float operands, a register at a time."""
    fn, lanes = a.fn, a.lanes
    if lanes * a.dtype.bits > 512:
        low, high = (
            avx512(name, a.shuffle(half), b.shuffle(half), *immediates)
            for half in (range(lanes // 2), range(lanes // 2, lanes))
        )
        return low.shuffle(range(lanes), high)
    every_lane, current_rounding = fn.constant(-1, UNSIGNED[lanes]), fn.constant(4, int32)
    operands = [a, b, *(fn.constant(i, int32) for i in immediates), a, every_lane, current_rounding]
    suffix = "ps" if a.dtype is float32 else "pd"
    return fn.call(f"llvm.x86.avx512.mask.{name}.{suffix}.512", operands, a.dtype, lanes)


def each_lane(function: Callable[[Value], Value], x: Value) -> Value:
    results = [function(x.lane(i)) for i in range(x.lanes)]
    return x.fn.pack(results)


def reciprocal(x: Value) -> Value:
    """1 / x, correctly rounded, for 2^-124 < |x| < 2^124 or NaN.

    On CUDA this is the fast path of `rcp.rn`, without the range check and the call that follow it.
    """
    if not (has(x, "cuda") and x.dtype is float32):
        return 1 / x
    estimate = each_lane(lambda lane: x.fn.call("llvm.nvvm.rcp.approx.ftz.f", [lane], float32), x)
    return estimate.fma((-x).fma(estimate, 1), estimate)


def quotient(a: Value, b: Value) -> Value:
    """a / b, correctly rounded, if nothing comes near overflow or underflow: the fast path of `div.rn`."""
    if not (has(b, "cuda") and b.dtype is float32):
        return a / b
    inverse = reciprocal(b)
    estimate = a * inverse
    return (-b).fma(estimate, a).fma(inverse, estimate)


def unless_rare(usual: Value, rare: Value, name: str, body: Callable[..., Value], *args: Value) -> Value:
    """`usual`, but `body(*args)` in the `rare` lanes. The body is outlined, and seldom runs."""
    fn = usual.fn
    result = fn.variable(usual)
    with fn.when(rare.any(), rarely=True):
        result.value = rare.select(fn.call_outlined(name, body, *args), usual)
    return result.value


def choose(otherwise: Value, *cases: tuple[Value, Operand]) -> Value:
    """The value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = condition.select(value, otherwise)
    return otherwise
