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
    streams,
)
from fuselet.targets.cuda.sweeps import Sweep, reduce_piece, reduce_whole, stores_of
from fuselet.targets.cuda.teams import ColumnTeam
from fuselet.targets.cuda.threads import BLOCK, ROOMY_BLOCK

LONGEST = 1024
_PIECE = 256
_MOST_PIECES = 8192

# A team costs barriers, so each member gets enough rows to pay for them.
_ROWS_A_THREAD = 16
_TEAM = 32
_PIECE_TEAM = 8


def piece(length: Size, shapes: Shapes) -> Size:
    return ceil_div(length, _PIECE * _MOST_PIECES) * _PIECE


def _lanes(layout: Layout) -> int:
    lanes = natural_lanes(layout.nest)
    return lanes if layout.fills_vectors(lanes) and layout.stores_are_aligned(lanes) else 1


def _turned(layout: Layout) -> Code | None:
    """Where the results are consecutive down the columns, a thread writes vectors that lie that way."""
    rows, stores = layout.as_rows(), stores_of(layout.nest, along_reduced=True)
    if layout.nest.kind != "column" or not stores or any(store.access.strides[-1] != 1 for store in stores):
        return None
    lanes = natural_lanes(rows.nest)
    fits = rows.fills_vectors(lanes) and all(rows.is_aligned(store.access, lanes) for store in stores)
    return rows.code(lanes) if fits else None


def block_size(layout: Layout) -> BlockSize:
    nest = layout.nest
    is_narrow = nest.kind == "column" and _lanes(layout) == 1
    is_light = nest.kind == "column_pieces" and len(nest.partials) <= 2 and len(streams(nest)) <= 2
    return BlockSize(ROOMY_BLOCK if is_narrow else BLOCK, ROOMY_BLOCK, resident=2 if is_light else 0)


def lay_out(layout: Layout, block_threads: Size) -> Task:
    nest, lanes = layout.nest, _lanes(layout)
    length = layout.count(nest.reduced)
    count: Size = 1
    team: Size = _PIECE_TEAM
    if nest.kind == "column_pieces":
        assert nest.piece is not None
        count = layout.named("pieces", ceil_div(length, layout.size(nest.piece)))
    else:
        # Only the nest that combines very many pieces is longer than LONGEST.
        usual = layout.named("team", power_of_two(ceil_div(length, _ROWS_A_THREAD), _TEAM))
        team = layout.named("team", usual * power_of_two(ceil_div(length, LONGEST), BLOCK // _TEAM))
    vectors = layout.named("vectors", layout.count(nest.kept) // lanes)
    tiles = layout.named("tiles", ceil_div(vectors, block_threads // team))
    across = layout.named("across", ceil_div(vectors, tiles))
    layers = layout.named("layers", block_threads // (team * across))
    light = len(loads(nest)) <= 2 and not any(step.op in COSTLY for step in nest.steps)
    points = (4 if light else 2) * (2 if lanes == 1 else 1)
    shape = layout.space(nest.kept), layout.space(nest.reduced), layout.divisor(across), layout.divisor(team)
    work = Columns(
        layout.code(lanes),
        *shape,
        layout.divisor(tiles),
        layout.param(layers),
        layout.param(count),
        points,
        _turned(layout) if lanes == 1 else None,
    )
    return Task(work, layout.params, tiles * ceil_div(count, layers))


class Columns(NamedTuple):
    """The columns are cut into `tiles` that are `across` vectors wide, and each column into `pieces`.

    A block takes one tile. If that is narrow, it takes `layers` pieces of it, so that reads stay together.
    """

    code: Code
    kept: Space
    reduced: Space
    across: Divisor
    team: Divisor
    tiles: Divisor
    layers: Param
    pieces: Param
    points: int
    turned: Code | None

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body, lanes = Body(fn, self.code, params), self.code.lanes
        line, slot = body.divmod(threads.thread_index(fn), self.across)
        layer, member = body.divmod(line, self.team)
        stack, tile = body.divmod(block.cast(body.index_type), self.tiles)
        size, across = (body.number(each.value).cast(member.dtype) for each in (self.team, self.across))
        # The threads that are left over come after the last layer.
        is_used = layer.cast(body.index_type) < body.count(self.layers)
        team = ColumnTeam(size, is_used.select(member, line), across)
        column = (tile * body.count(self.across.value) + slot.cast(body.index_type)) * lanes
        piece = stack * body.count(self.layers) + layer.cast(body.index_type)
        valid = is_used & (column < body.count(self.kept.length)) & (piece < body.count(self.pieces))
        home = Point(body, body.unflatten(valid.select(column, 0), self.kept), lanes, valid)
        first, stop, step = (
            member.cast(body.index_type),
            body.count(self.reduced.length),
            size.cast(body.index_type),
        )
        if body.nest.kind == "column":
            stop, writer = valid.select(stop, 0), None
            if self.turned is not None:
                place, run = Point(Body(fn, self.turned, params), home.indices, 1, valid), self.turned.lanes
                place.values = home.values
                writer = Sweep(place, self.reduced, (first * run, stop, step * run), 1)
            reduce_whole(Sweep(home, self.reduced, (first, stop, step), self.points), team, writer=writer)
        else:
            start, stop = body.piece_bounds(valid.select(piece, 0), valid.select(stop, 0))
            reduce_piece(
                Sweep(home, self.reduced, (start + first, stop, step), self.points),
                team,
                piece,
            )
