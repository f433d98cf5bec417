"""Attention without tensor cores. A block takes a unit, and a team of its threads each key and each value.

Scores and weights pass through shared memory, so that each exponential is taken once.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fuselet.codegen.attention import PartialSoftmax, Unit, line, score, weight
from fuselet.codegen.builder import Function, Module, Pointer, Value, Variable
from fuselet.codegen.steps import decode
from fuselet.ir import sizes
from fuselet.ir.dtypes import DType, float32, int64, uint32
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.attention import PIECE, TILES, Attention, Form, Heads
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES
from fuselet.targets.cuda.emit.threads import WARP
from fuselet.targets.cuda.kernels.attention import blocks
from fuselet.targets.cuda.kernels.attention.blocks import CACHE_LINE, RUN, AttentionCode
from fuselet.targets.cuda.kernels.attention.merging import UnitOutput, nothing

_LOADS_IN_FLIGHT = 4
_WARPS = PIECE // WARP


def tiles(form: Form) -> tuple[int, ...]:
    return TILES


def pieces(shapes: Shapes, keys: Size, has_clusters: bool) -> tuple[Size, bool]:
    """How many there are, and whether one launch merges them."""
    return (1, True) if shapes.at_least(PIECE, keys) else (sizes.ceil_div(keys, PIECE), False)


def emit(tree: Attention, code: AttentionCode, features: frozenset[str]) -> Module:
    resident = 3 if "sm_90" in features else 2  # Older cards would spill.
    fn, a, number = blocks.start(tree, code, features, resident)
    block = _Block(fn, a, code, number)
    threads.wait_for_last_kernel(fn)
    fn.either(block.find_biases(), block.attend, block.write_nothing)
    fn.finish()
    return fn.module


class _Teams:
    """Threads that each take a run of one line of `depth`. A team's turns take every `count`-th key."""

    def __init__(self, thread: Value, depth: int, is_aligned: bool) -> None:
        self._depth, self._is_aligned = depth, is_aligned
        self.size = 1 << (math.ceil(depth / RUN) - 1).bit_length()
        self.count, self.turns = PIECE // self.size, min(self.size, _LOADS_IN_FLIGHT)
        self.member, self.number = thread % self.size, thread // self.size

    def load(self, start: Pointer) -> list[Value]:
        """Whole vectors, or else single elements. Past the line's end they repeat its last."""
        first = self.member * RUN
        if not self._is_aligned:
            return [(start + (first + n).min(self._depth - 1).cast(int64)).load() for n in range(RUN)]
        start, lanes = (
            start + first.min(self._depth - RUN).cast(int64),
            VECTOR_BYTES // start.dtype.itemsize,
        )
        return [(start + at).load(lanes, align=VECTOR_BYTES) for at in range(0, RUN, lanes)]

    def widened(self, loaded: Sequence[Value], dtype: DType) -> list[Value]:
        """Zero past the line's end."""
        values = [x.lane(n) for x in (decode(raw, dtype) for raw in loaded) for n in range(x.lanes)]
        if self._depth == self.size * RUN:
            return values
        return [(self.member * RUN + n < self._depth).select(x, 0) for n, x in enumerate(values)]

    @contextmanager
    def keys(self, length: Value, carry: Sequence[Variable] = ()) -> Iterator[list[Value]]:
        with length.fn.loop(0, length, self.turns * self.count, carry=carry) as first:
            yield [first + self.number + turn * self.count for turn in range(self.turns)]


class _Block:
    def __init__(self, fn: Function, a: Attention, code: AttentionCode, number: Value) -> None:
        self._fn, self._a, self._code, self._form = fn, a, code, code.form
        self._thread, self._unit = threads.thread_index(fn), Unit(a, code.form, number)
        self._output = UnitOutput(a, code, self._unit)
        self._length, tile = self._unit.length.cast(uint32), code.form.tile
        self._is_masked = a.mask is not None
        self._biases, self._scores = (
            threads.shared_array(fn, n, float32, PIECE * tile) for n in ("biases", "scores")
        )
        self._is_used = threads.shared_array(fn, "used", uint32, PIECE)
        self._statistics = threads.shared_array(fn, "statistics", float32, 2 * tile)

    def find_biases(self) -> Value:
        """Each thread takes one key. Gives whether any row takes any."""
        fn, a, unit, thread = self._fn, self._a, self._unit, self._thread
        key = thread.min(self._length - 1).cast(int64)
        masks = [(line(a.mask, *row) + unit.first + key).load() if a.mask else None for row in unit.rows]
        biases = [unit.bias(row, thread.cast(int64), raw) for row, raw in zip(unit.rows, masks, strict=True)]
        (self._biases + thread * len(biases)).store(fn.pack(biases), align=4 * len(biases))
        is_used = functools.reduce(operator.or_, (bias.ne(-math.inf) for bias in biases))
        if self._code.prefetches:
            with fn.when(is_used):
                for start, x, depth in (
                    (unit.k, a.k, self._form.depth),
                    (unit.v, a.v, self._form.value_depth),
                ):
                    for at in range(0, depth, CACHE_LINE // x.dtype.itemsize):
                        threads.prefetch(start + key * x.line_stride + at)
        if not self._is_masked:
            return self._length.ne(0)
        (self._is_used + thread).store(is_used.cast(uint32))
        threads.barrier(fn)
        flags = (self._is_used + thread % WARP * _WARPS).load(_WARPS, align=VECTOR_BYTES)
        own = functools.reduce(operator.or_, map(flags.lane, range(_WARPS)))
        return threads.across(own, operator.or_).ne(0)

    def attend(self) -> None:
        self._score()
        threads.barrier(self._fn)
        with self._fn.when(self._thread < self._form.tile * WARP):
            self._weigh()
        threads.barrier(self._fn)
        sums, width = self._sum()
        threads.barrier(self._fn)
        self._output.write(
            lambda row, at: PartialSoftmax(
                (self._statistics + row * 2).load(),
                (self._statistics + row * 2 + 1).load(),
                functools.reduce(
                    operator.add,
                    ((sums + (row + w * self._form.tile) * width + at).load() for w in range(_WARPS)),
                ),
            )
        )

    def write_nothing(self) -> None:
        if self._is_masked:
            self._output.write(lambda *_: nothing(self._fn))

    def _lines(
        self, start: Pointer, x: Heads, teams: _Teams, keys: Sequence[Value]
    ) -> list[tuple[Value, Any]]:
        """Whether each key is used, and its line. For one that is not, the first line is read again."""
        used = [(self._is_used + key).load().ne(0) if self._is_masked else key < self._length for key in keys]
        places = [is_used.select(key, 0).cast(int64) for is_used, key in zip(used, keys, strict=True)]
        return list(zip(used, [teams.load(start + place * x.line_stride) for place in places], strict=True))

    def _score(self) -> None:
        a, tile = self._a, self._form.tile
        teams = _Teams(self._thread, self._form.depth, self._code.is_aligned)
        queries = [teams.widened(teams.load(line(a.q, *row)), a.q.dtype) for row in self._unit.rows]
        with teams.keys(self._length) as keys:
            dots = []
            for _, loaded in self._lines(self._unit.k, a.k, teams, keys):
                key = teams.widened(loaded, a.k.dtype)
                for query in queries:
                    dot = key[0] * query[0]
                    for x, y in zip(key[1:], query[1:], strict=True):
                        dot = x.fma(y, dot)
                    dots.append(dot)
            for number, dot in _team_sums(dots, teams.member, teams.size):
                (self._scores + (keys[0] + number // tile * teams.count) * tile + number % tile).store(dot)

    def _weigh(self) -> None:
        """A warp turns one row's dot products into weights."""
        row, tile = self._thread // WARP, self._form.tile
        places = [(self._thread % WARP + first) * tile + row for first in range(0, PIECE, WARP)]
        scores = [
            score(self._a, self._form, (self._scores + at).load(), (self._biases + at).load())
            for at in places
        ]
        top = threads.across(
            functools.reduce(lambda top, x: x.max(top), scores, scores[0].like(-math.inf)), Value.max
        )
        weights = [weight(x, top) for x in scores]
        for at, x in zip(places, weights, strict=True):
            (self._scores + at).store(x)
        total = threads.across(functools.reduce(operator.add, weights), operator.add)
        with self._fn.when((self._thread % WARP).eq(0)):
            (self._statistics + row * 2).store(self._fn.pack([top, total]))

    def _sum(self) -> tuple[Pointer, int]:
        """Leaves each warp's weighted sums in shared memory. Gives them, and the length of a row there."""
        fn, v, tile = self._fn, self._a.v, self._form.tile
        teams = _Teams(self._thread, self._form.value_depth, self._code.is_aligned)
        totals = [[fn.variable(fn.constant(0, float32)) for _ in range(RUN)] for _ in range(tile)]
        with teams.keys(self._length, [x for row in totals for x in row]) as keys:
            for key, (is_used, loaded) in zip(keys, self._lines(self._unit.v, v, teams, keys), strict=True):
                values = teams.widened([is_used.select(x, 0) for x in loaded], v.dtype)
                weights = (self._scores + key * tile).load(tile, align=4 * tile)
                for number, row in enumerate(totals):
                    for total, value in zip(row, values, strict=True):
                        total.value = value.fma(weights.lane(number), total.value)
        width = teams.size * RUN
        sums = threads.shared_array(fn, threads.SCRATCH, float32, _WARPS * tile * width)
        rows = [fn.pack([threads.across(x.value, operator.add, teams.size) for x in row]) for row in totals]
        with fn.when(self._thread % WARP < teams.size):
            for number, values_of_row in enumerate(rows):
                place = (self._thread // WARP * tile + number) * width + teams.member * RUN
                (sums + place).store(values_of_row, align=VECTOR_BYTES)
        return sums, width


def _team_sums(values: list[Value], member: Value, size: int) -> Iterator[tuple[Value, Value]]:
    """Sums each value over the team, and leaves it with one member. Gives this one's, with their numbers.

    At each step a thread hands half of its values to its partner, so there is about one shuffle a value.
    """
    first, is_owner = member.like(0), member.eq(member)
    while size > 1:
        size, half = size // 2, len(values) // 2
        is_upper = (member & size).ne(0)
        if half:
            pairs = zip(values[:half], values[half:], strict=True)
            values = [is_upper.select(b, a) + threads.exchange(is_upper.select(a, b), size) for a, b in pairs]
            first += is_upper.select(first.like(half), 0)
        else:
            values, is_owner = [values[0] + threads.exchange(values[0], size)], is_owner & ~is_upper
    with member.fn.when(is_owner):
        yield from ((first + number, value) for number, value in enumerate(values))
