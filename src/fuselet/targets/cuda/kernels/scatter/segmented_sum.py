"""A segmented sum of the sorted entries, in one launch. A thread has one vector of columns and works alone.

Runs shorter than a group are streamed by the thread in whose window of entries they start. Each group of a
longer run has a thread of its own, and whichever finishes last among those whose sums belong together adds
them up. Who that is varies, but the order of the additions does not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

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
from fuselet.ir.dtypes import uint32, uint64
from fuselet.loops.scatter import GROUP, GROUP_BITS, RowMatrix
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES
from fuselet.targets.cuda.kernels.scatter import atomics, rank_sort, vectors
from fuselet.targets.cuda.kernels.scatter.producers import Keys, ThreadProducer
from fuselet.targets.cuda.kernels.scatter.vectors import VectorColumns

# The rows that a thread asks for before it waits for any.
_LOADS = 8


class Entries(NamedTuple):
    address: Word
    length_address: Word

    def length(self) -> Value:
        return pointer(self.length_address, uint32).load()

    def at(self, place: Value) -> Value:
        return (pointer(self.address, uint64) + place.cast(uint64)).load()

    def row_at(self, place: Value) -> Value:
        return row_of(self.at(place))


class Operands(NamedTuple):
    values: ThreadProducer
    table: RowMatrix
    columns: VectorColumns
    accumulate: bool


class Partials(NamedTuple):
    """For every `GROUP` entries: a row of `sums`, and a counter in `arrivals` for each vector, at first 0."""

    sums: RowMatrix
    arrivals: Word


def _rows_in_flight(nbytes: int) -> int:
    return max(_LOADS // max(nbytes // VECTOR_BYTES, 1), 2)


class _Thread:
    """`item` says which of the entries this thread is for, and `vector` which of the columns.

    Unless its kernel `is_first`, a sort has already waited for the values' inputs, which are then read-only.
    The assembler spills registers if it is not told so.
    """

    def __init__(self, block: Value, operands: Operands, lanes: int, *, is_first: bool = False) -> None:
        self._is_first = is_first
        self.values, self.table, self.columns, self.accumulate = operands
        self.fn, self.lanes, self.wide = block.fn, lanes, self.table.dtype.compute
        self.item, self.vector = (x.cast(uint32) for x in self.columns.place(vectors.thread_number(block)))
        self.zero = self.fn.constant(0, self.wide, lanes)
        steps = self.values.form.value[0].nest.steps
        row_bytes = sum(
            s.dtype.itemsize * lanes for s in steps if s.op.reads_memory and s.attr.strides[-1] != 0
        )
        self.loads = 2 if any(step.op.is_costly for step in steps) else _rows_in_flight(row_bytes)

    def terms(self, entries: Sequence[Value]) -> list[Value]:
        return self.values.at([*map(position_of, entries)], self.vector, invariant=not self._is_first)

    def sum_group(
        self, entry_at: Callable[[Value], Value], start: Value, group: Value, terms: Value
    ) -> Value:
        first, size = start + group * GROUP, group_size(group, terms)
        return self.add_up(lambda places: self.terms([*map(entry_at, places)]), self.loads, first, size)

    def add_up(
        self, read: Callable[[list[Value]], list[Value]], loads: int, start: Value, size: Value
    ) -> Value:
        stop, total = start + size, Variable(self.zero)
        with self.fn.loop(start, stop, loads, carry=[total]) as first:
            indices = [first + step for step in range(loads)]
            for index, term in zip(indices, read([index.min(stop - 1) for index in indices])):
                total.value = (index < stop).select(total.value + term, total.value)
        return total.value

    def old(self, row: Value) -> Value | None:
        return vectors.load(self.table, row, self.vector, self.lanes) if self.accumulate else None

    def finish(self, row: Value, total: Value, old: Value | None) -> None:
        if old is not None:
            total = widen(old, self.table.dtype, self.wide) + total
        vectors.store(self.table, row, self.vector, narrow(total, self.table.dtype))


def few_runs(block: Value, keys: Keys, operands: Operands, lanes: int) -> None:
    """With so few keys that each block sorts them for itself, a run has one thread."""
    entries, length = rank_sort.rank_in_block(keys), keys.length.cast(uint32)
    thread = _Thread(block, operands, lanes, is_first=True)
    fn, start = thread.fn, thread.item

    def row_at(place: Value) -> Value:
        return row_of((entries + place).load())

    with fn.when(start < length):
        row = row_at(start)
        with fn.when(row.ne(rank_sort.ABSENT) & (start.eq(0) | row_at(start.max(1) - 1).ne(row))):
            old, total = thread.old(row), Variable(thread.zero)
            terms = first_at_least(row_at, [row + 1], start, length)[0] - start
            with fn.loop(0, group_count(terms), carry=[total]) as group:
                total.value += thread.sum_group(lambda place: (entries + place).load(), start, group, terms)
            thread.finish(row, total.value, old)


def short_runs(block: Value, entries: Entries, operands: Operands, window: Value, lanes: int) -> None:
    """A window has `GROUP` entries at most, so only the last run that starts in it can be long."""
    thread, length, window = _Thread(block, operands, lanes), entries.length(), window.cast(uint32)
    start = thread.item * window
    with thread.fn.when(start < length):
        end = (start + window).min(length)
        lowest, last = (
            start.eq(0).select(start, entries.row_at(start.max(1) - 1) + 1),
            entries.row_at(end - 1),
        )
        with thread.fn.when(lowest <= last):
            rows, nearby = [lowest, last, last + 1], (end + GROUP).min(length)
            first, last_start, last_end = first_at_least(entries.row_at, rows, start, nearby)
            _stream(thread, entries, first, (last_end - last_start < GROUP).select(last_end, last_start))


def _stream(thread: _Thread, entries: Entries, start: Value, stop: Value) -> None:
    total, loads = (
        thread.fn.variable(thread.zero),
        max(thread.loads // 2, 2) if thread.accumulate else thread.loads,
    )
    with each(start, stop, loads, [total]) as first:
        found = [entries.at((first + step).min(stop - 1)) for step in range(loads + 1)]
        rows = [row_of(entry) for entry in found]
        olds, terms = [thread.old(row) for row in rows[:-1]], thread.terms(found[:-1])
        for step in range(loads):
            total.value += terms[step]
            with thread.fn.when(rows[step].ne(rows[step + 1]) | (first + (step + 1)).eq(stop)):
                thread.finish(rows[step], total.value, olds[step])
                total.value = thread.zero


def long_runs(block: Value, entries: Entries, operands: Operands, partials: Partials, lanes: int) -> None:
    """A group belongs to the first multiple of `GROUP` among its places, which also gives its sum a slot."""
    thread, length = _Thread(block, operands, lanes), entries.length()
    fn, place, half = thread.fn, thread.item * GROUP, GROUP // 2
    with fn.when(place < length):
        around = place.max(half) - half, place, (place + half).min(length - 1)
        before, row, after = map(entries.row_at, around)
        with fn.when(before.eq(row) | after.eq(row)):
            start, stop = first_at_least(entries.row_at, [row, row + 1], place.like(0), length)
            group, terms = (place - start) >> GROUP_BITS, stop - start
            with fn.when(group < terms >> GROUP_BITS):
                total = fn.variable(thread.sum_group(entries.at, start, group, terms))
                with fn.when(_climb(thread, partials, total, group, group_count(terms))):
                    thread.finish(row, total.value, thread.old(row))


def _climb(thread: _Thread, partials: Partials, total: Variable, group: Value, groups: Value) -> Value:
    """Takes a group's sum up the tree for as long as this thread is the last to arrive. True at the root."""
    fn, vector, base = thread.fn, thread.vector, thread.item - group
    state = index, count, spacing = [fn.variable(value) for value in (group, groups, group.like(1))]

    def slot(term: Value) -> Value:
        return base + term * spacing.value

    def read(terms: list[Value]) -> list[Value]:
        return [vectors.load(partials.sums, slot(term), vector, thread.lanes) for term in terms]

    with fn.when(count.value > 1), fn.repeat(lambda: count.value > 1, total, *state):
        terms, parent = count.value, group_of(index.value, count.value)
        first, size = parent * GROUP, group_size(parent, terms)
        vectors.store(partials.sums, slot(index.value), vector, total.value)
        atomics.fence(fn)
        # The slot of a group's second term is second in no other group, on any level.
        arrived = atomics.add(_counter(thread, partials, slot(first + 1)), size.like(1)) + 1
        count.value = size.like(0)
        with fn.when(arrived.eq(size)):
            atomics.fence(fn)
            total.value = thread.add_up(
                read, _rows_in_flight(thread.lanes * thread.wide.itemsize), first, size
            )
            index.value, count.value, spacing.value = parent, group_count(terms), spacing.value * GROUP
    return count.value.eq(1)


def _counter(thread: _Thread, partials: Partials, slot: Value) -> Pointer:
    offset: Value = slot.cast(uint64) * thread.columns.vectors.cast(uint64) + thread.vector.cast(uint64)
    return pointer(partials.arrivals, uint32) + offset
