"""Block reductions by warp shuffles and shared memory, in an order that only the team's size decides.

Every thread of the block must take part, and every thread of a team gets the result.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen import elementwise
from fuselet.codegen.builder import Function, Pointer, Value, Variable
from fuselet.codegen.steps import storage
from fuselet.ir.dtypes import DType, uint64
from fuselet.ir.ops import identity
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.clusters import CLUSTER, Arrivals
from fuselet.targets.cuda.emit.threads import LARGEST_BLOCK, ROOMY_BLOCK, SCRATCH, WARP

_TOTALS_AT_ONCE = 4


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


class Squares(Total):
    """A running sum of the squares of what it takes in."""

    def __init__(self, fn: Function, dtype: DType, lanes: int) -> None:
        super().__init__(fn, "add", dtype, lanes)

    def include(self, value: Value, valid: Value | None = None) -> None:
        total, value = self.value, value.cast(self.value.dtype)
        for part in [value] if total.lanes > 1 else map(value.lane, range(value.lanes)):
            total = part.fma(part, total)
        self.value = total if valid is None else valid.select(total, self.value)


def _fold_lanes(kind: str, value: Value) -> Value:
    elements = [value.lane(lane) for lane in range(value.lanes)]
    while len(elements) > 1:
        elements = [elementwise.apply(kind, *elements[at : at + 2]) for at in range(0, len(elements), 2)]
    return elements[0]


def _butterfly(totals: Sequence[Total], width: int, size: Value | None = None) -> None:
    """Combines each run of `width` threads of a warp, or of `size` if that is fewer."""
    for bit in range(width.bit_length() - 1):
        for total in totals:
            total.include(threads.exchange(total.value, 1 << bit), None if size is None else size > 1 << bit)


class RowReduce:
    """A team of `size` consecutive threads: a power of two below `group`, or up to `group` whole groups.

    A group is a warp or half of one. Halves fit a row's length more closely, and take fewer shuffles.
    With a smaller group than that, the team is never more than one.
    """

    def __init__(self, size: Value, member: Value, group: int = WARP) -> None:
        self.size, self.member, self._group = size, member, group
        self.is_first = member.eq(0)
        # Groups alternate between two tables, so a fast one never overwrites what a slow one has to read.
        self.parity = size.fn.variable(size.like(0))

    def barrier(self) -> None:
        threads.barrier(self.size.fn)

    def combine(self, totals: Sequence[Total]) -> None:
        for start in range(0, len(totals), _TOTALS_AT_ONCE):
            self._combine(totals[start : start + _TOTALS_AT_ONCE])
            self.parity.value ^= 1

    def _combine(self, totals: Sequence[Total]) -> None:
        fn, group = self.size.fn, self._group
        with fn.when(self.size > 1):
            _butterfly(totals, group, self.size)
        if group < WARP // 2:
            return
        with fn.when(self.size > group):
            thread, groups = threads.thread_index(fn), LARGEST_BLOCK // group
            rows = self._tables(groups, totals)
            with fn.when((thread % group).eq(0)):
                for total, row in zip(totals, rows, strict=True):
                    (row + thread // group).store(total.value.cast(row.dtype))
            threads.barrier(fn)
            place = ((thread - self.member) // group + thread % group) % groups
            in_team = thread % group < self.size // group
            for total, row in zip(totals, rows, strict=True):
                dtype = total.value.dtype
                total.value = in_team.select((row + place).load().cast(dtype), identity(total.kind, dtype))
            _butterfly(totals, group)

    def _tables(self, entries: int, totals: Sequence[Total]) -> list[Pointer]:
        room = _TOTALS_AT_ONCE * entries
        table = (
            threads.shared_array(self.size.fn, f"group_totals{entries}", uint64, 2 * room)
            + self.parity.value * room
        )
        return [(table + at * entries).to(storage(total.value.dtype)) for at, total in enumerate(totals)]


class ClusterReduce(RowReduce):
    """All the threads of a cluster, which combine `count` totals in all. Each block sends its own to all."""

    def __init__(self, fn: Function, count: int) -> None:
        super().__init__(threads.block_size(fn), threads.thread_index(fn))
        self.rank = threads.block_index(fn) % CLUSTER
        self.is_first &= self.rank.eq(0)
        self._table = threads.shared_array(fn, "block_totals", uint64, count * CLUSTER)
        self._arrivals = Arrivals(fn, self.size.like(CLUSTER * uint64.itemsize), count)
        self._combined = 0

    def barrier(self) -> None:
        threads.arrive_in_cluster(self.size.fn, with_writes=True)
        threads.wait_for_cluster(self.size.fn)

    def combine(self, totals: Sequence[Total]) -> None:
        super().combine(totals)
        if not self._combined:
            self._arrivals.open()
        rounds = list(enumerate(totals, self._combined))
        self._combined += len(totals)
        with self.size.fn.when(self.member < CLUSTER):
            for number, total in rounds:
                word = total.value.cast(storage(total.value.dtype)).unsigned_bits().cast(uint64)
                self._arrivals.send(word, self._table + number * CLUSTER + self.rank, self.member, number)
        threads.warp_barrier(self.size.fn)  # racecheck does not see that the wait orders a warp's own sends
        for number, total in rounds:
            self._arrivals.wait(number)
            word_at = self._table + number * CLUSTER + self.member % CLUSTER
            total.value = word_at.to(storage(total.value.dtype)).load().cast(total.value.dtype)
        _butterfly(totals, CLUSTER)


class ColumnReduce:
    """`size` threads that are `spacing` apart. A thread whose `member` is not below `size` is in no team."""

    def __init__(self, size: Value, member: Value, spacing: Value) -> None:
        self.size, self.member, self.spacing = size, member, spacing
        self.is_first = member.eq(0)

    def barrier(self) -> None:
        threads.barrier(self.size.fn)

    def combine(self, totals: Sequence[Total]) -> None:
        with self.size.fn.when(self.size > 1):
            for total in totals:
                self._combine(total)

    def _combine(self, total: Total) -> None:
        fn, dtype, lanes = self.size.fn, total.value.dtype, total.value.lanes
        align = min(lanes * dtype.itemsize, 16)
        table = threads.shared_array(fn, SCRATCH, storage(dtype), ROOMY_BLOCK * lanes)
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
        leader = table + (self.member < self.size).select(thread - self.member * self.spacing, 0) * lanes
        total.value = leader.load(lanes, align=align).cast(dtype)
        threads.barrier(fn)
