"""Scatters in which one thread takes all of a row's values, in the order of their positions."""

from __future__ import annotations

from fuselet.codegen.builder import Value, Variable, each
from fuselet.codegen.scatter import combine, narrow, position_of, row_pointer, widen
from fuselet.ir.dtypes import bool_, uint32
from fuselet.targets.cuda.kernels.scatter import atomics, vectors
from fuselet.targets.cuda.kernels.scatter.producers import Keys
from fuselet.targets.cuda.kernels.scatter.segmented_sum import Entries, Operands

_KEYS_AT_ONCE = 4


class _PositionThread:
    """`item` says which of the positions or entries this thread is for, and `vector` which of the columns."""

    def __init__(self, block: Value, operands: Operands, kind: str, lanes: int) -> None:
        self._operands, self._kind, self._lanes = operands, kind, lanes
        self._is_float_sum = kind == "add" and operands.table.dtype.is_float
        self.item, self.vector = (
            x.cast(uint32) for x in operands.columns.place(vectors.thread_number(block))
        )

    def value(self, position: Value) -> Value:
        return self._operands.values.at([position], self.vector)[0]

    def begin(self, row: Value) -> Variable:
        zero = row.fn.constant(0, self._operands.table.dtype.compute, self._lanes)
        return row.fn.variable(zero if self._is_float_sum else self._old(row))

    def take(self, total: Variable, position: Value) -> None:
        total.value = combine(self._kind, total.value, self.value(position))

    def finish(self, row: Value, total: Value) -> None:
        table, result = self._operands.table, self._old(row) + total if self._is_float_sum else total
        vectors.store(table, row, self.vector, narrow(result, table.dtype))

    def _old(self, row: Value) -> Value:
        table = self._operands.table
        return widen(vectors.load(table, row, self.vector, self._lanes), table.dtype, table.dtype.compute)


def short_lines(
    block: Value, keys: Keys, operands: Operands, line: Value | None, kind: str, lanes: int
) -> None:
    """With no sort: a row belongs to the last position in its line that has its key. No `line` means of 1."""
    fn, thread = block.fn, _PositionThread(block, operands, kind, lanes)
    position = thread.item
    ((row, found),) = keys.at([position])
    with fn.when(found):
        start = position if line is None else position - position % line.cast(uint32)
        is_last = fn.variable(fn.constant(1, bool_))
        if line is not None:
            stop = start + line.cast(uint32)
            with each(position + 1, stop, _KEYS_AT_ONCE, [is_last]) as first:
                for other in keys.producer.at([(first + n).min(stop - 1) for n in range(_KEYS_AT_ONCE)]):
                    is_last.value &= other.ne(row)
        with fn.when(is_last.value):
            if kind == "set":
                thread.finish(row, thread.value(position))
            else:
                total = thread.begin(row)
                with fn.loop(start, position + 1, carry=[total]) as other:
                    with fn.when(keys.producer.at([other])[0].eq(row)):
                        thread.take(total, other)
                thread.finish(row, total.value)


def sorted_runs(block: Value, entries: Entries, operands: Operands, kind: str, lanes: int) -> None:
    """A row belongs to the last entry of its run if that is all it needs, and else to the first."""
    fn, thread, length = block.fn, _PositionThread(block, operands, kind, lanes), entries.length()

    def is_of(row: Value, place: Value) -> Value:
        return (place < length) & entries.row_at(place.min(length - 1)).eq(row)

    with fn.when(thread.item < length):
        row = entries.row_at(thread.item)
        with fn.when(~is_of(row, thread.item + (1 if kind == "set" else -1))):
            if kind == "set":
                thread.finish(row, thread.value(position_of(entries.at(thread.item))))
            else:
                total, place = thread.begin(row), Variable(thread.item)
                with fn.repeat(lambda: is_of(row, place.value), total, place):
                    thread.take(total, position_of(entries.at(place.value)))
                    place.value += 1
                thread.finish(row, total.value)


def atomic_sums(block: Value, keys: Keys, operands: Operands) -> None:
    """In no order. Neighbouring threads take neighbouring elements, since memory adds a sector at a time."""
    thread = _PositionThread(block, operands, "add", 1)
    ((row, found),), term = (
        keys.at([thread.item]),
        thread.value(thread.item.min(keys.length.cast(uint32) - 1)),
    )
    with block.fn.when(found):
        atomics.add(row_pointer(operands.table, row, thread.vector), term)
