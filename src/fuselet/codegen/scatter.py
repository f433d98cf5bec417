"""What the scatter kernels of both targets share: addressing, sorted entries and the groups of a sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuselet.codegen import elementwise, float8, halves
from fuselet.codegen.builder import Pointer, Value, Variable
from fuselet.codegen.steps import decode, storage
from fuselet.ir.dtypes import DType, int64, uint32, uint64
from fuselet.loops.scatter import GROUP, GROUP_BITS, RowMatrix


def pointer(address: Value, dtype: DType) -> Pointer:
    """On a GPU the memory that kernels are given is in the space that also has their constant tables."""
    return address.as_pointer(storage(dtype), address.fn.module.table_space)


def row_pointer(matrix: RowMatrix, row: Value, column: Value | None = None) -> Pointer:
    start = pointer(matrix.address, matrix.dtype)
    if column is not None:
        column = column.cast(int64)
        start += column if matrix.column_stride is None else column * matrix.column_stride
    for extent, stride in zip(matrix.inner_extents[::-1], matrix.strides[::-1]):
        outer = row // extent.cast(row.dtype)
        start += (row - outer * extent.cast(row.dtype)).cast(int64) * stride
        row = outer
    offset: Value = row.cast(int64) * matrix.strides[0]
    return start + offset


def is_below(index: Value, limit: Value) -> Value:
    """Whether `0 <= index < limit`."""
    return index.cast(uint64) < limit.cast(uint64)


def widen(raw: Value, dtype: DType, wide: DType) -> Value:
    return decode(raw, dtype).cast(wide)


def narrow(total: Value, dtype: DType) -> Value:
    if dtype.is_float8:
        return float8.narrow(total, dtype)
    return halves.narrow(total, dtype) if dtype.is_half else total.cast(storage(dtype))


def combine(kind: str, old: Value, value: Value) -> Value:
    return value if kind == "set" else elementwise.apply(kind, old, value)


def entry(row: Value, position: Value) -> Value:
    return (row.cast(uint64) << 32) | position.cast(uint64)


def row_of(entry: Value) -> Value:
    return (entry >> 32).cast(uint32)


def position_of(entry: Value) -> Value:
    return entry.cast(uint32)


def digit_of(entry: Value, shift: Value, radix: Value) -> Value:
    return (row_of(entry) >> shift.cast(uint32)) & (radix.cast(uint32) - 1)


def first_at_least(
    row_at: Callable[[Value], Value], rows: Sequence[Value], start: Value, stop: Value
) -> list[Value]:
    """For each of `rows`, the first place in [start, stop) whose row is no lower, or else `stop`.

    The searches go in step, so that their loads overlap.
    """
    fn = start.fn
    places = [fn.variable(start) for _ in rows]
    with fn.when(start < stop):
        left = Variable(stop - start)
        with fn.repeat(lambda: left.value > 0, left, *places):
            half, skip = left.value >> 1, (left.value + 1) >> 1
            for place, row in zip(places, rows):
                lower = row_at(place.value + half) < row
                place.value = lower.select(place.value + skip, place.value)
            left.value = half
    return [place.value for place in places]


def group_count(terms: Value) -> Value:
    return (terms >> GROUP_BITS).max(1)


def group_of(index: Value, terms: Value) -> Value:
    return (index >> GROUP_BITS).min(group_count(terms) - 1)


def group_size(group: Value, terms: Value) -> Value:
    return (group + 1).eq(group_count(terms)).select(terms - group * GROUP, GROUP)
