"""A scatter as the scheduler hands it to a target: two nests, and the table that they address.

A sum sorts the positions by key, stably, and adds up each run of equal keys in one order: from zero and left
to right in groups of `GROUP`, the last of which also takes the remainder, then the groups' sums in the same
way, until one is left. A row's bits thus depend on its own terms alone: not on the other keys, the threads or
the device. Every other kind combines a row's values in the order of their positions.
"""

from __future__ import annotations

from typing import Any

from fuselet.ir import sizes
from fuselet.ir.dtypes import DType
from fuselet.ir.graph import Buffer
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.nest import Part
from fuselet.loops.plan import Plan
from fuselet.records import NamedTuple

GROUP_BITS = 5
GROUP = 1 << GROUP_BITS

MOST = 2**31 - 2**20
"""The most positions, rows or columns that a scatter may have: a row and a position share a 64-bit entry."""


class ScatterPart(NamedTuple):
    """Combines `values[p, c]` into `table[keys[p], c]` with the op `kind`. Keys outside it are skipped.

    Both nests are maps with no stores, whose last step is their value. Their axes count the positions, in
    row-major order, and `values` has one more for the columns. The table's last dim has the columns, and a
    key counts through its other dims. Unless it `has_columns`, the last dim was added, with size 1.
    Keys can be equal only within a `line` of so many positions.
    Unless it is to `accumulate`, the table starts out undefined, and counts as zeros.
    """

    kind: str
    keys: Part
    values: Part
    table: Buffer
    line: Size
    has_columns: bool
    accumulate: bool
    ordered: bool

    @property
    def length(self) -> Size:
        return sizes.product(map(self.keys.size, self.keys.nest.kept))

    @property
    def rows(self) -> Size:
        return sizes.product(self.table.shape[:-1])

    @property
    def width(self) -> Size:
        return self.table.shape[-1]

    @property
    def is_float_sum(self) -> bool:
        return self.kind == "add" and self.table.dtype.is_float


class RowMatrix(NamedTuple):
    """Rows that are numbered through one or more dims. Its numbers are words: see `codegen.arguments`."""

    dtype: DType
    address: Any
    strides: tuple[Any, ...]
    inner_extents: tuple[Any, ...]
    column_stride: Any
    """None if the target can move a row as whole vectors."""


class ScatterPlanner:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.shapes = plan, plan.shapes

    def scratch(self, dtype: DType, count: Size) -> Size:
        address = self.plan.allocations[Buffer(dtype, (count,), (1,))] = self.shapes.symbol("memory", 0)
        return address.size

    def matrix(self, buffer: Buffer, lanes: int = 1) -> RowMatrix:
        """The last dim has the columns. Rows count as whole vectors if they are aligned for `lanes`."""
        stride = buffer.strides[-1]
        extents, strides = zip(*_merged_dims(self.shapes, buffer) or [(1, 0)])
        whole = buffer.shape[-1] == 1 or self.shapes.equal(stride, 1)
        if whole and lanes > 1:
            whole = self.is_aligned(buffer, min(lanes * buffer.dtype.itemsize, 16)) and all(
                self.shapes.divisible(step, lanes) for step in strides
            )
        return RowMatrix(buffer.dtype, buffer.address, strides, extents[1:], None if whole else stride)

    def is_aligned(self, buffer: Buffer, nbytes: int) -> bool:
        assert buffer.address is not None
        fresh: dict[sizes.Symbol, Size] = dict.fromkeys(self.plan.allocations.values(), 0)
        return self.shapes.divisible(sizes.substitute(buffer.address, fresh), nbytes)

    def bit_length(self, size: Size) -> int:
        bits = self.shapes.hint(size).bit_length()
        self.shapes.at_least(size, 1 << bits)
        self.shapes.at_least(size, (1 << bits) >> 1)
        return bits


def _merged_dims(shapes: Shapes, buffer: Buffer) -> list[tuple[Size, Size]]:
    """The extent and the stride of the dims that number the rows."""
    dims: list[tuple[Size, Size]] = []
    for extent, stride in zip(buffer.shape[:-1], buffer.strides):
        if extent != 1:
            if dims and shapes.equal(dims[-1][1], extent * stride):
                extent = dims.pop()[0] * extent
            dims.append((extent, stride))
    return dims


def digits(key_bits: int, most_bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the number of bits of each pass of a radix sort."""
    passes = max(1, -(-key_bits // most_bits))
    bits = -(-key_bits // passes)
    return [(number * bits, bits) for number in range(passes)]
