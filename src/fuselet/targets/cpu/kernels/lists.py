"""Kernels over lists of tensors. Threads claim runs of pieces as they go, since pieces differ in cost.

The parameters are the thread count, the first piece or item that nobody has claimed, and the table's address.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from fuselet.codegen.builder import Function, Module, Pointer, Value, Variable
from fuselet.ir.dtypes import int64
from fuselet.loops import summation
from fuselet.loops.lists import ListPlan, ListStage
from fuselet.loops.nest import Access, Nest
from fuselet.loops.plan import Kernel
from fuselet.targets.cpu.emit.costs import element_cost
from fuselet.targets.cpu.emit.iteration import Span, divide
from fuselet.targets.cpu.emit.scope import Scope, VectorWrite
from fuselet.targets.cpu.emit.vectors import LINE_BYTES
from fuselet.targets.cpu.kernels.entry_point import NestBody, emit_body
from fuselet.targets.list_table import ListKernel, TableReader, kernel_name

PIECE = summation.ROW_PIECE

_WORK_PER_THREAD = 100_000
_ITEMS_PER_THREAD = 2000
_CLAIMS_PER_THREAD = 16
_BYTES_AHEAD = 4096

# Lists of so many elements would not stay in a cache anyway.
_UNCACHED_ELEMENTS = 1 << 24


def list_kernel(plan: ListPlan, stage: ListStage, features: frozenset[str]) -> ListKernel:
    bare = plan._replace(stages=())
    emit = functools.partial(_emit, bare, stage, features)
    kernel = Kernel(kernel_name(stage), (bare, stage, sorted(features)), emit)
    elements = _WORK_PER_THREAD // element_cost(stage.nest) + 1
    return ListKernel(kernel, grain=elements if stage.over == "pieces" else _ITEMS_PER_THREAD)


def _emit(plan: ListPlan, stage: ListStage, features: frozenset[str]) -> Module:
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
                emit_body(scope, NestBody(stage.nest), Span(item.like(0), item.like(1)))
        begin.value = _claim(params + 1, share)
    fn.emit("fence seq_cst")
    fn.finish()
    return module


def _claim(counter: Pointer, amount: Value) -> Value:
    return counter.fn.value(f"atomicrmw add {counter}, {amount} monotonic", int64)


def _emit_pieces(table: TableReader, stage: ListStage, claimed: Span, piece: int) -> None:
    fn, position = claimed.begin.fn, Variable(claimed.begin)
    with fn.repeat(lambda: position.value < claimed.end, position):
        item = table.item_of(position.value)
        first = table.first_piece(item)
        span = Span(position.value - first, (claimed.end - first).min(table.piece_count(item)))
        position.value = first + span.end
        if stage.nest.kind == "map":
            span = Span(span.begin * piece, (span.end * piece).min(table.length(item)))
        is_huge = (table.pieces >= _UNCACHED_ELEMENTS // piece) & (table.length(item) >= piece)
        emit_body(_Streaming(fn, stage.nest, table.params(stage, item), is_huge), NestBody(stage.nest), span)


class _Streaming(Scope):
    """Lists seldom fit in a cache, and the processor's own prefetcher stops at the end of each page.

    Where they are huge, what is written and never read goes past the caches, which would first fetch it.
    """

    def __init__(self, fn: Function, nest: Nest, params: Sequence[Value], is_huge: Value) -> None:
        super().__init__(fn, nest, params)
        read = set(nest.loads)
        self._read_streams = [access for access in nest.accesses if access.axes and access in read]
        self._unread = [access for access, _ in nest.stores if access not in read]
        self._is_huge = is_huge

    @contextmanager
    def vectors(
        self, axis: int, count: Value, carry: Sequence[Variable] = (), *, only_stores: bool = False
    ) -> Iterator[tuple[Scope, Value]]:
        with super().vectors(axis, count, carry, only_stores=only_stores) as (vector, start):
            _fetch_ahead(vector, self._read_streams, axis)
            if self._unread:
                with self.fn.when(~self._is_huge):
                    _fetch_ahead(vector, self._unread, axis)
            yield vector, start

    def write(self, writes: Iterable[VectorWrite]) -> None:
        usual = []
        for write in writes:
            if write.access in self._unread:
                self._write_unread(write)
            else:
                usual.append(write)
        super().write(usual)

    def _write_unread(self, write: VectorWrite) -> None:
        pointer, vector = self.pointer(write.access, write.extra), write.raw.splat(self.width)
        align = min(self.width * write.access.dtype.itemsize, LINE_BYTES)
        fits = self.lanes.count.eq(self.width) & (pointer.address() & (align - 1)).eq(0)
        self.fn.either(
            self._is_huge & fits,
            lambda: pointer.store_past_caches(vector, align=align),
            lambda: Scope.write(self, [write]),
        )


def _fetch_ahead(vector: Scope, accesses: Sequence[Access], axis: int) -> None:
    for access in accesses:
        vector.prefetch([access], axis, _BYTES_AHEAD // access.dtype.itemsize)
