"""float16 and bfloat16. In memory they are 16-bit integers, and in registers float32 values, already rounded.

`tame_nans` promises that no NaN has payload bits below the half type's mantissa.
"""

from __future__ import annotations

from fuselet.codegen.values import Value
from fuselet.ir.dtypes import DType, float16, float32, uint16, uint32

_UPPER = 0xFFFF0000


class Half(Value):
    """A float32 that remembers the 16 bits that it equals. LLVM drops whichever form goes unused."""

    __slots__ = ("half", "raw")

    def __init__(self, value: Value, raw: Value, half: DType) -> None:
        super().__init__(value.fn, value.ref, float32, value.lanes)
        self.raw, self.half = raw, half


def widen(raw: Value, dtype: DType) -> Value:
    raw = raw.bitcast(uint16)
    if dtype is float16:
        return Half(raw.bitcast(float16).cast(float32), raw, dtype)
    if "cuda" in raw.fn.module.features and raw.lanes % 2 == 0:
        pairs, count = raw.bitcast(uint32), raw.lanes // 2
        words = [word for i in range(count) for word in (pairs.lane(i) << 16, pairs.lane(i) & _UPPER)]
        return Half(raw.fn.pack(words).bitcast(float32), raw, dtype)
    return Half((raw.cast(uint32) << 16).bitcast(float32), raw, dtype)


def narrow(x: Value, dtype: DType, *, tame_nans: bool = False) -> Value:
    """The 16 bits of the nearest value, ties to even."""
    if isinstance(x, Half) and x.half is dtype:
        return x.raw
    if dtype is float16 or "sm_80" in x.fn.module.features:
        return _convert(x, dtype)
    return (_carry_into_upper_half(x, tame_nans) >> 16).cast(uint16)


def round_to(x: Value, dtype: DType, *, tame_nans: bool = False) -> Value:
    """The nearest value of `dtype`, as a float32."""
    if isinstance(x, Half) and x.half is dtype:
        return x
    if dtype is float16:
        return widen(_convert(x, dtype), dtype)
    if "sm_80" in x.fn.module.features:
        # Converting the pair (0, x) leaves a float32 in the register, with nothing to unpack.
        zero = x.fn.constant(0, float32)
        lanes = [_convert(x.fn.pack([zero, x.lane(i)]), dtype).bitcast(float32) for i in range(x.lanes)]
        return Half(x.fn.pack(lanes), _convert(x, dtype), dtype)
    carried = _carry_into_upper_half(x, tame_nans)
    return Half((carried & _UPPER).bitcast(float32), (carried >> 16).cast(uint16), dtype)


def _convert(x: Value, dtype: DType) -> Value:
    return x.cast(dtype).bitcast(uint16)


def _carry_into_upper_half(x: Value, tame_nans: bool) -> Value:
    """Bits whose upper half is x as a bfloat16. x86's own instruction is no use: it flushes denormals."""
    bits = x.unsigned_bits()
    carried = bits + ((bits >> 16) & 1) + 0x7FFF
    if tame_nans and "cuda" not in x.fn.module.features:  # a GPU's own NaNs have every payload bit set
        return carried
    return x.is_nan().select(0x7FC00000, carried)
