"""Kernels over lists of tensors. Threads claim runs of pieces as they go, since pieces differ in cost.

The parameters are the thread count, the first piece or item that nobody has claimed, and the table's address.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuselet.codegen.builder import Module, Variable
from fuselet.codegen.values import Pointer, Value
from fuselet.ir.dtypes import int64
from fuselet.schedule.lists import ListPlan, Stage
from fuselet.schedule.plan import Kernel
from fuselet.targets.cpu.costs import element_cost
from fuselet.targets.cpu.kernels import Body, emit_body
from fuselet.targets.cpu.scope import Scope
from fuselet.targets.cpu.walks import Span, divide
from fuselet.targets.table import ListKernel, TableReader, kernel_name

PIECE = 1 << 14

_WORK_PER_THREAD = 100_000
_ITEMS_PER_THREAD = 2000
_CLAIMS_PER_THREAD = 16
_BYTES_AHEAD = 2048


def list_kernel(plan: ListPlan, stage: Stage, features: frozenset[str]) -> ListKernel:
    bare = plan._replace(stages=())
    emit = functools.partial(_emit, bare, stage, features)
    kernel = Kernel(kernel_name(stage), (bare, stage, sorted(features)), emit)
    elements = _WORK_PER_THREAD // element_cost(stage.nest) + 1
    return ListKernel(kernel, grain=elements if stage.over == "pieces" else _ITEMS_PER_THREAD)


def _emit(plan: ListPlan, stage: Stage, features: frozenset[str]) -> Module:
    module = Module(features)
    fn = module.function(kernel_name(stage))
    params = fn.pointer_parameter(int64)
    table = TableReader((params + 2).load().as_pointer(int64), plan)
    work = table.pieces if stage.over == "pieces" else table.items
    share = divide(work, params.load() * _CLAIMS_PER_THREAD) + 1
    begin = fn.variable(_claim(params + 1, share))
    with fn.when(begin.value < work), fn.repeat(lambda: begin.value < work, begin):
        claimed = Span(begin.value, (begin.value + share).min(work))
        if stage.over == "pieces":
            _emit_pieces(table, stage, claimed, plan.piece)
        else:
            with fn.loop(*claimed) as item:
                scope = Scope(fn, stage.nest, table.params(stage, item))
                emit_body(scope, Body(stage.nest), Span(item.like(0), item.like(1)))
        begin.value = _claim(params + 1, share)
    fn.finish()
    return module


def _claim(counter: Pointer, amount: Value) -> Value:
    return counter.fn.value(f"atomicrmw add {counter}, {amount} monotonic", int64)


def _emit_pieces(table: TableReader, stage: Stage, claimed: Span, piece: int) -> None:
    fn, position = claimed.begin.fn, Variable(claimed.begin)
    with fn.repeat(lambda: position.value < claimed.end, position):
        item = table.item_of(position.value)
        first = table.first_piece(item)
        span = Span(position.value - first, (claimed.end - first).min(table.piece_count(item)))
        position.value = first + span.end
        if stage.nest.kind == "map":
            span = Span(span.begin * piece, (span.end * piece).min(table.length(item)))
        emit_body(_Streaming(fn, stage.nest, table.params(stage, item)), Body(stage.nest), span)


class _Streaming(Scope):
    """Lists seldom fit in a cache, and the processor's own prefetcher stops at the end of each page."""

    @contextmanager
    def vectors(
        self, axis: int, count: Value, carry: Sequence[Variable] = (), *, only_stores: bool = False
    ) -> Iterator[tuple[Scope, Value]]:
        with super().vectors(axis, count, carry, only_stores=only_stores) as (vector, start):
            for access in self.nest.accesses:
                if access.axes:
                    vector.prefetch([access], axis, _BYTES_AHEAD // access.dtype.itemsize)
            yield vector, start
