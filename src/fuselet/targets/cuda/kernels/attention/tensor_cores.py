"""Half-precision attention on tensor cores. Each warp runs an online softmax over keys of its own.

Stretches of 256 keys are dealt round-robin to 8 blocks, until each has 4; the next 8 blocks go on from there.
So a short cache is spread widely, and one cluster serves a long one. A warp takes 32 keys of each stretch, as
two *fragments* of 16, straight from global memory. Any order of a fragment's keys and of a line's elements
will do, so each thread loads whole vectors. The weights enter their product as two halves, a high and a low.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from fuselet.codegen import halves
from fuselet.codegen.attention import PartialSoftmax, QueryRow, Unit, line, score, weight
from fuselet.codegen.builder import Module, Pointer, Value
from fuselet.ir import sizes
from fuselet.ir.dtypes import bool_, float32, int32, int64, uint16, uint32
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.attention import PIECE, Attention, Form, Heads
from fuselet.targets.cuda.emit import instructions, threads
from fuselet.targets.cuda.emit.clusters import CLUSTER
from fuselet.targets.cuda.emit.instructions import QUAD, QUADS
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES
from fuselet.targets.cuda.emit.threads import WARP
from fuselet.targets.cuda.kernels.attention import blocks
from fuselet.targets.cuda.kernels.attention.blocks import CACHE_LINE, RUN, AttentionCode
from fuselet.targets.cuda.kernels.attention.merging import UnitOutput, merged

_FRAGMENT, _OWN_KEYS = 16, 4
# The keys of a cluster. Each quad of a warp stands for one of its fragments.
_SPAN = CLUSTER * PIECE * (QUADS * _FRAGMENT // WARP)

# The high half of a weight is kept below it, so that the low half is positive too, and an infinite value
# stays infinite.
_HIGH_SHARE = 1 - 2**-6


def tiles(form: Form) -> tuple[int, ...]:
    """Eight rows of wide heads would not fit in shared memory."""
    return (4, 8) if form.value_depth <= 128 else (4,)


def pieces(shapes: Shapes, keys: Size, has_clusters: bool) -> tuple[Size, bool]:
    """How many there are, and whether one launch merges them."""
    for count in (1, 2, 4, CLUSTER):
        if shapes.at_least(_SPAN if count == CLUSTER else count * PIECE, keys):
            return count, has_clusters or count == 1
    return sizes.ceil_div(keys, _SPAN) * CLUSTER, False


def emit(tree: Attention, code: AttentionCode, features: frozenset[str]) -> Module:
    is_light = code.is_aligned and max(code.form.depth, code.form.value_depth) <= 64
    fn, a, number = blocks.start(tree, code, features, 2 if is_light else 1)
    _Warp(a, code, number).run()
    fn.finish()
    return fn.module


class _Warp:
    """A thread scores the row of its quad against 4 keys, and sums 8 columns in every 64 for two rows."""

    def __init__(self, a: Attention, code: AttentionCode, number: Value) -> None:
        self._fn, self._a, self._code, self._form = number.fn, a, code, code.form
        self._unit = Unit(a, code.form, number, _SPAN, lambda n: n // CLUSTER * _SPAN + n % CLUSTER * PIECE)
        thread = threads.thread_index(self._fn)
        self._warp, self._quad, self._member = (
            x.cast(int32) for x in (thread // WARP, thread // QUAD % QUADS, thread % QUAD)
        )
        self._row, self._length = self._unit.row(self._quad.cast(int64)), self._unit.length.cast(int32)
        self._top, self._total = (self._fn.variable(self._fn.constant(x, float32)) for x in (-math.inf, 0))
        count = 2 * RUN * math.ceil(self._form.value_depth / (QUADS * RUN))
        self._sums = [self._fn.variable(self._fn.constant(0, float32)) for _ in range(count)]

    def run(self) -> None:
        fn, a, form = self._fn, self._a, self._form
        output = UnitOutput(a, self._code, self._unit)
        if self._code.prefetches:
            self._prefetch()
        query = line(a.q, *self._row)
        threads.wait_for_last_kernel(fn)
        queries = self._load(query, self._member, QUAD, form.depth, fn.constant(1, bool_), "")
        flags = self._find_keys()
        used = threads.ballot(flags.ne(0))
        together = 2 if form.depth + form.value_depth <= 256 else 1
        with fn.loop(used.like(0), QUADS, together, carry=[self._top, self._total, *self._sums]) as at:
            with fn.when((used >> at * QUAD & (1 << together * QUAD) - 1).ne(0)):
                self._attend(queries, flags, [at.cast(int32) + n for n in range(together)])
        self._finish(output)

    def _first_key(self, fragment: Value) -> Value:
        return (fragment >> 1) * (CLUSTER * PIECE) + self._warp * WARP + (fragment & 1) * _FRAGMENT

    def _bias(self, row: QueryRow, key: Value, load: Callable[[Pointer], Value] = Pointer.load) -> Value:
        mask, unit = self._a.mask, self._unit
        raw = load(line(mask, *row) + unit.first + key.min(self._length - 1)) if mask else None
        return unit.bias(row, key, raw)

    def _biases(self, row: QueryRow, fragment: Value) -> list[Value]:
        first = self._first_key(fragment) + self._member * _OWN_KEYS
        return [self._bias(row, first + n) for n in range(_OWN_KEYS)]

    def _find_keys(self) -> Value:
        """Each quad looks at one fragment. Gives a bit for each of this thread's keys that some row takes."""

        def flags_of(row: QueryRow) -> Value:
            biases = enumerate(self._biases(row, self._quad))
            return functools.reduce(
                operator.or_, (bias.ne(-math.inf).cast(uint32) << n for n, bias in biases)
            )

        if self._code.shares_mask:
            return flags_of(self._row)
        flags = self._fn.variable(self._fn.constant(0, uint32))
        with self._fn.loop(0, self._unit.count, carry=[flags]) as number:
            flags.value |= flags_of(self._unit.row(number))
        return flags.value

    def _prefetch(self) -> None:
        """The first stretch. The last kernel may be writing the mask, but a wrong guess is harmless."""
        a, unit, form = self._a, self._unit, self._form
        key = self._first_key(self._quad.like(0)) + self._quad * QUAD + self._member
        with self._fn.when(self._bias(self._unit.rows[0], key, threads.peek).ne(-math.inf)):
            for start, x, depth in (unit.k, a.k, form.depth), (unit.v, a.v, form.value_depth):
                for at in range(0, depth, CACHE_LINE // x.dtype.itemsize):
                    threads.prefetch(start + key.cast(int64) * x.line_stride + at)

    def _load(
        self, start: Pointer, place: Value, places: int, depth: int, is_used: Value, hints: str
    ) -> list[Value]:
        """This thread's pairs of a line whose runs are dealt to `places` threads, with zeros past its end."""
        words: list[Value] = []
        for first in range(0, depth, places * RUN):
            own = start + place * RUN + first
            left = is_used.select(depth - first - place * RUN, 0)
            if self._code.is_aligned:
                is_inside = is_used if first + places * RUN <= depth else left > 0
                loaded = instructions.load_if(is_inside, own, RUN, hints)
            else:
                singles = [instructions.load_if(left > n, own + n, 1) for n in range(RUN)]
                loaded = self._fn.pack(singles).bitcast(uint32)
            words += map(loaded.lane, range(loaded.lanes))
        return words

    def _attend(self, queries: Sequence[Value], flags: Value, fragments: Sequence[Value]) -> None:
        a, unit, form, quad, member = self._a, self._unit, self._form, self._quad, self._member

        def lines(
            start: Pointer,
            x: Heads,
            depth: int,
            owner: Value,
            numbers: Sequence[Value],
            place: Value,
            places: int,
        ) -> list[list[Value]]:
            """Of each fragment, those of the keys of the member `owner` that have these `numbers`."""
            found = []
            for fragment in fragments:
                bits = threads.value_of(flags, fragment * QUAD + owner).cast(int32)
                for number in numbers:
                    key = self._first_key(fragment) + owner * _OWN_KEYS + number
                    own, is_used = start + key.cast(int64) * x.line_stride, (bits >> number & 1).ne(0)
                    found.append(self._load(own, place, places, depth, is_used, instructions.STREAMING))
            return found

        keys = lines(unit.k, a.k, form.depth, quad >> 1, [quad & 1, (quad & 1) + 2], member, QUAD)
        values = lines(
            unit.v, a.v, form.value_depth, member, [*map(quad.like, range(_OWN_KEYS))], quad, QUADS
        )
        threads.keep_loads_ahead(self._fn)
        biases = [bias for fragment in fragments for bias in self._own_biases(flags, fragment)]
        dots = [dot for key in keys for dot in self._dots(queries, key)]
        weights = self._weigh([score(a, form, *pair) for pair in zip(dots, biases, strict=True)])
        for at in range(0, len(weights), _OWN_KEYS):
            self._add(weights[at : at + _OWN_KEYS], values[at : at + _OWN_KEYS])

    def _own_biases(self, flags: Value, fragment: Value) -> list[Value]:
        mask, scoring = self._a.mask, self._form.scoring
        only_excludes = mask is None or (mask.dtype is bool_ and not (scoring and scoring.fill))
        if not (self._code.shares_mask and only_excludes):
            return self._biases(self._row, fragment)
        bits, zero = threads.value_of(flags, fragment * QUAD + self._member), self._fn.constant(0, float32)
        return [(bits & 1 << n).ne(0).select(zero, -math.inf) for n in range(_OWN_KEYS)]

    def _dots(self, query: Sequence[Value], key: Sequence[Value]) -> list[Value]:
        """The upper 8 rows of a product hold the first half of each run of q, and the lower the second."""
        multiply = functools.partial(instructions.multiply_fragments, self._a.q.dtype)
        upper = lower = [self._fn.constant(0, float32)] * 4
        for at in range(0, len(key), 4):
            rows = [query[at + n] for n in (0, 2, 1, 3)]
            upper, lower = (
                multiply(rows, key[at : at + 2], upper),
                multiply(rows, key[at + 2 : at + 4], lower),
            )
        return [upper[0] + lower[2], upper[1] + lower[3]]

    def _weigh(self, scores: Sequence[Value]) -> list[Value]:
        """Gives the weights, and brings the sums so far to the new maximum."""
        top = functools.reduce(lambda top, x: x.max(top), scores, self._top.value)
        for distance in (1, 2):
            top = top.max(threads.exchange(top, distance))
        share, *weights = (weight(x, top, is_rough=True) for x in (self._top.value, *scores))
        self._top.value = top
        self._total.value = self._total.value.fma(share, functools.reduce(operator.add, weights))
        shares = [threads.value_of(share, (self._member * 2 + row) * QUAD) for row in range(2)]
        for number, total in enumerate(self._sums):
            total.value *= shares[number % 2]
        return weights

    def _add(self, weights: Sequence[Value], values: Sequence[Sequence[Value]]) -> None:
        fn, dtype = self._fn, self._a.v.dtype
        whole = fn.pack(weights)
        high = halves.narrow(whole * _HIGH_SHARE, dtype)
        parts = [x.bitcast(uint32) for x in (high, halves.narrow(whole - halves.widen(high, dtype), dtype))]
        for number, words in enumerate(zip(*values, strict=True)):
            pairs = [word.bitcast(uint16) for word in words]
            columns = [pairs[key].shuffle([n, 2 + n], pairs[key + 1]) for key in (0, 2) for n in range(2)]
            totals = self._sums[4 * number : 4 * number + 4]
            results = [total.value for total in totals]
            for part in parts:
                results = instructions.multiply_fragments(
                    dtype, [x.bitcast(uint32) for x in columns], [part.lane(0), part.lane(1)], results
                )
            for total, result in zip(totals, results, strict=True):
                total.value = result

    def _finish(self, output: UnitOutput) -> None:
        """Merges the warps. A row in shared memory holds its sums, and then its maximum and its total."""
        fn, tile, width, warps = self._fn, self._form.tile, len(self._sums) // 2 * QUADS, PIECE // WARP
        pitch, total = width + VECTOR_BYTES // float32.itemsize, self._total.value
        table = threads.shared_array(fn, "partials", float32, warps * tile * pitch)
        own = table + self._warp * (tile * pitch)
        for distance in (1, 2):
            total += threads.exchange(total, distance)
        with fn.when(self._member.eq(0) & (self._quad < tile)):
            (own + self._quad * pitch + width).store(fn.pack([self._top.value, total]), align=8)
        with fn.when(self._member * 2 < tile):
            for row in range(2):
                sums, start = self._sums[row::2], own + (self._member * 2 + row) * pitch + self._quad * RUN
                for at in range(0, len(sums), RUN):
                    run = fn.pack([x.value for x in sums[at : at + RUN]])
                    (start + at * QUADS).store(run, align=VECTOR_BYTES)
        threads.barrier(fn)

        def partial_at(row: Value, at: Value) -> PartialSoftmax:
            starts = [table + row * pitch + warp * tile * pitch for warp in range(warps)]
            found = [((start + width).load(2, align=8), (start + at).load()) for start in starts]
            return merged(
                [PartialSoftmax(x.lane(0), x.lane(1), value) for x, value in found], self._a.q.dtype
            )

        output.write(partial_at)
