"""Column reductions, along strided memory: divides the columns into tiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuselet.codegen.builder import Value
from fuselet.ir.dtypes import int64
from fuselet.loops.nest import Nest
from fuselet.targets.cpu.emit.iteration import Span, divide, piece_count, piece_span, runs, whole
from fuselet.targets.cpu.emit.reduction_loop import passes_of, scratches
from fuselet.targets.cpu.emit.scope import Scope
from fuselet.targets.cpu.emit.strips import Strips
from fuselet.targets.cpu.emit.vectors import Lanes
from fuselet.targets.cpu.kernels.column_tile import ColumnTile

# Wide tiles read long stretches of each row. With several passes the whole tile should stay in cache.
_TILE = 4096
TILE_READ_AGAIN = 256
_MOST_COLUMN_VALUES = 1 << 15  # on the stack


def _tile_width(nest: Nest) -> int:
    per_column = sum(not step.axes & nest.reduced_axes and step.axes != 0 for step in nest.steps)
    fitting = _MOST_COLUMN_VALUES // (per_column + len(nest.partials)) // 32 * 32
    return min(max(fitting, 32), _TILE if len(list(passes_of(nest))) == 1 else TILE_READ_AGAIN)


def emit_column_pieces(scope: Scope, span: Span, strips: Strips | None) -> None:
    """The work is counted in columns, those of one piece together, or else in pieces of strips."""
    nest = scope.nest
    reduced, piece = scope.extents(nest.reduced), scope.param(nest.piece)
    with _tiles(scope, span, strips, piece_count(reduced, piece)) as (tile, (number,)):
        tile.store_partials(tile.emit_piece(piece_span(reduced, piece, number)), number)


def emit_columns(scope: Scope, span: Span, strips: Strips | None, kept_values: Sequence[int]) -> None:
    """The work is counted in columns, or else in strips."""
    nest, width = scope.nest, strips.length if strips else _tile_width(scope.nest)
    kept = scratches(scope, kept_values, whole(scope.extents(nest.reduced)).end * width)
    with _tiles(scope, span, strips) as (tile, _):
        for each in passes_of(nest, kept):
            tile.emit_pass(each)
        tile.store_columns()


@contextmanager
def _tiles(
    scope: Scope, span: Span, strips: Strips | None, *pieces: Value
) -> Iterator[tuple[ColumnTile, list[Value]]]:
    """Gives each tile, with the number of its piece if there are `pieces`."""
    if strips:
        with strips.walk(scope, span, pieces) as strip:
            yield ColumnTile(strip.scope, strips.axis, strip.lanes, strips.length), strip.innermost
        return
    width = _tile_width(scope.nest)
    with runs(scope.fn, [*pieces, *scope.extents(scope.nest.kept)], span, width) as run:
        corner = scope.moved(dict(enumerate(run.index[len(pieces) :])))
        yield ColumnTile(corner, scope.nest.lane_axis, run.count, width), run.index[: len(pieces)]


def piece_groups(scope: Scope) -> Value:
    """How many vectors a column's pieces take, when each has a lane and a short last one goes alone."""
    length, piece = scope.param(scope.nest.reduced[0]), scope.param(scope.nest.piece)
    full = divide(length, piece)
    return piece_count([full], full.like(scope.width)) + (full * piece < length).cast(int64)


def emit_pieces_in_lanes(scope: Scope, span: Span) -> None:
    """For too few columns to fill a vector. The work is counted in `piece_groups` of each column.

    The nest has partials, and one reduced axis.
    """
    nest, down = scope.nest, len(scope.nest.kept)
    length, piece = scope.param(nest.reduced[0]), scope.param(nest.piece)
    full, (*outer, columns) = divide(length, piece), scope.extents(nest.kept)
    with runs(scope.fn, [*outer, piece_groups(scope), columns], span, 1) as run:
        *index, group, column = run.index
        first = (group * scope.width).min(full)
        top = scope.moved(dict(enumerate([*index, column, first * piece])))
        top.step, count = piece, (full - first).min(scope.width).max(1)
        rows = whole([(length - first * piece).min(piece)])
        results = ColumnTile(top, down, count, scope.width).emit_piece(rows)
        for partial, result in zip(nest.partials, results, strict=True):
            stride, value = scope.stride(partial.piece_stride), result[scope.fn.constant(0)]
            place = top.pointer(partial.access, first * stride)
            Lanes(scope.fn, scope.width, count).store(place, stride, value.cast(place.dtype))
