"""A radix sort of the keys that have a row into entries, by row and then by position.

Its digits are wide enough for a million rows in two passes. It has no launch for prefix sums: the chunks are
few, so each adds up the counts of all the others. Nor has it one to count any digit but the first: a pass
counts the next digit as it places each entry.
"""

from __future__ import annotations

import itertools

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Pointer, Value, each
from fuselet.codegen.scatter import digit_of, entry, pointer
from fuselet.ir.dtypes import uint32, uint64
from fuselet.ir.sizes import Size, ceil_div
from fuselet.loops.scatter import ScatterPlanner, digits
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES
from fuselet.targets.cuda.emit.threads import BLOCK, WARP
from fuselet.targets.cuda.kernels.scatter import atomics
from fuselet.targets.cuda.kernels.scatter.producers import Keys
from fuselet.targets.cuda.kernels.scatter.specialization import BlockJob, SpecializedLaunch
from fuselet.targets.cuda.kernels.scatter.vectors import QUAD, sum_lanes

# A thread looks after a vector of digits, and takes `_ITEMS` entries of each tile.
_RADIX, _ITEMS = QUAD * BLOCK, 4
_MOST_CHUNKS, _CHUNKS_AT_ONCE = 128, 16
_WARPS = BLOCK // WARP


class Digit(NamedTuple):
    """`counts` has `_RADIX` numbers for each chunk."""

    shift: Word
    radix: Word
    counts: Word


class RadixPass(NamedTuple):
    """The first pass reads `keys` and stores `length`; the others read that many entries from `source`."""

    keys: Keys | None
    source: Word | None
    entries: Word
    length: Word
    chunks: Word
    chunk_size: Word
    digit: Digit
    following: Digit | None


class Sort:
    """It needs `spare_bytes` of memory, and `zeroed_bytes` that are zeros by the end of its first stage."""

    def __init__(self, planner: ScatterPlanner, keys: Keys) -> None:
        self._keys, tile = keys, BLOCK * _ITEMS
        self._digits = digits(planner.bit_length(keys.rows - 1), _RADIX.bit_length() - 1)
        self._chunk_size = tile * ceil_div(keys.length, tile * _MOST_CHUNKS)
        self._chunks = ceil_div(keys.length, self._chunk_size)
        self._counts_bytes = self._chunks * _RADIX * uint32.itemsize
        later_passes = len(self._digits) - 1
        self.spare_bytes: Size = self._counts_bytes + (keys.length * uint64.itemsize if later_passes else 0)
        self.zeroed_bytes: Size = self._counts_bytes * later_passes

    def stages(
        self, entries: Size, length_address: Size, spare: Size, zeroed: Size
    ) -> list[SpecializedLaunch]:
        counts = [spare, *(zeroed + self._counts_bytes * number for number in range(len(self._digits) - 1))]
        remaining = [Digit(low, 1 << bits, address) for (low, bits), address in zip(self._digits, counts)]
        args = RadixPass(
            self._keys, None, 0, length_address, self._chunks, self._chunk_size, remaining[0], None
        )
        stages = [SpecializedLaunch("scatter_count", [BlockJob(_count, (args,), self._chunks)])]
        while remaining:
            target = entries if len(remaining) % 2 else spare + self._counts_bytes
            digit, *remaining = remaining
            args = args._replace(entries=target, digit=digit, following=next(iter(remaining), None))
            stages.append(SpecializedLaunch("scatter_place", [BlockJob(_place, (args,), self._chunks)]))
            args = args._replace(keys=None, source=target)
        return stages


def _count(block: Value, args: RadixPass) -> None:
    """Counts the first digit in each chunk."""
    fn, thread = block.fn, threads.thread_index(block.fn)
    counts = threads.shared_array(fn, "sorting", uint32, _RADIX)
    (counts + thread * QUAD).store(fn.constant(0, uint32, QUAD), align=VECTOR_BYTES)
    threads.barrier(fn)
    start, stop = _chunk(block, args)
    with each(start + thread, stop, BLOCK * _ITEMS) as first:
        for item, present in _read(args, first, BLOCK, stop):
            with fn.when(present):
                atomics.add(counts + digit_of(item, *args.digit[:2]), thread.like(1))
    threads.barrier(fn)
    own = (counts + thread * QUAD).load(QUAD, align=VECTOR_BYTES)
    (pointer(args.digit.counts, uint32) + (block * _RADIX + thread * QUAD)).store(own, align=VECTOR_BYTES)


def _place(block: Value, args: RadixPass) -> None:
    """Moves a chunk's entries to where their digit puts them, in tiles of `_ITEMS` for each thread."""
    fn, thread = block.fn, threads.thread_index(block.fn)
    table = threads.shared_array(fn, "sorting", uint32, _WARPS * _RADIX)
    own_quads = [table + (thread * QUAD + warp * _RADIX) for warp in range(_WARPS)]
    warp_counts = table + thread // WARP * _RADIX
    start, stop = _chunk(block, args)
    own = thread // WARP * (WARP * _ITEMS) + thread % WARP
    # A tile's entries are read while the one before is placed.
    waiting = [[*map(fn.variable, pair)] for pair in _read(args, start + own, WARP, stop.max(1))]
    free = fn.variable(_first_places(block, args))
    with each(start, stop, BLOCK * _ITEMS, [free, *itertools.chain(*waiting)]) as tile:
        found = [(pair[0].value, pair[1].value) for pair in waiting]
        for pair, later in zip(waiting, _read(args, tile + own + BLOCK * _ITEMS, WARP, stop)):
            pair[0].value, pair[1].value = later
        for quad in own_quads:
            quad.store(free.value.like(0), align=VECTOR_BYTES)
        threads.barrier(fn)
        digits = [digit_of(item, *args.digit[:2]) for item, _ in found]
        ranks = [_rank_in_warp(warp_counts, digit, present) for digit, (_, present) in zip(digits, found)]
        threads.barrier(fn)
        for quad, counted in zip(own_quads, [quad.load(QUAD, align=VECTOR_BYTES) for quad in own_quads]):
            quad.store(free.value, align=VECTOR_BYTES)
            free.value += counted
        threads.barrier(fn)
        for (item, present), digit, in_warp in zip(found, digits, ranks):
            with fn.when(present):
                _put(args, item, (warp_counts + digit).load() + in_warp)
        threads.barrier(fn)


def _chunk(block: Value, args: RadixPass) -> tuple[Value, Value]:
    size = args.chunk_size.cast(uint32)
    length = pointer(args.length, uint32).load() if args.keys is None else args.keys.length.cast(uint32)
    return block * size, (block * size + size).min(length)


def _read(args: RadixPass, first: Value, step: int, stop: Value) -> list[tuple[Value, Value]]:
    """A thread's entries of one tile, and whether each counts."""
    positions = [first + step * item for item in range(_ITEMS)]
    if args.keys is None:
        assert args.source is not None
        return [((pointer(args.source, uint64) + at.min(stop - 1)).load(), at < stop) for at in positions]
    keys = zip(args.keys.at(positions), positions, strict=True)
    return [(entry(row, at), found & (at < stop)) for (row, found), at in keys]


def _put(args: RadixPass, item: Value, place: Value) -> None:
    (pointer(args.entries, uint64) + place).store(item)
    if args.following is not None:
        slot = place // args.chunk_size.cast(uint32) * _RADIX + digit_of(item, *args.following[:2])
        atomics.add(pointer(args.following.counts, uint32) + slot, place.like(1))


def _first_places(block: Value, args: RadixPass) -> Value:
    """Where this chunk's entries start for each of the thread's digits."""
    fn, thread, chunks = block.fn, threads.thread_index(block.fn), args.chunks.cast(uint32)
    counts = pointer(args.digit.counts, uint32) + thread * QUAD
    total, earlier = (fn.variable(fn.constant(0, uint32, QUAD)) for _ in range(2))
    with fn.when(thread * QUAD < args.digit.radix.cast(uint32)):
        with fn.loop(0, chunks, _CHUNKS_AT_ONCE, carry=[total, earlier]) as first:
            others = [first + step for step in range(_CHUNKS_AT_ONCE)]
            loaded = [
                (counts + other.min(chunks - 1) * _RADIX).load(QUAD, align=VECTOR_BYTES) for other in others
            ]
            for other, counted in zip(others, loaded):
                total.value += (other < chunks).select(counted, 0)
                earlier.value += (other < block).select(counted, 0)
    starts = [_sum_before(sum_lanes(total.value))]
    for lane in range(QUAD):
        starts.append(starts[-1] + total.value.lane(lane))
    if args.keys is not None:
        with fn.when(block.eq(0) & thread.eq(BLOCK - 1)):
            pointer(args.length, uint32).store(starts[-1])
    return fn.pack(starts[:-1]) + earlier.value


def _rank_in_warp(counts: Pointer, digit: Value, present: Value) -> Value:
    """How many entries with this digit the warp has met before this one."""
    fn, everyone = digit.fn, digit.like(-1)
    peers = threads.ballot(present)
    for bit in range(_RADIX.bit_length() - 1):  # `match.any` takes a turn for each distinct digit.
        is_set = (digit & 1 << bit).ne(0)
        peers &= threads.ballot(is_set) ^ is_set.select(digit.like(0), everyone)
    ahead = (peers & ~(everyone << threads.thread_index(fn) % WARP)).intrinsic("ctpop")
    before = (counts + digit).load()
    threads.warp_barrier(fn)
    with fn.when(present & ahead.eq(0)):
        (counts + digit).store(before + peers.intrinsic("ctpop"))
    threads.warp_barrier(fn)
    return before + ahead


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
    return before + sum_lanes(earlier.select(totals.load(_WARPS, align=VECTOR_BYTES), 0))
