"""What every target's attention kernels do alike: find a unit's rows, and score and merge them."""

from __future__ import annotations

import math
from typing import NamedTuple

from fuselet.codegen import elementwise, halves
from fuselet.codegen.builder import Pointer, Value
from fuselet.codegen.steps import decode, storage
from fuselet.ir.dtypes import DType, bool_, float32, float64, int64, uint32
from fuselet.loops.attention import PIECE, Attention, Form, Heads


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
    """Pieces come last in the numbering, so that the filled start of a cache is spread over all workers."""

    def __init__(self, a: Attention, form: Form, index: Value) -> None:
        self._a, self._form = a, form
        self._tile, self._head, self._batch, self.piece = split(index, a.tiles, a.key_heads, a.batch)
        self.first: Value = self.piece * PIECE
        self.length: Value = (a.keys - self.first).min(PIECE)
        self.k, self.v = (line(x, self._batch, self._head, self.first) for x in (a.k, a.v))
        self.rows = [self.row(number) for number in range(form.tile)]

    def has_row(self, number: Value | int) -> Value:
        return self._tile * self._form.tile + number < self._a.group * self._a.rows  # type: ignore[no-any-return]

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
            if mask.dtype is bool_:
                counts &= raw_mask.ne(0)
            else:
                added = decode(raw_mask, mask.dtype).cast(float32)
        return counts.select(added, -math.inf)


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    has_fma = not a.fn.module.features.isdisjoint({"avx2", "neon", "cuda"})
    return a.fma(b, total) if has_fma else a * b + total


def score(a: Attention, dot: Value, bias: Value) -> Value:
    """The `dot` of a key that is left out may be anything."""
    return bias.eq(-math.inf).select(bias, dot * a.scale.bitcast(float64).cast(float32) + bias)


def weight(value: Value, top: Value) -> Value:
    return elementwise.apply("exp_up_to_one", value - top.eq(-math.inf).select(0, top))


class PartialSoftmax(NamedTuple):
    """A NaN score leaves `top` alone, and shows in the other two."""

    top: Value
    total: Value
    values: Value

    def result(self, dtype: DType) -> Value:
        """As it is stored. As in torch, a row with no key gives zeros."""
        mean = elementwise.apply("div", self.values, self.total.eq(0).select(1, self.total))
        return halves.narrow(mean, dtype) if dtype.is_half else mean
