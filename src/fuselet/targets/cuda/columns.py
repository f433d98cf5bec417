"""Reductions down columns. Neighbouring threads take neighbouring columns, and a team shares each column.

The column's length alone decides the team's size, and so the order of summation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuselet.codegen.builder import Function
from fuselet.codegen.values import Value
from fuselet.ir.ops import COSTLY
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size, ceil_div
from fuselet.schedule.nest import Param
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.body import Body, Point
from fuselet.targets.cuda.layout import (
    BlockSize,
    Code,
    Divisor,
    Layout,
    Space,
    Task,
    loads,
    natural_lanes,
    power_of_two,
)
from fuselet.targets.cuda.sweeps import Sweep, reduce_piece, reduce_whole
from fuselet.targets.cuda.teams import ColumnTeam
from fuselet.targets.cuda.threads import BLOCK, ROOMY_BLOCK

LONGEST = 1024
_PIECE = 256
_MOST_PIECES = 8192
_ROWS_A_THREAD = 8
_TEAM = 32


def piece(length: Size, shapes: Shapes) -> Size:
    return ceil_div(length, _PIECE * _MOST_PIECES) * _PIECE


def _lanes(layout: Layout) -> int:
    lanes = natural_lanes(layout.nest)
    return lanes if layout.fills_vectors(lanes) and layout.stores_are_aligned(lanes) else 1


def block_size(layout: Layout) -> BlockSize:
    return BlockSize(BLOCK if _lanes(layout) > 1 else ROOMY_BLOCK, ROOMY_BLOCK)


def lay_out(layout: Layout, block_threads: Size) -> Task:
    nest, lanes = layout.nest, _lanes(layout)
    length, count, pieces = layout.count(nest.reduced), 1, None
    team: Size = _TEAM
    if nest.kind == "column_pieces":
        assert nest.piece is not None
        count = layout.named("pieces", ceil_div(length, layout.size(nest.piece)))
        pieces = layout.param(count)
    else:
        # Only the nest that combines very many pieces is longer than LONGEST.
        usual = layout.named("team", power_of_two(ceil_div(length, _ROWS_A_THREAD), _TEAM))
        team = layout.named("team", usual * power_of_two(ceil_div(length, LONGEST), BLOCK // _TEAM))
    slots = layout.named("slots", block_threads // team)
    vectors = layout.named("vectors", layout.count(nest.kept) // lanes)
    light = len(loads(nest)) <= 2 and not any(step.op in COSTLY for step in nest.steps)
    points = (4 if light else 2) * (2 if lanes == 1 else 1)
    spaces = layout.space(nest.kept), layout.space(nest.reduced)
    shape = layout.param(team), layout.divisor(slots), layout.divisor(vectors)
    work = Columns(layout.code(lanes), *spaces, *shape, pieces, points)
    return Task(work, layout.params, ceil_div(vectors * count, slots))


class Columns(NamedTuple):
    """A block has `slots` teams side by side. There are `vectors` columns of vectors, each in `pieces`."""

    code: Code
    kept: Space
    reduced: Space
    team: Param
    slots: Divisor
    vectors: Divisor
    pieces: Param | None
    points: int

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body = Body(fn, self.code, params)
        member, slot = body.divmod(threads.thread_index(fn), self.slots)
        size, slots = (body.number(param).cast(member.dtype) for param in (self.team, self.slots.value))
        team = ColumnTeam(size, member, slots)
        vector = block.cast(body.index_type) * slots.cast(body.index_type) + slot.cast(body.index_type)
        first, stop = member.cast(body.index_type), body.count(self.reduced.count)
        if self.pieces is None:
            valid = (member < size) & (vector < body.count(self.vectors.value))
            reduce_whole(self._sweep(body, valid.select(vector, 0), valid, first, stop), team)
        else:
            piece, vector = body.divmod(vector, self.vectors)
            valid = (member < size) & (piece < body.count(self.pieces))
            start, stop = body.piece_bounds(piece, stop)
            reduce_piece(self._sweep(body, vector, valid, start + first, stop), team, piece)

    def _sweep(self, body: Body, vector: Value, valid: Value, first: Value, stop: Value) -> Sweep:
        lanes = self.code.lanes
        home = Point(body, body.unflatten(vector * lanes, self.kept), lanes, valid)
        return Sweep(home, self.reduced, (first, stop, body.count(self.team)), self.points)
