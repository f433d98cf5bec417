"""The microkernel of a CUDA product: a warp's sums of a few rows by a few columns, over its chunks of K.

The weights are the tensor cores' large operand, and the rows of x their small one, so 1 row and 8 take the
same arithmetic. A warp is 8 quads of 4 threads. Each quad owns some columns, and its threads share the depth,
reading straight from global memory. Without tensor cores they read the same weights and multiply one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from fuselet.codegen.builder import Function, Pointer, Value, Variable, each
from fuselet.codegen.products import Values
from fuselet.ir.dtypes import float32, int32
from fuselet.loops.product import ROWS, Matrix, Operand, Packed
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.instructions import QUAD, QUADS
from fuselet.targets.cuda.emit.threads import WARP
from fuselet.targets.cuda.kernels.product.cores import PlainCores, TensorCores
from fuselet.targets.cuda.kernels.product.loads import ComputedLine, CrossLines, Lines, StoredLine
from fuselet.targets.cuda.kernels.product.packed import PackedColumns, Stretch, x_for_pairs


class Tiling(NamedTuple):
    """What a tile's code depends on, besides the product's form."""

    along_depth: bool
    quad_columns: int
    vector: int
    """The depth that a thread takes in one step: 16 bytes of weights, or a run of computed ones."""
    steps: int
    """In a chunk."""
    tensor_cores: bool
    one_row: bool
    aligned_x: bool
    aligned_w: bool
    hints: str
    unrolled: int
    """How many steps the registers hold, so that their loads can be in flight at once."""
    has_tail: bool
    """Whether the last chunk may be short."""
    height: int = ROWS

    @property
    def width(self) -> int:
        return QUADS * self.quad_columns

    @property
    def chunk(self) -> int:
        return self.steps * QUAD * self.vector

    @property
    def places(self) -> int:
        """How many sums a tile has for each of its weights, row by row."""
        return self.height * self.width

    def position(self, place: Value) -> tuple[Value, Value]:
        return (place // self.width).cast(int32), (place % self.width).cast(int32)


class Weights(NamedTuple):
    operand: Operand | Packed
    column: Callable[[Value], Value]
    """The operand's column for each of the tile's."""


class Tile(NamedTuple):
    """The member of the batch; and in int32, the first row and the numbers of rows, columns and terms."""

    member: Value
    row: Value
    rows: Value
    columns: Value
    depth: Value


def _x_line(tiling: Tiling, x: Operand, tile: Tile, row: Value, known: Callable[[Value], Values]) -> Lines:
    """Rows past the edge repeat the last, and their sums go unused. So do columns."""
    row = row.min(tile.rows - 1)
    if isinstance(x, Matrix):
        return StoredLine(x, tile.member, tile.row + row, tile.depth, tiling.aligned_x)
    return ComputedLine(x, tile.member, tile.row + row, tile.depth, tiling.has_tail, known(row))


def _weight_lines(tiling: Tiling, weights: Weights, tile: Tile, quad: Value) -> list[Lines]:
    (w, column), count = weights, tiling.quad_columns
    assert not isinstance(w, Packed)
    if isinstance(w, Matrix) and tiling.aligned_w and not tiling.along_depth:
        first = column((quad * count).min(tile.columns - count))
        return [CrossLines(w, tile.member, first, tile.depth, count, tiling.aligned_x, tiling.hints)]
    lines = [column((quad * count + at).min(tile.columns - 1)) for at in range(count)]
    if isinstance(w, Matrix):
        hints = tiling.hints * tiling.aligned_w
        return [StoredLine(w, tile.member, line, tile.depth, tiling.aligned_w, hints) for line in lines]
    return [
        ComputedLine(w, tile.member, line, tile.depth, tiling.has_tail, hints=tiling.hints) for line in lines
    ]


def _packed_columns(tiling: Tiling, weights: Weights, tile: Tile, quad: Value) -> list[PackedColumns]:
    """The last columns may be padding."""
    (w, column), count = weights, min(tiling.quad_columns, 4) if tiling.aligned_w else 1
    assert isinstance(w, Packed)
    firsts = [quad * tiling.quad_columns + at for at in range(0, tiling.quad_columns, count)]
    last, hints = (tile.columns - 1) & -count, tiling.hints * tiling.aligned_w
    return [
        PackedColumns(w, column(first.min(last)), count, tile.depth, hints, tiling.tensor_cores)
        for first in firsts
    ]


class Chunks(NamedTuple):
    """Which chunks of K a warp takes."""

    first: Value
    apart: int
    alternates: bool = False
    """Whether it adds up its even chunks and its odd chunks apart, and the two sums at the end."""


def sum_tile(
    tiling: Tiling,
    x: Operand,
    weights: Sequence[Weights],
    tile: Tile,
    chunks: Chunks,
    known: Callable[[Value], Values] = lambda row: {},
) -> list[Value]:
    """A thread's sums, for `share_sums`. `known` gives the results of x's reductions for a row of the tile.

    Each chunk is summed from zero, so the bits are the same whether one warp takes several chunks or each
    has a warp of its own.
    """
    fn, step = tile.row.fn, QUAD * tiling.vector
    thread, columns = threads.thread_index(fn), len(weights) * tiling.quad_columns
    quad, member = (thread // QUAD % QUADS).cast(int32), (thread % QUAD).cast(int32)
    dtypes = x.dtype, weights[0].operand.dtype
    cores = (TensorCores if tiling.tensor_cores else PlainCores)(
        1 if tiling.one_row else tiling.height, dtypes, columns, quad
    )
    x_lines = [_x_line(tiling, x, tile, row, known) for row in cores.x_rows]
    is_packed = isinstance(weights[0].operand, Packed)
    packed = [lines for own in weights if is_packed for lines in _packed_columns(tiling, own, tile, quad)]
    w_lines = [lines for own in weights if not is_packed for lines in _weight_lines(tiling, own, tile, quad)]
    count = len(weights) * tiling.places // WARP
    totals, others = _zeros(fn, count), _zeros(fn, count * chunks.alternates)

    def take_steps(sums: list[Variable], k: Value) -> None:
        offsets, start = range(0, tiling.unrolled * step, step), k - member * tiling.vector

        def runs_of(side: Sequence[Lines]) -> list[Sequence[list[Value]]]:
            return [[run for lines in side for run in lines.load(k, at, tiling.vector)] for at in offsets]

        ws, stretches = runs_of(w_lines), [Stretch(lines, start, offsets.stop) for lines in packed]
        if is_packed and packed[0].takes_pairs:
            xs: list[Sequence[list[Value]]] = [
                *zip(*(x_for_pairs(x, start, member, offsets.stop) for x in x_lines))
            ]
        else:
            xs = runs_of(x_lines)
        if tiling.tensor_cores and not isinstance(weights[0].operand, Matrix):
            threads.keep_loads_ahead(fn)
        if is_packed:
            return cores.add_packed(sums, xs, stretches)
        for factors, runs in zip(xs, ws):
            cores.add(sums, factors, runs)

    first = chunks.first.cast(int32) * tiling.chunk
    with each(first, tile.depth, chunks.apart * tiling.chunk, [*totals, *others]) as start:
        sums, k = _zeros(fn, cores.count), start + member * tiling.vector
        if tiling.unrolled == tiling.steps:
            take_steps(sums, k)
        else:
            with fn.loop(k.like(0), tiling.chunk, tiling.unrolled * step, carry=sums) as offset:
                take_steps(sums, k + offset)
        for total, chunk in zip(totals, cores.registers([s.value for s in sums], member)):
            total.value += chunk
        for total, other in zip(totals, others):
            total.value, other.value = other.value, total.value
    for total, other in zip(totals, others):
        total.value += other.value
    return [total.value for total in totals]


def _zeros(fn: Function, count: int) -> list[Variable]:
    return [fn.variable(fn.constant(0, float32)) for _ in range(count)]


def share_sums(tiling: Tiling, sums: Sequence[Value], warps: int) -> Pointer:
    """Puts them in shared memory: by weights, then by warp, then by place. The whole block must get here."""
    fn = sums[0].fn
    thread, columns = threads.thread_index(fn), len(sums) * ROWS // (2 * tiling.height)
    table = threads.shared_array(fn, "warp_sums", float32, warps * WARP * len(sums))
    own = table + (
        thread // WARP * tiling.places
        + thread % QUAD * (2 * tiling.width)
        + thread // QUAD % QUADS * tiling.quad_columns
    )
    for number, total in enumerate(sums):
        row = number // (2 * columns) * ROWS + number % 2
        weights, column = divmod(number // 2 % columns, tiling.quad_columns)
        (own + (weights * warps * tiling.places + row * tiling.width + column)).store(total)
    threads.barrier(fn)
    return table


def sum_of_warps(tiling: Tiling, first: Pointer, groups: Sequence[range]) -> Value:
    """Adds up each group of warps in order, and then the groups."""
    parts = [[(first + warp * tiling.places).load() for warp in group] for group in groups]
    return reduce(add, (reduce(add, part) for part in parts))
