"""How a thread gets a few elements along K of a row or a column, with zeros past its end."""

from __future__ import annotations

from typing import Protocol

from fuselet.codegen.builder import Pointer, Value
from fuselet.codegen.products import Values, element
from fuselet.codegen.steps import storage
from fuselet.ir.dtypes import DType, int64, uint32
from fuselet.ir.sizes import Size
from fuselet.loops.plan import Plan
from fuselet.loops.product import Computed, Matrix
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import instructions
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES
from fuselet.targets.cuda.kernels.product.operands import WarpOperandEvaluator, layer_of


def is_aligned(plan: Plan, matrix: Matrix, length: Size, lanes: int) -> bool:
    """Whether each line, of `length` elements, is made of aligned vectors of up to `lanes`."""
    shapes, lanes = plan.shapes, min(lanes, VECTOR_BYTES // matrix.dtype.itemsize)
    return (
        shapes.equal(matrix.depth_stride, 1)
        and plan.is_aligned(matrix.address, lanes * matrix.dtype.itemsize)
        and all(shapes.divisible(size, lanes) for size in (length, matrix.line_stride, matrix.stack_stride))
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


class Lines(Protocol):
    def load(self, k: Value, offset: int, count: int) -> list[list[Value]]:
        """For each line, `count` elements from `k + offset` on, as they would be stored."""


class StoredLine:
    def __init__(
        self, matrix: Matrix, member: Value, line: Value, depth: Value, is_aligned: bool, hints: str = ""
    ) -> None:
        self._first, self._dtype = element(matrix, line, 0, layer_of(matrix, member)), matrix.dtype
        self._stride, self._depth, self._hints = None if is_aligned else matrix.depth_stride, depth, hints

    def load(self, k: Value, offset: int, count: int) -> list[list[Value]]:
        run = StridedRun.at(self._first, self._stride, k, offset)
        return [elements(run.load(count, self._depth - k - offset, self._hints), self._dtype)]


class CrossLines:
    """Neighbouring columns whose elements lie side by side. If `is_whole`, no run is cut short by K's end."""

    def __init__(
        self, matrix: Matrix, member: Value, line: Value, depth: Value, lines: int, is_whole: bool, hints: str
    ) -> None:
        self._first, self._matrix = element(matrix, line, 0, layer_of(matrix, member)), matrix
        self._depth, self._lines, self._is_whole, self._hints = depth, lines, is_whole, hints

    def load(self, k: Value, offset: int, count: int) -> list[list[Value]]:
        run, left = StridedRun.at(self._first, self._matrix.depth_stride, k, offset), self._depth - k - offset
        rows = [
            instructions.load_if(
                left > (0 if self._is_whole else at), run.element(at), self._lines, self._hints
            )
            for at in range(count)
        ]
        return [[*column] for column in zip(*(elements([row], self._matrix.dtype) for row in rows))]


class ComputedLine:
    """A run past the end is computed from the last, so that it reads nothing outside a tensor."""

    def __init__(
        self,
        operand: Computed,
        member: Value,
        line: Value,
        depth: Value,
        has_tail: bool,
        known: Values | None = None,
        hints: str = "",
    ) -> None:
        self._evaluator, self._dtype = WarpOperandEvaluator(line.fn, operand, hints), operand.dtype
        self._values, self._has_tail = self._evaluator.line(member, line.unsigned_bits(), known), has_tail
        self._runs = depth.cast(uint32) // self._evaluator.lanes

    def load(self, k: Value, offset: int, count: int) -> list[list[Value]]:
        lanes, loaded = self._evaluator.lanes, []
        first = k.cast(uint32) // lanes
        for at in range(offset // lanes, (offset + count) // lanes):
            run = first + at
            words = self._evaluator.raw_run(self._values, run.min(self._runs - 1) if self._has_tail else run)
            loaded.append((run < self._runs).select(words.bitcast(uint32), 0) if self._has_tail else words)
        return [elements(loaded, self._dtype)]
