"""Combines one value from each thread of a team, in an order that only the team's size decides.

Every thread of the block must take part, and every thread of a team gets the result.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen import elementwise
from fuselet.codegen.builder import Function, Variable
from fuselet.codegen.terms import storage
from fuselet.codegen.values import Value
from fuselet.ir.dtypes import DType, uint64
from fuselet.ir.ops import identity
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.threads import LARGEST_BLOCK, ROOMY_BLOCK, WARP

_WARPS = LARGEST_BLOCK // WARP
_TOTALS_AT_ONCE = 4
_DISTANCES = (1, 2, 4, 8, 16)


class Total:
    """A running result of the reduction `kind`, in each of `lanes` lanes."""

    def __init__(self, fn: Function, kind: str, dtype: DType, lanes: int = 1) -> None:
        self.kind = kind
        self.variable = fn.variable(fn.constant(identity(kind, dtype), dtype, lanes))

    @property
    def value(self) -> Value:
        return self.variable.value

    @value.setter
    def value(self, value: Value) -> None:
        self.variable.value = value

    def include(self, value: Value, valid: Value | None = None) -> None:
        """Takes in `value` lane by lane, or all of its lanes if the total has only one."""
        if self.value.lanes == 1:
            value = _fold_lanes(self.kind, value)
        combined = elementwise.apply(self.kind, self.value, value)
        self.value = combined if valid is None else valid.select(combined, self.value)


def _fold_lanes(kind: str, value: Value) -> Value:
    elements = [value.lane(lane) for lane in range(value.lanes)]
    while len(elements) > 1:
        elements = [elementwise.apply(kind, *elements[at : at + 2]) for at in range(0, len(elements), 2)]
    return elements[0]


class RowTeam:
    """`size` consecutive threads: a power of two of them, or a whole number of warps."""

    def __init__(self, size: Value, member: Value) -> None:
        self.size, self.member = size, member
        # Warps meet in two tables by turns, so that a fast warp never overwrites what a slow one has to read.
        self.turn = size.fn.variable(size.like(0))

    def combine(self, totals: Sequence[Total]) -> None:
        for distance in _DISTANCES:
            for total in totals:
                total.include(threads.exchange(total.value, distance), self.size > distance)
        for start in range(0, len(totals), _TOTALS_AT_ONCE):
            with self.size.fn.when(self.size > WARP):
                self._combine_warps(totals[start : start + _TOTALS_AT_ONCE])
            self.turn.value ^= 1

    def _combine_warps(self, totals: Sequence[Total]) -> None:
        fn = self.size.fn
        thread, room = threads.thread_index(fn), _TOTALS_AT_ONCE * _WARPS
        table = threads.shared_array(fn, "warp_totals", uint64, 2 * room) + self.turn.value * room
        rows = [(table + at * _WARPS).to(storage(total.value.dtype)) for at, total in enumerate(totals)]
        with fn.when((thread % WARP).eq(0)):
            for total, row in zip(totals, rows, strict=True):
                (row + thread // WARP).store(total.value.cast(row.dtype))
        threads.barrier(fn)
        warp = ((thread - self.member) // WARP + thread) % _WARPS
        in_team = thread % WARP < self.size // WARP
        for total, row in zip(totals, rows, strict=True):
            dtype = total.value.dtype
            total.value = in_team.select((row + warp).load().cast(dtype), identity(total.kind, dtype))
        for distance in _DISTANCES:
            for total in totals:
                total.include(threads.exchange(total.value, distance))


class ColumnTeam:
    """`size` threads that are `spacing` apart. A thread whose `member` is not below `size` is in no team."""

    def __init__(self, size: Value, member: Value, spacing: Value) -> None:
        self.size, self.member, self.spacing = size, member, spacing

    def combine(self, totals: Sequence[Total]) -> None:
        with self.size.fn.when(self.size > 1):
            for total in totals:
                self._combine(total)

    def _combine(self, total: Total) -> None:
        fn, dtype, lanes = self.size.fn, total.value.dtype, total.value.lanes
        align = min(lanes * dtype.itemsize, 16)
        table = threads.shared_array(fn, "thread_totals", storage(dtype), ROOMY_BLOCK * lanes)
        thread = threads.thread_index(fn)
        own = table + thread * lanes
        own.store(total.value.cast(own.dtype), align=align)
        threads.barrier(fn)
        distance = Variable(self.size.like(1))
        with fn.repeat(lambda: distance.value < self.size, distance, total.variable):
            step = distance.value
            with fn.when((self.member & (step * 2 - 1)).eq(0) & (self.member + step < self.size)):
                total.include((own + step * self.spacing * lanes).load(lanes, align=align).cast(dtype))
                own.store(total.value.cast(own.dtype), align=align)
            threads.barrier(fn)
            distance.value = step * 2
        leader = table + (thread - self.member * self.spacing) * lanes
        total.value = leader.load(lanes, align=align).cast(dtype)
        threads.barrier(fn)
