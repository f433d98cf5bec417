"""Integer ops that LLVM leaves undefined for some operands, or lacks. Division by zero gives zero."""

from __future__ import annotations

from fuselet.codegen.builder import Value
from fuselet.codegen.math.floats import choose, has
from fuselet.ir.dtypes import float32, float64, int32


def _divide(a: Value, b: Value) -> Value:
    """For operands that cannot trap."""
    if b.number is not None or a.lanes == 1 or a.dtype.bits == 64 or has(a, "cuda"):
        return a // b
    # No CPU divides vectors of integers, and a wide enough float truncates to the same quotient.
    wide = float64 if a.dtype.bits == 32 else float32
    return (a.cast(wide) / b.cast(wide)).cast(int32).cast(a.dtype)


def trunc_div(a: Value, b: Value) -> Value:
    if b.number is not None and b.number > 0:
        return a // b
    if a.dtype.kind != "signed":
        return b.eq(0).select(0, _divide(a, b.max(1)))
    trivial = (b + 1).unsigned_bits() < 2  # for 0 and -1, the product is the answer
    return trivial.select(a * b, _divide(a, trivial.select(1, b)))


def _floors(a: Value, b: Value) -> tuple[Value, Value, Value]:
    """The truncated quotient, its remainder, and whether the floor is below it."""
    whole = trunc_div(a, b)
    left = b.eq(0).select(0, a - whole * b)
    return whole, left, left.ne(0) & ((left ^ b) < 0)


def fmod(a: Value, b: Value) -> Value:
    return _floors(a, b)[1]


def floor_div(a: Value, b: Value) -> Value:
    whole, _, lower = _floors(a, b)
    return lower.select(whole - 1, whole)


def remainder(a: Value, b: Value) -> Value:
    _, left, lower = _floors(a, b)
    return lower.select(left + b, left)


def shl(a: Value, count: Value) -> Value:
    return (count.unsigned_bits() < a.dtype.bits).select(a << count, 0)


def shr(a: Value, count: Value) -> Value:
    in_range = count.unsigned_bits() < a.dtype.bits
    if a.dtype.kind == "signed":
        return a >> in_range.select(count, a.dtype.bits - 1)
    return in_range.select(a >> count, 0)


def power(base: Value, exponent: Value) -> Value:
    fn, negative = base.fn, exponent < 0
    result, square = fn.variable(base.like(1)), fn.variable(base)
    # A negative power of 1 or -1 depends on the exponent's parity alone, and any other is zero.
    left = fn.variable(negative.select(exponent & 1, exponent))
    with fn.repeat(lambda: left.value.ne(0).any(), result, square, left):
        result.value = (left.value & 1).ne(0).select(result.value * square.value, result.value)
        square.value *= square.value
        left.value >>= 1
    return choose(result.value, (negative & abs(base).ne(1), 0))


def gcd(a: Value, b: Value) -> Value:
    fn = a.fn
    divisor, dividend = fn.variable(abs(a)), fn.variable(abs(b))
    with fn.repeat(lambda: divisor.value.ne(0).any(), divisor, dividend):
        left = fmod(dividend.value, divisor.value)
        dividend.value = divisor.value.eq(0).select(dividend.value, divisor.value)
        divisor.value = left
    return dividend.value
