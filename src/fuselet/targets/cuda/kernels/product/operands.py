"""Evaluates a product's operands on CUDA, with bytes and halves packed in their registers."""

from __future__ import annotations

from fuselet.codegen import halves, products
from fuselet.codegen.builder import Value
from fuselet.codegen.steps import Reader
from fuselet.ir import ops
from fuselet.ir.dtypes import DType, float16, float32, int32, uint8, uint16, uint32
from fuselet.loops.nest import Step
from fuselet.loops.product import Matrix
from fuselet.targets.cuda.emit import assertions

_MAGIC = 1.5 * 2**23  # Its last place is 1, and it has room for a 22-bit integer on either side.
_EACH_BYTE = 0x01010101


def checked(index: Value, is_valid: Value) -> Value:
    with index.fn.when((~is_valid).any(), rarely=True):
        assertions.fail(index.fn, "fuse", "index out of bounds")
    return index


def layer_of(matrix: Matrix, member: Value) -> Value:
    return OperandEvaluator.layer_of(matrix, member)


class OperandEvaluator(products.OperandEvaluator):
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
            low, high = self.intervals[step.args[0]] or (0, 1 << 32)
            if step.dtype.is_half and self._has_packed_form(args[0], low, high, step.dtype):
                return _bytes_as_halves(args[0], step.dtype)
            if low >= -(1 << 22) and high < 1 << 22:
                # A GPU converts integers at an eighth of the rate at which it adds.
                magic = self.fn.constant(_MAGIC, float32)
                args = [(args[0].cast(int32) + magic.signed_bits()).bitcast(float32) - magic]
        return super()._step(step, args, read)

    def _has_packed_form(self, value: Value, low: int, high: int, dtype: DType) -> bool:
        fits = dtype is float16 or (low >= 0 and high < 1 << dtype.mantissa_bits)
        return fits and value.dtype.bits == 8 and value.lanes % 4 == 0 and "sm_80" in self.fn.module.features


def _bytes_as_halves(value: Value, dtype: DType) -> Value:
    """Each byte becomes the mantissa of a half whose last place is 1. The leading one is then taken away."""
    fn, words, offset = (
        value.fn,
        value.bitcast(uint32),
        128 * (value.dtype.kind == "signed" and dtype is float16),
    )
    upper = fn.constant(0x64 if dtype is float16 else 0x43, uint32)
    pairs = [
        fn.call("llvm.nvvm.prmt", [words.lane(n) ^ offset * _EACH_BYTE, upper, upper.like(picks)], uint32)
        for n in range(words.lanes)
        for picks in (0x4140, 0x4342)
    ]
    leading = fn.constant((int(upper.number or 0) << 8) + offset, uint16, value.lanes)
    return halves.widen((fn.pack(pairs).bitcast(dtype) - leading.bitcast(dtype)).bitcast(uint16), dtype)
