"""The lookup, which copies rows, and its mirror image, which adds them back with atomics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Value
from fuselet.codegen.embedding import is_below, locate, read_id, row_pointer, widen
from fuselet.codegen.steps import storage
from fuselet.ir.dtypes import uint64
from fuselet.ir.sizes import Size, Symbol, ceil_div
from fuselet.loops.embedding import Gradient, Ids, Lookup, Planner, RowMatrix
from fuselet.loops.plan import Plan
from fuselet.targets.cuda.emit import assertions, threads
from fuselet.targets.cuda.kernels.embedding import atomics, specialization, vectors
from fuselet.targets.cuda.kernels.embedding.specialization import BlockJob, SpecializedLaunch
from fuselet.targets.cuda.kernels.embedding.vectors import VectorColumns

# A thread of the lookup moves this much of a row, in no more vectors than this.
_BYTES, _MOST_VECTORS = 32, 8


class Move(NamedTuple):
    """`batch` has a row for each id. `team` threads share the `vectors` of a row."""

    ids: Ids
    table: RowMatrix
    batch: RowMatrix
    vectors: Word
    team: VectorColumns

    def blocks(self) -> Size:
        return ceil_div(self.ids.length * self.team.vectors, threads.BLOCK)


def plan(op: Lookup, hints: dict[Symbol, int], features: frozenset[str]) -> Plan:
    planner = Planner(hints)
    if 0 not in op.out.shape:
        columns, lanes = vectors.cut(planner.shapes, op.out.shape[-1], op.out.dtype)
        count = min(_BYTES // (lanes * op.out.dtype.itemsize), _MOST_VECTORS)
        table, out = planner.matrix(op.table, lanes), planner.matrix(op.out, lanes)
        team = VectorColumns.of(ceil_div(columns.vectors, count))
        move = Move(planner.ids(op), table, out, columns.vectors, team)
        job = BlockJob(_copy_rows, (move, op.vocabulary), move.blocks(), (lanes, count))
        planner.plan.launches.append(specialization.launch(SpecializedLaunch("embedding", [job]), features))
    return planner.plan


def atomic_sums(planner: Planner, op: Gradient) -> BlockJob:
    """Neighbouring threads take neighbouring elements, since memory adds up a sector at a time."""
    width = op.table.shape[1]
    move = Move(
        planner.ids(op), planner.matrix(op.table), planner.matrix(op.grad), width, VectorColumns.of(width)
    )
    return BlockJob(_add_rows, (move,), move.blocks())


@contextmanager
def _own_place(block: Value, move: Move) -> Iterator[tuple[Value, Value]]:
    """The position of the thread's id, and the first of its vectors."""
    number = vectors.thread_number(block)
    with block.fn.when(number < (move.ids.length * move.team.vectors).cast(uint64)):
        yield move.team.place(number)


def _copy_rows(block: Value, move: Move, vocabulary: Value | None, lanes: int, count: int) -> None:
    fn, step, last = block.fn, move.team.vectors.cast(uint64), move.vectors.cast(uint64) - 1
    with _own_place(block, move) as (position, first):
        # Past the end of the row a thread copies the first of its vectors again, which needs no branch.
        own = [(vector <= last).select(vector, first) for vector in (first + step * n for n in range(count))]
        values = [fn.variable(fn.constant(0, storage(move.table.dtype), lanes)) for _ in own]
        token = read_id(move.ids, position)
        row, found = locate(move.ids, token)
        with fn.when(found):
            for vector, value in zip(own, values):
                value.value = vectors.load(move.table, row, vector, lanes)
        for vector, value in zip(own, values):
            vectors.store(move.batch, position, vector, value.value)
        if vocabulary is not None:
            with fn.when(~is_below(token, vocabulary) & first.eq(0), rarely=True):
                assertions.fail(fn, "embedding", "0 <= id && id < num_embeddings")


def _add_rows(block: Value, move: Move) -> None:
    with _own_place(block, move) as (position, column):
        term = widen(vectors.load(move.batch, position, column, 1), move.batch.dtype, move.table.dtype)
        row, found = locate(move.ids, read_id(move.ids, position))
        with block.fn.when(found):
            atomics.add(row_pointer(move.table, row, column), term)
