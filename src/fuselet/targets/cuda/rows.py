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
    exceeds,
    loads,
    natural_lanes,
    power_of_two,
)
from fuselet.targets.cuda.sweeps import Sweep, partial_totals, reduce_piece, reduce_whole, write_partials
from fuselet.targets.cuda.teams import ClusterTeam, ColumnTeam, RowTeam
from fuselet.targets.cuda.threads import BLOCK, LARGEST_BLOCK, ROOMY_BLOCK, WARP


class Tier(NamedTuple):
    """Rows up to `longest` stay in registers, `held` elements to a thread, unless that is None.

    A team is made of groups of `group` threads, in `cluster` blocks of at most `most` threads.
    """

    longest: int
    held: int | None
    group: int
    most: int
    cluster: int = 1


_HALF_WARP = WARP // 2
_SHORT = (Tier(4, 4, 1, ROOMY_BLOCK), Tier(8, 8, 1, ROOMY_BLOCK))
_LOOPED = Tier(2**18, None, WARP, LARGEST_BLOCK)
_T = {
    "vector": (Tier(4096, 16, _HALF_WARP, ROOMY_BLOCK), Tier(16384, 32, WARP, ROOMY_BLOCK)),
    "scalar": (Tier(4096, 16, _HALF_WARP, ROOMY_BLOCK), Tier(8192, 16, WARP, ROOMY_BLOCK)),
    "vector90": (Tier(2**17, 32, WARP, ROOMY_BLOCK, 8), Tier(2**18, 32, WARP, LARGEST_BLOCK, 8)),
    "scalar90": (Tier(2**16, 16, WARP, ROOMY_BLOCK, 8), Tier(2**17, 16, WARP, LARGEST_BLOCK, 8)),
    "vector70": (Tier(32768, 32, WARP, LARGEST_BLOCK),),
    "scalar70": (Tier(16384, 16, WARP, LARGEST_BLOCK),),
}
LONGEST = _LOOPED.longest

PIECE = 8192
_PIECES = Tier(PIECE, None, _HALF_WARP, ROOMY_BLOCK)
_ROW_BLOCK = BLOCK

LONGEST_WITH_PARTIALS = 8192
_PARTIAL_PIECES = 256
_EARLY = True
_RELOAD = 2


def partial_piece(rows: Size, shapes: Shapes) -> Size:
    """How many rows one block takes when it also sums them by column: enough pieces to fill the GPU once."""
    return ceil_div(rows, 4 * _PARTIAL_PIECES) * 4


def _tiers(layout: Layout) -> Sequence[Tier]:
    """Single elements take more registers than vectors do, so a thread holds fewer of them."""
    kind = "vector" if layout.fills_vectors(natural_lanes(layout.nest)) else "scalar"
    return (*_SHORT, *_T[kind], *_T[kind + ("90" if "sm_90" in layout.features else "70")])


def _sure(layout: Layout, tier: Tier) -> int:
    """How many elements every thread has, in whichever row of its tier fills its team the least."""
    if tier.held is None:
        return 0
    shortest = max((each.longest for each in _tiers(layout) if each.longest < tier.longest), default=0) + 1
    if tier.held == tier.longest:
        return shortest
    groups = (shortest - 1) // (tier.held * tier.cluster * tier.group)
    return max(tier.held * groups // (groups + 1), min(tier.held // 2, shortest))


def _team(layout: Layout) -> tuple[Size, Tier]:
    """How many threads of a block share a row."""
    if layout.nest.kind == "row_pieces":
        return BLOCK, _PIECES
    length = layout.count(layout.nest.reduced)
    tier = next((tier for tier in _tiers(layout) if layout.shapes.at_least(tier.longest, length)), _LOOPED)
    if tier.held is None:
        return tier.most, tier
    if tier.held == tier.longest:
        return 1, tier
    holders = layout.named("holders", ceil_div(length, tier.held * tier.cluster))
    first = power_of_two(holders, tier.group) if tier.group < WARP else WARP
    return layout.named("team", first + (holders - 1) // tier.group * tier.group), tier


def block_size(layout: Layout) -> BlockSize:
    team, tier = _team(layout)
    if tier.group == WARP:
        return BlockSize(team, tier.most, tier.cluster)
    wanted = team * (_ROW_BLOCK // team + exceeds(team, _ROW_BLOCK))
    return BlockSize(layout.named("threads", ceil_div(wanted, WARP) * WARP), tier.most)


def lay_out(layout: Layout, block_threads: Size) -> Task:
    nest, (team, tier) = layout.nest, _team(layout)
    lanes = min(natural_lanes(nest), tier.longest)
    lanes = lanes if layout.fills_vectors(lanes) else 1
    if tier.held:
        points = tier.held // lanes
    else:
        points = 8 if lanes == 1 else max(16 // lanes, 4 // max(len(loads(nest)), 1))
    rows, teams = layout.count(nest.kept), layout.named("teams", block_threads // team)
    pieces = None
    if nest.piece is None:
        blocks = ceil_div(rows, teams) * tier.cluster
    elif nest.kind == "row":
        assert tier.held and tier.cluster == 1, "a row that carries partials must fit in a block's registers"
        blocks = ceil_div(rows, layout.size(nest.piece))
    else:
        count = layout.named("pieces", ceil_div(layout.count(nest.reduced), layout.size(nest.piece)))
        pieces, blocks = layout.divisor(count), ceil_div(rows * count, teams)
    spaces = layout.space(nest.kept), layout.space(nest.reduced)
    code = layout.code(lanes)
    if nest.kind == "row" and len(nest.partials) >= _RELOAD:
        code = code._replace(
            overwritten=(*code.overwritten, *(a for a in loads(nest) if not any(a.strides[: len(nest.kept)])))
        )
    work = Rows(
        code,
        *spaces,
        tier,
        layout.divisor(team),
        layout.param(teams),
        pieces,
        points,
        _sure(layout, tier) // lanes,
    )
    return Task(work, layout.params, blocks)


class Rows(NamedTuple):
    """A block has `slots` teams. A row is cut into `pieces`, if at all. A thread has `points` at once."""

    code: Code
    kept: Space
    reduced: Space
    tier: Tier
    team: Divisor
    slots: Param
    pieces: Divisor | None
    points: int
    sure: int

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
            stay=self.tier.held is not None,
            sure=self.sure,
        )

    def _in_cluster(self, body: Body, block: Value) -> None:
        blocks = self.tier.cluster
        team = ClusterTeam(body.fn, blocks)
        member, row = block % blocks * team.size + team.member, (block // blocks).cast(body.index_type)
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
                if (nest.steps[partial.value].stage if _EARLY else len(nest.passes)) == passes_ended:
                    values = list(sweep.values(partial.value))
                    with sweep.home.if_valid():
                        for column, value in zip(columns, values, strict=True):
                            column[at].include(value)

        with fn.loop(start, stop, slots, carry=[team.turn, *(total.variable for total in totals)]) as first:
            row = first + slot
            sweep = self._sweep(body, team.member, team.size, row, (slot < slots) & (row < stop))
            reduce_whole(sweep, team, add_to_columns)
        teams.combine(totals)
        writer = self._sweep(body, team.member, team.size, start, teams.is_first)
        for point, column in zip(writer.resident or (), columns, strict=True):
            write_partials(point, nest.partials, column, piece)
