"""Element types. Each has one instance, so they compare by identity."""

from __future__ import annotations

import math
from typing import Literal


class DType:
    def __init__(
        self,
        name: str,
        kind: Literal["bool", "signed", "unsigned", "float"],
        bits: int,
        mantissa_bits: int = 0,
        saturates: bool = False,
    ) -> None:
        self.name, self.kind, self.bits, self.mantissa_bits = name, kind, bits, mantissa_bits
        self.saturates = saturates
        """Whether a value that is too large for this float8 type becomes its largest, and not NaN."""
        self.itemsize = max(bits // 8, 1)
        self.is_float = kind == "float"
        self.is_half, self.is_float8 = self.is_float and bits == 16, self.is_float and bits == 8

    def __repr__(self) -> str:
        return self.name + "_saturating" * self.saturates

    @property
    def compute(self) -> DType:
        """The type that arithmetic on this type is done in."""
        return float32 if self.is_half or self.is_float8 else self

    @property
    def highest(self) -> int | float:
        """The largest finite value."""
        if self.is_float:
            top_exponent = (1 << (self.bits - self.mantissa_bits - 2)) - 1
            return math.ldexp(2 - 2.0**-self.mantissa_bits, top_exponent)
        return (1 << (self.bits - (self.kind == "signed"))) - 1

    @property
    def lowest(self) -> int | float:
        """The smallest finite value."""
        if self.is_float:
            return -self.highest
        return -self.highest - 1 if self.kind == "signed" else 0


bool_ = DType("bool", "bool", 1)
int8 = DType("int8", "signed", 8)
int16 = DType("int16", "signed", 16)
int32 = DType("int32", "signed", 32)
int64 = DType("int64", "signed", 64)
uint8 = DType("uint8", "unsigned", 8)
float16 = DType("float16", "float", 16, 10)
bfloat16 = DType("bfloat16", "float", 16, 7)
float32 = DType("float32", "float", 32, 23)
float64 = DType("float64", "float", 64, 52)

FLOAT8 = tuple(
    DType(f"float8_{name}", "float", 8, int(name[3])) for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
)

# For bit manipulation inside kernels; tensors of these types go to torch.
uint16 = DType("uint16", "unsigned", 16)
uint32 = DType("uint32", "unsigned", 32)
uint64 = DType("uint64", "unsigned", 64)

TENSOR_DTYPES = (bool_, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64)
SIGNED = {8: int8, 16: int16, 32: int32, 64: int64}
UNSIGNED = {8: uint8, 16: uint16, 32: uint32, 64: uint64}
