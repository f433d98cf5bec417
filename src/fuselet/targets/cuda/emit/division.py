"""Division by a number that the launcher knows, as a multiplication. A GPU has no integer divider."""

from __future__ import annotations

from fuselet.codegen.builder import Value
from fuselet.ir.dtypes import uint32, uint64
from fuselet.ir.sizes import Size


def reciprocal(divisor: Size) -> Size:
    """The multiplier that stands for a positive `divisor`: just under 2^63 / divisor."""
    return (2**63 - 1) // divisor


def divide(numerator: Value, divisor: Value, multiplier: Value) -> Value:
    """`numerator // divisor`, for non-negative 32- or 64-bit operands whose top bit is clear."""
    return divide_with_remainder(numerator, divisor, multiplier)[0]


def divide_with_remainder(numerator: Value, divisor: Value, multiplier: Value) -> tuple[Value, Value]:
    """The upper half of a product is the quotient, or one too low."""
    dtype, multiplier = numerator.dtype, multiplier.cast(uint64)
    if dtype.bits == 32:
        name, factor = "llvm.nvvm.mulhi.ui", (multiplier >> 31).cast(uint32)
    else:
        name, factor = "llvm.nvvm.mulhi.ull", multiplier << 1
    estimate = numerator.fn.call(name, [numerator.unsigned_bits(), factor], factor.dtype).cast(dtype)
    rest = (numerator - estimate * divisor).unsigned_bits()
    divisor = divisor.unsigned_bits()
    return (rest >= divisor).select(estimate + 1, estimate), rest.intrinsic("umin", rest - divisor).cast(
        dtype
    )
