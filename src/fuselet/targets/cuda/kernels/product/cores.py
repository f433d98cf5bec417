"""The arithmetic of a product's microkernel, on tensor cores or without, with one layout of the sums."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

from fuselet.codegen import halves
from fuselet.codegen.builder import Value, Variable
from fuselet.codegen.steps import decode
from fuselet.ir.dtypes import DType, float32, uint32
from fuselet.loops.product import ROWS
from fuselet.targets.cuda.emit import instructions, threads
from fuselet.targets.cuda.kernels.product.packed import STEP, Stretch


class TensorCores:
    def __init__(self, rows: int, dtypes: tuple[DType, DType], columns: int, quad: Value) -> None:
        self._dtype = dtypes[1]
        self.x_rows = [quad + first for first in range(0, rows, ROWS)]
        self.count = 2 * columns * len(self.x_rows)

    def add(self, sums: list[Variable], xs: Sequence[list[Value]], ws: Sequence[list[Value]]) -> None:
        """Any order of the depth will do, as long as x and w agree on it."""
        weights = [*map(_pairs, ws)]
        for group, b in enumerate(map(_pairs, xs)):
            for column in range(0, len(ws), 2):
                (upper, lower), c = weights[column : column + 2], sums[2 * (group * len(ws) + column) :][:4]
                for at in range(0, len(b), 2):
                    a = upper[at], lower[at], upper[at + 1], lower[at + 1]
                    results = instructions.multiply_fragments(
                        self._dtype, a, b[at : at + 2], [s.value for s in c]
                    )
                    for total, result in zip(c, results):
                        total.value = result

    def add_packed(
        self, sums: list[Variable], xs: Sequence[Sequence[list[Value]]], ws: Sequence[Stretch]
    ) -> None:
        """Adds each group's sum of x by its levels times the scale, and the sum of x alone times the min."""
        fn, span = sums[0].value.fn, min(stretch.span for stretch in ws)
        multiply, zero = partial(instructions.multiply_fragments, self._dtype), fn.constant(0, float32)
        ones = [halves.narrow(fn.constant(1, float32, 2), self._dtype).bitcast(uint32)] * 4
        columns = self.count // (2 * len(self.x_rows))
        for start in range(0, len(xs) * STEP, span):
            scales, mins = zip(*(column for stretch in ws for column in stretch.factors(start)), strict=True)
            found, x_sums = [zero] * self.count, [[zero] * 4 for _ in self.x_rows]
            for offset in range(start, start + span, STEP):
                levels = [pairs for stretch in ws for pairs in stretch.levels(offset)]
                for group, b in enumerate(map(_pairs, xs[offset // STEP])):
                    for column in range(0, columns, 2):
                        (upper, lower), at = levels[column : column + 2], 2 * (group * columns + column)
                        found[at : at + 4] = multiply(
                            [upper[0], lower[0], upper[1], lower[1]], b, found[at : at + 4]
                        )
                    if any(x is not None for x in mins):
                        x_sums[group] = multiply(ones, b, x_sums[group])
            for number, (total, own) in enumerate(zip(sums, found, strict=True)):
                group, column = divmod(number // 2, columns)
                total.value = own.fma(scales[column], total.value)
                if mins[column] is not None:
                    total.value = x_sums[group][number % 2].fma(mins[column], total.value)

    def registers(self, sums: list[Value], member: Value) -> list[Value]:
        return sums


def _pairs(halves: Sequence[Value]) -> list[Value]:
    pack = halves[0].fn.pack
    return [pack(halves[at : at + 2]).bitcast(uint32) for at in range(0, len(halves), 2)]


class PlainCores:
    def __init__(self, rows: int, dtypes: tuple[DType, DType], columns: int, quad: Value) -> None:
        self._dtypes, self._rows, self._columns = dtypes, rows, columns
        self.x_rows, self.count = [*map(quad.like, range(self._rows))], self._rows * columns

    def add(self, sums: list[Variable], xs: Sequence[list[Value]], ws: Sequence[list[Value]]) -> None:
        self._multiply(sums, xs, [_widened(column, self._dtypes[1]) for column in ws])

    def _multiply(
        self, sums: list[Variable], xs: Sequence[list[Value]], weights: Sequence[list[Value]]
    ) -> None:
        for row, x in enumerate(xs):
            factors = _widened(x, self._dtypes[0])
            for total, column in zip(sums[row :: self._rows], weights):
                for factor, weight in zip(factors, column):
                    total.value = factor.fma(weight, total.value)

    def add_packed(
        self, sums: list[Variable], xs: Sequence[Sequence[list[Value]]], ws: Sequence[Stretch]
    ) -> None:
        for offset, x in zip(itertools.count(0, STEP), xs):
            self._multiply(sums, x, [column for stretch in ws for column in stretch.weights(offset)])

    def registers(self, sums: list[Value], member: Value) -> list[Value]:
        """Adds up the quad, and spreads its rows as the tensor cores do."""
        for distance in (1, 2):
            sums = [total + threads.exchange(total, distance) for total in sums]
        spread = []
        for group in range(0, self._rows, ROWS):
            for first in range(group, len(sums), self._rows):
                for odd in range(2):
                    own = sums[first + odd % self._rows]
                    for row in range(2 + odd, min(self._rows, ROWS), 2):
                        own = member.eq(row // 2).select(sums[first + row], own)
                    spread.append(own)
        return spread


def _widened(raws: Sequence[Value], dtype: DType) -> list[Value]:
    return [decode(raw, dtype) for raw in raws]
