"""Typed LLVM values: numbers with Python's operators, and pointers.

Every operator is one IEEE or two's-complement instruction with no fast-math flag. A Python number takes
the other operand's type, and a one-lane value is broadcast to the other operand's lanes.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fuselet.ir.dtypes import SIGNED, UNSIGNED, DType, bool_, float32, int32

if TYPE_CHECKING:
    from fuselet.codegen.builder import Function

_FLOAT_TYPES = {"float16": "half", "bfloat16": "bfloat", "float32": "float", "float64": "double"}
_FLOAT_SUFFIXES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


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


class Value:
    """A scalar or a vector in a register. `number` is set when every lane is that constant."""

    __slots__ = ("dtype", "fn", "lanes", "number", "ref", "type")

    def __init__(self, fn: Function, ref: str, dtype: DType, lanes: int = 1, number: float | None = None):
        self.fn, self.ref, self.dtype, self.lanes, self.number = fn, ref, dtype, lanes, number
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value has no truth at compile time: use select or Function.when")

    def like(self, number: float) -> Value:
        """A constant of this value's type."""
        return self.fn.constant(number, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if self.number is not None:
            return self.fn.constant(self.number, self.dtype, lanes)
        assert self.lanes == 1, f"cannot spread {self.type} over {lanes} lanes"
        vector = type_name(self.dtype, lanes)
        first = self.fn.assign(f"insertelement {vector} poison, {self}, i32 0")
        text = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.fn.value(text, self.dtype, lanes)

    def unify(self, *others: Operand) -> list[Value]:
        """This value and `others`, all of one type."""
        values = [self, *(x if isinstance(x, Value) else self.like(x) for x in others)]
        assert all(x.dtype is self.dtype for x in values), f"mixed types: {[x.dtype for x in values]}"
        lanes = max(x.lanes for x in values)
        return [x.splat(lanes) for x in values]

    def _binary(self, other: Operand, floating: str, signed: str, unsigned: str = "") -> Value:
        a, b = self.unify(other)
        kind = self.dtype.kind
        opcode = floating if kind == "float" else signed if kind == "signed" else unsigned or signed
        assert opcode, f"no such operation on {self.dtype}"
        dtype = bool_ if "cmp" in opcode else self.dtype
        return self.fn.value(f"{opcode} {a}, {b.ref}", dtype, a.lanes)

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "fdiv", "")

    def __floordiv__(self, other: Operand) -> Value:
        """The machine's integer division, which rounds towards zero."""
        return self._binary(other, "", "sdiv", "udiv")

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "", "srem", "urem")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "", "and")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "", "or")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "ashr", "lshr")

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.fn.value(f"fneg {self}", self.dtype, self.lanes) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.dtype.is_float:
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self) if self.dtype.kind == "signed" else self

    def __lt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp olt", "icmp slt", "icmp ult")

    def __le__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ole", "icmp sle", "icmp ule")

    def __gt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ogt", "icmp sgt", "icmp ugt")

    def __ge__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp oge", "icmp sge", "icmp uge")

    def eq(self, other: Operand) -> Value:
        return self._binary(other, "fcmp oeq", "icmp eq")

    def ne(self, other: Operand) -> Value:
        return self._binary(other, "fcmp une", "icmp ne")

    def unordered(self, other: Operand) -> Value:
        """Whether either is NaN."""
        return self._binary(other, "fcmp uno", "")

    def is_nan(self) -> Value:
        return self.unordered(self)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        if isinstance(if_true, Value):
            a, b = if_true.unify(if_false)
        else:
            assert isinstance(if_false, Value), "one side must have a type"
            b, a = if_false.unify(if_true)
        lanes = max(self.lanes, a.lanes)
        return self.fn.value(f"select {self}, {a.splat(lanes)}, {b.splat(lanes)}", a.dtype, lanes)

    def min(self, other: Operand) -> Value:
        """The smaller value; `other` if they are equal or either is NaN."""
        return (self < other).select(self, other)

    def max(self, other: Operand) -> Value:
        """The larger value; `other` if they are equal or either is NaN."""
        return (self > other).select(self, other)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """`llvm.<name>`, for those whose operands and result share one type (floor, sqrt, copysign...)."""
        operands = self.unify(*others)
        lanes = operands[0].lanes
        return self.fn.call(f"llvm.{name}.{type_suffix(self.dtype, lanes)}", operands, self.dtype, lanes)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, rounded once."""
        return self.intrinsic("fma", factor, addend)

    def cast(self, dtype: DType) -> Value:
        """LLVM's conversion. A float outside an integer type's range gives poison."""
        source = self.dtype
        if dtype is source:
            return self
        if dtype is bool_:
            return self.ne(0)
        if source.is_float and dtype.is_float:
            opcode = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            opcode = "fptosi" if dtype.kind == "signed" else "fptoui"
        elif dtype.is_float:
            opcode = "sitofp" if source.kind == "signed" else "uitofp"
        elif dtype.bits == source.bits:
            return self.bitcast(dtype)
        else:
            opcode = "trunc" if dtype.bits < source.bits else "sext" if source.kind == "signed" else "zext"
        return self.fn.value(f"{opcode} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another type; the number of lanes follows from the widths."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        target = type_name(dtype, lanes)
        if target == self.type:
            return Value(self.fn, self.ref, dtype, lanes)
        return self.fn.value(f"bitcast {self} to {target}", dtype, lanes)

    def opaque(self) -> Value:
        """The same value, of which LLVM's analysis of loops knows nothing."""
        return self.fn.value(f"freeze {self}", self.dtype, self.lanes)

    def signed_bits(self) -> Value:
        return self.bitcast(SIGNED[self.dtype.bits])

    def unsigned_bits(self) -> Value:
        return self.bitcast(UNSIGNED[self.dtype.bits])

    def lane(self, index: int | Value) -> Value:
        if self.lanes == 1:
            return self
        position = index if isinstance(index, Value) else f"i32 {index}"
        return self.fn.value(f"extractelement {self}, {position}", self.dtype)

    def with_lane(self, index: int | Value, element: Value) -> Value:
        if self.lanes == 1:
            return element
        position = index if isinstance(index, Value) else f"i32 {index}"
        return self.fn.value(f"insertelement {self}, {element}, {position}", self.dtype, self.lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes `picks` of this value followed by `other`."""
        if len(picks) == 1 and other is None:
            return self.lane(picks[0])
        second = other if other is not None else f"{self.type} poison"
        text = f"shufflevector {self}, {second}, {self.fn.vector(picks, int32)}"
        return self.fn.value(text, self.dtype, len(picks))

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return self.fn.call(f"llvm.vector.reduce.or.{type_suffix(bool_, self.lanes)}", [self], bool_)

    def as_pointer(self, dtype: DType, space: int = 0) -> Pointer:
        return Pointer(self.fn, self.fn.assign(f"inttoptr {self} to {pointer_type(space)}"), dtype, space)


Operand = Value | float


def pointer_type(space: int) -> str:
    return f"ptr addrspace({space})" if space else "ptr"


class Pointer:
    """The address of elements of `dtype`. Adding to it counts elements."""

    __slots__ = ("dtype", "fn", "ref", "space", "type")

    def __init__(self, fn: Function, ref: str, dtype: DType, space: int = 0):
        self.fn, self.ref, self.dtype, self.space, self.type = fn, ref, dtype, space, pointer_type(space)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __add__(self, offset: Value | int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset if isinstance(offset, Value) else f"i64 {offset}"
        ref = self.fn.assign(f"getelementptr {type_name(self.dtype)}, {self}, {index}")
        return Pointer(self.fn, ref, self.dtype, self.space)

    @staticmethod
    def select(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
        ref = condition.fn.assign(f"select {condition}, {if_true}, {if_false}")
        return Pointer(condition.fn, ref, if_true.dtype, if_true.space)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.fn, self.ref, dtype, self.space)

    def address(self) -> Value:
        return self.fn.value(f"ptrtoint {self} to i64", SIGNED[64])

    def load(self, lanes: int = 1, *, align: int = 0, invariant: bool = False) -> Value:
        """`invariant` promises that nothing writes there while the function runs."""
        text = f"load {type_name(self.dtype, lanes)}, {self}, align {align or self.dtype.itemsize}"
        return self.fn.value(text + (", !invariant.load !{}" if invariant else ""), self.dtype, lanes)

    def store(self, value: Operand, *, align: int = 0) -> None:
        value = value if isinstance(value, Value) else self.fn.constant(value, self.dtype)
        self.fn.emit(f"store {value}, {self}, align {align or self.dtype.itemsize}")

    def store_past_caches(self, value: Value, *, align: int) -> None:
        """Other threads may not see it until a fence."""
        self.fn.emit(f"store {value}, {self}, align {align}, !nontemporal !{{i32 1}}")

    def prefetch(self, level: int = 2) -> None:
        """Asks for the cache line, as far as that level of cache. The address need not be valid."""
        read, locality, data = (self.fn.constant(number, int32) for number in (0, 4 - level, 1))
        self.fn.call_void("llvm.prefetch.p0", [self, read, locality, data])

    def masked_load(self, mask: Value) -> Value:
        """Consecutive elements. Lanes outside `mask` touch no memory and are zero."""
        return self._masked_read("load", str(self), self.type, f"p{self.space}", mask)

    def gather(self, offsets: Value, mask: Value) -> Value:
        return self._masked_read("gather", *self._addresses(offsets), mask)

    def masked_store(self, value: Value, mask: Value) -> None:
        self._masked_write("store", value, str(self), self.type, f"p{self.space}", mask)

    def scatter(self, value: Value, offsets: Value, mask: Value) -> None:
        self._masked_write("scatter", value, *self._addresses(offsets), mask)

    def _addresses(self, offsets: Value) -> tuple[str, str, str]:
        vector = f"<{offsets.lanes} x {self.type}>"
        return f"{vector} {(self + offsets).ref}", vector, f"v{offsets.lanes}p{self.space}"

    def _masked_read(self, verb: str, address: str, address_type: str, suffix: str, mask: Value) -> Value:
        zero = self.fn.constant(0, self.dtype, mask.lanes)
        name = f"llvm.masked.{verb}.{type_suffix(self.dtype, mask.lanes)}.{suffix}"
        self.fn.module.declare(name, zero.type, [address_type, mask.type, zero.type])
        return self.fn.value(f"call {zero.type} @{name}({address}, {mask}, {zero})", self.dtype, mask.lanes)

    def _masked_write(
        self, verb: str, value: Value, address: str, address_type: str, suffix: str, mask: Value
    ) -> None:
        name = f"llvm.masked.{verb}.{type_suffix(self.dtype, mask.lanes)}.{suffix}"
        self.fn.module.declare(name, "void", [value.type, address_type, mask.type])
        self.fn.emit(f"call void @{name}({value}, {address}, {mask})")
