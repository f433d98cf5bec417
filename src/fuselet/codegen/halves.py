"""float16 and bfloat16. In memory they are 16-bit integers, and in registers float32 values, already rounded.

`clean_nans` promises that no NaN has payload bits below the half type's mantissa.
"""

from __future__ import annotations

from collections.abc import Callable

from fuselet.codegen.builder import Value
from fuselet.ir.dtypes import DType, float16, float32, uint8, uint16, uint32

_UPPER = 0xFFFF0000
_REBIAS = (127 - 15) << 23


class Half(Value):
    """A float32 that remembers the 16 bits that it rounds to. LLVM drops whichever form goes unused."""

    __slots__ = ("half", "is_rounded", "raw")

    def __init__(self, value: Value, raw: Value, half: DType, *, is_rounded: bool = True) -> None:
        super().__init__(value.fn, value.ref, float32, value.lanes)
        self.raw, self.half, self.is_rounded = raw, half, is_rounded

    def splat(self, lanes: int) -> Value:
        wide = super().splat(lanes)
        if wide is self or not _has_arithmetic(self):
            return wide
        return Half(wide, self.raw.splat(lanes), self.half, is_rounded=self.is_rounded)


def widen(raw: Value, dtype: DType) -> Value:
    """`raw` is 16 bits, or a bfloat16 that its load has already widened."""
    if raw.dtype is float32:
        return Half(raw, _upper_half(raw.unsigned_bits()), dtype)
    raw = raw.bitcast(uint16)
    if dtype is float16:
        return Half(raw.bitcast(float16).cast(float32) if _converts(raw) else _from_float16(raw), raw, dtype)
    if "cuda" in raw.fn.module.features and raw.lanes % 2 == 0:
        pairs, count = raw.bitcast(uint32), raw.lanes // 2
        words = [word for i in range(count) for word in (pairs.lane(i) << 16, pairs.lane(i) & _UPPER)]
        return Half(raw.fn.pack(words).bitcast(float32), raw, dtype)
    return Half((raw.cast(uint32) << 16).bitcast(float32), raw, dtype)


def narrow(x: Value, dtype: DType, *, clean_nans: bool = False) -> Value:
    """The 16 bits of the nearest value, ties to even."""
    if isinstance(x, Half) and x.half is dtype:
        return x.raw
    if dtype is float16 or "sm_80" in x.fn.module.features:
        return _convert(x, dtype)
    return _upper_half(_carry_into_upper_half(x, clean_nans))


def round_to(x: Value, dtype: DType, *, clean_nans: bool = False) -> Value:
    """The nearest value of `dtype`, as a float32."""
    if isinstance(x, Half) and x.half is dtype:
        return x if x.is_rounded else widen(x.raw, dtype)
    if dtype is float16:
        return widen(_convert(x, dtype), dtype)
    if "sm_80" in x.fn.module.features:
        # Converting the pair (0, x) leaves a float32 in the register, with nothing to unpack.
        zero = x.fn.constant(0, float32)
        pairs = [x.fn.call("llvm.nvvm.ff2bf16x2.rn", [x.lane(i), zero], dtype, 2) for i in range(x.lanes)]
        return Half(x.fn.pack([pair.bitcast(float32) for pair in pairs]), _convert(x, dtype), dtype)
    carried = _carry_into_upper_half(x, clean_nans)
    return Half((carried & _UPPER).bitcast(float32), _upper_half(carried), dtype)


def exactly(x: Value, dtype: DType) -> Value:
    """A float32 that is known to be a value of `dtype`."""
    return Half(x, _convert(x, dtype) if dtype is float16 else _upper_half(x.unsigned_bits()), dtype)


def arithmetic(operation: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """A float add, subtract or multiply, done on packed pairs of halves if its result is only rounded.

    The bits are the same: float32 has over twice the precision, so rounding through it changes nothing.
    """

    def emit(a: Value, b: Value) -> Value:
        result = operation(a, b)
        if not (isinstance(a, Half) and isinstance(b, Half) and _has_arithmetic(a)):
            return result
        if not (a.half is b.half and a.is_rounded and b.is_rounded):
            return result
        raw = operation(a.raw.bitcast(a.half), b.raw.bitcast(a.half)).bitcast(uint16)
        return Half(result, raw, a.half, is_rounded=False)

    return emit


def negate(x: Value) -> Value:
    """-x for any float. A half stays one, so that rounding it again is free."""
    if not isinstance(x, Half):
        return -x
    if _has_arithmetic(x):
        return Half(-x, (-x.raw.bitcast(x.half)).bitcast(uint16), x.half, is_rounded=x.is_rounded)
    return Half(-x, x.raw ^ 0x8000, x.half)


def _has_arithmetic(x: Half) -> bool:
    return ("cuda" if x.half is float16 else "sm_80") in x.fn.module.features


def _convert(x: Value, dtype: DType) -> Value:
    return x.cast(dtype).bitcast(uint16) if _converts(x) else _to_float16(x)


def _converts(x: Value) -> bool:
    """Without the instruction, LLVM would call a runtime library that the process may not have."""
    return not x.fn.module.features.isdisjoint({"avx2", "avx512", "neon", "cuda"})


def _from_float16(raw: Value) -> Value:
    bits = raw.cast(uint32)
    size = bits & 0x7FFF
    normal = (size << 13) + (size < 0x7C00).select(size.like(_REBIAS), 2 * _REBIAS)
    denormal = (size.signed_bits().cast(float32) * 2.0**-24).unsigned_bits()
    return ((size < 0x400).select(denormal, normal) | ((bits ^ size) << 16)).bitcast(float32)


def _to_float16(x: Value) -> Value:
    size = abs(x).unsigned_bits()
    normal = ((size - _REBIAS + 0xFFF + ((size >> 13) & 1)) >> 13).min(0x7C00)
    denormal = (abs(x) + 0.5).unsigned_bits() & 0x7FF  # the sum's last place is the least denormal
    rounded = x.is_nan().select(0x7E00, (abs(x) < 2.0**-14).select(denormal, normal))
    return (rounded | ((x.unsigned_bits() ^ size) >> 16)).cast(uint16)


def _upper_half(bits: Value) -> Value:
    return (bits >> 16).cast(uint16)


def shuffle_bytes(x: Value, picks: Value) -> Value:
    """AVX2's `pshufb` on each register of `x`: a pick counts within its 16 bytes, and 128 gives zero."""
    if x.lanes * x.dtype.bits > 256:
        halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
        low, high = (shuffle_bytes(x.shuffle(half), picks) for half in halves)
        return low.shuffle(range(x.lanes), high)
    return x.fn.call("llvm.x86.avx2.pshuf.b", [x.bitcast(uint8), picks], uint8, 32).bitcast(x.dtype)


def _carry_into_upper_half(x: Value, clean_nans: bool) -> Value:
    """Bits whose upper half is x as a bfloat16. x86's own instruction is no use: it flushes denormals."""
    bits, features = x.unsigned_bits(), x.fn.module.features
    if "avx512" in features and x.lanes > 1:
        carried = (bits & 0x10000).ne(0).select(bits + 0x8000, bits + 0x7FFF)  # a test and a masked add
    elif "avx2" in features and x.lanes % 8 == 0:
        # With the third byte alone in a word, one instruction makes -0x7FFF or -0x8000 of its lowest bit.
        picks = x.fn.vector([byte for at in range(2, 32, 4) for byte in (at % 16, 128, 128, 128)], uint8)
        carried = bits - (~shuffle_bytes(bits, picks) & 0xFFFF8001)
    else:
        carried = bits + ((bits >> 16) & 1) + 0x7FFF
    if clean_nans and "cuda" not in features:  # a GPU's own NaNs have every payload bit set
        return carried
    return x.is_nan().select(0x7FC00000, carried)
