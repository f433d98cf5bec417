"""Describes a product of a few rows with a matrix, and its split along K, for both targets.

A plan holds these records with symbolic numbers in them, and a kernel with registers in their places.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from fuselet.ir import sizes
from fuselet.ir.dtypes import DType, float32
from fuselet.ir.graph import Buffer
from fuselet.ir.sizes import Size
from fuselet.loops.plan import Plan

ROWS = 8


class Matrix(NamedTuple):
    """Strides count elements. A stack has several matrices, `stack_stride` apart."""

    dtype: DType
    address: Any
    row_stride: Any = 0
    column_stride: Any = 0
    stack_stride: Any = 0

    def transposed(self) -> Matrix:
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)


class Adapters(NamedTuple):
    """Row m takes the matrix `ids[m]` of the weights' stack, of which there are `count`, or else zeros."""

    ids: Matrix
    count: Any


class Product(NamedTuple):
    """`out = scale * (x @ w) + bias`, plus `out` itself if `accumulate` is 1.

    x is [rows, depth] and w is [depth, columns]. A bias has the dtype of `out`, and the address 0 if there is
    none. `scales` is a stack of single numbers, by which `scale` is multiplied.

    The depth is summed in `pieces` parts of the length `piece`.
    """

    rows: Any
    depth: Any
    columns: Any
    x: Matrix
    w: Matrix
    out: Matrix
    bias: Matrix
    accumulate: Any = 0
    scale: Any = 1.0
    scales: Matrix | None = None
    adapters: Adapters | None = None
    pieces: Any = 1
    piece: Any = 0

    @property
    def group_height(self) -> int:
        """How many rows share one pass over the weights."""
        return ROWS if self.adapters is None else 1


class LowRank(NamedTuple):
    """Two products in a row. `down.out` and `up.x` are float32, and have no memory yet."""

    down: Product
    up: Product

    def through_memory(self, plan: Plan) -> LowRank:
        hidden = scratch(plan, 1, self.down.rows, self.down.columns)
        return LowRank(self.down._replace(out=hidden), self.up._replace(x=hidden))


def scratch(plan: Plan, count: Size, rows: Size, columns: Size) -> Matrix:
    """A stack of float32 matrices that lasts for as long as launches use it."""
    address = plan.shapes.symbol("scratch", 0)
    plan.allocations[Buffer(float32, (count * rows * columns,), (1,))] = address
    # Written like this, the address is known to be aligned before it is known.
    return Matrix(float32, address.size // 64 * 64, columns, 1, rows * columns)


def in_pieces(plan: Plan, product: Product, piece: Size) -> tuple[Product, Product]:
    """A product that leaves each piece's sums in a stack, and a record whose x is that stack, to add up."""
    pieces = sizes.ceil_div(product.depth, piece)
    partials = scratch(plan, pieces, product.rows, product.columns)
    product = product._replace(pieces=pieces, piece=piece)
    plain = product._replace(out=partials, bias=Matrix(float32, 0), accumulate=0, scale=1.0, scales=None)
    return plain, product._replace(x=partials)


def runs_along_depth(plan: Plan, product: Product) -> bool:
    """Whether each column's weights are contiguous, as in `nn.Linear`. This decides the order of the sums."""
    return plan.shapes.equal(product.w.row_stride, 1)
