"""Evaluates a product's operands on CUDA, where a kernel asserts that its indices are in range."""

from __future__ import annotations

from fuselet.codegen import halves, products
from fuselet.codegen.builder import Value
from fuselet.codegen.steps import Reader
from fuselet.ir import ops
from fuselet.ir.dtypes import float32, int32
from fuselet.loops.nest import Step
from fuselet.loops.product import Matrix
from fuselet.targets.cuda.emit import assertions

_MAGIC = 1.5 * 2**23  # Its last place is 1, and it has room for a 22-bit integer on either side.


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
        if step.op is ops.SHUFFLE and step.dtype.is_half:  # Halves stay in their packed form.
            packed = [halves.narrow(arg, step.dtype) for arg in args]
            return halves.widen(super()._step(step, packed, read), step.dtype)
        is_small = step.op is ops.CAST and not args[0].dtype.is_float and 1 < args[0].dtype.bits <= 16
        if is_small and (step.dtype.is_half or step.dtype is float32):
            # A GPU converts integers at an eighth of the rate at which it adds.
            magic = self.fn.constant(_MAGIC, float32)
            exact = (args[0].cast(int32) + magic.signed_bits()).bitcast(float32) - magic
            return halves.round_to(exact, step.dtype, clean_nans=True) if step.dtype.is_half else exact
        return super()._step(step, args, read)
