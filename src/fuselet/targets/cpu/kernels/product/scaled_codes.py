"""Rounds a code times its scale to a half type in two instructions, of which one is the multiplication.

It is Veltkamp's splitting. With `m` two to the number of bits that the half type lacks, `c * (s * (m + 1))`
is `m * c * s` plus `c * s` rounded to those fewer bits, ties to even. An FMA takes the first term away again.
Both factors are exact, and are computed once for each scale. As `c` is whole, nothing underflows.

A huge or infinite scale gives a weight that is not finite, and so a sum that is not: the caller then computes
that tile again in the plain way. A weight of zero may have the wrong sign, which a sum ignores.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from fuselet.codegen import halves, intervals
from fuselet.codegen.builder import Function, Value
from fuselet.codegen.products import OperandEvaluator, Values
from fuselet.codegen.steps import Reader
from fuselet.ir import ops
from fuselet.ir.dtypes import DType, float16, float32
from fuselet.loops.nest import Step
from fuselet.loops.product import Computed
from fuselet.records import NamedTuple

_LARGEST_FLOAT16 = 65504


class _Factors(NamedTuple):
    """The steps of the code and of the scale, and the greatest size of a code."""

    code: int
    scale: int
    most: int


def rounded_product(code: Value, scale: Value, dtype: DType, most: int) -> Value:
    """For a whole `code` up to `most` in size. Both are values of `dtype`."""
    if dtype is float16:  # which overflows long before float32 does
        scale = (abs(scale) <= _LARGEST_FLOAT16 // max(most, 1)).select(scale, math.nan)
    shift = 2.0 ** (float32.mantissa_bits - dtype.mantissa_bits)
    return code.fma(scale * -shift, code * (scale * (shift + 1)))


class ScaledCodes(OperandEvaluator):
    """Evaluates weights with `rounded_product` wherever it applies. It needs FMA."""

    def __init__(self, fn: Function, operand: Computed) -> None:
        super().__init__(fn, operand)
        steps, hidden = self.nest.steps, self._hidden()
        found = ((number, self._factors(steps[number])) for number in range(len(steps)))
        self.products = {number: factors for number, factors in found if factors and number not in hidden}

    def evaluate(self, wanted: Iterable[int], values: Values, read: Reader) -> None:
        for number in self.nest.needed(wanted, values):
            if factors := self.products.get(number):
                dtype = self.nest.steps[number].dtype
                product = rounded_product(values[factors.code], values[factors.scale], dtype, factors.most)
                values[number] = halves.exactly(product, dtype)
            else:
                super().evaluate([number], values, read)

    def _factors(self, step: Step) -> _Factors | None:
        if step.op is not ops.CAST or not step.dtype.is_half:
            return None
        product = self.nest.steps[step.args[0]]
        if product.op is ops.MUL and product.dtype is float32:
            for code, scale in (product.args, product.args[::-1]):
                interval = self.intervals[code]
                if interval and intervals.fits(interval, step.dtype) and self._is_value_of(scale, step.dtype):
                    return _Factors(code, scale, max(map(abs, interval)))
        return None

    def _is_value_of(self, number: int, dtype: DType) -> bool:
        step = self.nest.steps[number]
        is_copy = step.op in (ops.CAST, ops.SHUFFLE) and step.dtype is float32
        return step.dtype is dtype or (is_copy and all(self._is_value_of(arg, dtype) for arg in step.args))

    def _hidden(self) -> set[int]:
        """The steps whose NaN or infinity might not reach the sum, or whose sign of zero might."""
        others = (step for step in self.nest.steps if not _is_linear(step))
        return set(self.nest.needed(arg for step in others for arg in step.args))


def _is_linear(step: Step) -> bool:
    is_wide_enough = step.dtype is float32 or step.dtype.is_half
    return is_wide_enough and step.op in (ops.CAST, ops.SHUFFLE, ops.ADD, ops.SUB, ops.MUL, ops.NEG)
