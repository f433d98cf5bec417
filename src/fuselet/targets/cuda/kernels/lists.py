"""Kernels over lists of tensors. A block takes one piece, or one item.

The table is the kernel's only parameter, passed by value: it needs no copy from the host, and a CUDA graph
keeps it. Which elements a thread takes, and in what order, does not depend on their alignment.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fuselet.codegen.builder import Function, Module, Value
from fuselet.codegen.steps import storage
from fuselet.ir import ops
from fuselet.ir.dtypes import int64, uint32
from fuselet.loops.lists import ListPlan, ListStage
from fuselet.loops.nest import Access, Nest
from fuselet.loops.plan import Kernel
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.block_reduce import RowReduce, Total
from fuselet.targets.cuda.emit.layout import Code, alignment, loads, natural_lanes
from fuselet.targets.cuda.emit.scope import Body, Point
from fuselet.targets.cuda.emit.threads import BLOCK, WARP
from fuselet.targets.list_table import WORD, ListKernel, TableReader, kernel_name

PIECE = 8192

# The loads that a thread starts before it uses any. A lone input leaves registers for more.
_LOADS_IN_FLIGHT, _LONE_LOADS = 4, 8


def most_words(features: frozenset[str]) -> int:
    """The size of the table, which a launch must fill."""
    return (32760 if "large_parameters" in features else 4096) // WORD


def list_kernel(plan: ListPlan, stage: ListStage, features: frozenset[str]) -> ListKernel:
    bare = plan._replace(stages=())
    block = WARP if stage.over == "items" and stage.nest.kind == "map" else BLOCK
    emit = functools.partial(_emit, bare, stage, block, features)
    return ListKernel(Kernel(kernel_name(stage), (bare, stage, most_words(features)), emit), threads=block)


def _emit(plan: ListPlan, stage: ListStage, block: int, features: frozenset[str]) -> Module:
    fn = threads.entry_point(kernel_name(stage), features, block)
    table = TableReader(fn.pointer_parameter(int64, f"byval([{most_words(features)} x i64]) align 8"), plan)
    number = threads.block_index(fn).cast(int64)
    if stage.over == "items":
        _emit_item(fn, stage.nest, table.params(stage, number))
    else:
        item = table.item_of(number)
        _Piece(fn, stage.nest, table.params(stage, item), number - table.first_piece(item), plan.piece).emit()
    fn.finish()
    return fn.module


def _body(fn: Function, nest: Nest, params: Sequence[Value], lanes: int, aligned: Sequence[Access]) -> Body:
    return Body(fn, Code(nest, lanes, False, tuple(aligned), rereads=True), params)


def _point(body: Body, index: Value, valid: Value | None = None) -> Point:
    indices = [index.like(0), index] if body.nest.reduced else [index]
    return Point(body, indices, body.code.lanes, valid)


def _combine_block(fn: Function, totals: Sequence[Total]) -> None:
    if totals:
        RowReduce(fn.constant(BLOCK, uint32), threads.thread_index(fn)).combine(totals)


def _emit_item(fn: Function, nest: Nest, params: Sequence[Value]) -> None:
    body, thread = _body(fn, nest, params, 1, ()), threads.thread_index(fn)
    reductions = {number: step for number, step in enumerate(nest.steps) if step.op is ops.REDUCE}
    totals = [Total(fn, step.attr, step.dtype) for step in reductions.values()]
    if totals:
        count, wanted = body.count(nest.reduced[0]), [step.args[0] for step in reductions.values()]
        carried = [total.variable for total in totals]
        with fn.loop(thread.like(0), count, BLOCK * _LOADS_IN_FLIGHT, carry=carried) as start:
            for point in _loaded_points(body, start + thread, count, _LOADS_IN_FLIGHT, wanted):
                point.evaluate(wanted)
                for total, value in zip(totals, wanted, strict=True):
                    total.include(point.values[value], point.valid)
    _combine_block(fn, totals)
    with fn.when(thread.eq(0)):
        point = _point(body, thread.like(0))
        point.values.update(zip(reductions, (total.value for total in totals), strict=True))
        point.store(nest.stores)


def _loaded_points(body: Body, first: Value, stop: Value, count: int, wanted: Sequence[int]) -> list[Point]:
    """`count` points, a block's width apart, with their loads started. One from `stop` on is not valid."""
    indices = [first + n * BLOCK * body.code.lanes for n in range(count)]
    points = [_point(body, (index < stop).select(index, 0), index < stop) for index in indices]
    for point in points:
        point.preload(number for number in body.nest.needed(wanted) if body.nest.steps[number].axes)
    return points


class _Piece:
    """Thread `t` owns the vectors `t`, `t + BLOCK`... It moves them whole if it can, and else by element."""

    def __init__(self, fn: Function, nest: Nest, params: list[Value], number: Value, size: int) -> None:
        self._fn, self._nest, self._number, self._size = fn, nest, number, size
        self._moving = [access for access in nest.accesses if access.axes]
        start = number * size
        self._count = (params[(nest.reduced or nest.kept)[0].slot] - start).min(size).cast(uint32)
        # From here on the piece is all there is, and indices have 32 bits however long the tensor.
        self._params = list(params)
        for access in self._moving:
            self._params[access.base.slot] = params[access.base.slot] + start * access.dtype.itemsize
        self._lanes, self._thread = natural_lanes(nest), threads.thread_index(fn)
        self._wanted = [each.value for each in nest.stores] + [each.value for each in nest.partials]
        self._totals = [Total(fn, each.kind, each.access.dtype) for each in nest.partials]
        self._carried = [total.variable for total in self._totals]
        self._base = _point(_body(fn, nest, self._params, 1, ()), self._thread.like(0))

    def emit(self) -> None:
        fn, misaligned = self._fn, self._fn.constant(0)
        self._base.hoist(self._wanted, axes=-1)
        for access in self._moving:
            misaligned |= self._params[access.base.slot] & (alignment(access, self._lanes) - 1)
        whole = misaligned.eq(0).select(self._count & -self._lanes, 0)
        with fn.when(whole > 0):
            self._vectors(whole)
        with fn.when(whole < self._count):
            self._elements(whole)
        _combine_block(fn, self._totals)
        with fn.when(self._thread.eq(0)):
            for partial, total in zip(self._nest.partials, self._totals, strict=True):
                raw = total.value.cast(storage(total.value.dtype))
                self._base.write(partial.access, raw, self._number)

    def _vectors(self, stop: Value) -> None:
        body = _body(self._fn, self._nest, self._params, self._lanes, self._moving)
        streams = sum(1 for access in loads(self._nest) if access.axes)
        count = _LONE_LOADS if streams < 2 else max(_LOADS_IN_FLIGHT // streams, 1)
        count = min(count, self._size // (BLOCK * self._lanes))
        with self._fn.loop(stop.like(0), stop, BLOCK * self._lanes * count, carry=self._carried) as start:
            for point in _loaded_points(body, start + self._thread * self._lanes, stop, count, self._wanted):
                self._finish(point)

    def _elements(self, start: Value) -> None:
        """This thread's elements from `start` on: all of them, or those of a last, short vector."""
        fn, lanes, row = self._fn, self._lanes, BLOCK * self._lanes
        index = fn.variable((start & -row) + self._thread * lanes)
        with fn.when((index.value >= start) & (index.value < self._count)):
            with fn.repeat(lambda: index.value < self._count, index, *self._carried):
                self._finish(_point(self._base.body, index.value))
                following = index.value + 1
                index.value = following + (following & (lanes - 1)).eq(0).select(
                    following.like(row - lanes), 0
                )

    def _finish(self, point: Point) -> None:
        point.values.update(self._base.values)
        point.evaluate(self._wanted)
        for partial, total in zip(self._nest.partials, self._totals, strict=True):
            before, values = total.value, point.values[partial.value].splat(point.lanes)
            for lane in range(point.lanes):
                total.include(values.lane(lane))
            if point.valid is not None:
                total.value = point.valid.select(total.value, before)
        point.store(self._nest.stores)
