"""Writes zeros: over a span of bytes, or over those rows of a table that no key has."""

from __future__ import annotations

from fuselet.codegen.builder import Pointer, Value, each
from fuselet.codegen.scatter import first_at_least, pointer
from fuselet.codegen.steps import storage
from fuselet.ir.dtypes import uint8, uint16, uint32, uint64
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size, ceil_div
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES
from fuselet.targets.cuda.emit.threads import BLOCK
from fuselet.targets.cuda.kernels.scatter import rank_sort, vectors
from fuselet.targets.cuda.kernels.scatter.producers import Keys
from fuselet.targets.cuda.kernels.scatter.segmented_sum import Entries, Operands
from fuselet.targets.cuda.kernels.scatter.specialization import BlockJob
from fuselet.targets.cuda.kernels.scatter.vectors import QUAD

# The stores of each thread. After a search it takes more of them to outweigh the wait.
_STORES, _STORES_AFTER_SEARCH = 8, 32

Occurring = Entries | Keys | None
"""Sorted entries, a block's worth of keys at most, or nothing."""


def span(address: Size, nbytes: Size) -> BlockJob:
    """`address` is aligned for vectors, and `nbytes` is even."""
    return BlockJob(_clear_span, (address, nbytes), ceil_div(nbytes, BLOCK * _STORES * VECTOR_BYTES))


def absent_rows(
    shapes: Shapes, occurring: Occurring, operands: Operands, lanes: int, start: Size, stop: Size
) -> BlockJob:
    stores = _STORES_AFTER_SEARCH if isinstance(occurring, Entries) else _STORES
    by_block = shapes.min(BLOCK, ceil_div(BLOCK * stores, operands.columns.vectors))
    args = occurring, operands, (start, stop, by_block)
    return BlockJob(_clear_absent_rows, args, ceil_div(stop - start, by_block), (lanes,))


def _clear_span(block: Value, address: Value, nbytes: Value) -> None:
    fn, nbytes = block.fn, nbytes.cast(uint64)
    first, whole = vectors.thread_number(block, _STORES), nbytes // VECTOR_BYTES
    for number in (first + BLOCK * step for step in range(_STORES)):
        with fn.when(number < whole):
            (pointer(address, uint32) + number * QUAD).store(fn.constant(0, uint32, QUAD), align=VECTOR_BYTES)
    tail = whole * (VECTOR_BYTES // uint16.itemsize) + first
    with fn.when(tail < nbytes // uint16.itemsize):
        (pointer(address, uint16) + tail).store(0)


def _clear_absent_rows(
    block: Value, occurring: Occurring, operands: Operands, rows: tuple[Value, ...], lanes: int
) -> None:
    fn, table, columns = block.fn, operands.table, operands.columns
    start, stop, by_block = (number.cast(uint32) for number in rows)
    first = start + block * by_block
    count = (stop - first).min(by_block)
    occurs = _mark(occurring, first, count)
    with each(threads.thread_index(fn), count * columns.vectors.cast(uint32), BLOCK) as number:
        row, vector = columns.place(number)
        with fn.when((occurs + row).load().eq(0)):
            vectors.store(table, first + row, vector, fn.constant(0, storage(table.dtype), lanes))


def _mark(occurring: Occurring, first: Value, count: Value) -> Pointer:
    """A flag in shared memory for each of the block's rows."""
    fn, thread = first.fn, threads.thread_index(first.fn)
    occurs = threads.shared_array(fn, "occurs", uint8, BLOCK)
    (occurs + thread).store(0)
    if isinstance(occurring, Entries):
        length, row = occurring.length(), first + thread
        with fn.when((thread < count) & (length > 0)):
            (place,) = first_at_least(occurring.row_at, [row], thread.like(0), length - 1)
            (occurs + thread).store(occurring.row_at(place).eq(row).cast(uint8))
    elif occurring is not None:
        row = rank_sort.rows_at(occurring, [thread])[0] - first
        threads.barrier(fn)
        with fn.when(row < count):
            (occurs + row).store(1)
    threads.barrier(fn)
    return occurs
