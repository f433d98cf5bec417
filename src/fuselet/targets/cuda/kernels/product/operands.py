"""Evaluates a product's operands on CUDA, with bytes and halves packed in their registers."""

from __future__ import annotations

from fuselet.codegen import halves, products
from fuselet.codegen.builder import Function, Value
from fuselet.codegen.steps import Reader, storage
from fuselet.ir import ops
from fuselet.ir.dtypes import UNSIGNED, DType, bfloat16, bool_, float16, float32, int32, uint8, uint16, uint32
from fuselet.loops.nest import Step
from fuselet.loops.product import LINE, Computed, Matrix, Read
from fuselet.targets.cuda.emit import assertions, instructions, threads

_MAGIC = 1.5 * 2**23  # Its last place is 1, and it has room for a 22-bit integer on either side.
_EACH_BYTE = 0x01010101
# Of the power of two whose last place is 1.
_TOP_BYTES = {float16: 0x64, bfloat16: 0x43, float32: 0x4B}


def checked(index: Value, is_valid: Value) -> Value:
    with index.fn.when((~is_valid).any(), rarely=True):
        assertions.fail(index.fn, "fuse", "index out of bounds")
    return index


def layer_of(matrix: Matrix, member: Value) -> Value:
    return WarpOperandEvaluator.layer_of(matrix, member)


class WarpOperandEvaluator(products.OperandEvaluator):
    """`hints` are for the whole vectors that it streams."""

    def __init__(self, fn: Function, operand: Computed, hints: str = "") -> None:
        super().__init__(fn, operand)
        self._hints = hints

    def _parameter(self, step: Step, args: list[Value]) -> Value:
        is_stream = self._hints and step.op is ops.READ and step.axes >> LINE == 0b11 and args[0].lanes == 1
        if is_stream and step.attr == Read(tuple(range(lanes := 16 // step.dtype.itemsize)), 16):
            pointer = args[0].as_pointer(storage(step.dtype), threads.GLOBAL)
            return instructions.load_if(self.fn.constant(1, bool_), pointer, lanes, self._hints).bitcast(
                pointer.dtype
            )
        return super()._parameter(step, args)

    def _step(self, step: Step, args: list[Value], read: Reader) -> Value:
        if step.op is ops.CHECK:
            return checked(*args)
        if step.op is ops.SHUFFLE and step.dtype.is_half:
            packed = [halves.narrow(arg, step.dtype) for arg in args]
            return halves.widen(super()._step(step, packed, read), step.dtype)
        if step.dtype is uint8 and step.op.name in ("and", "shr") and args[0].lanes % 4 == 0:
            words, number = args[0].bitcast(uint32), args[1].number
            if number is not None and step.op is ops.AND:
                return (words & int(number) % 256 * _EACH_BYTE).bitcast(uint8)
            if number is not None and 0 <= number < 8:
                return (words >> number & (0xFF >> int(number)) * _EACH_BYTE).bitcast(uint8)
        if step.op is ops.CAST and step.dtype.compute is float32 and not args[0].dtype.is_float:
            # A GPU converts integers at an eighth of the rate at which it adds.
            (value,), (low, high) = args, self.intervals[step.args[0]] or (0, 1 << 32)
            if value.dtype.bits == 8 and value.lanes % 4 == 0 and "sm_80" in self.fn.module.features:
                if step.dtype is bfloat16 and low < 0:
                    return halves.widen(_from_signed_bytes(value).bitcast(uint16), step.dtype)
                if step.dtype is float16 or (step.dtype is bfloat16 and high < 128):
                    return halves.widen(_from_bytes(value, step.dtype, low < 0).bitcast(uint16), step.dtype)
                args = [_from_bytes(value, float32, low < 0)]
            elif low >= -(1 << 22) and high < 1 << 22:
                magic = self.fn.constant(_MAGIC, float32)
                args = [(value.cast(int32) + magic.signed_bits()).bitcast(float32) - magic]
        return super()._step(step, args, read)


def _from_bytes(value: Value, dtype: DType, is_signed: bool) -> Value:
    """Each byte becomes the mantissa of a float whose last place is 1. The leading one is then taken away."""
    fn, words, offset = value.fn, value.bitcast(uint32), 128 * is_signed
    top, picks = _TOP_BYTES[dtype], (0x4140, 0x4342) if dtype.is_half else (0x4550, 0x4551, 0x4552, 0x4553)
    flipped = [words.lane(n) ^ offset * _EACH_BYTE for n in range(words.lanes)]
    placed = [
        fn.call("llvm.nvvm.prmt", [word, word.like(top), word.like(pick)], uint32)
        for word in flipped
        for pick in picks
    ]
    leading = fn.constant((top << dtype.bits - 8) + offset, UNSIGNED[dtype.bits], value.lanes)
    return fn.pack(placed).bitcast(dtype) - leading.bitcast(dtype)


def _from_signed_bytes(value: Value) -> Value:
    """Seven bits fit a bfloat16, with 128 added. The sign bit says whether 128 or 256 is taken away."""
    fn, words = value.fn, value.bitcast(uint32)
    top = fn.constant(_TOP_BYTES[bfloat16], uint32)
    placed = fn.pack(
        [
            fn.call("llvm.nvvm.prmt", [words.lane(n), top, top.like(pick)], uint32)
            for n in range(words.lanes)
            for pick in (0x4140, 0x4342)
        ]
    )
    return (placed & 0xFF7FFF7F).bitcast(bfloat16) - (placed & 0xFF80FF80).bitcast(bfloat16)
