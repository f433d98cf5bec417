"""Describes an embedding's lookup and its gradient, for both targets.

The gradient sorts the positions of the ids by row, stably, and adds up each run of equal rows in one order:
from zero and left to right in groups of `GROUP`, the last of which also takes the remainder, then the groups'
sums in the same way, until one is left. A row's bits thus depend on its own terms alone: not on the other
ids, the shard, the threads or the device.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from fuselet.ir import sizes
from fuselet.ir.dtypes import DType
from fuselet.ir.graph import Buffer
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size, Symbol
from fuselet.loops.plan import Plan

GROUP_BITS = 5
GROUP = 1 << GROUP_BITS

MOST = 2**31 - 2**20
"""The most ids, rows or columns that a gradient may have: a row and a position share one 64-bit entry."""


class Lookup(NamedTuple):
    """`out[p] = table[ids[p] - start]`, or zeros for an id outside the table.

    With a `vocabulary`, an id outside [0, vocabulary) is an error, which the CPU counts at `faults`.
    """

    ids: Buffer
    table: Buffer
    out: Buffer
    start: Size
    vocabulary: Size | None
    faults: int


class Gradient(NamedTuple):
    """`table[ids[p] - start] += grad[p]`, but for the id `skipped` and those outside the table."""

    ids: Buffer
    grad: Buffer
    table: Buffer
    start: Size
    skipped: Size
    accumulate: bool
    deterministic: bool


class RowMatrix(NamedTuple):
    """Rows that are numbered through one or more dims. Its numbers are words: see `codegen.arguments`."""

    dtype: DType
    address: Any
    strides: tuple[Any, ...]
    inner_extents: tuple[Any, ...]
    column_stride: Any
    """None if the target can move a row as whole vectors."""


class Ids(NamedTuple):
    values: RowMatrix
    length: Any
    start: Any
    rows: Any
    skipped: Any


class Planner:
    def __init__(self, hints: dict[Symbol, int]) -> None:
        self.shapes = Shapes(hints)
        self.plan = Plan(self.shapes)

    def address(self, buffer: Buffer) -> Size:
        if buffer.address is not None:
            return buffer.address
        if buffer not in self.plan.allocations:
            self.plan.allocations[buffer] = self.shapes.symbol("address", 0)
        return self.plan.allocations[buffer].size

    def scratch(self, dtype: DType, count: Size) -> Size:
        return self.address(Buffer(dtype, (count,), (1,)))

    def ids(self, op: Lookup | Gradient) -> Ids:
        values = self._rows(op.ids, op.ids.shape, None)
        skipped = op.skipped if isinstance(op, Gradient) else -1
        return Ids(values, sizes.product(op.ids.shape), op.start, op.table.shape[0], skipped)

    def matrix(self, buffer: Buffer, lanes: int = 1) -> RowMatrix:
        """The last dim has the columns. Rows count as whole vectors if they are aligned for `lanes`."""
        stride = buffer.strides[-1]
        matrix = self._rows(buffer, buffer.shape[:-1], stride)
        whole = buffer.shape[-1] == 1 or self.shapes.equal(stride, 1)
        if whole and lanes > 1:
            whole = self.is_aligned(buffer, min(lanes * buffer.dtype.itemsize, 16)) and all(
                self.shapes.divisible(step, lanes) for step in matrix.strides
            )
        return matrix._replace(column_stride=None) if whole else matrix

    def is_aligned(self, buffer: Buffer, nbytes: int) -> bool:
        return buffer.address is None or self.shapes.divisible(buffer.address, nbytes)

    def bit_length(self, size: Size) -> int:
        bits = self.shapes.hint(size).bit_length()
        self.shapes.at_least(size, 1 << bits)
        self.shapes.at_least(size, (1 << bits) >> 1)
        return bits

    def _rows(self, buffer: Buffer, shape: tuple[Size, ...], column_stride: Size | None) -> RowMatrix:
        dims: list[tuple[Size, Size]] = []
        for extent, stride in zip(shape, buffer.strides):
            if extent == 1 or 0 in shape:
                continue
            if dims and self.shapes.equal(dims[-1][1], extent * stride):
                extent = dims.pop()[0] * extent
            dims.append((extent, stride))
        extents, strides = zip(*dims or [(1, 0)])
        return RowMatrix(buffer.dtype, self.address(buffer), strides, extents[1:], column_stride)


def digits(key_bits: int, most_bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the number of bits of each pass of a radix sort."""
    passes = max(1, -(-key_bits // most_bits))
    bits = -(-key_bits // passes)
    return [(number * bits, bits) for number in range(passes)]
