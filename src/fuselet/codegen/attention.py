"""What every target's attention kernels do alike: find a unit's rows, and score and merge them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from fuselet.codegen import elementwise, halves
from fuselet.codegen.builder import Pointer, Value
from fuselet.codegen.steps import decode, storage
from fuselet.ir.dtypes import bool_, float32, float64, int64, uint32
from fuselet.loops.attention import PIECE, Attention, Constant, Form, Heads
from fuselet.records import NamedTuple


def split(index: Value, *extents: Value) -> list[Value]:
    """The digits of an index below 2**31, the fastest first. Division is quicker in 32 bits."""
    digits, rest = [], index.cast(uint32)
    for extent in extents:
        digits.append(rest % extent.cast(uint32))
        rest //= extent.cast(uint32)
    return [digit.cast(int64) for digit in (*digits, rest)]


def line(tensor: Heads, batch: Value, head: Value, number: Value) -> Pointer:
    start: Pointer = tensor.address.as_pointer(storage(tensor.dtype), batch.fn.module.table_space)
    offset: Value = batch * tensor.batch_stride + head * tensor.head_stride + number * tensor.line_stride
    return start + offset


class QueryRow(NamedTuple):
    batch: Value
    head: Value
    number: Value

    def partial(self, a: Attention, form: Form, piece: Value) -> Pointer:
        assert a.partials is not None
        row: Value = (self.batch * a.key_heads * a.group + self.head) * a.rows + self.number
        start: Pointer = a.partials.as_pointer(float32, piece.fn.module.table_space)
        number: Value = row * a.pieces + piece
        return start + number * form.partial


class Unit:
    """Pieces come last in the numbering, so that the filled start of a cache is spread over all workers.

    A piece's keys lie within `span` of its `first`.
    """

    def __init__(
        self,
        a: Attention,
        form: Form,
        index: Value,
        span: int = PIECE,
        first: Callable[[Value], Value] = lambda piece: piece * PIECE,
    ) -> None:
        self._a, self._form = a, form
        self._tile, self._head, self._batch, self.piece = split(index, a.tiles, a.key_heads, a.batch)
        self.first = first(self.piece)
        self.length: Value = (a.keys - self.first).min(span)
        self.count: Value = (a.group * a.rows - self._tile * form.tile).min(form.tile)
        """How many rows the tile has."""
        self.k, self.v = (line(x, self._batch, self._head, self.first) for x in (a.k, a.v))
        self.rows = [self.row(number) for number in range(form.tile)]

    def row(self, number: Value | int) -> QueryRow:
        """Past the last row of a tile, that row again."""
        a = self._a
        own, head = split((self._tile * self._form.tile + number).min(a.group * a.rows - 1), a.rows)
        return QueryRow(self._batch, self._head * a.group + head, own)

    def bias(self, row: QueryRow, keys: Value, raw_mask: Value | None) -> Value:
        """What is added to the scores of `keys`, which count within the piece: -inf for those left out."""
        counts = keys < self.length.cast(keys.dtype)
        if self._form.is_causal:
            counts &= keys <= (row.number - self.first).cast(keys.dtype)
        added = keys.fn.constant(0, float32)
        if (mask := self._a.mask) and raw_mask is not None:
            scoring = self._form.scoring
            if mask.dtype is not bool_:
                added = decode(raw_mask, mask.dtype).cast(float32)
            elif scoring and scoring.fill:
                is_kept = raw_mask.ne(0) if scoring.mask_keeps else raw_mask.eq(0)
                added = is_kept.select(added, _constant(self._a, scoring.fill))
            else:
                counts &= raw_mask.ne(0)
        return counts.select(added, -math.inf)


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    has_fma = not a.fn.module.features.isdisjoint({"avx2", "neon", "cuda"})
    return a.fma(b, total) if has_fma else a * b + total


def _constant(a: Attention, constant: Constant) -> Value:
    value: Value = a.numbers[constant.number].bitcast(float64)
    for source, target in itertools.pairwise(constant.dtypes):
        value = elementwise.convert(value, source, target)
    return value


def score(a: Attention, form: Form, dot: Value, bias: Value) -> Value:
    """The `dot` of a key that is left out may be anything."""
    x = dot if form.scoring else dot * a.scale.bitcast(float64).cast(float32) + bias
    for step in form.scoring.steps if form.scoring else ():
        if step.op == "cast":
            x = elementwise.convert(x, step.source, step.dtype)
        elif step.op == "mask":
            x = bias.eq(0).select(x, bias) if form.scoring and form.scoring.fill else x + bias
        else:
            operands = [x, _constant(a, step.operand)] if step.operand else [x]
            x = elementwise.apply(step.op, *operands[:: 1 if step.score_is_first else -1])
    return bias.eq(-math.inf).select(bias, x)


def weight(value: Value, top: Value, *, is_rough: bool = False) -> Value:
    """A rough one takes a GPU's own exponential, which is plenty for half precision."""
    name = "exp_for_sum" if is_rough else "exp_up_to_one"
    return elementwise.apply(name, value - top.eq(-math.inf).select(0, top))


class PartialSoftmax(NamedTuple):
    """A NaN score leaves `top` alone, and shows in the other two."""

    top: Value
    total: Value
    values: Value

    def store(self, a: Attention, form: Form, row: QueryRow, at: Value | int) -> None:
        """As in torch's own attention, a row with no key gives zeros."""
        total, values = self.total if form.scoring else self.total.eq(0).select(1, self.total), self.values
        if a.sinks:
            sink = decode(line(a.sinks, *row).load(), a.sinks.dtype).cast(float32)
            share = weight(self.top, top := sink.max(self.top))
            total, values = total * share + weight(sink, top), values * share
        mean = elementwise.apply("div", values, total)
        (line(a.out, *row) + at).store(halves.narrow(mean, a.out.dtype) if a.out.dtype.is_half else mean)
