"""Vector loads, stores and clearing of the rows of a table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fuselet.codegen.builder import Pointer, Value, each
from fuselet.codegen.scatter import row_pointer
from fuselet.codegen.steps import storage
from fuselet.ir.dtypes import bool_, uint8
from fuselet.loops.scatter import RowMatrix
from fuselet.targets.cpu.emit.vectors import Lanes

LANES = 16
_CLEARED_BYTES = 128


class TableRow:
    """A row of `matrix`, from the column `first` on."""

    def __init__(self, matrix: RowMatrix, row: Value, first: Value | None = None) -> None:
        self.start = row_pointer(matrix, row, first)
        self._stride = 1 if matrix.column_stride is None else matrix.column_stride

    def at(self, column: Value) -> Pointer:
        return self.start + (column if isinstance(self._stride, int) else column * self._stride)

    def load(self, lanes: Lanes, column: Value) -> Value:
        return lanes.load(self.at(column), self._stride)

    def store(self, lanes: Lanes, column: Value, value: Value) -> None:
        lanes.store(self.at(column), self._stride, value)


@contextmanager
def vectors(width: Value) -> Iterator[tuple[Lanes, Value]]:
    """`width` is positive."""
    with width.fn.loop(0, width, LANES) as column:
        yield Lanes(width.fn, LANES, width - column), column


def clear(matrix: RowMatrix, index: Value, width: Value) -> None:
    """`width` may be 0. In the cache, plain stores beat the string instructions that memset uses."""
    fn, row, zero = width.fn, TableRow(matrix, index), width.fn.constant(0, storage(matrix.dtype))
    step = _CLEARED_BYTES // matrix.dtype.itemsize
    whole = width & -step if matrix.column_stride is None else width.like(0)
    with each(width.like(0), whole, step) as column:
        row.at(column).store(zero.splat(step))
    with each(whole, width, LANES) as column:
        row.store(Lanes(fn, LANES, width - column), column, zero)


def clear_bytes(start: Pointer, nbytes: Value) -> None:
    fn = start.fn
    fn.call_void("llvm.memset.p0.i64", [start, fn.constant(0, uint8), nbytes, fn.constant(0, bool_)])
