"""A radix sort of the keys into entries, by row and then by position. Keys that have no row come last."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Pointer, Value, Variable, each
from fuselet.codegen.scatter import digit_of, entry, is_below, pointer
from fuselet.ir.dtypes import uint32, uint64
from fuselet.ir.sizes import Size, ceil_div
from fuselet.loops.scatter import ScatterPart, ScatterPlanner, digits
from fuselet.records import NamedTuple
from fuselet.targets.cpu.kernels import launching
from fuselet.targets.cpu.kernels.launching import Worker
from fuselet.targets.cpu.kernels.scatter.producers import Producer
from fuselet.targets.cpu.kernels.scatter.vectors import LANES, clear_bytes

_MOST_BITS = 11
_SHORTEST_CHUNK, _MOST_CHUNKS = 1 << 13, 32


class EntryList(NamedTuple):
    keys: Producer
    length: Word
    rows: Word
    entries: Word


class CountingPass(NamedTuple):
    """`counts` has `radix` numbers for each chunk."""

    source: Word
    target: Word
    length: Word
    chunks: Word
    shift: Word
    radix: Word
    counts: Word


def sort(planner: ScatterPlanner, part: ScatterPart, features: frozenset[str]) -> Size:
    """Adds the launches to the plan, and gives the address of the entries."""
    length, launches = part.length, planner.plan.launches
    chunks = planner.shapes.min(ceil_div(length, _SHORTEST_CHUNK), _MOST_CHUNKS)
    source, target = planner.scratch(uint64, length), planner.scratch(uint64, length)
    passes = digits(planner.bit_length(part.rows), _MOST_BITS)
    radix = max(LANES, 1 << passes[0][1])
    counts = planner.scratch(uint32, chunks * radix)
    listed = EntryList(Producer.of(part.keys, has_columns=False), length, part.rows, source)
    launches.append(launching.launch("scatter_list", _list, listed, chunks, features))
    for shift, _ in passes:
        args = CountingPass(source, target, length, chunks, shift, radix, counts)
        launches.append(launching.launch("scatter_count", _count, args, chunks, features))
        launches.append(launching.launch("scatter_place", _place, args, chunks, features))
        source, target = target, source
    return source


def _list(worker: Worker, args: EntryList) -> None:
    with each(*worker.share(args.length)) as position:
        key = args.keys.element(position)
        row = is_below(key, args.rows).select(key, args.rows)
        (pointer(args.entries, uint64) + position).store(entry(row, position))


def _count(worker: Worker, args: CountingPass) -> None:
    with each(*worker.share(args.chunks)) as chunk:
        counts = pointer(args.counts, uint32) + chunk * args.radix
        clear_bytes(counts, args.radix * uint32.itemsize)
        with _tally(args, chunk, counts):
            pass


def _place(worker: Worker, args: CountingPass) -> None:
    free = worker.number.fn.stack_array(uint32, 1 << _MOST_BITS)
    with each(*worker.share(args.chunks)) as chunk:
        _first_places(args, chunk, free)
        with _tally(args, chunk, free) as (item, place):
            (pointer(args.target, uint64) + place).store(item)


@contextmanager
def _tally(args: CountingPass, chunk: Value, counters: Pointer) -> Iterator[tuple[Value, Value]]:
    """Each entry of a chunk, and the counter of its digit, which then goes up."""
    with each(*Worker(chunk, args.chunks).share(args.length)) as position:
        item = (pointer(args.source, uint64) + position).load()
        counter = counters + digit_of(item, args.shift, args.radix)
        count = counter.load()
        counter.store(count + 1)
        yield item, count


def _first_places(args: CountingPass, chunk: Value, free: Pointer) -> None:
    """Where the chunk's entries start for each digit."""
    fn = chunk.fn
    zeros = fn.constant(0, uint32, LANES)
    lower = Variable(zeros)
    with fn.loop(0, args.radix, LANES, carry=[lower]) as digit:
        total, earlier = Variable(zeros), Variable(zeros)
        with fn.loop(0, args.chunks, carry=[total, earlier]) as other:
            counted = (pointer(args.counts, uint32) + (other * args.radix + digit)).load(LANES)
            total.value += counted
            earlier.value += (other < chunk).select(counted, 0)
        running = total.value
        for distance in (1 << bit for bit in range(LANES.bit_length() - 1)):
            running += zeros.shuffle(range(LANES - distance, 2 * LANES - distance), running)
        (free + digit).store(lower.value + running - total.value + earlier.value)
        lower.value += running.lane(LANES - 1)
