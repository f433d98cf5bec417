"""The microkernel of a CUDA product: a warp's sums of up to 8 rows by a few columns, over its chunks of K.

The weights are the tensor cores' large operand, and the rows of x their small one, so 1 row and 8 take the
same arithmetic. A warp is 8 quads of 4 threads. Each quad owns some columns, and its threads share the depth,
reading straight from global memory. Without tensor cores they read the same weights and multiply one by one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from fuselet.codegen.builder import Function, Value, Variable, each
from fuselet.codegen.products import element
from fuselet.codegen.steps import decode
from fuselet.ir.dtypes import DType, float32, int32, uint32
from fuselet.loops.product import ROWS, Product
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.threads import WARP
from fuselet.targets.cuda.kernels.product import instructions
from fuselet.targets.cuda.kernels.product.loads import StridedRun, elements

QUAD, QUADS = 4, 8


class Tiling(NamedTuple):
    """What a tile's code depends on, besides the product's form."""

    along_depth: bool
    quad_columns: int
    vector: int
    """The depth that a thread takes in one step: 16 bytes of weights."""
    steps: int
    """In a chunk."""
    tensor_cores: bool
    one_row: bool
    aligned_x: bool
    aligned_w: bool
    hints: str
    is_unrolled: bool
    """Whether the registers hold a whole chunk, so that all its loads can be in flight at once."""

    @property
    def width(self) -> int:
        return QUADS * self.quad_columns

    @property
    def chunk(self) -> int:
        return self.steps * QUAD * self.vector

    @property
    def places(self) -> int:
        """How many sums a tile has."""
        return ROWS * self.width

    def position(self, place: Value) -> tuple[Value, Value]:
        """The row and the column of a sum. Places are in the order in which a warp's registers hold them."""
        register, quad, member = place // WARP, place // QUAD % QUADS, place % QUAD
        return (member * 2 + register % 2).cast(int32), (quad * self.quad_columns + register // 2).cast(int32)


class Tile(NamedTuple):
    """The first row, column and depth, each with a count in int32; and the weights' place in their stack."""

    row: Value
    rows: Value
    column: Value
    columns: Value
    start: Value
    depth: Value
    layer: Value


class _TensorCores:
    def __init__(self, tiling: Tiling, product: Product, quad: Value) -> None:
        self._dtype = product.w.dtype
        self.x_rows, self.count = [quad], 2 * tiling.quad_columns

    def add(self, sums: list[Variable], xs: Sequence[list[Value]], ws: Sequence[list[Value]]) -> None:
        """Any order of the depth will do, as long as x and w agree on it."""
        b = _pairs(xs[0])
        for column in range(0, len(ws), 2):
            upper, lower, c = _pairs(ws[column]), _pairs(ws[column + 1]), sums[2 * column :][:4]
            for at in range(0, len(b), 2):
                a = upper[at], lower[at], upper[at + 1], lower[at + 1]
                results = instructions.multiply_fragments(
                    self._dtype, a, b[at : at + 2], [s.value for s in c]
                )
                for total, result in zip(c, results):
                    total.value = result

    def registers(self, sums: list[Value], member: Value) -> list[Value]:
        return sums


def _pairs(halves: Sequence[Value]) -> list[Value]:
    pack = halves[0].fn.pack
    return [pack(halves[at : at + 2]).bitcast(uint32) for at in range(0, len(halves), 2)]


class _PlainCores:
    def __init__(self, tiling: Tiling, product: Product, quad: Value) -> None:
        self._product, self._rows = product, 1 if tiling.one_row else ROWS
        self.x_rows, self.count = [*map(quad.like, range(self._rows))], self._rows * tiling.quad_columns

    def add(self, sums: list[Variable], xs: Sequence[list[Value]], ws: Sequence[list[Value]]) -> None:
        weights = [_widened(column, self._product.w.dtype) for column in ws]
        for row, x in enumerate(xs):
            factors = _widened(x, self._product.x.dtype)
            for total, column in zip(sums[row :: self._rows], weights):
                for factor, weight in zip(factors, column):
                    total.value = factor.fma(weight, total.value)

    def registers(self, sums: list[Value], member: Value) -> list[Value]:
        """Adds up the quad, and spreads its rows as the tensor cores do."""
        for distance in (1, 2):
            sums = [total + threads.exchange(total, distance) for total in sums]
        spread = []
        for first in range(0, len(sums), self._rows):
            for odd in range(2):
                own = sums[first + odd % self._rows]
                for row in range(2 + odd, self._rows, 2):
                    own = member.eq(row // 2).select(sums[first + row], own)
                spread.append(own)
        return spread


def _widened(raws: Sequence[Value], dtype: DType) -> list[Value]:
    return [decode(raw, dtype) for raw in raws]


class _Reader:
    """One thread's loads. Rows and columns past the edge repeat the last, and their sums go unused."""

    def __init__(
        self, tiling: Tiling, product: Product, tile: Tile, x_rows: list[Value], quad: Value
    ) -> None:
        self._tiling, self._x, self._w, self._depth = tiling, product.x, product.w, tile.depth
        self._rows = [element(self._x, tile.row + row.min(tile.rows - 1), tile.start) for row in x_rows]
        first, count = quad * tiling.quad_columns, tiling.quad_columns
        if tiling.aligned_w and not tiling.along_depth:
            columns = [first.min(tile.columns - count)]
        else:
            columns = [(first + at).min(tile.columns - 1) for at in range(count)]
        self._columns = [element(self._w, tile.start, tile.column + n, tile.layer) for n in columns]

    def x(self, k: Value, offset: int) -> list[list[Value]]:
        tiling, left = self._tiling, self._depth - k - offset
        stride = None if tiling.aligned_x else self._x.column_stride
        runs = [StridedRun.at(row, stride, k, offset) for row in self._rows]
        return [elements(run.load(tiling.vector, left), self._x.dtype) for run in runs]

    def w(self, k: Value, offset: int) -> list[list[Value]]:
        """By column, and then by depth."""
        tiling, left = self._tiling, self._depth - k - offset
        if tiling.along_depth or not tiling.aligned_w:
            stride = None if tiling.aligned_w else self._w.row_stride
            runs = [StridedRun.at(column, stride, k, offset) for column in self._columns]
            return [
                elements(run.load(tiling.vector, left, tiling.hints * tiling.aligned_w), self._w.dtype)
                for run in runs
            ]
        run, rows = StridedRun.at(self._columns[0], self._w.row_stride, k, offset), []
        for at in range(tiling.vector):
            is_there = left > (0 if tiling.aligned_x else at)  # an aligned x has no broken vector at its end
            rows.append(instructions.load_if(is_there, run.element(at), tiling.quad_columns, tiling.hints))
        return [[*column] for column in zip(*(elements([row], self._w.dtype) for row in rows))]


class Chunks(NamedTuple):
    """Which chunks of K a warp takes."""

    first: Value
    apart: int
    alternates: bool = False
    """Whether it adds up its even chunks and its odd chunks apart, and the two sums at the end."""


def sum_tile(tiling: Tiling, product: Product, tile: Tile, chunks: Chunks, warps: int) -> None:
    """Leaves each warp's sums in shared memory, for `sum_of_warps`. The whole block must get here.

    Each chunk is summed from zero, so the bits are the same whether one warp takes several chunks or each
    has a warp of its own.
    """
    fn, step = tile.row.fn, QUAD * tiling.vector
    thread = threads.thread_index(fn)
    quad, member = (thread // QUAD % QUADS).cast(int32), (thread % QUAD).cast(int32)
    cores = (_TensorCores if tiling.tensor_cores else _PlainCores)(tiling, product, quad)
    reader, count = _Reader(tiling, product, tile, cores.x_rows, quad), tiling.places // WARP
    totals, others = _zeros(fn, count), _zeros(fn, count * chunks.alternates)

    def take_steps(sums: list[Variable], k: Value, count: int) -> None:
        offsets = range(0, count * step, step)
        xs, ws = ([read(k, offset) for offset in offsets] for read in (reader.x, reader.w))
        for factors, weights in zip(xs, ws):
            cores.add(sums, factors, weights)

    first = chunks.first.cast(int32) * tiling.chunk
    with each(first, tile.depth, chunks.apart * tiling.chunk, [*totals, *others]) as start:
        sums, k = _zeros(fn, cores.count), start + member * tiling.vector
        if tiling.is_unrolled:
            take_steps(sums, k, tiling.steps)
        else:
            with fn.loop(k.like(0), tiling.chunk, step, carry=sums) as offset:
                take_steps(sums, k + offset, 1)
        for total, chunk in zip(totals, cores.registers([s.value for s in sums], member)):
            total.value += chunk
        for total, other in zip(totals, others):
            total.value, other.value = other.value, total.value
    for total, other in zip(totals, others):
        total.value += other.value
    table = threads.shared_array(fn, "warp_sums", float32, warps * tiling.places)
    own = table + (thread // WARP * tiling.places + thread % WARP)
    for number, total in enumerate(totals):
        (own + number * WARP).store(total.value)
    threads.barrier(fn)


def _zeros(fn: Function, count: int) -> list[Variable]:
    return [fn.variable(fn.constant(0, float32)) for _ in range(count)]


def sum_of_warps(tiling: Tiling, place: Value, groups: Sequence[range]) -> Value:
    """Adds up each group of warps in order, and then the groups."""
    first = threads.shared_array(place.fn, "warp_sums", float32, 0) + place
    parts = [[(first + warp * tiling.places).load() for warp in group] for group in groups]
    return reduce(add, (reduce(add, part) for part in parts))
