"""Describes products of a few rows with a matrix, and what joins them, for both targets.

A plan holds these records with symbolic numbers in them, and a kernel with registers in their places.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fuselet.ir import ops
from fuselet.ir.dtypes import DType
from fuselet.ir.packing import Arrays, Encoding
from fuselet.loops.nest import Nest, Part, Step
from fuselet.loops.scatter import ScatterPart
from fuselet.records import NamedTuple

# So many rows share one tile of sums.
ROWS = 8

# An operand's axes. A line is a row of x or a column of the weights, and a run is some neighbours along K.
BATCH, LINE, RUN = range(3)


class Read(NamedTuple):
    """Each lane's element, counted from an address that is a multiple of `alignment` bytes."""

    offsets: tuple[int, ...]
    alignment: int


@dataclass(frozen=True)
class Expression:
    """Computes `lanes` neighbours along K. The last step is the result.

    The steps are those of a nest, except that a value is a vector, or one number for all lanes:

    | op        | attr               | args                                                           |
    |-----------|--------------------|----------------------------------------------------------------|
    | `index`   | the axis           | none                                                           |
    | `lanes`   | each lane's number | none                                                           |
    | `read`    | `Read`             | an address                                                     |
    | `shuffle` | (counts, picks)    | vectors of so many lanes, which are picked from as one         |
    | `lookup`  | the table's length | a table with an entry in each lane, and indices inside it      |
    | `reduce`  | its kind           | the value to combine over all the runs and lanes of a line     |
    """

    steps: tuple[Step, ...]
    lanes: int

    @property
    def nest(self) -> Nest:
        return Nest("row", (), (), self.steps, (), (), None, 0)

    @property
    def reductions(self) -> list[int]:
        return [number for number, step in enumerate(self.steps) if step.op is ops.REDUCE]


class Computed(NamedTuple):
    """An operand that is computed in registers."""

    expression: Expression
    params: tuple[Any, ...]

    @property
    def dtype(self) -> DType:
        return self.expression.steps[-1].dtype


class Matrix(NamedTuple):
    """An operand in memory, whose strides count elements.

    Each member of the batch takes a matrix of the stack: its own, or else the one that `pick` computes.
    """

    dtype: DType
    address: Any
    line_stride: Any = 0
    depth_stride: Any = 0
    stack_stride: Any = 0
    pick: Computed | None = None

    def transposed(self) -> Matrix:
        return self._replace(line_stride=self.depth_stride, depth_stride=self.line_stride)


class Packed(NamedTuple):
    """Weights in the layout of `ir.packing`, in a model of `dtype`.

    Each array is a `Matrix` whose stack is the tiles, whose lines are a tile's columns, and whose depth is
    the words or the groups.
    """

    dtype: DType
    encoding: Encoding
    arrays: Arrays


Operand = Matrix | Computed


class Product(NamedTuple):
    """For each of the batch, the float32 `sums` of x's rows with w's columns. Their lines are the rows."""

    batch: Any
    rows: Any
    depth: Any
    columns: Any
    x: Operand
    w: Operand | Packed
    sums: Matrix


Levels = list[list[Part | ScatterPart]]


class Stage(NamedTuple):
    """Products that do not depend on each other, between the nests that feed them and that use their sums."""

    before: Levels
    products: list[Product]
    after: Levels
    kept: list[bool]
    """For each product, whether a later stage reads its sums."""
    feeds_next: bool = False
    """Whether the sums serve only as x in the next stage, as a low-rank adapter's hidden values do."""


class Dot(NamedTuple):
    """A sum that an epilogue takes. Its column is `first`, plus `strides` along the column axes."""

    product: Product
    first: Any
    strides: tuple[Any, ...]


@dataclass(frozen=True)
class Epilogue:
    """A map whose axes, outermost first, span a product's batch and rows, and some of its columns."""

    nest: Nest
    batch_axes: tuple[int, ...]
    row_axes: tuple[int, ...]
    column_axes: tuple[int, ...]
    sums: tuple[int, ...]
    """The steps that stand for the dots."""


class Task(NamedTuple):
    """An epilogue with its parameters, and the dots that it takes at each of `columns` indices."""

    epilogue: Epilogue
    params: tuple[Any, ...]
    dots: tuple[Dot, ...]
    columns: Any


class Slots(NamedTuple):
    """What a target computes in registers. The runs are the lengths to try for the weights, in order."""

    weight_runs: tuple[int, ...]
    joins_nests: bool
    """Whether x and the epilogues are computed in registers too, and not by nests on either side."""
