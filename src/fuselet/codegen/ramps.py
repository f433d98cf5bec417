"""Ramps: vectors of evenly spaced indices, which compare without 64-bit lanes."""

from __future__ import annotations

from collections.abc import Callable

from fuselet.codegen.builder import Value
from fuselet.ir.dtypes import int32


class Ramp(Value):
    """Lane `n` holds `first + n * step`. Being indices, they are far from overflowing."""

    __slots__ = ("first", "step")

    def __init__(self, indices: Value, first: Value, step: int) -> None:
        super().__init__(indices.fn, indices.ref, indices.dtype, indices.lanes)
        self.first, self.step = first, step

    def compare(self, comparison: Callable[[Value, Value], Value], limit: Value) -> Value:
        """With one number, in lanes of 32 bits."""
        reach = self.lanes * abs(self.step)
        gap = -self.first if limit.number == 0 else limit.intrinsic("ssub.sat", self.first)
        offsets = self.fn.vector([lane * self.step for lane in range(self.lanes)], int32)
        return comparison(offsets, gap.min(reach).max(-reach).cast(int32))
