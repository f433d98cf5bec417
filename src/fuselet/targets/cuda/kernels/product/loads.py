"""Predicated loads of a few elements of a row or a column, with zeros past its end."""

from __future__ import annotations

from typing import NamedTuple

from fuselet.codegen.builder import Pointer, Value
from fuselet.codegen.steps import storage
from fuselet.ir.dtypes import DType, int64
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.product import Matrix
from fuselet.targets.cuda.kernels.product import instructions

VECTOR_BYTES = 16


def is_aligned(shapes: Shapes, matrix: Matrix, length: Size, lanes: int) -> bool:
    """Whether each row, of `length` elements, is made of aligned vectors of up to `lanes`."""
    lanes = min(lanes, VECTOR_BYTES // matrix.dtype.itemsize)
    return (
        shapes.equal(matrix.column_stride, 1)
        and shapes.divisible(matrix.address, lanes * matrix.dtype.itemsize)
        and all(shapes.divisible(size, lanes) for size in (length, matrix.row_stride, matrix.stack_stride))
    )


def elements(loaded: list[Value], dtype: DType) -> list[Value]:
    """Takes loaded registers apart. Only now does the thread wait for them."""
    vectors = [words.bitcast(storage(dtype)) for words in loaded]
    return [vector.lane(lane) for vector in vectors for lane in range(vector.lanes)]


class StridedRun(NamedTuple):
    """Elements `stride` apart. With no stride they are contiguous, and whole aligned vectors."""

    first: Pointer
    stride: Value | None

    @staticmethod
    def at(line: Pointer, stride: Value | None, index: Value, offset: int = 0) -> StridedRun:
        moved = StridedRun(
            line + (index if stride is None else stride * index.unsigned_bits().cast(int64)), stride
        )
        return StridedRun(moved.element(offset), stride)

    def element(self, index: int) -> Pointer:
        return self.first + (index if self.stride is None else self.stride * index)

    def load(self, count: int, available: Value, hints: str = "") -> list[Value]:
        """`count` elements, with zeros for those past the first `available`."""
        lanes = min(count, VECTOR_BYTES // self.first.dtype.itemsize) if self.stride is None else 1
        return [
            instructions.load_if(available > at, self.element(at), lanes, hints)
            for at in range(0, count, lanes)
        ]
