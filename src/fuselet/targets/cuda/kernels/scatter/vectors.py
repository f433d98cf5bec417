"""Rows as vectors of up to 16 bytes, one to a thread. A row of any width leaves no thread idle."""

from __future__ import annotations

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Pointer, Value
from fuselet.codegen.scatter import row_pointer
from fuselet.ir.dtypes import uint32, uint64
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.scatter import RowMatrix
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import division, threads
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES

QUAD = VECTOR_BYTES // uint32.itemsize


class VectorColumns(NamedTuple):
    vectors: Word
    reciprocal: Word

    @staticmethod
    def of(vectors: Size) -> VectorColumns:
        return VectorColumns(vectors, division.reciprocal(vectors))

    def place(self, number: Value) -> tuple[Value, Value]:
        """The row that has the vector `number`, and the vector's place in it."""
        vectors = self.vectors.cast(number.dtype)
        row = division.divide(number, vectors, self.reciprocal)
        return row, number - row * vectors


def cut(shapes: Shapes, width: Size, lanes: int) -> tuple[VectorColumns, int]:
    """The widest vectors of at most `lanes` that make up a row, and their lanes."""
    while lanes > 1 and not shapes.divisible(width, lanes):
        lanes //= 2
    return VectorColumns.of(width // lanes), lanes


def thread_number(block: Value, per_thread: int = 1) -> Value:
    return block.cast(uint64) * (threads.BLOCK * per_thread) + threads.thread_index(block.fn).cast(uint64)


def load(matrix: RowMatrix, row: Value, vector: Value, lanes: int) -> Value:
    start = row_pointer(matrix, row, vector * lanes)
    if matrix.column_stride is None:
        return start.load(lanes, align=_alignment(start, lanes))
    places = (start + matrix.column_stride * lane for lane in range(lanes))
    return row.fn.pack([place.load() for place in places])


def store(matrix: RowMatrix, row: Value, vector: Value, value: Value) -> None:
    start = row_pointer(matrix, row, vector * value.lanes)
    if matrix.column_stride is None:
        start.store(value, align=_alignment(start, value.lanes))
    else:
        for lane in range(value.lanes):
            (start + matrix.column_stride * lane).store(value.lane(lane))


def sum_lanes(value: Value) -> Value:
    return sum((value.lane(lane) for lane in range(1, value.lanes)), value.lane(0))


def _alignment(start: Pointer, lanes: int) -> int:
    return min(lanes * start.dtype.itemsize, VECTOR_BYTES)
