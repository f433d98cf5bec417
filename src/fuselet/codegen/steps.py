"""Emits the steps of a nest. A target supplies the loops, and the loads and indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from fuselet.codegen import float8, halves
from fuselet.codegen.builder import Function, Value
from fuselet.ir import ops
from fuselet.ir.dtypes import DType, bfloat16, bool_, float32, float64, uint8, uint16
from fuselet.loops.nest import Nest, Step

# Gives the value of a `scalar`, `index` or `check` step, or of a load, from those of its operands.
# Memory comes back as it is stored: see `storage`.
Reader = Callable[[Step, list[Value]], Value]


def storage(dtype: DType) -> DType:
    """The type that memory of `dtype` is read and written as."""
    return uint16 if dtype.is_half else uint8 if dtype is bool_ or dtype.is_float8 else dtype


def decode(raw: Value, dtype: DType) -> Value:
    if dtype.is_float8:
        return float8.widen(raw, dtype)
    return halves.widen(raw, dtype) if dtype.is_half else raw.cast(dtype)


class Evaluator:
    """`values` maps step numbers to registers: a copy of it opens a scope, such as a loop's body.

    Values may have one lane or many; an op spreads its operands to the widest of them.
    """

    def __init__(self, fn: Function, nest: Nest) -> None:
        self.fn, self.nest = fn, nest
        # A step is clean if its NaNs have only the payload bits of a bfloat16, so it is cheaper to round.
        has_bfloat16 = any(step.dtype is bfloat16 for step in nest.steps)
        self._cleans_scalars = has_bfloat16 and "cuda" not in fn.module.features
        self._clean: list[bool] = []
        for step in nest.steps:
            # A NaN that these give is an operand's or the processor's default.
            keeps_payloads = step.op.is_elementwise or step.op in (ops.REDUCE, ops.SCAN, ops.CAST)
            derived = keeps_payloads and all(self._clean[arg] for arg in step.args)
            plain = step.op is ops.CONST or not step.dtype.is_float or step.dtype is bfloat16
            self._clean.append(plain or derived or (step.op is ops.SCALAR and self._cleans_scalars))

    def evaluate(self, wanted: Iterable[int], values: dict[int, Value], read: Reader) -> None:
        """Adds `wanted` to `values`, which must already hold the `reduce` steps that they depend on."""
        for number in self.nest.needed(wanted, values):
            step = self.nest.steps[number]
            assert step.op is not ops.REDUCE, f"step {number} is needed before its pass has ended"
            values[number] = self._step(step, [values[arg] for arg in step.args], read)

    def hoist(self, wanted: Iterable[int], axes: int, values: dict[int, Value], read: Reader) -> None:
        """Adds what `wanted` needs that does not vary along the mask `axes` nor wait for a reduction."""
        for number in self.nest.needed(wanted, values):
            step = self.nest.steps[number]
            if not step.axes & axes and step.op is not ops.REDUCE and all(arg in values for arg in step.args):
                values[number] = self._step(step, [values[arg] for arg in step.args], read)

    def encode(self, number: int, values: dict[int, Value]) -> Value:
        """An evaluated step as it is stored."""
        step = self.nest.steps[number]
        if step.dtype.is_float8:
            return float8.narrow(values[number], step.dtype)
        if not step.dtype.is_half:
            return values[number].cast(storage(step.dtype))
        if step.op is ops.WHERE and all(arg in values for arg in step.args):
            condition, *choices = step.args
            # What is only chosen keeps its bits, and needs no rounding.
            if all(isinstance(values[choice], halves.Half) for choice in choices):
                return values[condition].select(*(self.encode(choice, values) for choice in choices))
        if step.op is ops.CAST and self.nest.steps[step.args[0]].dtype is float32 and step.args[0] in values:
            (source,) = step.args
            return halves.narrow(values[source], step.dtype, clean_nans=self._is_clean(source, step.dtype))
        return halves.narrow(values[number], step.dtype, clean_nans=self._is_clean(number, step.dtype))

    def _is_clean(self, number: int, target: DType) -> bool:
        return target is bfloat16 and self._clean[number]

    def _is_widened_to_double(self, step: Step) -> bool:
        return step.op is ops.CAST and step.dtype is float64 and self.nest.steps[step.args[0]].dtype.is_float

    def _step(self, step: Step, args: list[Value], read: Reader) -> Value:
        if step.op is ops.CONST:
            return self.fn.constant(float(step.attr) if step.dtype.is_float else int(step.attr), step.dtype)
        if step.op.reads_memory:
            return decode(read(step, args), step.dtype)
        if step.op is ops.SCALAR and step.dtype.is_float and self._cleans_scalars:
            number = read(step, args)
            return number.is_nan().select(math.nan, number)
        if step.op in (ops.SCALAR, ops.INDEX, ops.CHECK):
            return read(step, args)
        from fuselet.codegen import elementwise  # Planning a kernel that is on disk needs none of it.

        if step.op is ops.CAST:
            (source,) = step.args
            clean = self._is_clean(source, step.dtype)
            return elementwise.convert(args[0], self.nest.steps[source].dtype, step.dtype, clean_nans=clean)
        if step.op in (ops.MUL, ops.SQUARE) and all(
            self._is_widened_to_double(self.nest.steps[arg]) for arg in step.args
        ):
            return elementwise.ExactProduct(args[0], args[-1])
        if step.op.result is bool_:
            return elementwise.apply(step.op.name, *args)
        lanes = max(arg.lanes for arg in args)
        return elementwise.apply(step.op.name, *(arg.splat(lanes) for arg in args))
