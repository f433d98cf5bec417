"""Elementwise kernels with transposed inputs, which go through tiles in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from fuselet.codegen.builder import Function, Pointer, Value
from fuselet.codegen.steps import storage
from fuselet.ir.dtypes import uint8
from fuselet.ir.sizes import ceil_div, product
from fuselet.loops.nest import Access, Nest
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES, Code, NestLayout, NestTask, Space, loads
from fuselet.targets.cuda.emit.scope import Body, Point
from fuselet.targets.cuda.emit.threads import BLOCK, SCRATCH

_SHORTEST, _MANY_ROWS = 24, 1024
_SHARED_BYTES = 32768


def transposed_axis(layout: NestLayout) -> int | None:
    """An axis along which an input is consecutive, though it jumps along the last axis."""
    for access in (access for access in loads(layout.nest) if access.is_transposed):
        axis = access.strides.index(1)
        extents = (layout.size(layout.nest.kept[each]) for each in (axis, -1))
        if layout.is_large() and all(layout.shapes.at_least(extent, _SHORTEST) for extent in extents):
            return axis
    return None


def _tile(layout: NestLayout, lanes: int, across: int) -> tuple[int, int]:
    """Its rows and columns. Narrow types take a tall one, whose transposed reads are longer, if it fills."""
    if lanes == 8 and layout.shapes.at_least(layout.size(layout.nest.kept[across]), _MANY_ROWS):
        return 128, 32
    return 64, 8 * lanes if lanes > 1 else 32


def _transposed(nest: Nest, cells: int, across: int) -> list[Access]:
    """The inputs that go through shared memory. Any that do not fit are read where they lie."""
    chosen, room = [], _SHARED_BYTES
    for access in dict.fromkeys(nest.loads):
        needed = cells * access.dtype.itemsize
        if access.is_transposed and access.strides[across] == 1 and needed <= room:
            chosen.append(access)
            room -= needed
    return chosen


def lay_out(layout: NestLayout, lanes: int, across: int) -> NestTask:
    extents = [layout.size(extent) for extent in layout.nest.kept]
    (rows, columns), transposed = _tile(layout, lanes, across), []
    for access in _transposed(layout.nest, rows * columns, across):
        run = min(VECTOR_BYTES // access.dtype.itemsize, rows * columns // BLOCK)
        is_aligned = layout.shapes.divisible(extents[across], run) and layout.is_aligned(
            access, run, axis=across
        )
        transposed.append((access, run if is_aligned else 1))
    extents[across], extents[-1] = ceil_div(extents[across], rows), ceil_div(extents[-1], columns)
    work = Tiles(layout.code(lanes), layout.space(extents), rows, columns, across, tuple(transposed))
    return NestTask(work, layout.params, product(extents))


class Tiles(NamedTuple):
    """`space` counts tiles, whose rows lie `across`. A `transposed` input is read in runs of a set length."""

    code: Code
    space: Space
    rows: int
    columns: int
    across: int
    transposed: tuple[tuple[Access, int], ...]

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body, lanes, thread = Body(fn, self.code, params), self.code.lanes, threads.thread_index(fn)
        corner, columns = body.unflatten(block.cast(body.index_type), self.space), self.columns
        wanted = [store.value for store in body.nest.stores]

        def spots(run: int, length: int) -> list[tuple[Value, Value]]:
            """Where this thread's runs start, when lines of `length` elements go to the threads in order."""
            starts = ((thread + first) * run for first in range(0, self.rows * columns // run, BLOCK))
            return [(start // length, start % length) for start in starts]

        staged = []
        for number, (access, run) in enumerate(self.transposed):
            for column, row in spots(run, self.rows):
                source = body.address(access, self._indices(body, corner, row, column)[0])
                align = run * access.dtype.itemsize
                value = source.load(run, align=align)
                staged.append((self._cell(number, row, column), value, align))
        places = spots(lanes, columns)
        points = [
            Point(body, at, lanes, valid) for at, valid in (self._indices(body, corner, *p) for p in places)
        ]
        direct = [n for n in body.nest.needed(wanted) if body.nest.steps[n].attr not in dict(self.transposed)]
        for point in points:
            point.preload(direct)
        for cell, value, align in staged:
            cell.store(value, align=align)
        threads.barrier(fn)
        for point, (row, column) in zip(points, places, strict=True):
            for number, (access, _) in enumerate(self.transposed):
                first = self._cell(number, row, column)
                point.loaded[access] = fn.pack([(first + lane * self.rows).load() for lane in range(lanes)])
            point.store(body.nest.stores)

    def _indices(
        self, body: Body, corner: list[Value], row: Value, column: Value
    ) -> tuple[list[Value], Value]:
        """Of a place in the tile, moved into range if it is not; and whether it was."""
        indices, valid = list(corner), []
        for axis, size, offset in ((self.across, self.rows, row), (-1, self.columns, column)):
            index = corner[axis] * size + offset.cast(body.index_type)
            valid.append(index < body.count(body.nest.kept[axis]))
            indices[axis] = valid[-1].select(index, 0)
        return indices, valid[0] & valid[1]

    def _cell(self, number: int, row: Value, column: Value) -> Pointer:
        """Columns lie one after another, each rotated a little further, so that a row spans the banks."""
        (access, run), lanes = self.transposed[number], self.code.lanes
        skew = max((VECTOR_BYTES if max(run, lanes) > 1 else 4) // access.dtype.itemsize, 1)
        starts = [
            0,
            *accumulate(self.rows * self.columns * each.dtype.itemsize for each, _ in self.transposed),
        ]
        tile = threads.shared_array(row.fn, SCRATCH, uint8, starts[-1]) + starts[number]
        return tile.to(storage(access.dtype)) + (
            column * self.rows + (row + column // lanes * skew) % self.rows
        )
