"""A sum: a sort, and one launch that zeroes the rows that do not occur and sums those that do.

Threads take equal shares of the sorted entries. A run that crosses from one share into the next is divided
by columns, so a hot id is shared among all the threads with no partial sums to combine.
"""

from __future__ import annotations

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Pointer, Value, Variable, each
from fuselet.codegen.scatter import (
    first_at_least,
    group_count,
    group_of,
    group_size,
    narrow,
    pointer,
    position_of,
    row_of,
    widen,
)
from fuselet.ir.dtypes import int64, uint64
from fuselet.loops.scatter import GROUP, GROUP_BITS, MOST, RowMatrix, ScatterPart, ScatterPlanner
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit.costs import element_cost
from fuselet.targets.cpu.kernels import launching
from fuselet.targets.cpu.kernels.launching import Worker
from fuselet.targets.cpu.kernels.scatter import sorting
from fuselet.targets.cpu.kernels.scatter import vectors as rows
from fuselet.targets.cpu.kernels.scatter.producers import Producer, Row
from fuselet.targets.cpu.kernels.scatter.vectors import LANES, TableRow

_ELEMENTS_PER_THREAD = 1 << 15

# The columns that are summed at a time, so that their totals stay in the first-level cache.
_TILE = 1024
_LEVELS = MOST.bit_length() // GROUP_BITS

# Rows that are read side by side: one at a time leaves memory idle at the start of each.
_STREAMS = 4
_MOST_COST_FOR_STREAMS = 32

# How far ahead, in columns of a tile, rows are fetched.
_LOOKAHEAD, _MOST_ROWS_AHEAD = 512, 16


class Sums(NamedTuple):
    entries: Word
    length: Word
    values: Producer
    table: RowMatrix
    rows: Word
    width: Word
    accumulate: bool

    def at(self, place: Value) -> Value:
        return (pointer(self.entries, uint64) + place).load()

    def row_at(self, place: Value) -> Value:
        return row_of(self.at(place)).cast(int64)

    def first_of(self, row: Value) -> Value:
        return first_at_least(self.row_at, [row], row.like(0), self.length)[0]


def plan(planner: ScatterPlanner, part: ScatterPart, features: frozenset[str]) -> None:
    entries, values = sorting.sort(planner, part, features), Producer.of(part.values, has_columns=True)
    args = Sums(
        entries, part.length, values, planner.matrix(part.table), part.rows, part.width, part.accumulate
    )
    work = (part.length + (0 if part.accumulate else part.rows)) * (part.width + LANES)
    threads = work // _ELEMENTS_PER_THREAD + 1
    planner.plan.launches.append(launching.launch("scatter_sums", _sums, args, threads, features))


def _sums(worker: Worker, args: Sums) -> None:
    fn, wide = args.width.fn, args.table.dtype.compute
    if not args.accumulate:
        _clear_absent_rows(args, *worker.share(args.rows))
    # A tile of totals for each level of groups. Whoever takes a total leaves zeros.
    totals = fn.stack_array(wide, _LEVELS * _TILE)
    rows.clear_bytes(totals, fn.constant(_LEVELS * _TILE * wide.itemsize))

    # The work is counted in vectors. A run has those of its entries, in the order of their columns.
    length, vectors = args.first_of(args.rows), (args.width + LANES - 1) // LANES
    begin, end = worker.share(length * vectors)
    rows_ahead = (_LOOKAHEAD + args.width) // args.width
    with fn.when(begin < end):
        start = Variable(args.first_of(args.row_at(begin // vectors)))
        with fn.repeat(lambda: start.value * vectors < end, start):
            first, stop = start.value, _end_of_run(args, start.value)
            low, high, terms = fn.variable(first.like(0)), fn.variable(args.width), stop - first
            with fn.when((first * vectors < begin) | (stop * vectors > end), rarely=True):
                low.value, high.value = (
                    (((bound - first * vectors).max(0) + terms - 1) // terms * LANES).min(args.width)
                    for bound in (begin, end)
                )
            with each(low.value, high.value, _TILE) as column:
                width = (high.value - column).min(_TILE)
                _Tile(args, totals, column, width, rows_ahead.min(_MOST_ROWS_AHEAD)).sum_run(first, terms)
            start.value = stop


def _end_of_run(args: Sums, start: Value) -> Value:
    row, stop = args.row_at(start), Variable(start)
    last = args.length - 1
    with start.fn.repeat(lambda: (stop.value <= last) & args.row_at(stop.value.min(last)).eq(row), stop):
        stop.value += 1
    return stop.value


def _clear_absent_rows(args: Sums, start: Value, stop: Value) -> None:
    fn, table = start.fn, args.table
    row, place = fn.variable(start), fn.variable(args.first_of(start))
    with fn.when(start < stop), fn.repeat(lambda: row.value < stop, row, place):
        present = fn.variable(stop)
        with fn.when(place.value < args.length):
            present.value = args.row_at(place.value).min(stop)
            with fn.when(present.value < stop):
                place.value = _end_of_run(args, place.value)
        if table.column_stride is None and not table.inner_extents:
            with fn.when(table.strides[0].eq(args.width)):
                rows.clear(table, row.value, (present.value - row.value) * args.width)
                row.value = present.value
        with each(row.value, present.value) as absent:
            rows.clear(table, absent, args.width)
        row.value = present.value + 1


class _Tile(NamedTuple):
    """`width` columns from `column` on."""

    args: Sums
    totals: Pointer
    column: Value
    width: Value
    rows_ahead: Value

    def sum_run(self, start: Value, terms: Value) -> None:
        fn, groups = start.fn, group_count(terms)
        top = fn.variable(start.like(0))
        with fn.loop(0, groups, carry=[top]) as group:
            first = start + group * GROUP
            size = group_size(group, terms)
            rest = first
            if element_cost(self.args.values.nest.value) <= _MOST_COST_FOR_STREAMS:
                rest = first + (size & -_STREAMS)
                with each(first, rest, _STREAMS) as place:
                    self._add_rows(place, _STREAMS)
            with each(rest, first + size) as place:
                self._add_rows(place, 1)
            top.value = self._climb(group, groups)
        self._finish(self.args.row_at(start), self.totals + top.value * _TILE)

    def _add_rows(self, first: Value, count: int) -> None:
        args, ahead = self.args, self.rows_ahead.max(count)

        def positions(start: Value) -> list[Value]:
            places = ((start + step).min(args.length - 1) for step in range(count))
            return [position_of(args.at(place)).cast(int64) for place in places]

        for position in positions(first + ahead * 2):
            args.values.prefetch_scalars(position)
        own, later = (
            [Row(args.values, position, self.column) for position in positions(start)]
            for start in (first, first + ahead)
        )
        with rows.vectors(self.width) as (lanes, column):
            total = (self.totals + column).load(LANES)
            for row, upcoming in zip(own, later):
                upcoming.prefetch(column)
                total += row.vector(lanes, column)
            (self.totals + column).store(total)

    def _climb(self, *finished: Value) -> Value:
        """Adds the finished sum `index` of `count` to its group's, and so on up while that finishes one."""
        fn = self.width.fn
        state = index, count, level = [fn.variable(value) for value in (*finished, fn.constant(0))]
        with fn.when(count.value > 1), fn.repeat(lambda: count.value > 1, *state):
            total = self.totals + level.value * _TILE
            with fn.loop(0, self.width, LANES) as column:
                above = total + (column + _TILE)
                above.store(above.load(LANES) + _take(total + column))
            group = group_of(index.value, count.value)
            is_last = (index.value + 1).eq(group * GROUP + group_size(group, count.value))
            index.value, count.value = group, is_last.select(group_count(count.value), 0)
            level.value += 1
        return level.value

    def _finish(self, row: Value, totals: Pointer) -> None:
        dtype, target = self.args.table.dtype, TableRow(self.args.table, row, self.column)
        with rows.vectors(self.width) as (lanes, column):
            total = _take(totals + column)
            if self.args.accumulate:
                total = widen(target.load(lanes, column), dtype, total.dtype) + total
            target.store(lanes, column, narrow(total, dtype))


def _take(total: Pointer) -> Value:
    value = total.load(LANES)
    total.store(value.like(0))
    return value
