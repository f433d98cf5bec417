"""Reductions across memory. Each lane is a column, and a tile of columns goes down the rows together.

A piece of rows is combined in order in the values' own type, and then the pieces in order, sums in float64.
That is the same arithmetic whether one nest does it all or the pieces go through partials.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuselet.codegen.builder import Variable
from fuselet.codegen.terms import storage
from fuselet.codegen.values import Pointer, Value
from fuselet.ir.dtypes import bool_, float64, int64
from fuselet.ir.ops import identity
from fuselet.schedule.nest import Access, Nest
from fuselet.targets.cpu import squares
from fuselet.targets.cpu.accumulators import combine, order_matters, total_dtype
from fuselet.targets.cpu.lanes import Lanes
from fuselet.targets.cpu.passes import Pass, passes_of, scratches, stores_after_passes
from fuselet.targets.cpu.scope import Scope, Scratch, Write
from fuselet.targets.cpu.strips import Strips
from fuselet.targets.cpu.walks import Span, divide, piece_count, piece_span, runs, whole

# Wide tiles read long stretches of each row. With several passes the whole tile should stay in cache.
_TILE = 4096
TILE_READ_AGAIN = 256
_MOST_COLUMN_VALUES = 1 << 15  # on the stack

# A vector's sums stay in registers down this many rows, or half as many if it has several streams.
_ROWS_AT_ONCE = 8

# The hardware does not see a stretch of fewer columns coming, so the kernel asks for it.
_SHORT_STRETCH = 1024
_ROWS_AHEAD = 16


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
) -> Iterator[tuple[_Tile, list[Value]]]:
    """Gives each tile, with the number of its piece if there are `pieces`."""
    if strips:
        with strips.walk(scope, span, pieces) as strip:
            yield _Tile(strip.scope, strips.axis, strip.count, strips.length), strip.index
        return
    width = _tile_width(scope.nest)
    with runs(scope.fn, [*pieces, *scope.extents(scope.nest.kept)], span, width) as run:
        corner = scope.moved(dict(enumerate(run.index[len(pieces) :])))
        yield _Tile(corner, scope.nest.lane_axis, run.count, width), run.index[: len(pieces)]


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
        results = _Tile(top, down, count, scope.width).emit_piece(rows)
        for partial, result in zip(nest.partials, results, strict=True):
            stride, value = scope.stride(partial.piece_stride), result[scope.fn.constant(0)]
            place = top.pointer(partial.access, first * stride)
            Lanes(scope.fn, scope.width, count).store(place, stride, value.cast(place.dtype))


class _Tile:
    """`count` lanes along `axis`, of at most `width`. `_columns` holds the steps known so far for each."""

    def __init__(self, scope: Scope, axis: int, count: Value, width: int) -> None:
        self._scope, self._nest, self._axis, self._count, self._width = scope, scope.nest, axis, count, width
        self._columns: dict[int, Scratch] = {}

    def emit_piece(self, rows: Span) -> list[Scratch]:
        """Gives each of the nest's partials over these rows."""
        (only,) = passes_of(self._nest)
        self.prepare_columns(only.wanted)
        quick, repeats = squares.narrowed(self._nest, only)
        results = self.emit_rows(quick, rows)
        for at, exact in repeats.items():
            results[at] = self._widened(results[at], exact, rows)
        return results

    def _widened(self, narrow: Scratch, exact: Pass, rows: Span) -> Scratch:
        """Sums of squares in float64, with the `exact` ones for the columns that float32 could not hold."""
        scope, wide = self._scope, Scratch(self._scope, float64, self._width)
        has_failed = Variable(scope.fn.constant(0, bool_))
        with scope.vectors(self._axis, self._count, [has_failed]) as (vector, start):
            wide[start] = narrow[start].cast(float64)
            has_failed.value |= (~squares.is_in_range(narrow[start]) & vector.lanes.mask).any()
        with scope.fn.when(has_failed.value, rarely=True):
            (again,) = self.emit_rows(exact, rows)
            with scope.vectors(self._axis, self._count) as (_, start):
                wide[start] = squares.is_in_range(narrow[start]).select(wide[start], again[start])
        return wide

    def emit_pass(self, each: Pass) -> None:
        scope, nest = self._scope, self._nest
        self.prepare_columns(each.wanted)
        rows = whole(scope.extents(nest.reduced))
        sums = [(one.kind, nest.steps[one.value].dtype) for one in each.sums]
        if not any(order_matters(*one) for one in sums) or (nest.piece,) == nest.reduced:
            self._columns.update(zip(each.reduces, self.emit_rows(each, rows), strict=True))
            return
        totals = [Scratch(scope, total_dtype(*one), self._width) for one in sums]
        piece = scope.param(nest.piece)
        with scope.fn.loop(0, rows.end, piece) as begin:
            results = self.emit_rows(each, Span(begin, (begin + piece).min(rows.end)))
            with scope.vectors(self._axis, self._count) as (_, start):
                for (kind, _), total, result in zip(sums, totals, results, strict=True):
                    before = begin.eq(0).select(identity(kind, total.dtype), total[start])
                    total[start] = combine(kind, before, result[start].cast(total.dtype))
        self._columns.update(zip(each.reduces, totals, strict=True))

    def emit_rows(self, each: Pass, rows: Span) -> list[Scratch]:
        """Gives each of the pass's sums over these rows."""
        scope, nest, fn = self._scope, self._nest, self._scope.fn
        results = [Scratch(scope, nest.steps[one.value].dtype, self._width) for one in each.sums]
        down = len(nest.kept) + len(nest.reduced) - 1
        loads = [
            step.attr for n in nest.needed(each.wanted, each.finds) if (step := nest.steps[n]).op == "load"
        ]
        streams = [load for load in loads if load.strides[self._axis] == 1 and load.strides[down] != 0]
        is_short = self._count < _SHORT_STRETCH
        at_once = is_short.select(fn.constant(_ROWS_AT_ONCE), _ROWS_AT_ONCE // (2 if len(streams) > 1 else 1))
        at_once = (self._count > 2 * scope.width).select(at_once, rows.end)
        ahead = is_short.select(fn.constant(_ROWS_AHEAD), 0)
        with runs(fn, scope.extents(nest.reduced), rows, at_once) as block:
            top, is_first = scope.moved(block.along(len(nest.kept))), block.flat.eq(rows.begin)
            with top.vectors(self._axis, self._count) as (strip, start):
                strip.recall(each.wanted, self._columns, start)
                each.hoist(strip, nest.reduced_axes)
                running = [
                    Variable(is_first.select(identity(one.kind, result.dtype), result[start]))
                    for one, result in zip(each.sums, results, strict=True)
                ]
                coming = [self._coming(top, access, ahead, start, block.count) for access in streams]
                with fn.loop(0, block.count, carry=running) as row:
                    point = strip.moved({down: row})
                    for first, step in coming:
                        point.prefetch_at(first + row * step)
                    values = each.evaluate(point, (block.flat + row) * self._width + start)
                    for one, total, value in zip(each.sums, running, values, strict=True):
                        total.value = combine(one.kind, total.value, value)
                    point.store(each.stores)
                for result, total in zip(results, running, strict=True):
                    result[start] = total.value
        return results

    def _coming(
        self, top: Scope, access: Access, ahead: Value, start: Value, rows: Value
    ) -> tuple[Pointer, Value]:
        """What the vector at `start` asks for in its first row, and how far on in each next one.

        Rows that lie end to end are asked for in the order of memory, which the hardware then follows too.
        """
        count, stride = self._count.unify(top.stride(access.strides[-1]))
        in_order = stride.eq(count) & (count > 2 * top.width)
        first = top.pointer(access) + (ahead * stride + in_order.select(start * rows, start))
        return first, in_order.select(top.width, stride)

    def store_columns(self) -> None:
        if stores := stores_after_passes(self._nest):
            with self._scope.vectors(self._axis, self._count) as (vector, start):
                vector.recall([store.value for store in stores], self._columns, start)
                vector.store(stores)

    def store_partials(self, results: Sequence[Scratch], piece: Value) -> None:
        partials = self._nest.partials
        offsets = [piece * self._scope.stride(partial.piece_stride) for partial in partials]
        with self._scope.vectors(self._axis, self._count) as (vector, start):
            vector.write(
                Write(partial.access, result[start].cast(storage(result.dtype)), offset)
                for partial, result, offset in zip(partials, results, offsets, strict=True)
            )

    def prepare_columns(self, wanted: list[int]) -> None:
        """Computes once what `wanted` needs that is the same in every row."""
        steps, reduced = self._nest.steps, self._nest.reduced_axes
        down = [n for n in self._nest.needed(wanted, self._columns) if steps[n].axes & reduced]
        inputs = {arg for number in down for arg in steps[number].args}.union(wanted).difference(down)
        varying = [n for n in sorted(inputs) if steps[n].axes >> self._axis & 1 and steps[n].args]
        if fixed := [number for number in varying if not self._is_ready(number)]:
            with self._scope.vectors(self._axis, self._count) as (vector, start):
                vector.recall(fixed, self._columns, start)
                vector.evaluate(fixed)
                for number in fixed:
                    self._columns[number] = Scratch(vector, steps[number].dtype, self._width)
                    self._columns[number][start] = vector.values[number]

    def _is_ready(self, number: int) -> bool:
        known = self._columns.get(number)
        return known is not None and known.dtype is self._nest.steps[number].dtype.compute
