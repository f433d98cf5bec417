"""The float8 types. In memory they are bytes, and in registers float32 values, already rounded."""

from __future__ import annotations

import math

from fuselet.codegen.builder import Value
from fuselet.ir.dtypes import DType, float32, int32, uint8

_SIGN = 0x80


def _bias(dtype: DType) -> int:
    return (1 << (6 - dtype.mantissa_bits)) - (not dtype.name.endswith("uz"))


def _largest_code(dtype: DType) -> int:
    """Types named "uz" have no negative zero, whose code is their only NaN. Only e5m2 has infinities."""
    return 0x7F if dtype.name.endswith("uz") else 0x7E if dtype.name.endswith("fn") else 0x7B


def widen(raw: Value, dtype: DType) -> Value:
    byte, bias, spare = raw.cast(int32), _bias(dtype), 23 - dtype.mantissa_bits
    code = byte & 0x7F
    normal = ((code << spare) + ((127 - bias) << 23)).bitcast(float32)
    subnormal = code.cast(float32) * 2.0 ** (1 - bias - dtype.mantissa_bits)
    size = (code < 1 << dtype.mantissa_bits).select(subnormal, normal)
    if dtype.name.endswith("uz"):
        size = byte.eq(_SIGN).select(math.nan, size)
    else:
        size = (code > _largest_code(dtype)).select(math.nan, size)
        size = size if dtype.name.endswith("fn") else code.eq(0x7C).select(math.inf, size)
    return (size.signed_bits() | (byte & _SIGN) << 24).bitcast(float32)


def narrow(x: Value, dtype: DType) -> Value:
    """The byte of the nearest value, ties to even."""
    bias, spare, largest = _bias(dtype), 23 - dtype.mantissa_bits, _largest_code(dtype)
    size, sign = abs(x), (x.signed_bits() >> 24) & _SIGN
    bits = size.signed_bits()
    normal = (bits + (((bits >> spare) & 1) + ((1 << spare - 1) - 1 - ((127 - bias) << 23)))) >> spare
    # Adding this leaves the subnormal's code in the low bits.
    shift = 1 - bias + spare
    subnormal = (size + 2.0**shift).signed_bits() - ((127 + shift) << 23)
    code = (size < 2.0 ** (1 - bias)).select(subnormal, normal)
    if dtype.name.endswith("uz"):
        return (x.is_nan() | (code > largest)).select(_SIGN, code.eq(0).select(code, code | sign)).cast(uint8)
    return (x.is_nan().select(0x7F, code.min(largest + (not dtype.saturates))) | sign).cast(uint8)
