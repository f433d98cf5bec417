"""Attention on the CPU. A unit scores its keys, weighs them, and sums their values, by then in L2."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from fuselet.codegen.arguments import Static
from fuselet.codegen.attention import PartialSoftmax, QueryRow, Unit, line, multiply_add, score, split, weight
from fuselet.codegen.builder import Pointer, Value, each
from fuselet.codegen.products import read
from fuselet.ir import sizes
from fuselet.ir.dtypes import DType, float32, int32, int64
from fuselet.loops.attention import PIECE, TILES, Attention, Form, divided
from fuselet.loops.plan import Plan
from fuselet.targets.cpu.emit.costs import WORK_PER_THREAD
from fuselet.targets.cpu.kernels.launching import Worker, launch

# The same on every instruction set, and so are the bits.
_LANES = 16
_KEYS_AHEAD, _CACHE_LINE = 12, 64


def add_launches(plan: Plan, a: Attention, form: Form, features: frozenset[str]) -> None:
    is_short = plan.shapes.at_least(PIECE, a.keys)
    a, form = divided(
        plan, a, form, TILES, 1 if is_short else sizes.ceil_div(a.keys, PIECE), is_merged=is_short
    )
    rows, args = a.batch * a.key_heads * a.group * a.rows, (a, Static(form))
    work = rows * a.keys * (form.depth + form.value_depth)
    plan.launches.append(launch("attention", _pieces, args, work // WORK_PER_THREAD + 1, features))
    if a.partials is not None:
        work = rows * a.pieces * form.value_depth * 4
        plan.launches.append(launch("attention_merge", _merge, args, work // WORK_PER_THREAD + 1, features))


def _pieces(worker: Worker, args: tuple[Attention, Static[Form]]) -> None:
    a, form = args[0], args[1].value
    with each(worker.number, a.pieces * a.batch * a.key_heads * a.tiles, worker.threads) as index:
        _KeyPiece(a, form, Unit(a, form, index)).run()


class _KeyPiece:
    def __init__(self, a: Attention, form: Form, unit: Unit) -> None:
        self._a, self._form, self._unit, self._fn = a, form, unit, unit.first.fn
        self._biases, self._scores = (
            [self._fn.stack_array(float32, PIECE) for _ in unit.rows] for _ in range(2)
        )
        self._is_used, self._used = self._fn.stack_array(int32, PIECE), self._fn.stack_array(int32, PIECE)

    def run(self) -> None:
        fn, form, unit = self._fn, self._form, self._unit
        has_keys, count = self._find_biases(), fn.variable(fn.constant(0))
        with fn.when(has_keys):
            count.value = self._score()
        tops, totals = ([fn.variable(fn.constant(x, float32)) for _ in unit.rows] for x in (-math.inf, 0))
        with fn.when(has_keys):
            for top, total, scores, biases in zip(tops, totals, self._scores, self._biases, strict=True):
                top.value, total.value = self._weigh(scores, biases)

        def sum_values(at: Value | int, lanes: int) -> None:
            for row, top, total, values in zip(unit.rows, tops, totals, self._sum(at, lanes, count.value)):
                if self._a.partials is None:
                    PartialSoftmax(top.value, total.value, values).store(self._a, form, row, at)
                else:
                    (row.partial(self._a, form, unit.piece) + at).store(values)

        # A tile that has too few rows repeats its last, and stores the same bits twice.
        with fn.when(has_keys | (self._a.partials is None)):
            _for_vectors(count.value, form.value_depth, sum_values)
        for row, top, total in zip(unit.rows, tops, totals) if self._a.partials is not None else ():
            (row.partial(self._a, form, unit.piece) + form.value_depth).store(
                fn.pack([top.value, total.value])
            )

    def _find_biases(self) -> Value:
        """Gives whether any row takes any key."""
        fn, unit, mask = self._fn, self._unit, self._a.mask
        found = fn.variable(fn.constant(0, int32, _LANES))
        with fn.loop(0, unit.length, _LANES, carry=[found]) as at:
            keys, is_used = fn.vector(range(_LANES), int32) + at.cast(int32), found.value.like(0)
            for row, biases in zip(unit.rows, self._biases, strict=True):
                raw = self._load_mask(line(mask, *row) + unit.first + at, at, keys) if mask else None
                (biases + at).store(bias := unit.bias(row, keys, raw))
                is_used |= bias.ne(-math.inf).cast(int32)
            (self._is_used + at).store(is_used)
            found.value |= is_used
        return found.value.ne(0).any()

    def _load_mask(self, start: Pointer, at: Value, keys: Value) -> Value:
        length = self._unit.length
        return self._fn.either(
            at + _LANES > length,
            lambda: [start.masked_load(keys < length.cast(int32))],
            lambda: [start.load(_LANES)],
        )[0]

    def _score(self) -> Value:
        """Lists the keys that some row takes, and gives their number."""
        a, fn, unit, depth = self._a, self._fn, self._unit, self._form.depth
        queries, places = (
            [fn.stack_array(float32, depth + _LANES) for _ in unit.rows],
            range(0, depth, _LANES),
        )
        for row, query in zip(unit.rows, queries, strict=True):
            source = line(a.q, *row)
            for at in places:
                (query + at).store(_padded(source + at, a.q.dtype, depth - at))
        count = fn.variable(fn.constant(0))
        with fn.loop(0, unit.length, carry=[count]) as key, fn.when((self._is_used + key).load().ne(0)):
            start, dots = unit.k + key * a.k.line_stride, [fn.constant(0, float32, _LANES)] * len(queries)
            _prefetch(start + a.k.line_stride * _KEYS_AHEAD, depth)
            _prefetch(unit.v + key * a.v.line_stride, self._form.value_depth)
            for at in places:
                part = _padded(start + at, a.k.dtype, depth - at)
                dots = [multiply_add(part, (q + at).load(_LANES), dot) for q, dot in zip(queries, dots)]
            sums = _fold(dots, Value.__add__)
            for number, scores in enumerate(self._scores):
                (scores + key).store(sums.lane(number))
            (self._used + count.value).store(key.cast(int32))
            count.value += 1
        return count.value

    def _weigh(self, scores: Pointer, biases: Pointer) -> tuple[Value, Value]:
        """Turns a row's dot products into weights. Gives its largest score, and the sum of the weights."""
        fn, length = self._fn, self._unit.length
        tops, totals = (fn.variable(fn.constant(x, float32, _LANES)) for x in (-math.inf, 0))
        with fn.loop(0, length, _LANES, carry=[tops]) as at:
            (scores + at).store(
                found := score(self._a, self._form, (scores + at).load(_LANES), (biases + at).load(_LANES))
            )
            tops.value = found.max(tops.value)
        top = _fold([tops.value], Value.max)
        with fn.loop(0, length, _LANES, carry=[totals]) as at:
            (scores + at).store(found := weight((scores + at).load(_LANES), top))
            totals.value += found
        return top, _fold([totals.value], Value.__add__)

    def _sum(self, at: Value | int, lanes: int, count: Value) -> list[Value]:
        fn, v = self._fn, self._a.v
        sums = [fn.variable(fn.constant(0, float32, lanes)) for _ in self._scores]
        with each(0, count, carry=sums) as number:
            key = (self._used + number).load().cast(int64)
            values = read(self._unit.v + at + key * v.line_stride, v.dtype, lanes)
            for total, weights in zip(sums, self._scores, strict=True):
                total.value = multiply_add(values, (weights + key).load(), total.value)
        return [total.value for total in sums]


def _merge(worker: Worker, args: tuple[Attention, Static[Form]]) -> None:
    a, form, fn = args[0], args[1].value, worker.number.fn
    heads, sums = a.key_heads * a.group, fn.stack_array(float32, form.value_depth)
    with each(*worker.share(a.batch * heads * a.rows)) as index:
        row = QueryRow(*split(index, a.rows, heads)[::-1])
        top, total = (fn.variable(fn.constant(x, float32)) for x in (-math.inf, 0))
        with fn.loop(0, a.pieces, carry=[top]) as piece:
            top.value = top.value.max((row.partial(a, form, piece) + form.value_depth).load())
        sums.store(fn.constant(0, float32, form.value_depth))
        with fn.loop(0, a.pieces, carry=[total]) as piece:
            start = row.partial(a, form, piece)
            with fn.when((own := (start + form.value_depth + 1).load()).ne(0)):
                share = weight((start + form.value_depth).load(), top.value)
                total.value += own * share
                _for_vectors(
                    piece,
                    form.value_depth,
                    lambda at, n: (sums + at).store((sums + at).load(n) + (start + at).load(n) * share),
                )
        _for_vectors(
            index,
            form.value_depth,
            lambda at, n: PartialSoftmax(top.value, total.value, (sums + at).load(n)).store(a, form, row, at),
        )


def _for_vectors(like: Value, length: int, body: Callable[[Value | int, int], None]) -> None:
    whole = length - length % _LANES
    if whole:
        with like.fn.loop(0, whole, _LANES) as at:
            body(at, _LANES)
    if whole < length:
        body(whole, length - whole)


def _padded(start: Pointer, dtype: DType, most: int) -> Value:
    if most >= _LANES:
        return read(start, dtype, _LANES)
    found = read(start, dtype, most)
    return start.fn.pack([found.lane(n) if n < most else found.lane(0).like(0) for n in range(_LANES)])


def _prefetch(start: Pointer, count: int) -> None:
    for at in range(0, count, _CACHE_LINE // start.dtype.itemsize):
        (start + at).prefetch()


def _fold(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """A lane for each vector. Each is folded in halves, whatever the others."""
    width = _LANES
    while width > 1:
        pairs = list(itertools.zip_longest(vectors[::2], vectors[1::2]))
        lanes, width = vectors[0].lanes * min(len(vectors), 2), width // 2
        low = [lane for lane in range(lanes) if not lane & width]
        vectors = [combine(x.shuffle(low, y), x.shuffle([lane + width for lane in low], y)) for x, y in pairs]
    return vectors[0]
