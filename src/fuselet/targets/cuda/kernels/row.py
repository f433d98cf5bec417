"""Reductions along rows. A team of neighbouring threads takes one row, or one piece of a very long one.

Alignment only changes the instructions that move a member's elements, and not which those are.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Function, Value
from fuselet.ir import ops
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size, ceil_div
from fuselet.loops.nest import Nest, Param
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.block_reduce import ClusterReduce, ColumnReduce, RowReduce
from fuselet.targets.cuda.emit.layout import (
    BlockSize,
    Code,
    Divisor,
    NestLayout,
    NestTask,
    Space,
    exceeds,
    loads,
    streams,
)
from fuselet.targets.cuda.emit.reduction_loop import (
    ReductionLoop,
    partial_totals,
    reduce_piece,
    reduce_whole,
    write_partials,
)
from fuselet.targets.cuda.emit.scope import Body, Point
from fuselet.targets.cuda.emit.threads import BLOCK, ROOMY_BLOCK, WARP
from fuselet.targets.cuda.kernels import row_config, row_short

LONGEST_WITH_PARTIALS = 8192
_PARTIAL_PIECES = 256

# A barrier holds up fewer teams in a small block. Very short rows would make too many of those to launch.
_SMALL_BLOCK = 128

# A thread that loads at most this much of a row spends too little of its time waiting for the memory to keep
# it busy. It prefetches for a later block, at a distance that any card's L2 cache can hold.
_FEW_BYTES = 64
_AHEAD_BYTES = 3 * 2**20


def partial_piece(rows: Size, shapes: Shapes) -> Size:
    """How many rows one block takes when it also sums them by column: enough pieces to fill the GPU once."""
    return ceil_div(rows, 4 * _PARTIAL_PIECES) * 4


def block_size(layout: NestLayout) -> BlockSize:
    nest, (config, team, _) = layout.nest, row_config.share(layout)
    if config.group < WARP:
        usual = BLOCK if nest.partials or config.group < WARP // 2 else _SMALL_BLOCK
        team = layout.named("threads", ceil_div(team * (usual // team + exceeds(team, usual)), WARP) * WARP)
    if nest.kind == "row" and nest.partials:  # the smallest bound leaves the most registers for column sums
        return BlockSize(team, min(config.most, LONGEST_WITH_PARTIALS // config.held))
    has_room = _loads_little(nest, config) or streams(nest) == loads(nest)  # weights take registers too
    is_roomy = config.group == WARP and config.most == ROOMY_BLOCK
    is_light = is_roomy and has_room and config.held * row_config.kept_words(nest) <= row_config.FEW_WORDS
    return BlockSize(team, config.most, config.cluster, resident=2 if is_light else 0)


def _width(nest: Nest) -> int:
    return sum(access.dtype.itemsize for access in streams(nest))


def _loads_little(nest: Nest, config: row_config.RowConfig) -> bool:
    return 0 < config.held * _width(nest) <= _FEW_BYTES


def _prefetches(nest: Nest, config: row_config.RowConfig) -> bool:
    writes_rows = any(store.access.axes & nest.reduced_axes for store in nest.stores)
    return writes_rows and _loads_little(nest, config)


def lay_out(layout: NestLayout, block_threads: Size) -> NestTask:
    nest, (config, team, sure) = layout.nest, row_config.share(layout)
    lanes = row_config.row_lanes(layout, config.longest)
    if config.held:
        points = config.held // lanes
    else:
        points = 8 if lanes == 1 else max(16 // lanes, 4 // max(len(loads(nest)), 1))
    rows, length = layout.count(nest.kept), layout.count(nest.reduced)
    teams = layout.named("teams", block_threads // team)
    pieces = ahead = None
    if nest.piece is None:
        blocks = ceil_div(rows, teams) * config.cluster
        if _prefetches(nest, config):
            ahead = layout.param(_AHEAD_BYTES // _width(nest) // length + 1)
    elif nest.kind == "row":
        assert config.held and config.cluster == 1, (
            "a row that carries partials must fit in a block's registers"
        )
        blocks = ceil_div(rows, layout.size(nest.piece))
        ahead = layout.param(teams)
    else:
        count = layout.named("pieces", ceil_div(length, layout.size(nest.piece)))
        pieces, blocks = layout.divisor(count), ceil_div(rows * count, teams)
    shape = layout.space(nest.kept), layout.space(nest.reduced), config, layout.divisor(team)
    code = layout.code(lanes)
    stage = row_short.choose(layout, code, config)
    work = Rows(code, *shape, layout.param(teams), pieces, ahead, points, sure // lanes, stage)
    return NestTask(work, layout.params, blocks)


class Rows(NamedTuple):
    """A block has `slots` teams. A row is cut into `pieces`, if at all. A thread has `points` at once.

    The first `sure` of those are always in range. A team prefetches the row that lies `ahead` of its own.
    """

    code: Code
    kept: Space
    reduced: Space
    config: row_config.RowConfig
    team: Divisor
    slots: Param
    pieces: Divisor | None
    ahead: Param | None
    points: int
    sure: int
    stage: row_short.StagedStores | None

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body = Body(fn, self.code, params)
        if self.config.cluster > 1:
            self._in_cluster(body, block)
            return
        thread = threads.thread_index(fn)
        if self.config.group == 1:
            slot, team = thread, RowReduce(thread.like(1), thread.like(0), 1)
        else:
            slot, member = body.divmod(thread, self.team)
            team = RowReduce(body.number(self.team.value).cast(member.dtype), member, self.config.group)
        slots, block = body.number(self.slots).cast(slot.dtype), block.cast(body.index_type)
        if body.nest.kind == "row" and body.nest.partials:
            self._with_partials(body, team, ColumnReduce(slots, slot, team.size), block)
            return
        rows, taken = body.count(self.kept.length), slots.cast(body.index_type)
        row, piece = block * taken + slot.cast(body.index_type), None
        if self.pieces is not None:
            row, piece = body.divmod(row, self.pieces)
        if self.stage:
            ends = block * taken, (block * taken + taken).min(rows)
            body = row_short.StagingBody(
                body, self.stage, *(n * body.count(self.reduced.length) for n in ends)
            )
        self._prefetch(body, team.member, row, rows)
        loop = self._loop(self._base(body, row, (slot < slots) & (row < rows)), team.member, team.size, piece)
        if piece is None:
            reduce_whole(loop, team)
        else:
            reduce_piece(loop, team, piece)
        if isinstance(body, row_short.StagingBody):
            body.write_out()

    def _base(self, body: Body, row: Value, valid: Value) -> Point:
        return Point(body, body.unflatten(valid.select(row, 0), self.kept), 1, valid)

    def _loop(self, base: Point, member: Value, size: Value, piece: Value | None = None) -> ReductionLoop:
        body = base.body
        first, step = (each.cast(body.index_type) * self.code.lanes for each in (member, size))
        stop = body.count(self.reduced.length)
        if piece is not None:
            start, stop = body.piece_bounds(piece, stop)
            first += start
        span = first, stop, step
        return ReductionLoop(
            base, self.reduced, span, self.points, stay=bool(self.config.held), sure=self.sure
        )

    def _prefetch(self, body: Body, member: Value, row: Value, stop: Value) -> None:
        """Asks for the row that lies `ahead` to be brought into the L2 cache, which takes no register."""
        if self.ahead is None:
            return
        row, index = row + body.count(self.ahead), member.cast(body.index_type) * self.config.held
        with body.fn.when((row < stop) & (index < body.count(self.reduced.length))):
            indices = [*body.unflatten(row, self.kept), *body.unflatten(index, self.reduced)]
            for step in body.nest.steps:
                if step.op is ops.LOAD and step.attr in streams(body.nest):
                    threads.prefetch(body.address(step.attr, indices))

    def _in_cluster(self, body: Body, block: Value) -> None:
        blocks, team = self.config.cluster, ClusterReduce(body.fn, sum(map(len, body.nest.passes)))
        member, row = team.rank * team.size + team.member, (block // blocks).cast(body.index_type)
        self._prefetch(body, member, row, body.count(self.kept.length))
        base = Point(body, body.unflatten(row, self.kept), 1)
        reduce_whole(self._loop(base, member, team.size * blocks), team)

    def _with_partials(self, body: Body, team: RowReduce, teams: ColumnReduce, piece: Value) -> None:
        """The block's teams take the rows of one piece by turns, and each thread sums its own columns."""
        nest, fn = body.nest, body.fn
        start, stop = body.piece_bounds(piece, body.count(self.kept.length))
        slot, slots = teams.member.cast(body.index_type), teams.size.cast(body.index_type)
        columns = [partial_totals(body, self.code.lanes) for _ in range(self.points)]
        totals = [total for column in columns for total in column]

        def after_pass(passes_ended: int) -> None:
            """Adds to the columns as early as it can, which frees the registers that the values are in."""
            if passes_ended == 1:  # any sooner, and the row would leave the cache again before its turn
                self._prefetch(body, team.member, row, stop)
            for at, partial in enumerate(nest.partials):
                if nest.steps[partial.value].stage == passes_ended:
                    values = list(loop.values(partial.value))
                    with loop.base.if_valid():
                        for column, value in zip(columns, values, strict=True):
                            column[at].include(value)

        with fn.loop(start, stop, slots, carry=[team.parity, *(total.variable for total in totals)]) as first:
            row = first + slot
            loop = self._loop(self._base(body, row, (slot < slots) & (row < stop)), team.member, team.size)
            reduce_whole(loop, team, after_pass)
        teams.combine(totals)
        writer = self._loop(self._base(body, start, teams.is_first), team.member, team.size)
        for point, column in zip(writer.resident or (), columns, strict=True):
            write_partials(point, nest.partials, column, piece)
