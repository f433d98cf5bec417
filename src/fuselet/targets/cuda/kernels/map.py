"""Elementwise kernels. A thread loads a vector or two, or a few elements, then computes and stores them."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Function, Value
from fuselet.ir.sizes import Size, ceil_div
from fuselet.loops.nest import Nest, Param
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import (
    BlockSize,
    Code,
    Divisor,
    NestLayout,
    NestTask,
    Space,
    natural_lanes,
    streams,
)
from fuselet.targets.cuda.emit.scope import Body, FlatPoint, Point, start_loads
from fuselet.targets.cuda.kernels import transpose

# So many loads of a thread keep the memory busy. More only make more code to compile.
_VECTORS_IN_FLIGHT = 2
_ELEMENTS_IN_FLIGHT = 8

# Enough threads to fill a large GPU a few times over.
_STRIP_THREADS = 2**17


def block_size(layout: NestLayout) -> BlockSize:
    is_tiled = transpose.transposed_axis(layout) is not None
    return BlockSize(threads.BLOCK, threads.BLOCK if is_tiled else threads.ROOMY_BLOCK)


def lay_out(layout: NestLayout, block_threads: Size) -> NestTask:
    nest, lanes = layout.nest, natural_lanes(layout.nest)
    by_rows = (len(nest.kept) == 1 or layout.fills_vectors(lanes)) and layout.stores_are_aligned(lanes)
    if (across := transpose.transposed_axis(layout)) is not None:
        return transpose.lay_out(layout, lanes if by_rows else 1, across)
    if _has_costly_columns(nest):
        return _lay_out_strips(layout, lanes if by_rows else 1, block_threads)
    is_flat = not by_rows and layout.stores_are_aligned(lanes, flat=True)
    is_flat = is_flat and all(layout.is_aligned(access, lanes, flat=True) for access in streams(nest))
    lanes = lanes if by_rows or is_flat else 1
    points = -(-(_VECTORS_IN_FLIGHT if lanes > 1 else _ELEMENTS_IN_FLIGHT) // max(len(streams(nest)), 1))
    work = Map(layout.code(lanes, flat=is_flat), layout.space(nest.kept), points, is_flat)
    return NestTask(work, layout.params, ceil_div(layout.count(nest.kept), block_threads * points * lanes))


def _has_costly_columns(nest: Nest) -> bool:
    last = 1 << nest.lane_axis
    return len(nest.kept) > 1 and any(step.op.is_costly and step.axes == last for step in nest.steps)


def _lay_out_strips(layout: NestLayout, lanes: int, block_threads: Size) -> NestTask:
    rows, points = layout.count(layout.nest.kept[:-1]), 2 if lanes > 1 else 4
    vectors = layout.named("vectors", layout.size(layout.nest.kept[-1]) // lanes)
    rounds = layout.named("rounds", ceil_div(rows * vectors, _STRIP_THREADS * points))
    strips = layout.named("strips", ceil_div(rows, rounds * points))
    spaces = layout.space(layout.nest.kept[:-1]), layout.divisor(vectors), layout.param(strips)
    return NestTask(
        ColumnStrips(layout.code(lanes), *spaces, points),
        layout.params,
        ceil_div(strips * vectors, block_threads),
    )


class Map(NamedTuple):
    """Each thread takes `points` points. If it `is_flat`, a vector may run on into the next row."""

    code: Code
    space: Space
    points: int
    is_flat: bool

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body = Body(fn, self.code, params)
        step = threads.block_size(fn).cast(body.index_type)
        first = _thread_number(body, block, self.points)
        numbers = [first + step * point for point in range(self.points)]
        lanes, count = self.code.lanes, body.count(self.space.length)
        whole = count & -lanes
        starts = [number * lanes for number in numbers]
        with fn.when(starts[0] < whole):
            _run_points([self._point(body, start) for start in _or_first(starts, whole)])
        if self.is_flat or (lanes > 1 and not self.space.inner):
            with fn.when(whole + first < count):
                _run_points([Point(body, body.unflatten(whole + first, self.space), 1)])

    def _point(self, body: Body, start: Value) -> Point:
        if self.is_flat:
            return FlatPoint(body, start, self.space)
        return Point(body, body.unflatten(start, self.space), self.code.lanes)


class ColumnStrips(NamedTuple):
    """A thread keeps to one column and takes every `strips`th row: what the rows share, it computes once."""

    code: Code
    rows: Space
    vectors: Divisor
    strips: Param
    points: int

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body, lanes = Body(fn, self.code, params), self.code.lanes
        first, vector = body.divmod(_thread_number(body, block, 1), self.vectors)
        count, step, last = body.count(self.rows.length), body.count(self.strips), body.nest.lane_axis
        with fn.when(first < step):
            base = Point(body, [*[first.like(0)] * last, vector * lanes], lanes)
            base.hoist([store.value for store in body.nest.stores], axes=(1 << last) - 1)
            with fn.loop(first, count, step * self.points) as row:
                rows = _or_first([row + step * point for point in range(self.points)], count)
                places = ([*body.unflatten(each, self.rows), base.indices[-1]] for each in rows)
                _run_points([Point(body, place, lanes) for place in places], base)


def _thread_number(body: Body, block: Value, points: int) -> Value:
    """Of a thread's first point among all the points."""
    thread, size = (
        each(body.fn).cast(body.index_type) for each in (threads.thread_index, threads.block_size)
    )
    return block.cast(body.index_type) * size * points + thread


def _or_first(indices: Sequence[Value], stop: Value) -> list[Value]:
    """Past the end a thread repeats its first point, which costs less than a branch around stores."""
    return [indices[0], *((index < stop).select(index, indices[0]) for index in indices[1:])]


def _run_points(points: Sequence[Point], base: Point | None = None) -> None:
    """All of a map's loads at `points`, then its stores. `base` has the values that they share."""
    body = points[0].body
    wanted = [store.value for store in body.nest.stores]
    base = base or Point(body, [], 1)
    base.hoist(wanted, axes=-1)
    for point in points:
        point.values.update(base.values)
    start_loads(points, wanted)
    for point in points:
        point.store(body.nest.stores)
