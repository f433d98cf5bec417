"""Reductions along rows. A team of neighbouring threads takes one row, or one piece of a very long one.

Alignment only changes the instructions that move a member's elements, and not which those are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuselet.codegen.builder import Function
from fuselet.codegen.values import Value
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size, ceil_div
from fuselet.schedule.nest import Param
from fuselet.targets.cuda import threads, tiers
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
    streams,
)
from fuselet.targets.cuda.sweeps import Sweep, partial_totals, reduce_piece, reduce_whole, write_partials
from fuselet.targets.cuda.teams import ClusterTeam, ColumnTeam, RowTeam
from fuselet.targets.cuda.threads import BLOCK, WARP

LONGEST_WITH_PARTIALS = 8192
_PARTIAL_PIECES = 256
_SMALL_BLOCK = 128
_AHEAD_BYTES = 2**22
_GRANULE = 32
_PARTIAL_AHEAD = 1
_PIN = True
_CAPS = ((32, 2),)


def partial_piece(rows: Size, shapes: Shapes) -> Size:
    """How many rows one block takes when it also sums them by column: enough pieces to fill the GPU once."""
    return ceil_div(rows, 4 * _PARTIAL_PIECES) * 4


def block_size(layout: Layout) -> BlockSize:
    nest, (tier, team, _) = layout.nest, tiers.share(layout)
    if tier.group < WARP:
        usual = BLOCK if nest.partials else _SMALL_BLOCK
        team = layout.named("threads", ceil_div(team * (usual // team + exceeds(team, usual)), WARP) * WARP)
    words = tier.held * tiers.kept_words(nest) if tier.held else 0
    resident = (
        next((r for most, r in _CAPS if words <= most), 0)
        if tier.held and not nest.partials and tier.most < 1024
        else 0
    )
    return BlockSize(team, tier.most, tier.cluster, resident)


def lay_out(layout: Layout, block_threads: Size) -> Task:
    nest, (tier, team, sure) = layout.nest, tiers.share(layout)
    lanes = min(natural_lanes(nest), tier.longest)
    lanes = lanes if layout.fills_vectors(lanes) else 1
    if tier.held:
        points = tier.held // lanes
    else:
        points = 8 if lanes == 1 else max(16 // lanes, 4 // max(len(loads(nest)), 1))
    rows, length = layout.count(nest.kept), layout.count(nest.reduced)
    teams = layout.named("teams", block_threads // team)
    pieces = ahead = None
    if nest.piece is None:
        blocks = ceil_div(rows, teams) * tier.cluster
        if tier.held and _AHEAD_BYTES and (width := sum(access.dtype.itemsize for access in streams(nest))):
            ahead = layout.param(_AHEAD_BYTES // width // length + 1)
    elif nest.kind == "row":
        assert tier.held and tier.cluster == 1, "a row that carries partials must fit in a block's registers"
        blocks, ahead = ceil_div(rows, layout.size(nest.piece)), layout.param(teams * _PARTIAL_AHEAD)
    else:
        count = layout.named("pieces", ceil_div(length, layout.size(nest.piece)))
        pieces, blocks = layout.divisor(count), ceil_div(rows * count, teams)
    code = layout.code(lanes)
    if _PIN and tier.held:
        weights = (a for a in loads(nest) if not any(a.strides[: len(nest.kept)]) and a.axes)
        code = code._replace(overwritten=(*code.overwritten, *weights))
    spaces = layout.space(nest.kept), layout.space(nest.reduced)
    shape = tier, layout.divisor(team), layout.param(teams), pieces, ahead
    return Task(Rows(code, *spaces, *shape, points, sure // lanes, _GRANULE), layout.params, blocks)


class Rows(NamedTuple):
    """A block has `slots` teams. A row is cut into `pieces`, if at all. A thread has `points` at once."""

    code: Code
    kept: Space
    reduced: Space
    tier: tiers.Tier
    team: Divisor
    slots: Param
    pieces: Divisor | None
    ahead: Param | None
    points: int
    sure: int
    granule: int

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body = Body(fn, self.code, params)
        if self.tier.cluster > 1:
            self._in_cluster(body, block)
            return
        slot, member = body.divmod(threads.thread_index(fn), self.team)
        size, slots = (body.number(param).cast(member.dtype) for param in (self.team.value, self.slots))
        team = RowTeam(size, member, self.tier.group)
        block = block.cast(body.index_type)
        if body.nest.kind == "row" and body.nest.partials:
            self._with_partials(body, team, ColumnTeam(slots, slot, size), block)
            return
        row = block * slots.cast(body.index_type) + slot.cast(body.index_type)
        rows = body.count(self.kept.count)
        if self.pieces is None:
            self._prefetch(body, member, size, row, rows)
            reduce_whole(self._sweep(body, member, size, row, (slot < slots) & (row < rows)), team)
        else:
            row, piece = body.divmod(row, self.pieces)
            reduce_piece(
                self._sweep(body, member, size, row, (slot < slots) & (row < rows), piece), team, piece
            )

    def _sweep(
        self,
        body: Body,
        member: Value,
        size: Value,
        row: Value,
        valid: Value | None,
        piece: Value | None = None,
    ) -> Sweep:
        home = Point(
            body, body.unflatten(row if valid is None else valid.select(row, 0), self.kept), 1, valid
        )
        first, step = (each.cast(body.index_type) * self.code.lanes for each in (member, size))
        stop = body.count(self.reduced.count)
        if piece is not None:
            start, stop = body.piece_bounds(piece, stop)
            first += start
        return Sweep(
            home,
            self.reduced,
            (first, stop, step),
            self.points,
            stay=bool(self.tier.held),
            sure=self.sure,
        )

    def _prefetch(self, body: Body, member: Value, size: Value, row: Value, stop: Value) -> None:
        """Asks for the row that lies `ahead` to be brought into the L2 cache, which takes no register.

        Threads that hold rows are too few, and load too seldom, to keep the memory busy by themselves.
        """
        if self.ahead is None:
            return
        row += body.count(self.ahead)
        with body.fn.when(row < stop):
            home, last = body.unflatten(row, self.kept), body.count(self.reduced.count) - 1
            for access in (access for access in streams(body.nest) if access.strides[-1] == 1):
                run = max(self.granule // access.dtype.itemsize, 1)
                for turn in range(-(-self.tier.held // run)):
                    index = ((member + size * turn).cast(body.index_type) * run).min(last)
                    threads.prefetch(body.address(access, [*home, *body.unflatten(index, self.reduced)]))

    def _in_cluster(self, body: Body, block: Value) -> None:
        blocks = self.tier.cluster
        team = ClusterTeam(body.fn, blocks)
        member, row = block % blocks * team.size + team.member, (block // blocks).cast(body.index_type)
        self._prefetch(body, member, team.size * blocks, row, body.count(self.kept.count))
        reduce_whole(self._sweep(body, member, team.size * blocks, row, None), team)

    def _with_partials(self, body: Body, team: RowTeam, teams: ColumnTeam, piece: Value) -> None:
        """The block's teams take the rows of one piece by turns, and each thread sums its own columns."""
        nest, fn = body.nest, body.fn
        start, stop = body.piece_bounds(piece, body.count(self.kept.count))
        slot, slots = teams.member.cast(body.index_type), teams.size.cast(body.index_type)
        columns = [partial_totals(body, self.code.lanes) for _ in range(self.points)]
        totals = [total for column in columns for total in column]

        def add_to_columns(passes_ended: int) -> None:
            """As early as it can be done, which frees the registers that the values are in."""
            for at, partial in enumerate(nest.partials):
                if nest.steps[partial.value].stage == passes_ended:
                    values = list(sweep.values(partial.value))
                    with sweep.home.if_valid():
                        for column, value in zip(columns, values, strict=True):
                            column[at].include(value)

        with fn.loop(start, stop, slots, carry=[team.turn, *(total.variable for total in totals)]) as first:
            row = first + slot
            self._prefetch(body, team.member, team.size, row, stop)
            sweep = self._sweep(body, team.member, team.size, row, (slot < slots) & (row < stop))
            reduce_whole(sweep, team, add_to_columns)
        teams.combine(totals)
        writer = self._sweep(body, team.member, team.size, start, teams.is_first)
        for point, column in zip(writer.resident or (), columns, strict=True):
            write_partials(point, nest.partials, column, piece)
