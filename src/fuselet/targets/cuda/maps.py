"""Maps. A thread loads a vector or two, or a few single elements, and then computes and stores them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuselet.codegen.builder import Function
from fuselet.codegen.values import Value
from fuselet.ir.ops import COSTLY
from fuselet.ir.sizes import Size, ceil_div, product
from fuselet.schedule.nest import Nest, Param
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.body import Body, Point, Straddle
from fuselet.targets.cuda.layout import (
    BlockSize,
    Code,
    Divisor,
    Layout,
    Space,
    Task,
    lane_axis,
    loads,
    natural_lanes,
    streams,
)

# So many loads of a thread keep the memory busy. More only make more code to compile.
_VECTORS_IN_FLIGHT = 2
_ELEMENTS_IN_FLIGHT = 8

# Enough threads to fill a large GPU a few times over.
_STRIP_THREADS = 2**17

# Where an input is transposed, a block covers a tile of this many rows and `_TILE_RUNS` runs of columns.
_TILE_ROWS = 64
_TILE_RUNS = 4
_SHORTEST_TILED = 24


def block_size(layout: Layout) -> BlockSize:
    return BlockSize(threads.BLOCK, threads.ROOMY_BLOCK)


def lay_out(layout: Layout, block_threads: Size) -> Task:
    nest, lanes = layout.nest, natural_lanes(layout.nest)
    across = _transposed_axis(layout)
    by_rows = (len(nest.kept) == 1 or layout.fills_vectors(lanes)) and layout.stores_are_aligned(lanes)
    straddles = not by_rows and across is None and layout.stores_are_aligned(lanes, flat=True)
    straddles = straddles and all(layout.is_aligned(access, lanes, flat=True) for access in streams(nest))
    lanes = lanes if by_rows or straddles else 1
    points = -(-(_VECTORS_IN_FLIGHT if lanes > 1 else _ELEMENTS_IN_FLIGHT) // max(len(streams(nest)), 1))
    extents = [layout.size(extent) for extent in nest.kept]
    if across is None and _has_costly_columns(nest):
        return _lay_out_strips(layout, lanes if by_rows else 1, 2 if by_rows else 4, block_threads)
    if across is not None:
        extents[across] = ceil_div(extents[across], _TILE_ROWS)
        extents[-1] = ceil_div(extents[-1], _TILE_RUNS * _run(lanes) * lanes)
    work = Map(layout.code(lanes, flat=straddles), layout.space(extents), points, across, straddles)
    elements = product(extents) * (1 if across is None else _tile_points(lanes) * lanes)
    return Task(work, layout.params, ceil_div(elements, block_threads * points * lanes))


def _has_costly_columns(nest: Nest) -> bool:
    last = 1 << lane_axis(nest)
    return len(nest.kept) > 1 and any(step.op in COSTLY and step.axes == last for step in nest.steps)


def _lay_out_strips(layout: Layout, lanes: int, points: int, block_threads: Size) -> Task:
    rows = layout.count(layout.nest.kept[:-1])
    vectors = layout.named("vectors", layout.size(layout.nest.kept[-1]) // lanes)
    turns = layout.named("turns", ceil_div(rows * vectors, _STRIP_THREADS * points))
    strips = layout.named("strips", ceil_div(rows, turns * points))
    spaces = layout.space(layout.nest.kept[:-1]), layout.divisor(vectors), layout.param(strips)
    return Task(
        Strips(layout.code(lanes), *spaces, points), layout.params, ceil_div(strips * vectors, block_threads)
    )


def _transposed_axis(layout: Layout) -> int | None:
    """An axis along which an input is consecutive, though it jumps along the last axis."""
    for access in loads(layout.nest):
        if isinstance(access.strides[-1], Param) and 1 in access.strides:
            axis = access.strides.index(1)
            extents = (layout.size(layout.nest.kept[each]) for each in (axis, -1))
            if all(layout.shapes.at_least(extent, _SHORTEST_TILED) for extent in extents):
                return axis
    return None


def _run(lanes: int) -> int:
    """How many threads side by side fill a 32-byte sector of the output."""
    return 2 if lanes > 1 else 8


def _tile_points(lanes: int) -> int:
    return _TILE_ROWS * _TILE_RUNS * _run(lanes)


class Map(NamedTuple):
    """Each thread takes `points` points. `space` counts elements, or tiles if there is an axis `across`."""

    code: Code
    space: Space
    points: int
    across: int | None
    straddles: bool

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body = Body(fn, self.code, params)
        step = threads.block_size(fn).cast(body.index_type)
        first = _thread_number(body, block, self.points)
        numbers = [first + step * point for point in range(self.points)]
        if self.across is not None:
            _run_points([self._in_tile(body, number, self.across) for number in numbers])
            return
        lanes, count = self.code.lanes, body.count(self.space.length)
        whole = count & -lanes
        starts = [number * lanes for number in numbers]
        with fn.when(starts[0] < whole):
            _run_points([self._point(body, start) for start in _or_first(starts, whole)])
        if self.straddles or (lanes > 1 and not self.space.inner):
            with fn.when(whole + first < count):
                _run_points([Point(body, body.unflatten(whole + first, self.space), 1)])

    def _point(self, body: Body, start: Value) -> Point:
        if self.straddles:
            return Straddle(body, start, self.space)
        return Point(body, body.unflatten(start, self.space), self.code.lanes)

    def _in_tile(self, body: Body, number: Value, across: int) -> Point:
        """A warp takes a narrow column of the tile, so that it uses whole sectors in both directions."""
        lanes, run, warp = self.code.lanes, _run(self.code.lanes), threads.WARP
        tile, place = number // _tile_points(lanes), number % _tile_points(lanes)
        row = place // (warp * _TILE_RUNS) * (warp // run) + place % warp // run
        column = place // warp % _TILE_RUNS * run + place % run
        valid = tile < body.count(self.space.length)
        indices = body.unflatten(valid.select(tile, 0), self.space)
        indices[across] = indices[across] * _TILE_ROWS + row
        indices[-1] = (indices[-1] * (_TILE_RUNS * run) + column) * lanes
        for axis in (across, -1):
            inside = indices[axis] < body.count(body.nest.kept[axis])
            valid, indices[axis] = valid & inside, inside.select(indices[axis], 0)
        return Point(body, indices, lanes, valid)


class Strips(NamedTuple):
    """A thread keeps to one column and takes every `strips`th row: what the rows share, it computes once."""

    code: Code
    rows: Space
    vectors: Divisor
    strips: Param
    points: int

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body, lanes = Body(fn, self.code, params), self.code.lanes
        first, vector = body.divmod(_thread_number(body, block, 1), self.vectors)
        count, step, last = body.count(self.rows.length), body.count(self.strips), lane_axis(body.nest)
        with fn.when(first < step):
            home = Point(body, [*[first.like(0)] * last, vector * lanes], lanes)
            home.hoist([store.value for store in body.nest.stores], axes=(1 << last) - 1)
            with fn.loop(first, count, step * self.points) as row:
                rows = _or_first([row + step * point for point in range(self.points)], count)
                places = ([*body.unflatten(each, self.rows), home.indices[-1]] for each in rows)
                _run_points([Point(body, place, lanes) for place in places], home)


def _thread_number(body: Body, block: Value, points: int) -> Value:
    """Of a thread's first point among all the points."""
    thread, size = (
        each(body.fn).cast(body.index_type) for each in (threads.thread_index, threads.block_size)
    )
    return block.cast(body.index_type) * size * points + thread


def _or_first(indices: Sequence[Value], stop: Value) -> list[Value]:
    """Past the end a thread repeats its first point, which costs less than a branch around stores."""
    return [indices[0], *((index < stop).select(index, indices[0]) for index in indices[1:])]


def _run_points(points: Sequence[Point], home: Point | None = None) -> None:
    """All of a map's loads at `points`, then its stores. `home` has the values that they share."""
    body = points[0].body
    wanted = [store.value for store in body.nest.stores]
    home = home or Point(body, [], 1)
    home.hoist(wanted, axes=-1)
    for point in points:
        point.values.update(home.values)
        point.preload(body.nest.needed(wanted, point.values))
    for point in points:
        point.store(body.nest.stores)
