"""Division by a number that the launcher knows, as a multiplication. A GPU has no integer divider."""

from __future__ import annotations

from fuselet.codegen.values import Value
from fuselet.ir.dtypes import uint64
from fuselet.ir.sizes import Size


def reciprocal(divisor: Size) -> Size:
    """The multiplier that stands for a positive `divisor`: just under 2^63 / divisor."""
    return (2**63 - 1) // divisor


def divide(numerator: Value, divisor: Value, multiplier: Value) -> Value:
    """`numerator // divisor`, for non-negative 32- or 64-bit operands whose top bit is clear.

    `(numerator + 1) * multiplier >> 63` is exact while `(numerator + 1) * divisor <= 2^63`, and at most
    one too low beyond that.
    """
    dtype = numerator.dtype
    successor, multiplier = (numerator.unsigned_bits() + 1).cast(uint64), multiplier.cast(uint64)
    if dtype.bits == 32:
        low, high = successor * (multiplier & 0xFFFFFFFF), successor * (multiplier >> 32)
        return ((high + (low >> 32)) >> 31).cast(dtype)
    estimate = numerator.fn.call("llvm.nvvm.mulhi.ull", [successor, multiplier << 1], uint64).cast(dtype)
    return estimate + (numerator - estimate * divisor >= divisor).cast(dtype)
