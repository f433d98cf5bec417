"""A block's sums for one tile: up to 8 rows of x, times a few columns of w, over a piece of the depth.

The weights are the tensor cores' large operand, and the rows of x their small one, so 1 row and 8 take the
same arithmetic. A warp is 8 quads of 4 threads. Each quad owns some columns, and its threads take turns along
the depth, 16 bytes at a time, straight from global memory. Without tensor cores the threads load the same
weights and multiply them one by one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuselet.codegen.builder import Function
from fuselet.codegen.products import each, element
from fuselet.codegen.terms import decode
from fuselet.codegen.values import Pointer, Value
from fuselet.ir.dtypes import DType, float32, int32, int64, uint32
from fuselet.schedule.product import ROWS, Matrix, Product
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.matmul import inline
from fuselet.targets.cuda.threads import WARP

QUAD, QUADS = 4, 8
VECTOR_BYTES = 16


class Tiling(NamedTuple):
    """What a kernel's code depends on, besides the product's form."""

    along_depth: bool
    tensor_cores: bool
    rows: int
    """1 or `ROWS`."""
    vector: int
    """How many weights fill 16 bytes."""
    aligned_x: bool
    aligned_w: bool
    most_warps: int
    turn: int
    """The steps that a warp takes before it is the next warp's turn."""
    turns_in_flight: int
    resident: int
    """How many blocks must fit on a multiprocessor. Unless told, the assembler holds loads back to save registers."""
    cluster: int
    """How many blocks share a tile's depth."""
    hints: str = inline.STREAMING

    @property
    def quad_columns(self) -> int:
        return 2 if self.along_depth else self.vector

    @property
    def width(self) -> int:
        return QUADS * self.quad_columns

    @property
    def step(self) -> int:
        return QUAD * self.vector


class Tile(NamedTuple):
    """The first row, column and depth, each with a count in int32; and the weights' place in their stack."""

    row: Value
    rows: Value
    column: Value
    columns: Value
    start: Value
    depth: Value
    layer: Value


def load_run(
    pointer: Pointer, stride: Value, count: int, available: Value, aligned: bool, hints: str = ""
) -> list[Value]:
    """`count` elements, with zeros for those past the first `available`. An aligned run is cut at a vector."""
    if not aligned:
        return [inline.load_if(available > at, pointer + stride * at, 1) for at in range(count)]
    lanes = min(count, VECTOR_BYTES // pointer.dtype.itemsize)
    vectors = [inline.load_if(available > at, pointer + at, lanes, hints) for at in range(0, count, lanes)]
    return [vector.lane(lane) for vector in vectors for lane in range(lanes)]


class _TensorCores:
    def __init__(self, fn: Function, tiling: Tiling, product: Product) -> None:
        self._dtype = product.w.dtype
        self.sums = [fn.variable(fn.constant(0, float32)) for _ in range(2 * tiling.quad_columns)]

    def add(self, xs: Sequence[list[Value]], ws: Sequence[list[Value]]) -> None:
        """Any order of the depth will do, as long as x and w agree on it."""
        b = _pairs(xs[0])
        for column in range(0, len(ws), 2):
            upper, lower, sums = _pairs(ws[column]), _pairs(ws[column + 1]), self.sums[2 * column :][:4]
            for at in range(0, len(b), 2):
                a = upper[at], lower[at], upper[at + 1], lower[at + 1]
                results = inline.multiply_fragments(self._dtype, a, b[at : at + 2], [s.value for s in sums])
                for total, result in zip(sums, results):
                    total.value = result

    def results(self, member: Value) -> list[tuple[Value, int, Value]]:
        """This thread's part of the warp's sums, each after its row and its place among the quad's columns."""
        return [(member * 2 + at % 2, at // 2, total.value) for at, total in enumerate(self.sums)]


def _pairs(elements: Sequence[Value]) -> list[Value]:
    pack = elements[0].fn.pack
    return [pack(elements[at : at + 2]).bitcast(uint32) for at in range(0, len(elements), 2)]


class _PlainCores:
    def __init__(self, fn: Function, tiling: Tiling, product: Product) -> None:
        self._rows, self._product = tiling.rows, product
        self.sums = [fn.variable(fn.constant(0, float32)) for _ in range(tiling.rows * tiling.quad_columns)]

    def add(self, xs: Sequence[list[Value]], ws: Sequence[list[Value]]) -> None:
        weights = [_widened(column, self._product.w.dtype) for column in ws]
        for row, x in enumerate(xs):
            factors = _widened(x, self._product.x.dtype)
            for total, column in zip(self.sums[row :: self._rows], weights):
                for factor, weight in zip(factors, column):
                    total.value = factor.fma(weight, total.value)

    def results(self, member: Value) -> list[tuple[Value, int, Value]]:
        """Adds up the quad. Each of its threads then answers for every fourth row."""
        sums = [total.value for total in self.sums]
        for distance in (1, 2):
            sums = [total + threads.exchange(total, distance) for total in sums]
        results = []
        for at in range(0, len(sums), min(self._rows, QUAD)):
            own = sums[at]
            for place in range(1, min(self._rows, QUAD)):
                own = member.eq(place).select(sums[at + place], own)
            results.append((member + at % self._rows, at // self._rows, own))
        return results


def _widened(elements: Sequence[Value], dtype: DType) -> list[Value]:
    return [decode(raw, dtype) for raw in elements]


def sum_tile(tiling: Tiling, product: Product, tile: Tile) -> None:
    """Leaves each warp's sums in shared memory, for `tile_sum`. The whole block must get here."""
    fn = tile.row.fn
    thread = threads.thread_index(fn)
    warp, quad, member = (part.cast(int32) for part in (thread // WARP, thread // QUAD % QUADS, thread % QUAD))
    cores = (_TensorCores if tiling.tensor_cores else _PlainCores)(fn, tiling, product)
    x_rows = [quad] if tiling.tensor_cores else [quad.like(row) for row in range(tiling.rows)]
    x, w = _corner(product.x, tile.row, tile.start), _corner(product.w, tile.start, tile.column, tile.layer)
    column = quad * tiling.quad_columns

    def load_x(k: Value) -> list[list[Value]]:
        runs = []
        for row in x_rows:
            pointer = _along(element(x, row, 0), k, x.column_stride, tiling.aligned_x)
            available = (row < tile.rows).select(tile.depth - k, 0)
            runs.append(load_run(pointer, x.column_stride, tiling.vector, available, tiling.aligned_x))
        return runs

    def load_w(k: Value) -> list[list[Value]]:
        """By column, and then by depth."""
        runs = []
        for at in range(2 if tiling.along_depth else tiling.vector):
            if tiling.along_depth:
                pointer, stride = element(w, 0, column + at) + k, w.row_stride.like(1)
                available = (column + at < tile.columns).select(tile.depth - k, 0)
            else:
                pointer = _along(element(w, k + at, 0), column, w.column_stride, tiling.aligned_w)
                stride, available = w.column_stride, (k + at < tile.depth).select(tile.columns - column, 0)
            runs.append(load_run(pointer, stride, tiling.vector, available, tiling.aligned_w, tiling.hints))
        return runs if tiling.along_depth else [[*run] for run in zip(*runs)]

    turn = tiling.turn * tiling.step
    lap = warp_count(fn) * turn
    with each(warp * turn, tile.depth, lap * tiling.turns_in_flight, cores.sums) as base:
        firsts = [base + member * tiling.vector + lap * later for later in range(tiling.turns_in_flight)]
        ks = [first + step * tiling.step for first in firsts for step in range(tiling.turn)]
        ws = [load_w(k) for k in ks]
        xs = [load_x(k) for k in ks] if len(x_rows) == 1 else map(load_x, ks)
        for factors, weights in zip(xs, ws):
            cores.add(factors, weights)
    for row, place, total in cores.results(member):
        with fn.when(row < tile.rows):
            (_warp_sums(fn, tiling) + ((warp * tiling.rows + row) * tiling.width + column + place)).store(total)
    threads.barrier(fn)


def tile_sum(tiling: Tiling, place: Value) -> Value:
    """The block's sum for the row `place // width` and the column `place % width`."""
    first, warps = _warp_sums(place.fn, tiling) + place, warp_count(place.fn)
    total = first.load()
    for warp in range(1, tiling.most_warps):
        total += (warps > warp).select((first + warp * tiling.rows * tiling.width).load(), 0.0)
    return total


def cluster_sum(tiling: Tiling, pointer: Pointer) -> Value:
    """The sum of what the cluster's blocks each hold at this place in their shared memory."""
    total, *others = [inline.load_from_block(pointer, rank) for rank in range(tiling.cluster)]
    for other in others:
        total += other
    return total


def warp_count(fn: Function) -> Value:
    return (threads.block_size(fn) // WARP).cast(int32)


def _warp_sums(fn: Function, tiling: Tiling) -> Pointer:
    return threads.shared_array(fn, "warp_sums", float32, tiling.most_warps * tiling.rows * tiling.width)


def _corner(matrix: Matrix, row: Value, column: Value, layer: Value | int = 0) -> Matrix:
    return matrix._replace(address=element(matrix, row, column, layer).address())


def _along(pointer: Pointer, index: Value, stride: Value, contiguous: bool) -> Pointer:
    return pointer + (index if contiguous else stride * index.cast(int64))
