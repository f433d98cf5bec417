"""A rank sort of up to a few thousand keys, in one step: an entry's place is the number of lower ones."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Pointer, Value, each
from fuselet.codegen.scatter import entry, pointer
from fuselet.ir.dtypes import uint32, uint64
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES
from fuselet.targets.cuda.emit.threads import BLOCK
from fuselet.targets.cuda.kernels.scatter.producers import Keys
from fuselet.targets.cuda.kernels.scatter.vectors import QUAD, sum_lanes

MOST, BY_BLOCK, MOST_IN_BLOCK = 4096, 32, 128

ABSENT = 0xFFFFFFFF
"""The row of a key that has none."""

_LOADS = 8


def rank(block: Value, keys: Keys, entries: Value, length_address: Value) -> None:
    """One more key than there are is ranked too. It has no row, so what is lower is all the entries."""
    fn, length, team = block.fn, keys.length.cast(uint32), BLOCK // BY_BLOCK
    rows = _stage(keys, MOST, _LOADS)
    position = (block * BY_BLOCK + threads.thread_index(fn) // team).min(length)
    place = _put(pointer(entries, uint64), rows, length, position, team)
    with fn.when(position.eq(length)):
        pointer(length_address, uint32).store(place)


def rank_in_block(keys: Keys) -> Pointer:
    """The entries, in shared memory. Absent ones fill the places after them."""
    fn, length, team = keys.length.fn, keys.length.cast(uint32), BLOCK // MOST_IN_BLOCK
    entries, thread = threads.shared_array(fn, "entries", uint64, BLOCK), threads.thread_index(fn)
    (entries + thread).store(-1)
    _put(entries, _stage(keys, MOST_IN_BLOCK, 1), length, (thread // team).min(length), team)
    threads.barrier(fn)
    return entries


def rows_at(keys: Keys, positions: Sequence[Value]) -> list[Value]:
    return [found.select(row.cast(uint32), ABSENT) for row, found in keys.at(positions)]


def _stage(keys: Keys, most: int, loads: int) -> Pointer:
    """The row of each key in shared memory, followed by at least a vector of absent ones."""
    fn = keys.length.fn
    rows = threads.shared_array(fn, "rows", uint32, most + BLOCK * loads)
    with fn.loop(threads.thread_index(fn), keys.length.cast(uint32) + QUAD, BLOCK * loads) as first:
        positions = [first + BLOCK * step for step in range(loads)]
        for position, row in zip(positions, rows_at(keys, positions)):
            (rows + position).store(row)
    threads.barrier(fn)
    return rows


def _put(entries: Pointer, rows: Pointer, length: Value, position: Value, team: int) -> Value:
    """`team` neighbouring threads find the place of one key, and store its entry if it has a row."""
    fn, member = position.fn, threads.thread_index(position.fn) % team
    row, own_quad = (rows + position).load(), position & -QUAD
    with_ties = row + row.ne(ABSENT).cast(uint32)
    lower = fn.variable(fn.constant(0, uint32, QUAD))
    with each(member * QUAD, length, team * QUAD, [lower]) as quad:
        bound = (quad < own_quad).select(with_ties, row)
        lower.value += ((rows + quad).load(QUAD, align=VECTOR_BYTES) < bound).cast(uint32)
    place = sum_lanes(lower.value)
    for bit in range(team.bit_length() - 1):
        place += threads.exchange(place, 1 << bit)
    with fn.when(row.ne(ABSENT) & member.eq(0)):
        earlier = fn.vector(range(QUAD), uint32) < position - own_quad
        tied = earlier & (rows + own_quad).load(QUAD, align=VECTOR_BYTES).eq(row)
        (entries + (place + sum_lanes(tied.cast(uint32)))).store(entry(row, position))
    return place
