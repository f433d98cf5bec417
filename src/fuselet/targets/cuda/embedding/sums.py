"""Adds up the runs of sorted entries, all in one launch. A thread has one vector of columns and works alone.

Runs shorter than a group are streamed by the thread in whose window of entries they start. Each group of a
longer run has a thread of its own, and whichever finishes last among those whose sums belong together adds
them up. Who that is varies, but the order of the additions does not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Variable
from fuselet.codegen.embedding import (
    each,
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
from fuselet.codegen.values import Pointer, Value
from fuselet.ir.dtypes import uint32, uint64
from fuselet.schedule.embedding import GROUP, GROUP_BITS, Matrix
from fuselet.targets.cuda.embedding import atomics, vectors
from fuselet.targets.cuda.embedding.vectors import Columns


class Entries(NamedTuple):
    address: Word
    length_address: Word

    def length(self) -> Value:
        return pointer(self.length_address, uint32).load(invariant=True)

    def at(self, place: Value) -> Value:
        return (pointer(self.address, uint64) + place.cast(uint64)).load(invariant=True)

    def row_at(self, place: Value) -> Value:
        return row_of(self.at(place))


class Sums(NamedTuple):
    """`partials` has a row, and `arrivals` a zero for each vector of it, for every `GROUP` entries."""

    entries: Entries
    grad: Matrix
    table: Matrix
    columns: Columns
    accumulate: bool
    window: Word | None = None
    partials: Matrix | None = None
    arrivals: Word | None = None


def short_runs(block: Value, args: Sums, lanes: int, loads: int) -> None:
    """A window has `GROUP` entries at most, so only the last run that starts in it can be long."""
    fn, entries, length = block.fn, args.entries, args.entries.length()
    assert args.window is not None
    window, vector = (part.cast(uint32) for part in args.columns.place(vectors.thread_number(block)))
    start = window * args.window.cast(uint32)
    with fn.when(start < length):
        end = (start + args.window.cast(uint32)).min(length)
        lowest, last = (
            start.eq(0).select(start, entries.row_at(start.max(1) - 1) + 1),
            entries.row_at(end - 1),
        )
        nearby = (end + GROUP).min(length)
        with fn.when(lowest <= last):
            first, last_start, last_end = first_at_least(
                entries.row_at, [lowest, last, last + 1], start, nearby
            )
            stop = (last_end - last_start < GROUP).select(last_end, last_start)
            _stream(args, first, stop, vector, lanes, loads)


def _stream(args: Sums, start: Value, stop: Value, vector: Value, lanes: int, loads: int) -> None:
    fn, wide = start.fn, args.table.dtype.compute
    total = fn.variable(fn.constant(0, wide, lanes))
    with each(start, stop, loads, [total]) as first:
        found = [args.entries.at((first + step).min(stop - 1)) for step in range(loads + 1)]
        rows = [row_of(entry) for entry in found]
        terms = [vectors.load(args.grad, position_of(entry), vector, lanes) for entry in found[:-1]]
        olds = [_old(args, row, vector, lanes) for row in rows[:-1]]
        for step in range(loads):
            total.value += widen(terms[step], args.grad.dtype, wide)
            with fn.when(rows[step].ne(rows[step + 1]) | (first + (step + 1)).eq(stop)):
                _finish(args, rows[step], vector, total.value, olds[step])
                total.value = total.value.like(0)


def long_runs(block: Value, args: Sums, lanes: int, loads: int) -> None:
    """A group belongs to the first multiple of `GROUP` among its places, which also numbers its partial sum."""
    fn, entries, length = block.fn, args.entries, args.entries.length()
    slot, vector = (part.cast(uint32) for part in args.columns.place(vectors.thread_number(block)))
    place = slot * GROUP
    with fn.when(place < length):
        row, half = entries.row_at(place), GROUP // 2
        before, after = entries.row_at(place.max(half) - half), entries.row_at((place + half).min(length - 1))
        with fn.when(before.eq(row) | after.eq(row)):
            start, stop = first_at_least(entries.row_at, [row, row + 1], place.like(0), length)
            group, terms = (place - start) >> GROUP_BITS, stop - start
            with fn.when(group < terms >> GROUP_BITS):

                def read(index: Value) -> Value:
                    return vectors.load(args.grad, position_of(entries.at(index)), vector, lanes)

                convert = functools.partial(widen, dtype=args.grad.dtype, wide=args.table.dtype.compute)
                first = start + group * GROUP
                total = _add_up(args, read, convert, first, group_size(group, terms), lanes, loads)
                _climb(args, row, vector, total, slot - group, group, group_count(terms))


def _climb(args: Sums, row: Value, vector: Value, first: Value, base: Value, *start: Value) -> None:
    """Takes the sum numbered `index` of `count` up the tree. Sum i of a level is at slot `base + i * spacing`."""
    fn, lanes, partials = row.fn, first.lanes, args.partials
    assert partials is not None
    state = total, index, count, spacing = [fn.variable(value) for value in (first, *start, row.like(1))]
    with fn.when(count.value > 1), fn.repeat(lambda: count.value > 1, *state):
        step, terms = spacing.value, count.value
        group = group_of(index.value, terms)
        size, lowest = group_size(group, terms), group * GROUP
        vectors.store(partials, base + index.value * step, vector, total.value)
        # The slot of a group's second term is second in no other group, on any level.
        counter = _counter(args, base + (lowest + 1) * step, vector)
        atomics.fence(fn)
        arrived = atomics.add(counter, row.like(1)) + 1
        count.value = row.like(0)
        with fn.when(arrived.eq(size)):
            atomics.fence(fn)

            def read(term: Value) -> Value:
                return vectors.load(partials, base + term * step, vector, lanes, invariant=False)

            total.value = _add_up(args, read, lambda term: term, lowest, size, lanes, 4)
            index.value, count.value, spacing.value = group, group_count(terms), step * GROUP
    with fn.when(count.value.eq(1)):
        _finish(args, row, vector, total.value, _old(args, row, vector, lanes))


def _counter(args: Sums, slot: Value, vector: Value) -> Pointer:
    assert args.arrivals is not None
    offset = slot.cast(uint64) * args.columns.vectors.cast(uint64) + vector.cast(uint64)
    return pointer(args.arrivals, uint32) + offset


Convert = Callable[[Value], Value]


def _add_up(
    args: Sums, read: Convert, convert: Convert, start: Value, size: Value, lanes: int, loads: int
) -> Value:
    """Padding with zeros changes no bit, since a sum that starts from +0 is never -0."""
    fn, stop = start.fn, start + size
    total = Variable(fn.constant(0, args.table.dtype.compute, lanes))
    with fn.loop(start, stop, loads, carry=[total]) as first:
        indices = [first + step for step in range(loads)]
        for index, term in zip(indices, [read(index.min(stop - 1)) for index in indices]):
            total.value += convert(vectors.zero_unless(index < stop, term))
    return total.value


def _old(args: Sums, row: Value, vector: Value, lanes: int) -> Value | None:
    return vectors.load(args.table, row, vector, lanes, invariant=False) if args.accumulate else None


def _finish(args: Sums, row: Value, vector: Value, total: Value, old: Value | None) -> None:
    if old is not None:
        total = widen(old, args.table.dtype, total.dtype) + total
    vectors.store(args.table, row, vector, narrow(total, args.table.dtype))
