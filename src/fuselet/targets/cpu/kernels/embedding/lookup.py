"""The lookup: each thread copies the rows of a share of the ids."""

from __future__ import annotations

from typing import NamedTuple

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Pointer, Value, each
from fuselet.codegen.embedding import is_below, locate, pointer, read_id
from fuselet.ir.dtypes import bool_, int64, uint8
from fuselet.ir.sizes import Symbol
from fuselet.loops.embedding import Ids, Lookup, Planner, RowMatrix
from fuselet.loops.plan import Plan
from fuselet.targets.cpu.emit.vectors import LINE_BYTES
from fuselet.targets.cpu.kernels.embedding import launching
from fuselet.targets.cpu.kernels.embedding import vectors as rows
from fuselet.targets.cpu.kernels.embedding.launching import Worker
from fuselet.targets.cpu.kernels.embedding.vectors import TableRow

_BYTES_PER_THREAD = 1 << 17

# The start of the row that is this many ids away is fetched ahead. The hardware follows a row on its own.
_AHEAD, _LINES_AHEAD = 8, 2


class Copy(NamedTuple):
    ids: Ids
    table: RowMatrix
    out: RowMatrix
    width: Word
    vocabulary: Word | None
    faults: Word


def plan(op: Lookup, hints: dict[Symbol, int], features: frozenset[str]) -> Plan:
    planner = Planner(hints)
    if 0 not in op.out.shape:
        ids, width = planner.ids(op), op.out.shape[-1]
        args = Copy(ids, planner.matrix(op.table), planner.matrix(op.out), width, op.vocabulary, op.faults)
        threads = ids.length * (width * op.out.dtype.itemsize + LINE_BYTES) // _BYTES_PER_THREAD + 1
        planner.plan.launches.append(launching.launch("embedding", _copy_rows, args, threads, features))
    return planner.plan


def _copy_rows(worker: Worker, args: Copy) -> None:
    fn = args.width.fn
    start, stop = worker.share(args.ids.length)
    with each(start, stop) as position:
        later, _ = locate(args.ids, read_id(args.ids, (position + _AHEAD).min(stop - 1)))
        upcoming = TableRow(args.table, is_below(later, args.ids.rows).select(later, 0)).start
        for line in range(_LINES_AHEAD):
            (upcoming + line * LINE_BYTES // upcoming.dtype.itemsize).prefetch(level=1)
        token = read_id(args.ids, position)
        row, found = locate(args.ids, token)
        with fn.when(found):
            _copy(args, TableRow(args.table, row), TableRow(args.out, position))
        with fn.when(~found):
            rows.clear(args.out, position, args.width)
            if args.vocabulary is not None:
                with fn.when(~is_below(token, args.vocabulary), rarely=True):
                    fn.assign(f"atomicrmw add {pointer(args.faults, int64)}, i64 1 monotonic")


def _copy(args: Copy, source: TableRow, target: TableRow) -> None:
    width: Value = args.width
    if args.table.column_stride is None:
        itemsize = args.table.dtype.itemsize
        _copy_bytes(source.start.to(uint8), target.start.to(uint8), width * itemsize, itemsize)
    else:
        with rows.vectors(width) as (lanes, column):
            target.store(lanes, column, source.load(lanes, column))


def _copy_bytes(source: Pointer, target: Pointer, nbytes: Value, least: int) -> None:
    """A call costs more than a short row does. That is two moves of a power of two, which may overlap."""
    fn = nbytes.fn

    def move(size: int) -> None:
        for offset in (0, nbytes - size):
            (target + offset).store((source + offset).load(size))

    def short(size: int) -> None:
        if size == least:
            move(size)
        else:
            fn.either(nbytes >= size, lambda: move(size), lambda: short(size // 2))

    def long() -> None:
        fn.call_void("llvm.memcpy.p0.p0.i64", [target, source, nbytes, fn.constant(0, bool_)])

    fn.either(nbytes > LINE_BYTES, long, lambda: short(LINE_BYTES // 2))
