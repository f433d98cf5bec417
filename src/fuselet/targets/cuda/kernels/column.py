"""Reductions down columns. Neighbouring threads take neighbouring columns, and a team shares each column.

The column's length alone decides the team's size, and so the order of summation.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Function, Value
from fuselet.ir import ops
from fuselet.ir.dtypes import float64
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size, ceil_div
from fuselet.loops.nest import Access, Nest, Param
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.block_reduce import ColumnReduce
from fuselet.targets.cuda.emit.layout import (
    BlockSize,
    Code,
    Divisor,
    NestLayout,
    NestTask,
    Space,
    loads,
    natural_lanes,
    power_of_two,
    streams,
)
from fuselet.targets.cuda.emit.reduction_loop import (
    ReductionLoop,
    Runs,
    count_passes,
    reduce_piece,
    reduce_whole,
)
from fuselet.targets.cuda.emit.scope import Body, Point
from fuselet.targets.cuda.emit.threads import BLOCK, ROOMY_BLOCK, WARP
from fuselet.targets.cuda.kernels.row_config import FEW_WORDS, kept_words

LONGEST = 1024
_PIECE = 256
_MOST_PIECES = 8192

# A team costs barriers, so each member gets enough rows to pay for them.
_ROWS_A_THREAD = 16
_TEAM = LONGEST // _ROWS_A_THREAD
_PIECE_TEAM = 16

# A member takes this many rows at a stretch, which make a vector where the results lie down the columns.
_RUN = 4

# So many threads side by side read whole sectors, and leave a warp enough members to write whole ones too.
_LEAST_ACROSS = 8

# The registers for a thread's totals of a piece. With more, too few threads would share the work.
_TOTAL_WORDS = 8

# More copies of a math function only take longer to compile.
_COSTLY_LANES = 4


class _Share(NamedTuple):
    """A thread takes `lanes` columns. Unless `held` is 0, it keeps that many rows of them in registers."""

    team: Size
    lanes: int
    held: int
    transposed: tuple[Access, ...]
    """The results that are written in runs down the columns."""


def piece(length: Size, shapes: Shapes) -> Size:
    return ceil_div(length, _PIECE * _MOST_PIECES) * _PIECE


def _share(layout: NestLayout) -> _Share:
    nest, length = layout.nest, layout.count(layout.nest.reduced)
    team: Size = _PIECE_TEAM
    lanes, held, transposed = natural_lanes(nest), 0, _transposed(layout)
    if nest.kind == "column":
        # Only the nest that combines very many pieces is longer than LONGEST.
        usual = layout.named("team", power_of_two(ceil_div(length, _ROWS_A_THREAD), _TEAM))
        team = layout.named("team", usual * power_of_two(ceil_div(length, LONGEST), BLOCK // _TEAM))
        held = _held(layout, team)
        most = (
            FEW_WORDS // (held * kept_words(nest)) if held else _COSTLY_LANES if _is_costly(nest) else lanes
        )
    else:
        most = _TOTAL_WORDS // sum(-(-partial.access.dtype.itemsize // 4) for partial in nest.partials)
    while lanes > max(most, 2):
        lanes //= 2
    if nest.kind == "column" and _adds_partials(nest):
        return _Share(team, 1, held, transposed)
    others = (store.access for store in nest.stores if store.access not in transposed)
    fits = layout.fills_vectors(lanes) and all(layout.is_aligned(access, lanes) for access in others)
    return _Share(team, lanes if fits and not _is_column_major(layout) else 1, held, transposed)


def _adds_partials(nest: Nest) -> bool:
    """Those are few, so the time is one thread's: it is shortest with one column's float64 arithmetic."""
    along = [step for step in nest.steps if step.axes & nest.reduced_axes]
    is_plain = all(step.op is ops.LOAD or (step.op is ops.CAST and step.dtype is float64) for step in along)
    return is_plain and any(step.dtype is float64 for step in along)


def _held(layout: NestLayout, team: Size) -> int:
    """Registers spare later passes the memory. That is worth the longer code if caches would not."""
    nest, shapes = layout.nest, layout.shapes
    if count_passes(nest) < 2 or not 0 < kept_words(nest) <= 2 or not layout.is_large():
        return 0
    sizes = range(_RUN, _ROWS_A_THREAD + 1, _RUN)
    return next((held for held in sizes if shapes.at_least(held * team, layout.count(nest.reduced))), 0)


def _transposed(layout: NestLayout) -> tuple[Access, ...]:
    nest = layout.nest
    down = [store.access for store in nest.stores_of(along_reduced=True) if store.access.strides[-1] == 1]
    if nest.kind != "column" or not down or not layout.shapes.divisible(layout.size(nest.reduced[-1]), _RUN):
        return ()
    return tuple(access for access in down if layout.is_aligned(access, _RUN, axis=-1))


def _is_column_major(layout: NestLayout) -> bool:
    """Whether a column's elements are nearer to each other than columns are, as in rows of a stepped view."""
    axis, large = layout.nest.lane_axis, streams(layout.nest)
    if not large or any(access.strides[axis] == 1 for access in large):
        return False
    return layout.shapes.less(layout.size(large[0].strides[-1]), layout.size(large[0].strides[axis]))


def _is_costly(nest: Nest) -> bool:
    """What is worked out once for each column does not count."""
    return any(step.op.is_costly and step.axes & nest.reduced_axes for step in nest.steps)


def block_size(layout: NestLayout) -> BlockSize:
    nest, (team, lanes, held, transposed) = layout.nest, _share(layout)
    if nest.kind == "column_pieces":
        is_light = len(nest.partials) <= 2 and len(streams(nest)) <= 2
        return BlockSize(BLOCK, ROOMY_BLOCK, resident=2 if is_light else 0)
    least = WARP if transposed else BLOCK if lanes > 1 else ROOMY_BLOCK
    count = least * power_of_two(ceil_div(team * _LEAST_ACROSS, least), ROOMY_BLOCK // least)
    is_light = 0 < held * lanes * kept_words(nest) <= FEW_WORDS
    return BlockSize(layout.named("threads", count), ROOMY_BLOCK, resident=2 if is_light else 0)


def _points(nest: Nest, lanes: int) -> int:
    """How many rows a thread that does not hold them all has in flight."""
    varying = [access for access in loads(nest) if access.axes & nest.reduced_axes]
    if len(varying) <= 2 and not _is_costly(nest):
        return 8 if len(varying) * min(lanes, 2) <= 2 else 4
    return 4 if lanes == 1 or nest.kind == "column" else 2


def lay_out(layout: NestLayout, block_threads: Size) -> NestTask:
    nest, (team, lanes, held, transposed) = layout.nest, _share(layout)
    count: Size = 1
    if nest.kind == "column_pieces":
        assert nest.piece is not None
        count = layout.named("pieces", ceil_div(layout.count(nest.reduced), layout.size(nest.piece)))
    vectors = layout.named("vectors", layout.count(nest.kept) // lanes)
    tiles = layout.named("tiles", ceil_div(vectors, block_threads // team))
    across = layout.named("across", ceil_div(vectors, tiles))
    layers = layout.named("layers", block_threads // (team * across))
    shape = layout.space(nest.kept), layout.space(nest.reduced), layout.divisor(across), layout.divisor(team)
    cuts = layout.divisor(tiles), layout.param(layers), layout.param(count)
    work = Columns(
        layout.code(lanes),
        *shape,
        *cuts,
        held or _points(nest, lanes),
        bool(held),
        transposed,
        _is_column_major(layout),
    )
    return NestTask(work, layout.params, tiles * ceil_div(count, layers))


class Columns(NamedTuple):
    """The columns are cut into `tiles` that are `across` vectors wide, and each column into `pieces`.

    A block takes one tile. If that is narrow, it takes `layers` pieces of it, so that reads stay together.
    A thread has `points` rows at once. If they `stay`, they are its whole share. Where a column
    `is_column_major` in memory, neighbouring threads are of one team.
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
    stay: bool
    transposed: tuple[Access, ...]
    is_column_major: bool

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body, lanes = Body(fn, self.code, params), self.code.lanes
        if self.is_column_major:
            line, member = body.divmod(threads.thread_index(fn), self.team)
            layer, slot = body.divmod(line, self.across)
        else:
            line, slot = body.divmod(threads.thread_index(fn), self.across)
            layer, member = body.divmod(line, self.team)
        stack, tile = body.divmod(block.cast(body.index_type), self.tiles)
        size, across = (body.number(each.value).cast(member.dtype) for each in (self.team, self.across))
        # The threads that are left over come after the last layer.
        is_used = layer.cast(body.index_type) < body.count(self.layers)
        team = ColumnReduce(
            size, is_used.select(member, size), size.like(1) if self.is_column_major else across
        )
        column = (tile * body.count(self.across.value) + slot.cast(body.index_type)) * lanes
        piece = stack * body.count(self.layers) + layer.cast(body.index_type)
        valid = is_used & (column < body.count(self.kept.length)) & (piece < body.count(self.pieces))
        base = Point(body, body.unflatten(valid.select(column, 0), self.kept), lanes, valid)
        first, step = member.cast(body.index_type), size.cast(body.index_type)
        stop = body.count(self.reduced.length)
        if body.nest.kind == "column":
            span = first * _RUN, stop if self.stay else valid.select(stop, 0), step * _RUN
            sure, runs = (self.points - _RUN) * self.stay, Runs(_RUN, self.transposed)
            reduce_whole(
                ReductionLoop(base, self.reduced, span, self.points, runs, stay=self.stay, sure=sure), team
            )
        else:
            start, stop = body.piece_bounds(valid.select(piece, 0), valid.select(stop, 0))
            reduce_piece(
                ReductionLoop(base, self.reduced, (start + first, stop, step), self.points), team, piece
            )
