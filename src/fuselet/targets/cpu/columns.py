"""Reductions across memory. Each lane is a column, and a tile of columns goes down the rows together.

A piece of rows is combined in order in the values' own type, and then the pieces in order, sums in float64.
That is the same arithmetic whether one nest does it all or the pieces go through partials.
"""

from __future__ import annotations

from fuselet.codegen.values import Value
from fuselet.ir.ops import identity
from fuselet.targets.cpu.accumulators import add_to_partial, combine, total_dtype
from fuselet.targets.cpu.rows import Pass, passes_of
from fuselet.targets.cpu.scope import Scope, Scratch
from fuselet.targets.cpu.walks import Span, piece_count, piece_span, runs, whole

# Wide tiles read long stretches of each row. With several passes the whole tile should stay in cache.
_TILE = 2048
_TILE_READ_AGAIN = 256


def emit_column_pieces(scope: Scope, span: Span) -> None:
    """The work is counted in columns, those of one piece together."""
    fn, nest = scope.fn, scope.nest
    last = len(nest.kept) - 1
    reduced, piece = scope.extents(nest.reduced), scope.param(nest.piece)
    wanted = [store.value for store in nest.stores] + [partial.value for partial in nest.partials]
    with runs(fn, [piece_count(reduced, piece), *scope.extents(nest.kept)], span, 2 * _TILE) as run:
        number, *index = run.index
        tile = scope.moved(dict(enumerate(index)))
        rows = piece_span(reduced, piece, number)
        offsets = [number * scope.stride(partial.piece_stride) for partial in nest.partials]
        with runs(fn, reduced, rows, 1) as row:
            line, is_first = tile.moved(row.along(len(nest.kept))), row.flat.eq(rows.begin)
            line.hoist(wanted, 1 << last)
            with line.vectors(last, run.count) as (vector, _):
                vector.evaluate(wanted)
                vector.store(nest.stores)
                for partial, offset in zip(nest.partials, offsets, strict=True):
                    add_to_partial(vector, partial, offset, is_first)


def emit_columns(scope: Scope, span: Span) -> None:
    """The work is counted in columns."""
    nest = scope.nest
    passes = passes_of(nest)
    width = _TILE if len(passes) == 1 else _TILE_READ_AGAIN
    with runs(scope.fn, scope.extents(nest.kept), span, width) as run:
        tile = _Tile(scope.moved(run.along(0)), run.count, width)
        for each in passes:
            tile.emit_pass(each)
        tile.store_columns()


class _Tile:
    """`_columns` holds the steps with one value for each column that are known so far."""

    def __init__(self, scope: Scope, count: Value, width: int) -> None:
        self._scope, self._nest, self._count, self._width = scope, scope.nest, count, width
        self._axis = len(scope.nest.kept) - 1
        self._columns: dict[int, Scratch] = {}

    def emit_pass(self, each: Pass) -> None:
        scope, nest = self._scope, self._nest
        self._prepare_columns(each.wanted)
        steps = {number: nest.steps[number] for number in each.reduces}
        running = {number: Scratch(scope, step.dtype, self._width) for number, step in steps.items()}
        reduced = scope.extents(nest.reduced)
        order_matters = any(step.dtype.is_float and step.attr in ("add", "mul") for step in steps.values())
        if not order_matters or (nest.piece,) == nest.reduced:
            self._emit_rows(each, whole(reduced), running)
            self._columns |= running
            return
        totals = {
            n: Scratch(scope, total_dtype(step.attr, step.dtype), self._width) for n, step in steps.items()
        }
        piece, length = scope.param(nest.piece), whole(reduced).end
        with scope.fn.loop(0, length, piece) as begin:
            self._emit_rows(each, Span(begin, (begin + piece).min(length)), running)
            with scope.vectors(self._axis, self._count) as (_, start):
                for number, total in totals.items():
                    kind = steps[number].attr
                    before = begin.eq(0).select(identity(kind, total.dtype), total[start])
                    total[start] = combine(kind, before, running[number][start].cast(total.dtype))
        self._columns |= totals

    def store_columns(self) -> None:
        if stores := [
            store for store in self._nest.stores if not store.access.axes & self._nest.reduced_axes
        ]:
            with self._scope.vectors(self._axis, self._count) as (vector, start):
                self._evaluate(vector, start, [store.value for store in stores])
                vector.store(stores)

    def _emit_rows(self, each: Pass, rows: Span, running: dict[int, Scratch]) -> None:
        scope, nest = self._scope, self._nest
        with runs(scope.fn, scope.extents(nest.reduced), rows, 1) as row:
            line, is_first = scope.moved(row.along(len(nest.kept))), row.flat.eq(rows.begin)
            line.hoist(each.wanted, 1 << self._axis)
            with line.vectors(self._axis, self._count) as (vector, start):
                self._evaluate(vector, start, each.wanted)
                for number, scratch in running.items():
                    step = nest.steps[number]
                    before = is_first.select(identity(step.attr, step.dtype), scratch[start])
                    scratch[start] = combine(step.attr, before, vector.values[step.args[0]])
                if each.writes:
                    vector.store([store for store in nest.stores if store.access.axes & nest.reduced_axes])

    def _prepare_columns(self, wanted: list[int]) -> None:
        """Computes once what `wanted` needs that is the same in every row."""
        nest = self._nest
        down = [
            number
            for number in nest.needed(wanted, self._columns)
            if nest.steps[number].axes & nest.reduced_axes
        ]
        inputs = {arg for number in down for arg in nest.steps[number].args}.union(wanted).difference(down)
        fixed = [
            number
            for number in sorted(inputs)
            if nest.steps[number].axes >> self._axis & 1
            and nest.steps[number].args
            and not self._is_ready(number)
        ]
        if fixed:
            with self._scope.vectors(self._axis, self._count) as (vector, start):
                self._evaluate(vector, start, fixed)
                for number in fixed:
                    self._columns[number] = Scratch(vector, nest.steps[number].dtype, self._width)
                    self._columns[number][start] = vector.values[number]

    def _is_ready(self, number: int) -> bool:
        return (
            number in self._columns and self._columns[number].dtype is self._nest.steps[number].dtype.compute
        )

    def _evaluate(self, vector: Scope, start: Value, wanted: list[int]) -> None:
        steps = self._nest.steps
        inputs = {arg for number in self._nest.needed(wanted, self._columns) for arg in steps[number].args}
        for number in sorted(inputs.union(wanted).intersection(self._columns)):
            vector.values[number] = self._columns[number][start].cast(steps[number].dtype.compute)
        vector.evaluate(wanted)
