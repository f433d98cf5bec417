"""Attention for a few query rows, as the scheduler hands it to a target.

The keys are cut into pieces at fixed places. A *unit* of work takes one piece of one key head for a tile of
the query rows that share that head. It gives each row a maximum, a sum of weights and a weighted sum of
values, and those *partials* are then merged in a fixed order. An empty piece changes no bit, so a
row's result depends neither on the batch nor on the capacity of the cache.
"""

from __future__ import annotations

from typing import Any

from fuselet.ir import sizes
from fuselet.ir.dtypes import DType, float32
from fuselet.ir.graph import Buffer
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.plan import Plan
from fuselet.records import NamedTuple

Word = Any
"""A `Size` in a plan, and an int64 `Value` in a kernel."""

PIECE = 256
MOST_ROWS, WIDEST_HEAD = 8, 256
TILES = (1, 2, 4)


def fits_counters(shapes: Shapes, rows: Size, keys: Size) -> bool:
    """Kernels number their units and blocks in 32 bits. `rows` counts those of all heads."""
    return shapes.less(rows * (keys // PIECE + WIDEST_HEAD), 1 << 31)


class Heads(NamedTuple):
    """A tensor of (batch, head, line, element), whose elements are neighbours. Strides count elements."""

    dtype: DType
    address: Word
    batch_stride: Word
    head_stride: Word
    line_stride: Word


class Attention(NamedTuple):
    """`group` query heads share each of `key_heads`. The last three are set by `divided`."""

    q: Heads
    k: Heads
    v: Heads
    mask: Heads | None
    sinks: Heads | None
    out: Heads
    batch: Word
    key_heads: Word
    group: Word
    rows: Word
    keys: Word
    scale: Word
    numbers: tuple[Word, ...]
    """Those of the `Constant`s."""
    tiles: Word = 1
    pieces: Word = 1
    partials: Word | None = None
    """Float32 (batch, head, row, piece): the weighted sum, then the maximum and the sum of weights."""


class Constant(NamedTuple):
    """One of `Attention.numbers`, converted through `dtypes`."""

    number: int
    dtypes: tuple[DType, ...]


class ScoreStep(NamedTuple):
    """An elementwise op, a "cast", or the "mask"."""

    op: str
    source: DType
    dtype: DType
    operand: Constant | None = None
    score_is_first: bool = True


class Scoring(NamedTuple):
    """How written-out attention makes a logit of a dot product. There, a row with no key gives NaN.

    Where a bool mask is not `mask_keeps`, the logit is `fill`. A *sink* is one more logit, with no value.
    """

    steps: tuple[ScoreStep, ...]
    mask_keeps: bool
    fill: Constant | None
    has_sinks: bool


class Form(NamedTuple):
    """What its code depends on."""

    depth: int
    value_depth: int
    is_causal: bool
    scoring: Scoring | None
    tile: int = 1

    @property
    def partial(self) -> int:
        return self.value_depth + 2


def divided(
    plan: Plan, a: Attention, form: Form, tiles: tuple[int, ...], pieces: Size, *, is_merged: bool
) -> tuple[Attention, Form]:
    """Into units, with the least of `tiles` that serves. Partials that a second kernel merges get memory."""
    rows = a.group * a.rows
    tile = next((n for n in tiles[:-1] if plan.shapes.at_least(n, rows)), tiles[-1])
    a = a._replace(tiles=sizes.ceil_div(rows, tile), pieces=pieces)
    if not is_merged:
        count = a.batch * a.key_heads * rows * pieces * form.partial
        a = a._replace(partials=plan.placed(Buffer(float32, (count,), (1,))).address)
    return a, form._replace(tile=tile)
