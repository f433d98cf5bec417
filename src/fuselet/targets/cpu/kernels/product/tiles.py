"""The microkernels of a CPU product: a tile of sums stays in registers while the weights stream past.

Each takes up to 8 rows of x, staged as float32, and leaves their sums with a run of columns on the stack.
No load is masked. One that overhangs the edge of the weights reads their neighbours, and one that would
overhang their very end reads a copy.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence

from fuselet.codegen import products
from fuselet.codegen.builder import Function, Pointer, Value, Variable, each
from fuselet.codegen.steps import decode, storage
from fuselet.ir.dtypes import float32, int32
from fuselet.loops import product
from fuselet.loops.product import Computed, Matrix, Operand, Packed
from fuselet.loops.summation import DOT_LANES, DOT_PIECE, DOT_SLICE, SLICED_DOT_PIECE
from fuselet.targets.cpu.emit.vectors import LINE_BYTES, vector_width
from fuselet.targets.cpu.kernels.product.scaled_codes import ScaledCodes

# How many sums wait on the stack at once. Where rows are contiguous, long runs of columns stream best.
MOST_SUMS = 36864

_LINE = LINE_BYTES // float32.itemsize

# How far ahead weights are asked for: at least so far between columns, and so far along each row of a slice.
_COLUMN_BYTES_AHEAD, _ROW_BYTES_AHEAD = 1024, 256
_VECTORS_AHEAD = 16  # wide vectors get through a row sooner


def heights(features: frozenset[str], along_depth: bool) -> tuple[int, ...]:
    """Of tiles. The tallest is repeated if there are more rows."""
    return (1, 2, 4, 8) if along_depth and vector_width(features) > DOT_LANES else (1, 3, 4)


class Tiler:
    grain: int
    """Threads share the columns in multiples of so many."""

    def __init__(self, fn: Function, w: Operand | Packed, rows: int, piece: int, most_sums: int) -> None:
        self.fn, self.w, self.rows, self.piece = fn, w, rows, piece
        features = fn.module.features
        self.width = vector_width(features)
        self.has_fma = bool(features)
        self.height = rows
        """The vectors of sums that a tile has for each vector of weights."""
        registers = 32 if {"avx512", "neon"} & features else 16
        self.vectors = 4 if registers == 32 or rows < 4 else 3
        """The vectors of sums that a tile has for each row."""
        held = product.ROWS if rows >= 4 else rows
        self.span = most_sums // max(held, 3)
        """The most columns in a run."""
        # An odd number of cache lines between rows spreads them over the cache's sets.
        self._x_stride, self._sums_stride = piece + _LINE, self.span + _LINE
        self._x = fn.stack_array(float32, held * self._x_stride)
        self._sums = fn.stack_array(float32, held * self._sums_stride)

    def x_row(self, row: Value) -> Pointer:
        return self._x + row * self._x_stride

    def sums_row(self, row: Value) -> Pointer:
        return self._sums + row * self._sums_stride

    def _x_rows(self, first: Value) -> list[Pointer]:
        start = self.x_row(first)
        return [start + row * self._x_stride for row in range(self.rows)]

    def _sums_rows(self, first: Value) -> list[Pointer]:
        start = self.sums_row(first)
        return [start + row * self._sums_stride for row in range(self.rows)]

    def pad_x(self, rows: Value, depth: Value) -> None:
        """Zeros to the end of the last tile, before x is staged: the stack may hold slow denormals."""
        with self.fn.loop(0, round_up(rows, self.rows)) as row:
            with self.fn.loop((row < rows).select(depth & -self.width, 0), depth + 1, self.width) as k:
                self.stage_x(row, k, self._zero())

    def stage_x(self, row: Value, k: Value, value: Value) -> None:
        """`k` is a multiple of the value's lanes."""
        (self.x_row(row) + k).store(value)

    def _zero(self) -> Value:
        return self.fn.constant(0, float32, self.width)

    def _tile(self) -> list[Variable]:
        zero = self.fn.constant(0, float32, self.width * self.rows // self.height)
        return [self.fn.variable(zero) for _ in range(self.height * self.vectors)]

    def _weights(self, pointer: Pointer) -> Value:
        return products.read(pointer, self.w.dtype, self.width)

    def _step(self, tile: Sequence[Variable], xs: Iterable[Value], ws: Iterable[Value]) -> None:
        """Holds the shorter side in registers, and loads the other as it goes. There is no room for both."""
        if self.height < self.vectors:
            held = [*enumerate(xs)]
            pairs = ((x, w) for w in enumerate(ws) for x in held)
        else:
            held = [*enumerate(ws)]
            pairs = ((x, w) for x in enumerate(xs) for w in held)
        for (row, x), (column, w) in pairs:
            total = tile[column * self.height + row]
            total.value = x.fma(w, total.value) if self.has_fma else x * w + total.value


class AlongDepth(Tiler):
    """Each column is contiguous. A register with twice `DOT_LANES` holds the sums of two rows."""

    def __init__(self, fn: Function, w: Operand, rows: int) -> None:
        super().__init__(fn, w, rows, DOT_PIECE, MOST_SUMS // 4)
        if self.width > DOT_LANES:
            self.height = -(-rows // 2)
        elif self.has_fma and self.width < DOT_LANES and rows >= 4:
            self.vectors = 3  # each takes two registers
        self.grain, self.width = self.vectors, DOT_LANES if self.has_fma else self.width

    def stage_x(self, row: Value, k: Value, value: Value) -> None:
        """Two rows that share a register take turns, `width` terms at a time, so that one load fills it."""
        if self.height == self.rows:
            super().stage_x(row, k, value)
            return
        place = self.x_row(row & -2) + ((k & -self.width) + k + (row & 1) * self.width)
        for at in range(0, value.lanes, self.width):
            (place + 2 * at).store(value.shuffle(range(at, min(at + self.width, value.lanes))))

    def multiply(self, first: Pointer, end: Pointer, rows: Value, depth: Value, columns: Value) -> None:
        assert isinstance(self.w, Matrix)
        fn, stride = self.fn, self.w.line_stride
        whole, lead = depth & -self.width, _COLUMN_BYTES_AHEAD // self.w.dtype.itemsize
        next_tile = (stride * self.vectors).max(lead)
        with fn.loop(0, columns, self.vectors) as n, fn.loop(0, rows, self.rows) as row:
            starts = [first + (n + c).min(columns - 1) * stride for c in range(self.vectors)]
            # What follows the last tile may be another thread's, or nobody's.
            ahead = (n + self.vectors < columns).select(next_tile, lead)
            later = [start + ahead for start in starts]
            xs, tile = self._x_rows(row), self._tile()
            with each(0, whole, self.width, tile) as k:
                for start in later:
                    (start + k).prefetch()
                self._step(tile, self._x_vectors(xs, k), (self._weights(s + k) for s in starts))
            with fn.when(whole < depth):
                tails = self._tails([start + whole for start in starts], end, depth - whole)
                self._step(tile, list(self._x_vectors(xs, whole)), tails)
            self._leave(tile, row, n)

    def multiply_computed(
        self, corner: tuple[Value, Value, Value], rows: Value, depth: Value, columns: Value
    ) -> None:
        """`corner` is the member of the batch, the first column and the first term."""
        assert isinstance(self.w, Computed)
        fn, (member, column, start) = self.fn, corner
        plain, quick = products.OperandEvaluator(fn, self.w), ScaledCodes(fn, self.w)
        first, doubled = start // plain.lanes, self.rows // self.height

        def sums(weights: products.OperandEvaluator, n: Value, row: Value) -> list[Variable]:
            lines = [column + (n + c).min(columns - 1) for c in range(self.vectors)]
            scopes = [weights.line(member, line) for line in lines]
            later = [weights.stream_scope(member, line + self.vectors) for line in lines]
            xs, tile = self._x_rows(row), self._tile()
            with fn.loop(0, depth // weights.lanes, carry=tile) as run:
                for c, (scope, ahead) in enumerate(zip(scopes, later)):
                    for pointer in weights.addresses(ahead, first + run):
                        pointer.prefetch()
                    values = weights.run(scope, first + run)
                    for at in range(0, weights.lanes, self.width):
                        w = values.shuffle([*range(at, at + self.width)] * doubled)
                        self._step(
                            tile[c * self.height :], self._x_vectors(xs, run * weights.lanes + at), [w]
                        )
            return tile

        with fn.loop(0, columns, self.vectors) as n, fn.loop(0, rows, self.rows) as row:
            is_quick = self.has_fma and bool(quick.products)
            self._leave(tile := sums(quick if is_quick else plain, n, row), row, n)
            if is_quick:
                total = functools.reduce(operator.add, (each_sum.value for each_sum in tile))
                with fn.when((total - total).is_nan().any(), rarely=True):  # a sum is not finite
                    self._leave(sums(plain, n, row), row, n)

    def _leave(self, tile: Sequence[Variable], row: Value, n: Value) -> None:
        places, together = self._sums_rows(row), self.rows // self.height
        for number in range(self.height):
            results = _add_lanes([total.value for total in tile[number :: self.height]], self.width)
            for sums, result in zip(places[number * together :], results):
                (sums + n).store(result)

    def _x_vectors(self, xs: Sequence[Pointer], k: Value) -> Iterator[Value]:
        together = self.rows // self.height
        offset = k if together == 1 else k * together
        return ((x + offset).load(self.width * together) for x in xs[::together])

    def _weights(self, pointer: Pointer) -> Value:
        """Once for each row that a vector holds."""
        if self.height == self.rows:
            return super()._weights(pointer)
        return decode(pointer.load(self.width).shuffle([*range(self.width)] * 2), self.w.dtype)

    def _tails(self, starts: Sequence[Pointer], end: Pointer, count: Value) -> list[Value]:
        """`count` weights from each of these rising addresses, and then zeros."""
        fn, dtype = self.fn, starts[0].dtype
        sources = [fn.variable(start.address()) for start in starts]
        with fn.when((starts[-1] + self.width).address() > end.address(), rarely=True):
            for start, source in zip(starts, sources, strict=True):
                copy = fn.stack_array(dtype, self.width)
                copy.store(fn.constant(0, dtype, self.width))
                with fn.loop(0, count) as k:
                    (copy + k).store((start + k).load())
                source.value = copy.address()
        in_use = fn.vector([*range(self.width)] * (self.rows // self.height), int32) < count.cast(int32)
        return [in_use.select(self._weights(source.value.as_pointer(dtype)), 0.0) for source in sources]


def round_up(count: Value, step: int) -> Value:
    return (count + (step - 1)) // step * step


def _add_lanes(vectors: Sequence[Value], width: int) -> list[Value]:
    """For each `width` lanes of up to four vectors, four lanes that hold each vector's sum."""

    def fold(a: Value, b: Value, picks: Sequence[int]) -> Value:
        """In each four lanes, adds the upper two to the lower two. Adding neighbours is slower on x86."""
        lower = [at + pick for at in range(0, a.lanes, 4) for pick in picks]
        return a.shuffle(lower, b) + a.shuffle([lane + 2 for lane in lower], b)

    a, b, c, d = [*vectors, *[vectors[-1]] * 3][:4]
    by_lane, by_pair = (0, a.lanes, 1, a.lanes + 1), (0, 1, a.lanes, a.lanes + 1)
    sums = fold(fold(a, b, by_lane), fold(c, d, by_lane), by_pair)
    quads = [sums.shuffle(range(at, at + 4)) for at in range(0, sums.lanes, 4)] if sums.lanes > 4 else [sums]
    while len(quads) > sums.lanes // width:
        quads = [low + high for low, high in zip(quads[::2], quads[1::2], strict=True)]
    return quads


class AlongColumns(Tiler):
    """Any other layout. A lane is one column, summed a slice of the depth at a time."""

    def __init__(self, fn: Function, w: Operand, rows: int) -> None:
        super().__init__(fn, w, rows, SLICED_DOT_PIECE, MOST_SUMS)
        self.grain = self.vectors * self.width

    def multiply(self, first: Pointer, end: Pointer, rows: Value, depth: Value, columns: Value) -> None:
        fn, w = self.fn, self.w
        assert isinstance(w, Matrix)
        line = LINE_BYTES // w.dtype.itemsize
        lead = max(_ROW_BYTES_AHEAD // w.dtype.itemsize, _VECTORS_AHEAD * self.width)
        with fn.loop(0, round_up(rows, self.rows)) as row:
            with fn.loop(0, round_up(columns, self.grain), self.width) as n:
                (self.sums_row(row) + n).store(self._zero())
        with each(0, depth, DOT_SLICE) as top, fn.loop(0, columns, self.grain) as n:
            length = (depth - top).min(DOT_SLICE)
            corner = first + top * w.depth_stride + n * w.line_stride
            source, stride = self._slice(corner, end, length, (columns - n).min(self.grain))
            # Past the end of the run, the weights to come are those of the next slice.
            ahead = (n + lead < columns).select(lead, DOT_SLICE * w.depth_stride + lead - columns)
            with fn.loop(0, rows, self.rows) as row:
                xs, tile = [x + top for x in self._x_rows(row)], self._tile()
                with fn.loop(0, length, carry=tile) as k:
                    start = source + k * stride
                    for offset in range(0, self.grain, line):
                        (start + ahead + offset).prefetch()
                    ws = (self._weights(start + c * self.width) for c in range(self.vectors))
                    self._step(tile, ((x + k).load().splat(self.width) for x in xs), ws)
                for number, sums in enumerate(self._sums_rows(row)):
                    for c, total in enumerate(tile[number :: self.rows]):
                        place = sums + n + c * self.width
                        place.store(place.load(self.width) + total.value)

    def _slice(self, corner: Pointer, end: Pointer, length: Value, columns: Value) -> tuple[Pointer, Value]:
        """Where to read `length` whole rows of a tile, and how far apart they are."""
        fn, w = self.fn, self.w
        assert isinstance(w, Matrix)
        source, stride = fn.variable(corner.address()), fn.variable(w.depth_stride)
        overhangs = (corner + (length - 1) * w.depth_stride + self.grain).address() > end.address()
        with fn.when(overhangs | w.line_stride.ne(1), rarely=True):
            copy = fn.stack_array(storage(w.dtype), DOT_SLICE * self.grain)
            with fn.loop(0, length) as k, fn.loop(0, self.grain) as n:
                weight = (corner + k * w.depth_stride + n.min(columns - 1) * w.line_stride).load()
                (copy + k * self.grain + n).store(weight)
            source.value, stride.value = copy.address(), fn.constant(self.grain)
        return source.value.as_pointer(corner.dtype), stride.value
