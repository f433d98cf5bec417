"""Division and square roots, correctly rounded on every target.

For float32 on a GPU they are spelled out. The driver would link a subroutine for each, which takes longer
than compiling the rest of a small kernel, and would branch at every element.
"""

from __future__ import annotations

import math

from fuselet.codegen.builder import Value
from fuselet.codegen.math import floats
from fuselet.ir.dtypes import float32, float64

_TINY, _HUGE = 2.0**-100, 2.0**126


def _is_spelled_out(x: Value) -> bool:
    return floats.has(x, "sm_80") and x.dtype is float32


def _estimate(name: str, x: Value) -> Value:
    return floats.each_lane(lambda lane: x.fn.call(f"llvm.nvvm.{name}", [lane], x.dtype), x)


def sqrt(x: Value) -> Value:
    if not _is_spelled_out(x):
        return x.intrinsic("sqrt")
    is_tiny = x < _TINY
    scaled = is_tiny.select(x * 2.0**64, x)
    inverse = _estimate("rsqrt.approx.ftz.f", scaled)
    root = scaled * inverse
    root = (-root).fma(root, scaled).fma(inverse * 0.5, root)
    return (x.eq(0) | x.eq(math.inf)).select(x, is_tiny.select(root * 2.0**-32, root))


def div(a: Value, b: Value) -> Value:
    if not _is_spelled_out(a):
        return a / b
    inverse = floats.reciprocal(b)
    rough = a * inverse
    is_usual = (abs(rough) < _HUGE) & (a.eq(0) | ((abs(a) >= _TINY) & (abs(rough) >= _TINY)))
    fn = a.fn
    result = fn.variable(floats.copysign((-b).fma(rough, a).fma(inverse, rough), rough))
    with fn.when((~is_usual).any(), rarely=True):
        lanes = [fn.call_outlined("div", _div_in_float64, a.lane(i), b.lane(i)) for i in range(a.lanes)]
        result.value = fn.pack(lanes)
    return result.value


def _div_in_float64(a: Value, b: Value) -> Value:
    """There nothing overflows or underflows, and rounding twice changes no quotient of float32 values."""
    a, b = a.cast(float64), b.cast(float64)
    inverse = estimate = _estimate("rcp.approx.ftz.d", b)
    for _ in range(2):
        inverse = inverse.fma((-b).fma(inverse, 1), inverse)
    rough = a * inverse
    exact = (-b).fma(rough, a).fma(inverse, rough)
    return (exact.is_nan() | a.eq(0)).select(a * estimate, exact).cast(float32)
