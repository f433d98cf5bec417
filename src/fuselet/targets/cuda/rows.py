"""Reductions along rows. A team of neighbouring threads takes one row, or one piece of a very long one.

The row's length and dtypes alone decide the team's size and which elements each member takes, so they alone
decide the order of summation. Alignment only changes the instructions that move those elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuselet.codegen.builder import Function
from fuselet.codegen.values import Value
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size, ceil_div
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.body import Body, Point
from fuselet.targets.cuda.layout import (
    BlockSize,
    Code,
    Divisor,
    Layout,
    Space,
    Task,
    exceeds,
    loads,
    natural_lanes,
    power_of_two,
)
from fuselet.targets.cuda.sweeps import (
    Sweep,
    partial_totals,
    reduce_piece,
    reduce_whole,
    row_loads,
    write_partials,
)
from fuselet.targets.cuda.teams import ColumnTeam, RowTeam
from fuselet.targets.cuda.threads import BLOCK, LARGEST_BLOCK, ROOMY_BLOCK, WARP

# The longest rows that stay in registers, with the elements that each thread holds and the largest team.
_RESIDENT = ((4, 4, ROOMY_BLOCK), (8192, 16, ROOMY_BLOCK), (32768, 32, LARGEST_BLOCK))

LONGEST = 2**17
PIECE = 8192
LONGEST_WITH_PARTIALS = 8192
_PARTIAL_PIECES = 256
_PREFETCH = True


def partial_piece(rows: Size, shapes: Shapes) -> Size:
    """How many rows one block takes when it also sums them by column: enough pieces to fill the GPU once."""
    return ceil_div(rows, 4 * _PARTIAL_PIECES) * 4


def _team(layout: Layout) -> tuple[Size, int | None, int]:
    """The team's size, the elements that a thread holds if the row is resident, and the largest block."""
    if layout.nest.kind == "row_pieces":
        return BLOCK, None, ROOMY_BLOCK
    length = layout.count(layout.nest.reduced)
    for longest, held, most in _RESIDENT:
        if layout.shapes.at_least(longest, length):
            holders = layout.named("holders", ceil_div(length, held))
            return (
                layout.named("team", power_of_two(holders, WARP) + (holders - 1) // WARP * WARP),
                held,
                most,
            )
    return LARGEST_BLOCK, None, LARGEST_BLOCK


def block_size(layout: Layout) -> BlockSize:
    team, _, most = _team(layout)
    return BlockSize(layout.named("threads", team * (BLOCK // team + exceeds(team, BLOCK))), most)


def lay_out(layout: Layout, block_threads: Size) -> Task:
    nest, (team, held, _) = layout.nest, _team(layout)
    lanes = min(natural_lanes(nest), held or PIECE)
    lanes = lanes if layout.fills_vectors(lanes) else 1
    points = held // lanes if held else 8 if lanes == 1 else max(16 // lanes, 4 // len(loads(nest) or [0]))
    rows, teams = layout.count(nest.kept), layout.named("teams", block_threads // team)
    pieces = None
    if nest.piece is None:
        blocks = ceil_div(rows, teams)
    elif nest.kind == "row":
        assert held, "a row that carries partials must fit in registers"
        blocks = ceil_div(rows, layout.size(nest.piece))
    else:
        count = layout.named("pieces", ceil_div(layout.count(nest.reduced), layout.size(nest.piece)))
        pieces, blocks = layout.divisor(count), ceil_div(rows * count, teams)
    spaces = layout.space(nest.kept), layout.space(nest.reduced)
    work = Rows(layout.code(lanes), *spaces, layout.divisor(team), pieces, points, held is not None)
    return Task(work, layout.params, blocks)


class Rows(NamedTuple):
    """A row is cut into `pieces`, if at all. A thread has `points` at once: all of its own if they `stay`."""

    code: Code
    kept: Space
    reduced: Space
    team: Divisor
    pieces: Divisor | None
    points: int
    stay: bool

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body = Body(fn, self.code, params)
        slot, member = body.divmod(threads.thread_index(fn), self.team)
        slots, _ = body.divmod(threads.block_size(fn), self.team)
        team = RowTeam(body.number(self.team.value).cast(member.dtype), member)
        block = block.cast(body.index_type)
        if body.nest.kind == "row" and body.nest.partials:
            self._with_partials(body, team, ColumnTeam(slots, slot, team.size), block)
            return
        row = block * slots.cast(body.index_type) + slot.cast(body.index_type)
        rows = body.count(self.kept.count)
        if self.pieces is None:
            reduce_whole(self._sweep(body, team, row, (slot < slots) & (row < rows)), team)
        else:
            row, piece = body.divmod(row, self.pieces)
            reduce_piece(self._sweep(body, team, row, (slot < slots) & (row < rows), piece), team, piece)

    def _sweep(
        self, body: Body, team: RowTeam, row: Value, valid: Value, piece: Value | None = None
    ) -> Sweep:
        home = Point(body, body.unflatten(valid.select(row, 0), self.kept), 1, valid)
        first, step = (each.cast(body.index_type) * self.code.lanes for each in (team.member, team.size))
        stop = body.count(self.reduced.count)
        if piece is not None:
            start, stop = body.piece_bounds(piece, stop)
            first += start
        return Sweep(home, self.reduced, (first, stop, step), self.points, stay=self.stay)

    def _with_partials(self, body: Body, team: RowTeam, teams: ColumnTeam, piece: Value) -> None:
        """The block's teams take the rows of one piece by turns, and each thread sums its own columns."""
        nest, fn = body.nest, body.fn
        start, stop = body.piece_bounds(piece, body.count(self.kept.count))
        slot, slots = teams.member.cast(body.index_type), teams.size.cast(body.index_type)
        columns = [partial_totals(body, self.code.lanes) for _ in range(self.points)]
        totals = [total for column in columns for total in column]
        with fn.loop(start, stop, slots, carry=[team.turn, *(total.variable for total in totals)]) as first:
            row = first + slot
            if _PREFETCH:
                self._prefetch(self._sweep(body, team, row + slots, row + slots < stop))
            sweep = self._sweep(body, team, row, (slot < slots) & (row < stop))
            reduce_whole(sweep, team, also=[partial.value for partial in nest.partials])
            for point, column in zip(sweep.resident or (), columns, strict=True):
                for partial, total in zip(nest.partials, column, strict=True):
                    total.include(point.values[partial.value].splat(point.lanes), sweep.home.valid)
        teams.combine(totals)
        for point, column in zip(
            self._sweep(body, team, start, slot.eq(0)).resident or (), columns, strict=True
        ):
            write_partials(point, nest.partials, column, piece)

    def _prefetch(self, sweep: Sweep) -> None:
        """A block with so many registers has few neighbours to hide its waits, so it asks for rows early."""
        nest = sweep.body.nest
        with sweep.home.if_valid():
            for point in sweep.resident or ():
                for number in row_loads(nest):
                    point.prefetch(nest.steps[number].attr)
