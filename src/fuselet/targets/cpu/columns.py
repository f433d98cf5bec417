"""Reductions across memory. Each lane is a column, and a tile of columns goes down the rows together.

A piece of rows is combined in order in the values' own type, and then the pieces in order, sums in float64.
That is the same arithmetic whether one nest does it all or the pieces go through partials.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Variable
from fuselet.codegen.terms import storage
from fuselet.codegen.values import Value
from fuselet.ir.ops import identity
from fuselet.schedule.nest import Nest
from fuselet.targets.cpu.accumulators import combine, order_matters, total_dtype
from fuselet.targets.cpu.passes import Pass, passes_of, scratches, stores_after_passes
from fuselet.targets.cpu.scope import Scope, Scratch, Write
from fuselet.targets.cpu.walks import Span, piece_count, piece_span, runs, whole

# Wide tiles read long stretches of each row. With several passes the whole tile should stay in cache.
_TILE = 4096
TILE_READ_AGAIN = 256
_MOST_COLUMN_VALUES = 1 << 15  # on the stack

# A vector's sums stay in registers down this many rows: few enough streams for the prefetchers to follow.
_ROWS_AT_ONCE = 4

# The hardware does not see a stretch of fewer columns coming.
_SHORT_STRETCH = 1024
_ROWS_AHEAD = 16


def _tile_width(nest: Nest) -> int:
    per_column = sum(not step.axes & nest.reduced_axes and step.axes != 0 for step in nest.steps)
    fitting = _MOST_COLUMN_VALUES // (per_column + len(nest.partials)) // 32 * 32
    return min(max(fitting, 32), _TILE if len(list(passes_of(nest))) == 1 else TILE_READ_AGAIN)


def emit_column_pieces(scope: Scope, span: Span) -> None:
    """The work is counted in columns, those of one piece together."""
    nest = scope.nest
    reduced, piece = scope.extents(nest.reduced), scope.param(nest.piece)
    (only,) = passes_of(nest)
    with runs(
        scope.fn, [piece_count(reduced, piece), *scope.extents(nest.kept)], span, _tile_width(nest)
    ) as run:
        number, *index = run.index
        tile = _Tile(scope.moved(dict(enumerate(index))), run.count)
        tile.prepare_columns(only.wanted)
        tile.store_partials(tile.emit_rows(only, piece_span(reduced, piece, number)), number)


def emit_columns(scope: Scope, span: Span, kept_values: Sequence[int]) -> None:
    """The work is counted in columns."""
    nest, width = scope.nest, _tile_width(scope.nest)
    kept = scratches(scope, kept_values, whole(scope.extents(nest.reduced)).end * width)
    with runs(scope.fn, scope.extents(nest.kept), span, width) as run:
        tile = _Tile(scope.moved(run.along(0)), run.count)
        for each in passes_of(nest, kept):
            tile.emit_pass(each)
        tile.store_columns()


class _Tile:
    """`_columns` holds the steps with one value for each column that are known so far."""

    def __init__(self, scope: Scope, count: Value) -> None:
        self._scope, self._nest, self._count, self._width = scope, scope.nest, count, _tile_width(scope.nest)
        self._axis = len(scope.nest.kept) - 1
        self._columns: dict[int, Scratch] = {}

    def emit_pass(self, each: Pass) -> None:
        scope, nest = self._scope, self._nest
        self.prepare_columns(each.wanted)
        rows = whole(scope.extents(nest.reduced))
        sums = [(kind, nest.steps[value].dtype) for kind, value in each.sums]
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
        results = [Scratch(scope, nest.steps[value].dtype, self._width) for _, value in each.sums]
        at_once = (self._count > 2 * scope.width).select(fn.constant(_ROWS_AT_ONCE), rows.end)
        down, needed = (
            self._axis + len(nest.reduced),
            [nest.steps[n] for n in nest.needed(each.wanted, each.finds)],
        )
        streams = [
            s.attr
            for s in needed
            if s.op == "load" and s.attr.strides[self._axis] == 1 and s.attr.strides[down] != 0
        ]
        ahead = (self._count < _SHORT_STRETCH).select(fn.constant(_ROWS_AHEAD), 0)
        with runs(fn, scope.extents(nest.reduced), rows, at_once) as block:
            top, is_first = scope.moved(block.along(len(nest.kept))), block.flat.eq(rows.begin)
            with top.vectors(self._axis, self._count) as (strip, start):
                strip.recall(each.wanted, self._columns, start)
                each.hoist(strip, nest.reduced_axes)
                running = [
                    Variable(is_first.select(identity(kind, result.dtype), result[start]))
                    for (kind, _), result in zip(each.sums, results, strict=True)
                ]
                with fn.loop(0, block.count, carry=running) as row:
                    point = strip.moved({down: row})
                    point.prefetch(streams, down, ahead)
                    values = each.evaluate(point, (block.flat + row) * self._width + start)
                    for (kind, _), total, value in zip(each.sums, running, values, strict=True):
                        total.value = combine(kind, total.value, value)
                    point.store(each.stores)
                for result, total in zip(results, running, strict=True):
                    result[start] = total.value
        return results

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
