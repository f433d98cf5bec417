"""A rank sort of up to a few thousand ids, in one step: an entry's place is the number of lower ones."""

from __future__ import annotations

from fuselet.codegen.builder import Pointer, Value, each
from fuselet.codegen.embedding import entry, locate, pointer, read_id
from fuselet.ir.dtypes import uint32, uint64
from fuselet.loops.embedding import Ids
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.threads import BLOCK
from fuselet.targets.cuda.kernels.embedding.vectors import QUAD, VECTOR_BYTES, sum_lanes

MOST, BY_BLOCK, MOST_IN_BLOCK = 4096, 32, 128

ABSENT = 0xFFFFFFFF
"""The row of an id that has none."""

_LOADS = 8


def rank(block: Value, ids: Ids, entries: Value, length_address: Value) -> None:
    """One more id than there are is ranked too. It has no row, so what is lower is all the entries."""
    fn, length, team = block.fn, ids.length.cast(uint32), BLOCK // BY_BLOCK
    rows = _stage(ids, MOST, _LOADS)
    position = (block * BY_BLOCK + threads.thread_index(fn) // team).min(length)
    place = _put(pointer(entries, uint64), rows, length, position, team)
    with fn.when(position.eq(length)):
        pointer(length_address, uint32).store(place)


def rank_in_block(ids: Ids) -> Pointer:
    """The entries, in shared memory. Absent ones fill the places after them."""
    fn, length, team = ids.length.fn, ids.length.cast(uint32), BLOCK // MOST_IN_BLOCK
    entries, thread = threads.shared_array(fn, "entries", uint64, BLOCK), threads.thread_index(fn)
    (entries + thread).store(-1)
    _put(entries, _stage(ids, MOST_IN_BLOCK, 1), length, (thread // team).min(length), team)
    threads.barrier(fn)
    return entries


def row_at(ids: Ids, position: Value) -> Value:
    length: Value = ids.length.cast(uint32)
    row, found = locate(ids, read_id(ids, position.min(length - 1)))
    return (found & (position < length)).select(row.cast(uint32), ABSENT)


def _stage(ids: Ids, most: int, loads: int) -> Pointer:
    """The row of each id in shared memory, followed by at least a vector of absent ones."""
    fn = ids.length.fn
    rows = threads.shared_array(fn, "rows", uint32, most + BLOCK * loads)
    with fn.loop(threads.thread_index(fn), ids.length.cast(uint32) + QUAD, BLOCK * loads) as first:
        positions = [first + BLOCK * step for step in range(loads)]
        for position, row in zip(positions, [row_at(ids, position) for position in positions]):
            (rows + position).store(row)
    threads.barrier(fn)
    return rows


def _put(entries: Pointer, rows: Pointer, length: Value, position: Value, team: int) -> Value:
    """`team` neighbouring threads find the place of one id, and store its entry if it has a row."""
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
