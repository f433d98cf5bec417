"""How LLVM IR spells types and constants."""

import functools
import math
import struct
from collections.abc import Sequence

from fuselet.ir.dtypes import DType, float32

_FLOAT_TYPES = {"float16": "half", "bfloat16": "bfloat", "float32": "float", "float64": "double"}
_FLOAT_SUFFIXES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    element = _FLOAT_TYPES.get(dtype.name) or f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_suffix(dtype: DType, lanes: int = 1) -> str:
    """The type as the name of an overloaded intrinsic spells it."""
    element = _FLOAT_SUFFIXES.get(dtype.name) or f"i{dtype.bits}"
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(number: float, dtype: DType) -> str:
    if not dtype.is_float:
        return str(int(number) & ((1 << dtype.bits) - 1))
    if dtype is float32:
        try:
            (number,) = struct.unpack("f", struct.pack("f", number))
        except OverflowError:
            number = math.copysign(math.inf, number)
    return "0x" + struct.pack(">d", number).hex()


def pointer_type(space: int) -> str:
    return f"ptr addrspace({space})" if space else "ptr"


def literals(numbers: Sequence[float], dtype: DType) -> str:
    element = type_name(dtype)
    return ", ".join(f"{element} {literal(number, dtype)}" for number in numbers)
