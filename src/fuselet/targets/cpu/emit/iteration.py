"""Loops over a range of the flattened indices of several axes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuselet.codegen.builder import Function, Value, Variable
from fuselet.ir.dtypes import int64, uint64
from fuselet.records import NamedTuple


class Span(NamedTuple):
    """The flat indices from `begin` up to `end`. It is never empty."""

    begin: Value
    end: Value


class Run:
    """`count` consecutive indices of the last axis, from `index`, which is flat index `flat`.

    If `lines` is more than 1, the run is that many whole lines, one after another along the axis before.
    """

    def __init__(self, index: list[Value], count: Value, flat: Value, lines: Value) -> None:
        self.index, self.count, self.flat, self.lines = index, count, flat, lines

    def along(self, first_axis: int) -> dict[int, Value]:
        return dict(enumerate(self.index, first_axis))


def product(extents: Sequence[Value]) -> Value:
    return functools.reduce(operator.mul, extents)


def whole(extents: Sequence[Value]) -> Span:
    return Span(extents[0].like(0), product(extents))


def divide(numerator: Value, denominator: Value | int) -> Value:
    dividend, divisor = (each.cast(uint64) for each in numerator.unify(denominator))
    return (dividend // divisor).cast(int64)


def piece_count(extents: Sequence[Value], piece: Value) -> Value:
    return divide(product(extents) + piece - 1, piece)


def piece_span(extents: Sequence[Value], piece: Value, number: Value) -> Span:
    begin = number * piece
    return Span(begin, (begin + piece).min(product(extents)))


@contextmanager
def runs(
    fn: Function,
    extents: Sequence[Value],
    span: Span,
    longest: Value | int | None = None,
    carry: Sequence[Variable] = (),
    *,
    several_lines: bool = False,
) -> Iterator[Run]:
    """Covers `span` with runs along the last axis, of at most `longest` indices."""
    if len(extents) == 1 and longest is None:
        yield Run([span.begin], span.end - span.begin, span.begin, fn.constant(1))
        return
    index = _unflatten(fn, span.begin, extents) if len(extents) > 1 else []
    flat = Variable(span.begin)
    with fn.repeat(lambda: flat.value < span.end, flat, *index, *carry):
        if longest == 1:
            count = fn.constant(1)
        else:
            count = span.end - flat.value
            count = count.min(extents[-1] - index[-1].value) if index else count
            count = count if longest is None else count.min(longest)
        lines = fn.constant(1)
        if several_lines:
            most = divide(span.end - flat.value, extents[-1]).min(extents[-2] - index[-2].value)
            lines = count.eq(extents[-1]).select(most, lines)
        yield Run([position.value for position in index] or [flat.value], count, flat.value, lines)
        flat.value = flat.value + (count * lines if several_lines else count)
        if several_lines:
            index[-2].value = index[-2].value + (lines - 1)
        for position, extent in zip(index[:0:-1], extents[:0:-1], strict=False):
            advanced = position.value + count
            wraps = advanced.eq(extent)
            position.value, count = wraps.select(0, advanced), wraps.cast(int64)
        if index:
            index[0].value = index[0].value + count


def _unflatten(fn: Function, flat: Value, extents: Sequence[Value]) -> list[Variable]:
    index = [fn.variable(fn.constant(0)) for _ in extents]
    if flat.number != 0:
        # Small inputs start at 0, and division is slow enough to show in their time.
        with fn.when(flat.ne(0)):
            for position, extent in zip(index[:0:-1], extents[:0:-1], strict=True):
                outer = divide(flat, extent)
                position.value, flat = flat - outer * extent, outer
            index[0].value = flat
    return index
