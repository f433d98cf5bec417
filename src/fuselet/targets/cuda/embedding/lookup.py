"""The lookup, which copies rows, and its mirror image, which adds them back with atomics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Function
from fuselet.codegen.embedding import is_below, locate, read_id, row_pointer, widen
from fuselet.codegen.terms import storage
from fuselet.codegen.values import Pointer, Value
from fuselet.ir.dtypes import uint8, uint32, uint64
from fuselet.ir.sizes import Symbol, ceil_div
from fuselet.schedule.embedding import Gradient, Ids, Lookup, Matrix, Planner
from fuselet.schedule.plan import Plan
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.embedding import atomics, roles, vectors
from fuselet.targets.cuda.embedding.roles import Role
from fuselet.targets.cuda.embedding.vectors import Columns

# How many vectors each thread moves.
_VECTORS = 2


class Move(NamedTuple):
    """`batch` has a row for each id."""

    ids: Ids
    table: Matrix
    batch: Matrix
    columns: Columns
    vocabulary: Word | None = None


class _Point(NamedTuple):
    position: Value
    vector: Value
    token: Value
    is_own: Value


def plan(op: Lookup, hints: dict[Symbol, int], features: frozenset[str]) -> Plan:
    planner = Planner(hints)
    if 0 not in op.out.shape:
        columns, lanes = vectors.cut(planner.shapes, op.out.shape[-1], op.out.dtype)
        table, out = planner.matrix(op.table, lanes), planner.matrix(op.out, lanes)
        args = Move(planner.ids(op), table, out, columns, op.vocabulary)
        role = Role(_copy_rows, (args,), _blocks(args), (lanes,))
        planner.plan.launches.append(roles.launch("embedding", [role], features))
    return planner.plan


def atomic_sums(planner: Planner, op: Gradient) -> Role:
    """Neighbouring threads take neighbouring elements, since memory adds up one sector at a time."""
    columns = Columns.of(op.table.shape[1])
    args = Move(planner.ids(op), planner.matrix(op.table), planner.matrix(op.grad), columns)
    return Role(_add_rows, (args,), _blocks(args))


def _blocks(args: Move) -> Word:
    return ceil_div(args.ids.length * args.columns.vectors, threads.BLOCK * _VECTORS)


@contextmanager
def _points(block: Value, args: Move) -> Iterator[list[_Point]]:
    """Past the end a thread repeats its first point, which it does not own a second time."""
    first, total = (
        vectors.thread_number(block, _VECTORS),
        (args.ids.length * args.columns.vectors).cast(uint64),
    )
    with block.fn.when(first < total):
        points = []
        for number in (first + threads.BLOCK * step for step in range(_VECTORS)):
            position, vector = args.columns.place((number < total).select(number, first))
            points.append(_Point(position, vector, read_id(args.ids, position), number < total))
        yield points


def _copy_rows(block: Value, args: Move, lanes: int) -> None:
    fn = block.fn
    with _points(block, args) as points:
        values = [fn.variable(fn.constant(0, storage(args.table.dtype), lanes)) for _ in points]
        for point, value in zip(points, values):
            row, found = locate(args.ids, point.token)
            with fn.when(found):
                value.value = vectors.load(args.table, row, point.vector, lanes)
        for point, value in zip(points, values):
            vectors.store(args.batch, point.position, point.vector, value.value)
        if args.vocabulary is not None:
            faults = [~is_below(point.token, args.vocabulary) & point.vector.eq(0) for point in points]
            with fn.when(fn.pack(faults).any(), rarely=True):
                _fail_assertion(fn, "0 <= id && id < num_embeddings")


def _fail_assertion(fn: Function, condition: str) -> None:
    """The device-side assertion that torch's own kernel raises."""
    texts = {"condition": condition, "file": "fuselet", "function": "embedding"}
    message, file, function = (
        _generic(fn.table(f"assertion_{name}", [*text.encode(), 0], uint8)) for name, text in texts.items()
    )
    line, character_bytes = fn.constant(0, uint32), fn.constant(1, uint64)
    fn.call_void("__assertfail", [message, file, line, function, character_bytes])


def _generic(text: Pointer) -> Pointer:
    return Pointer(text.fn, text.fn.assign(f"addrspacecast {text} to ptr"), text.dtype)


def _add_rows(block: Value, args: Move) -> None:
    with _points(block, args) as points:
        terms = [vectors.load(args.batch, point.position, point.vector, 1) for point in points]
        for point, term in zip(points, terms):
            row, found = locate(args.ids, point.token)
            with block.fn.when(found & point.is_own):
                target = row_pointer(args.table, row, point.vector)
                atomics.add(target, widen(term, args.batch.dtype, args.table.dtype))
