"""Writes zeros: over a span of bytes, or over those rows of a table that no entry has."""

from __future__ import annotations

from typing import NamedTuple

from fuselet.codegen.arguments import Word
from fuselet.codegen.embedding import each, first_at_least, pointer
from fuselet.codegen.terms import storage
from fuselet.codegen.values import Value
from fuselet.ir.dtypes import uint8, uint16, uint32, uint64
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size, ceil_div
from fuselet.schedule.embedding import Matrix
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.embedding import vectors
from fuselet.targets.cuda.embedding.roles import Role
from fuselet.targets.cuda.embedding.sums import Entries
from fuselet.targets.cuda.embedding.vectors import VECTOR_BYTES, Columns
from fuselet.targets.cuda.threads import BLOCK

_FILL_STORES = 8

# Enough stores for each thread of a block to outweigh the search that comes before them.
_STORES_AFTER_SEARCH = 32


class Span(NamedTuple):
    address: Word
    nbytes: Word


class Absent(NamedTuple):
    entries: Entries | None
    table: Matrix
    columns: Columns
    start: Word
    stop: Word
    rows_by_block: Word


def span(address: Size, nbytes: Size) -> Role:
    """`address` is aligned for vectors, and `nbytes` is even."""
    blocks = ceil_div(nbytes, BLOCK * _FILL_STORES * VECTOR_BYTES)
    return Role(_clear_span, Span(address, nbytes), blocks, (_FILL_STORES,))


def absent_rows(
    shapes: Shapes,
    entries: Entries | None,
    table: Matrix,
    columns: Columns,
    lanes: int,
    rows: tuple[Size, Size],
) -> Role:
    by_block = shapes.min(BLOCK, ceil_div(BLOCK * _STORES_AFTER_SEARCH, columns.vectors))
    args = Absent(entries, table, columns, *rows, by_block)
    return Role(_clear_absent_rows, args, ceil_div(rows[1] - rows[0], by_block), (lanes,))


def _clear_span(block: Value, args: Span, stores: int) -> None:
    fn, nbytes = block.fn, args.nbytes.cast(uint64)
    first, whole = vectors.thread_number(block, stores), nbytes // VECTOR_BYTES
    for number in (first + BLOCK * step for step in range(stores)):
        with fn.when(number < whole):
            (pointer(args.address, uint32) + number * 4).store(fn.constant(0, uint32, 4), align=VECTOR_BYTES)
    tail = whole * (VECTOR_BYTES // 2) + first
    with fn.when(tail < nbytes // 2):
        (pointer(args.address, uint16) + tail).store(0)


def _clear_absent_rows(block: Value, args: Absent, lanes: int) -> None:
    fn, thread = block.fn, threads.thread_index(block.fn)
    first = args.start.cast(uint32) + block * args.rows_by_block.cast(uint32)
    rows = (args.stop.cast(uint32) - first).min(args.rows_by_block.cast(uint32))
    present = threads.shared_array(fn, "present", uint8, BLOCK)
    (present + thread).store(0)
    if args.entries is not None:
        length = args.entries.length()
        with fn.when((thread < rows) & (length > 0)):
            (place,) = first_at_least(args.entries.row_at, [first + thread], thread.like(0), length - 1)
            (present + thread).store(args.entries.row_at(place).eq(first + thread).cast(uint8))
    threads.barrier(fn)
    with each(thread, rows * args.columns.vectors.cast(uint32), BLOCK) as number:
        row, vector = args.columns.place(number)
        with fn.when((present + row).load().eq(0)):
            vectors.store(args.table, first + row, vector, fn.constant(0, storage(args.table.dtype), lanes))
