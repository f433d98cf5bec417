"""Sorts the ids that have a row into entries, by row and then by position, and stores how many there are.

A few thousand ids are ranked in one launch, by comparing all pairs. More go through a radix sort whose digits
are wide enough for a million rows in two passes. That has no launch for prefix sums: the chunks are few, so
each adds up the counts of all the others. Nor has it one to count any digit but the first: a pass counts the
next digit as it places each entry.
"""

from __future__ import annotations

from typing import NamedTuple

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Function
from fuselet.codegen.embedding import digit_of, each, entry, locate, pointer, read_id
from fuselet.codegen.values import Pointer, Value
from fuselet.ir.dtypes import uint32, uint64
from fuselet.schedule.embedding import Ids
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.embedding import atomics
from fuselet.targets.cuda.threads import BLOCK, WARP

MOST_RANKED = 4096
RANKED_BY_BLOCK = 32

# A thread looks after four digits, as one vector.
_QUAD = 4
RADIX = _QUAD * BLOCK
_WARPS = BLOCK // WARP
_LOADS = 8
_ABSENT = 0xFFFFFFFF


class Ranking(NamedTuple):
    ids: Ids
    entries: Word
    length: Word


class Digit(NamedTuple):
    """`counts` has `RADIX` numbers for each chunk."""

    shift: Word
    radix: Word
    counts: Word


class Pass(NamedTuple):
    """The first pass reads `ids` and stores `length`; the others read that many entries from `source`."""

    ids: Ids | None
    source: Word | None
    entries: Word
    length: Word
    chunks: Word
    chunk_size: Word
    digit: Digit
    following: Digit | None


def _row_at(ids: Ids, position: Value) -> Value:
    length = ids.length.cast(uint32)
    row, found = locate(ids, read_id(ids, position.min(length - 1)))
    return (found & (position < length)).select(row.cast(uint32), _ABSENT)


def rank(block: Value, args: Ranking) -> None:
    """One more id than there are is ranked too. It has no row, so what comes before it is all the entries."""
    fn, length = block.fn, args.ids.length.cast(uint32)
    thread, team = threads.thread_index(fn), BLOCK // RANKED_BY_BLOCK
    rows = threads.shared_array(fn, "sorting", uint32, MOST_RANKED + BLOCK * _LOADS)
    with fn.loop(thread, length + _QUAD, BLOCK * _LOADS) as first:
        positions = [first + BLOCK * step for step in range(_LOADS)]
        for position, row in zip(positions, [_row_at(args.ids, position) for position in positions]):
            (rows + position).store(row)
    threads.barrier(fn)

    position = (block * RANKED_BY_BLOCK + thread // team).min(length)
    row, own_quad = (rows + position).load(), position & -_QUAD
    ties = row + row.ne(_ABSENT).cast(uint32)
    before = fn.variable(fn.constant(0, uint32, _QUAD))
    with each(thread % team * _QUAD, length, team * _QUAD, [before]) as quad:
        bound = (quad < own_quad).select(ties, row)
        before.value += ((rows + quad).load(_QUAD, align=16) < bound).cast(uint32)
    place = _sum_lanes(before.value)
    for distance in (1 << bit for bit in range(team.bit_length() - 1)):
        place += threads.exchange(place, distance)
    with fn.when(position.eq(length)):
        pointer(args.length, uint32).store(place)
    with fn.when(row.ne(_ABSENT) & (thread % team).eq(0)):
        earlier = fn.vector(range(_QUAD), uint32) < position - own_quad
        tied = _sum_lanes((earlier & (rows + own_quad).load(_QUAD, align=16).eq(row)).cast(uint32))
        (pointer(args.entries, uint64) + (place + tied)).store(entry(row, position))


def count(block: Value, args: Pass, items: int) -> None:
    """Counts the first digit in each chunk."""
    fn, thread = block.fn, threads.thread_index(block.fn)
    counts = threads.shared_array(fn, "sorting", uint32, RADIX)
    (counts + thread * _QUAD).store(fn.constant(0, uint32, _QUAD), align=16)
    threads.barrier(fn)
    start, stop = _chunk(block, args)
    with each(start + thread, stop, BLOCK * items) as first:
        for item, present in [_read(args, first + BLOCK * step, stop) for step in range(items)]:
            with fn.when(present):
                atomics.add(counts + digit_of(item, *args.digit[:2]), thread.like(1))
    threads.barrier(fn)
    own = (counts + thread * _QUAD).load(_QUAD, align=16)
    (pointer(args.digit.counts, uint32) + (block * RADIX + thread * _QUAD)).store(own, align=16)


def place(block: Value, args: Pass, items: int) -> None:
    """Moves a chunk's entries to where their digit puts them, in tiles of `items` for each thread."""
    fn, thread = block.fn, threads.thread_index(block.fn)
    table = threads.shared_array(fn, "sorting", uint32, _WARPS * RADIX)
    own_quads = [table + (thread * _QUAD + warp * RADIX) for warp in range(_WARPS)]
    warp_counts = table + thread // WARP * RADIX
    start, stop = _chunk(block, args)
    free = fn.variable(_first_places(block, args))
    with each(start, stop, BLOCK * items, [free]) as tile:
        first = tile + thread // WARP * (WARP * items) + thread % WARP
        found = [_read(args, first + WARP * step, stop) for step in range(items)]
        for quad in own_quads:
            quad.store(free.value.like(0), align=16)
        threads.barrier(fn)
        digits = [digit_of(item, *args.digit[:2]) for item, _ in found]
        ranks = [_rank_in_warp(warp_counts, digit, present) for digit, (_, present) in zip(digits, found)]
        threads.barrier(fn)
        for quad, counted in zip(own_quads, [quad.load(_QUAD, align=16) for quad in own_quads]):
            quad.store(free.value, align=16)
            free.value += counted
        threads.barrier(fn)
        for (item, present), digit, in_warp in zip(found, digits, ranks):
            with fn.when(present):
                _put(args, item, (warp_counts + digit).load() + in_warp)
        threads.barrier(fn)


def _chunk(block: Value, args: Pass) -> tuple[Value, Value]:
    size = args.chunk_size.cast(uint32)
    length = pointer(args.length, uint32).load() if args.ids is None else args.ids.length.cast(uint32)
    return block * size, (block * size + size).min(length)


def _read(args: Pass, position: Value, stop: Value) -> tuple[Value, Value]:
    """An entry, and whether it counts."""
    inside = position.min(stop - 1)
    if args.ids is None:
        assert args.source is not None
        return (pointer(args.source, uint64) + inside).load(invariant=True), position < stop
    row, found = locate(args.ids, read_id(args.ids, inside))
    return entry(row, position), found & (position < stop)


def _put(args: Pass, item: Value, place: Value) -> None:
    (pointer(args.entries, uint64) + place).store(item)
    if args.following is not None:
        slot = place // args.chunk_size.cast(uint32) * RADIX + digit_of(item, *args.following[:2])
        atomics.add(pointer(args.following.counts, uint32) + slot, place.like(1))


def _first_places(block: Value, args: Pass) -> Value:
    """Where this chunk's entries start for each of the thread's digits."""
    fn, thread, chunks = block.fn, threads.thread_index(block.fn), args.chunks.cast(uint32)
    counts = pointer(args.digit.counts, uint32) + thread * _QUAD
    total, earlier = (fn.variable(fn.constant(0, uint32, _QUAD)) for _ in range(2))
    with fn.when(thread * _QUAD < args.digit.radix.cast(uint32)):
        with fn.loop(0, chunks, 2 * _LOADS, carry=[total, earlier]) as first:
            others = [first + step for step in range(2 * _LOADS)]
            loaded = [(counts + other.min(chunks - 1) * RADIX).load(_QUAD, align=16) for other in others]
            for other, counted in zip(others, loaded):
                total.value += (other < chunks).select(counted, 0)
                earlier.value += (other < block).select(counted, 0)
    starts = [_sum_before(_sum_lanes(total.value))]
    for lane in range(_QUAD):
        starts.append(starts[-1] + total.value.lane(lane))
    if args.ids is not None:
        with fn.when(block.eq(0) & thread.eq(BLOCK - 1)):
            pointer(args.length, uint32).store(starts[-1])
    return fn.pack(starts[:-1]) + earlier.value


def _rank_in_warp(counts: Pointer, digit: Value, present: Value) -> Value:
    """How many entries with this digit the warp has met before this one."""
    fn, everyone = digit.fn, digit.like(-1)
    peers = fn.call("llvm.nvvm.match.any.sync.i32", [everyone, present.select(digit, _ABSENT)], uint32)
    ahead = (peers & ~(everyone << threads.thread_index(fn) % WARP)).intrinsic("ctpop")
    before = (counts + digit).load()
    _warp_barrier(fn)
    with fn.when(present & ahead.eq(0)):
        (counts + digit).store(before + peers.intrinsic("ctpop"))
    _warp_barrier(fn)
    return before + ahead


def _warp_barrier(fn: Function) -> None:
    fn.call_void("llvm.nvvm.bar.warp.sync", [fn.constant(-1, uint32)])


def _sum_before(value: Value) -> Value:
    """The sum of `value` over the earlier threads of the block."""
    fn, thread = value.fn, threads.thread_index(value.fn)
    total, before = value, value.like(0)
    for distance in (1, 2, 4, 8, 16):
        other = threads.exchange(total, distance)
        before += (thread & distance).ne(0).select(other, 0)
        total += other
    totals = threads.shared_array(fn, "warp_sums", uint32, _WARPS)
    with fn.when((thread % WARP).eq(0)):
        (totals + thread // WARP).store(total)
    threads.barrier(fn)
    earlier = fn.vector(range(_WARPS), uint32) < thread // WARP
    return before + _sum_lanes(earlier.select(totals.load(_WARPS, align=16), 0))


def _sum_lanes(value: Value) -> Value:
    return sum((value.lane(lane) for lane in range(1, value.lanes)), value.lane(0))
