"""Reduces one tile of columns, with a column in each lane.

A piece of rows is combined in order in the values' own type, and then the pieces in order, sums in float64.
That is the same arithmetic whether one nest does it all or the pieces go through partials.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Pointer, Value, Variable
from fuselet.codegen.squares import is_in_range
from fuselet.codegen.steps import storage
from fuselet.ir import ops
from fuselet.ir.dtypes import bool_, float64
from fuselet.ir.ops import identity
from fuselet.loops.nest import Access
from fuselet.loops.summation import order_matters, total_dtype
from fuselet.targets.cpu.emit import squares
from fuselet.targets.cpu.emit.accumulators import combine
from fuselet.targets.cpu.emit.iteration import Span, runs, whole
from fuselet.targets.cpu.emit.reduction_loop import Pass, passes_of
from fuselet.targets.cpu.emit.scope import Scope, Scratch, VectorWrite

# A vector's sums stay in registers down this many rows, or half as many if it has several streams.
_ROWS_AT_ONCE = 8

# The hardware does not see a stretch of fewer columns coming, so the kernel asks for it.
_SHORT_STRETCH = 1024
_ROWS_AHEAD = 16


class ColumnTile:
    """`count` lanes along `axis`, of at most `width`. `_columns` holds the steps known so far for each."""

    def __init__(self, scope: Scope, axis: int, count: Value, width: int) -> None:
        self._scope, self._nest, self._axis, self._count, self._width = scope, scope.nest, axis, count, width
        self._columns: dict[int, Scratch] = {}

    def emit_piece(self, rows: Span) -> list[Scratch]:
        """Gives each of the nest's partials over these rows."""
        (only,) = passes_of(self._nest)
        self._prepare_columns(only.wanted)
        quick, repeats = squares.narrowed(self._nest, only)
        results = self._emit_rows(quick, rows)
        for at, exact in repeats.items():
            results[at] = self._widened(results[at], exact, rows)
        return results

    def emit_pass(self, each: Pass) -> None:
        scope, nest = self._scope, self._nest
        self._prepare_columns(each.wanted)
        rows = whole(scope.extents(nest.reduced))
        sums = [(one.kind, nest.steps[one.value].dtype) for one in each.sums]
        if not any(order_matters(*one) for one in sums) or (nest.piece,) == nest.reduced:
            self._columns.update(zip(each.reduces, self._emit_rows(each, rows), strict=True))
            return
        totals = [Scratch(scope, total_dtype(*one), self._width) for one in sums]
        piece = scope.param(nest.piece)
        with scope.fn.loop(0, rows.end, piece) as begin:
            results = self._emit_rows(each, Span(begin, (begin + piece).min(rows.end)))
            with scope.vectors(self._axis, self._count) as (_, start):
                for (kind, _), total, result in zip(sums, totals, results, strict=True):
                    before = begin.eq(0).select(identity(kind, total.dtype), total[start])
                    total[start] = combine(kind, before, result[start].cast(total.dtype))
        self._columns.update(zip(each.reduces, totals, strict=True))

    def store_columns(self) -> None:
        if stores := self._nest.stores_of(along_reduced=False):
            with self._scope.vectors(self._axis, self._count) as (vector, start):
                vector.recall([store.value for store in stores], self._columns, start)
                vector.store(stores)

    def store_partials(self, results: Sequence[Scratch], piece: Value) -> None:
        partials = self._nest.partials
        offsets = [piece * self._scope.stride(partial.piece_stride) for partial in partials]
        with self._scope.vectors(self._axis, self._count) as (vector, start):
            vector.write(
                VectorWrite(partial.access, result[start].cast(storage(result.dtype)), offset)
                for partial, result, offset in zip(partials, results, offsets, strict=True)
            )

    def _widened(self, narrow: Scratch, exact: Pass, rows: Span) -> Scratch:
        """Sums of squares in float64, with the `exact` ones for the columns that float32 could not hold."""
        scope, wide = self._scope, Scratch(self._scope, float64, self._width)
        has_failed = Variable(scope.fn.constant(0, bool_))
        with scope.vectors(self._axis, self._count, [has_failed]) as (vector, start):
            wide[start] = narrow[start].cast(float64)
            has_failed.value |= (~is_in_range(narrow[start]) & vector.lanes.mask).any()
        with scope.fn.when(has_failed.value, rarely=True):
            (again,) = self._emit_rows(exact, rows)
            with scope.vectors(self._axis, self._count) as (_, start):
                wide[start] = is_in_range(narrow[start]).select(wide[start], again[start])
        return wide

    def _emit_rows(self, each: Pass, rows: Span) -> list[Scratch]:
        """Gives each of the pass's sums over these rows."""
        scope, nest, fn = self._scope, self._nest, self._scope.fn
        results = [Scratch(scope, nest.steps[one.value].dtype, self._width) for one in each.sums]
        down = len(nest.kept) + len(nest.reduced) - 1
        steps = (nest.steps[number] for number in nest.needed(each.wanted, each.finds))
        loads = [step.attr for step in steps if step.op is ops.LOAD]
        streams = [load for load in loads if load.strides[self._axis] == 1 and load.strides[down] != 0]
        is_short = self._count < _SHORT_STRETCH
        at_once = is_short.select(fn.constant(_ROWS_AT_ONCE), _ROWS_AT_ONCE // (2 if len(streams) > 1 else 1))
        at_once = (self._count > 2 * scope.width).select(at_once, rows.end)
        ahead = is_short.select(fn.constant(_ROWS_AHEAD), 0)
        with runs(fn, scope.extents(nest.reduced), rows, at_once) as block:
            top, is_first = scope.moved(block.along(len(nest.kept))), block.flat.eq(rows.begin)
            with top.vectors(self._axis, self._count) as (vector, start):
                vector.recall(each.wanted, self._columns, start)
                each.hoist(vector, nest.reduced_axes)
                running = [
                    Variable(is_first.select(identity(one.kind, result.dtype), result[start]))
                    for one, result in zip(each.sums, results, strict=True)
                ]
                coming = [self._coming(top, access, ahead, start, block.count) for access in streams]
                with fn.loop(0, block.count, carry=running) as row:
                    point = vector.moved({down: row})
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

    def _prepare_columns(self, wanted: list[int]) -> None:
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
