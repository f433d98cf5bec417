"""Merges the partials of a row's pieces: within a cluster, or else in a second kernel, to the same bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from fuselet.codegen.attention import PartialSoftmax, QueryRow, Unit, split, weight
from fuselet.codegen.builder import Function, Value
from fuselet.ir.dtypes import DType, float32, int64, uint32
from fuselet.loops.attention import PIECE, Attention, Form
from fuselet.targets.cuda.emit import instructions, threads
from fuselet.targets.cuda.emit.clusters import Arrivals
from fuselet.targets.cuda.emit.threads import WARP
from fuselet.targets.cuda.kernels.attention.blocks import AttentionCode

COLUMNS = 64
"""Those that a block of the second kernel takes."""


def nothing(fn: Function) -> PartialSoftmax:
    return PartialSoftmax(*(fn.constant(x, float32) for x in (-math.inf, 0, 0)))


def merged(partials: Sequence[PartialSoftmax], dtype: DType) -> PartialSoftmax:
    """In order. An empty one changes no bit."""
    top = functools.reduce(Value.max, (x.top for x in partials))
    total = values = top.like(0)
    for each in partials:
        share = weight(each.top, top, is_rough=dtype.is_half)
        total, values = each.total.fma(share, total), each.values.fma(share, values)
    return PartialSoftmax(top, total, values)


class UnitOutput:
    """Where a block's partials go. In a cluster, the rows are dealt to the blocks, which finish them.

    Every thread makes one at the start, and later calls `write` once.
    """

    def __init__(self, a: Attention, code: AttentionCode, unit: Unit) -> None:
        self._fn, self._a, self._form, self._unit = unit.piece.fn, a, code.form, unit
        self._cluster, self._rows = code.cluster, unit.count.cast(uint32)
        if self._cluster > 1:
            self._rank = unit.piece.cast(uint32)
            self._own = (self._rows + (self._cluster - 1) - self._rank) // self._cluster
            self._inbox = threads.shared_array(
                self._fn, "inbox", float32, max(self._form.tile, self._cluster) * self._form.partial
            )
            nbytes = self._own * (self._cluster * self._form.partial * float32.itemsize)
            self._arrivals = Arrivals(self._fn, nbytes)

    def write(self, partial_at: Callable[[Value, Value], PartialSoftmax]) -> None:
        """`partial_at` takes a row of the tile and a column."""
        fn, a, form, unit = self._fn, self._a, self._form, self._unit
        if self._cluster > 1:
            return self._exchange(partial_at)
        for number, at in self._places(self._rows, form.tile):
            row, partial = unit.row(number.cast(int64)), partial_at(number, at)
            if a.partials is None:
                partial.store(a, form, row, at.cast(int64))
                continue
            (row.partial(a, form, unit.piece) + at.cast(int64)).store(partial.values)
            with fn.when(at.eq(0)):
                (row.partial(a, form, unit.piece) + form.value_depth).store(fn.pack(partial[:2]))

    def _exchange(self, partial_at: Callable[[Value, Value], PartialSoftmax]) -> None:
        form, cluster, arrivals = self._form, self._cluster, self._arrivals
        arrivals.open()
        for number, at in self._places(self._rows, form.tile):
            partial, owner = partial_at(number, at), number % cluster
            slot = self._inbox + (number - owner + self._rank) * form.partial
            arrivals.send(partial.values, slot + at, owner)
            with self._fn.when(at.eq(0)):
                for place, value in enumerate(partial[:2], form.value_depth):
                    arrivals.send(value, slot + place, owner)
        for number, at in self._places(self._own, math.ceil(form.tile / cluster)):
            row = self._unit.row((number * cluster + self._rank).cast(int64))
            slots = [self._inbox + (number * cluster + sender) * form.partial for sender in range(cluster)]
            arrivals.wait()
            places = form.value_depth, form.value_depth + 1, at
            found = [PartialSoftmax(*((slot + place).load() for place in places)) for slot in slots]
            merged(found, self._a.q.dtype).store(self._a, form, row, at.cast(int64))

    def _places(self, rows: Value, most: int) -> Iterator[tuple[Value, Value]]:
        """This thread's rows and columns, each under the condition that it exists."""
        depth = self._form.value_depth
        for first in range(0, most * depth, PIECE):
            index = threads.thread_index(self._fn) + first
            with self._fn.when(index < rows * depth):
                yield index // depth, index % depth


def merge_stored(fn: Function, a: Attention, form: Form) -> None:
    """A thread takes one column of a row. A warp takes 32 pieces at a time, and shares out their weights."""
    thread, chunks = threads.thread_index(fn), fn.constant(math.ceil(form.value_depth / COLUMNS))
    chunk, *digits = split(threads.block_index(fn), chunks, a.rows, a.key_heads * a.group)
    row, at, lane = QueryRow(*digits[::-1]), chunk * COLUMNS + thread.cast(int64), thread % WARP
    state, start = [*map(fn.variable, nothing(fn))], row.partial(a, form, at.like(0))
    threads.wait_for_last_kernel(fn)
    with fn.loop(0, a.pieces, WARP, carry=state) as first:
        pieces, left = start + first * form.partial, (a.pieces - first).cast(uint32)
        column = pieces + at.min(form.value_depth - 1)
        own = pieces + lane.min(left - 1) * form.partial + form.value_depth
        own_top, own_total = (
            (lane < left).select(own.load(), -math.inf),
            (lane < left).select((own + 1).load(), 0),
        )
        loaded = [instructions.load_if(left > n, column + n * form.partial, 1) for n in range(WARP)]
        earlier = PartialSoftmax(*(x.value for x in state))
        top = threads.across(own_top.max(earlier.top), Value.max)
        share, own_share = (weight(x, top, is_rough=a.q.dtype.is_half) for x in (earlier.top, own_top))
        total, values = earlier.total * share, earlier.values * share
        for number, raw in enumerate(loaded):
            share, weights = (threads.value_of(x, lane.like(number)) for x in (own_share, own_total))
            total, values = weights.fma(share, total), raw.bitcast(float32).fma(share, values)
        for variable, value in zip(state, (top, total, values), strict=True):
            variable.value = value
    with fn.when(at < form.value_depth):
        PartialSoftmax(*(x.value for x in state)).store(a, form, row, at)
