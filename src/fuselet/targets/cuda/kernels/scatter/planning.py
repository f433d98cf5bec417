"""Plans a scatter: one launch if few keys can be equal, and else the launches of a sort before it.

The sort is all latency and moves next to nothing, so its launches also zero the start of a sum's table.
The rest is zeroed beside the sums, where the rows that they write can be left out.
"""

from __future__ import annotations

from fuselet.ir.dtypes import uint32, uint64
from fuselet.ir.sizes import Size, ceil_div
from fuselet.loops.plan import Plan
from fuselet.loops.scatter import GROUP, RowMatrix, ScatterPart, ScatterPlanner
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES, NestLayout, natural_lanes
from fuselet.targets.cuda.emit.threads import BLOCK
from fuselet.targets.cuda.kernels.scatter import (
    clearing,
    in_order,
    rank_sort,
    segmented_sum,
    sorting,
    specialization,
    vectors,
)
from fuselet.targets.cuda.kernels.scatter.producers import Keys, ThreadProducer
from fuselet.targets.cuda.kernels.scatter.segmented_sum import Entries, Operands, Partials
from fuselet.targets.cuda.kernels.scatter.specialization import BlockJob, SpecializedLaunch

# What one launch of the sort zeroes in about the time that it takes anyway.
_EARLY_BYTES = 20 << 20

# Rows that occur are zeroed with the rest if they are narrower than this, or sure to be a smaller part.
_NARROWEST_LEFT_OUT, _LEAST_PART_LEFT_OUT = 512, 8

# Until there are this many threads to fill the GPU, each takes a shorter window of entries.
_ENOUGH_THREADS, _SHORT_WINDOW = 1 << 17, 8

# Atomics save the sort's few microseconds, but take turns on a hot key and are slow in bulk.
_MOST_ATOMIC_KEYS, _MOST_ATOMIC_ELEMENTS = 2048, 1 << 21

# This leaves a thread of the sums 64 registers: room for all its loads at once.
_RESIDENT = 4

_LINE_BYTES = 128

# Each thread compares its key with those of its line, which up to here takes less than a sort's launch.
_LONGEST_UNSORTED_LINE = 128


def plan_scatter(plan: Plan, part: ScatterPart, features: frozenset[str]) -> None:
    stages = _ScatterLaunches(ScatterPlanner(plan), part, features).choose()
    plan.launches += [specialization.launch(stage, features) for stage in stages if stage.jobs]


class _ScatterLaunches:
    def __init__(self, planner: ScatterPlanner, op: ScatterPart, features: frozenset[str]) -> None:
        self.planner, self.shapes, self.op = planner, planner.shapes, op
        self.rows, self.width = op.rows, op.width
        self.row_bytes = self.width * op.table.dtype.itemsize
        self.keys = Keys(ThreadProducer.of(NestLayout(op.keys, planner.plan, features)), op.length, op.rows)
        self._is_atomic = self._atomics_pay()
        most = 1 if self._is_atomic else natural_lanes(op.values.nest)
        columns, self.lanes = vectors.cut(self.shapes, self.width, most)
        values = ThreadProducer.of(NestLayout(op.values, planner.plan, features), self.lanes)
        self.operands = Operands(values, planner.matrix(op.table, self.lanes), columns, op.accumulate)

    def choose(self) -> list[SpecializedLaunch]:
        op, length = self.op, self.keys.length
        blocks, at_least = self._blocks(length), self.shapes.at_least
        if self._is_atomic:
            job = BlockJob(in_order.atomic_sums, (self.keys, self.operands), blocks)
            return [self._clear_all(), SpecializedLaunch("scatter_atomic_sums", [job])]
        if op.is_float_sum and at_least(rank_sort.MOST_IN_BLOCK, length) and self._one_launch_pays():
            job = BlockJob(segmented_sum.few_runs, (self.keys, self.operands), blocks, (self.lanes,))
            return [SpecializedLaunch("scatter_sums", [job, *self._clear_rows(self.keys, 0)])]
        if op.accumulate and at_least(GROUP if op.is_float_sum else _LONGEST_UNSORTED_LINE, op.line):
            args = self.keys, self.operands, None if op.line == 1 else op.line
            job = BlockJob(in_order.short_lines, args, blocks, (op.kind, self.lanes))
            return [SpecializedLaunch("scatter_in_order", [job])]
        if op.is_float_sum:
            return self._sort_and_sum()
        stages, entries, _ = self._sort(0, 0)
        job = BlockJob(in_order.sorted_runs, (entries, self.operands), blocks, (op.kind, self.lanes))
        return [*stages, SpecializedLaunch("scatter_runs", [job])]

    def _atomics_pay(self) -> bool:
        """They add in the table's own type, so that must be wide enough."""
        return (
            not (self.op.ordered or self.op.table.dtype.is_half)
            and self.shapes.at_least(_MOST_ATOMIC_KEYS, self.keys.length)
            and self.shapes.at_least(_MOST_ATOMIC_ELEMENTS, self.keys.length * self.width)
        )

    def _one_launch_pays(self) -> bool:
        small = self.op.accumulate or self.shapes.at_least(_EARLY_BYTES, self.rows * self.row_bytes)
        return small or self._rows_clear_fast()

    def _sort(self, plain: Size, zeroed: Size) -> tuple[list[SpecializedLaunch], Entries, list[Size]]:
        """Also gives the addresses of so many more bytes, and of so many that it zeroes."""
        length = self.keys.length
        sort = None if self.shapes.at_least(rank_sort.MOST, length) else sorting.Sort(self.planner, self.keys)
        (found, ordered, sums_address, spare, arrivals, counts), end = self._allocate(
            uint32.itemsize,
            length * uint64.itemsize,
            plain,
            sort.spare_bytes if sort else 0,
            zeroed,
            sort.zeroed_bytes if sort else 0,
        )
        if sort:
            stages = sort.stages(ordered, found, spare, counts)
        else:
            job = BlockJob(
                rank_sort.rank, (self.keys, ordered, found), ceil_div(length + 1, rank_sort.BY_BLOCK)
            )
            stages = [SpecializedLaunch("scatter_rank", [job])]
        stages[0].jobs.append(clearing.span(arrivals, end - arrivals))
        return stages, Entries(ordered, found), [sums_address, arrivals]

    def _sort_and_sum(self) -> list[SpecializedLaunch]:
        length, wide, across = self.keys.length, self.op.table.dtype.compute, self.operands.columns.vectors
        slots = ceil_div(length, GROUP)
        stages, entries, (sums_address, arrivals) = self._sort(
            slots * self.width * wide.itemsize, slots * across * uint32.itemsize
        )
        cleared = self._clear_early(stages)
        partials = Partials(RowMatrix(wide, sums_address, (self.width,), (), None), arrivals)
        window = GROUP if self.shapes.at_least(slots * across, _ENOUGH_THREADS) else _SHORT_WINDOW
        windows = ceil_div(length, window)
        summing = [
            BlockJob(
                segmented_sum.long_runs,
                (entries, self.operands, partials),
                self._blocks(slots),
                (self.lanes,),
            ),
            BlockJob(
                segmented_sum.short_runs,
                (entries, self.operands, window),
                self._blocks(windows),
                (self.lanes,),
            ),
        ]
        return [
            *stages,
            SpecializedLaunch("scatter_sums", summing + self._clear_rows(entries, cleared), _RESIDENT),
        ]

    def _blocks(self, items: Size) -> Size:
        return ceil_div(items * self.operands.columns.vectors, BLOCK)

    def _allocate(self, *nbytes: Size) -> tuple[list[Size], Size]:
        """The addresses of consecutive parts of one allocation, and its end."""
        offsets: list[Size] = [0]
        for size in nbytes:
            offsets.append(offsets[-1] + ceil_div(size, _LINE_BYTES) * _LINE_BYTES)
        base = self.planner.scratch(uint32, offsets[-1] // uint32.itemsize)
        return [base + offset for offset in offsets[:-1]], base + offsets[-1]

    # Zeros

    def _clear_all(self) -> SpecializedLaunch:
        if not self.op.accumulate and self._is_one_span():
            return SpecializedLaunch(
                "scatter_clear", [clearing.span(self.operands.table.address, self.rows * self.row_bytes)]
            )
        return SpecializedLaunch("scatter_clear", self._clear_rows(None, 0))

    def _clear_early(self, stages: list[SpecializedLaunch]) -> Size:
        """Has each stage zero an equal part of the first rows, and gives the number of those."""
        if self.op.accumulate or not self._is_one_span():
            return 0
        shapes, rows = self.shapes, self.rows
        if self._rows_clear_fast() and shapes.at_least(self.keys.length * _LEAST_PART_LEFT_OUT, rows):
            rows = shapes.min(rows, len(stages) * _EARLY_BYTES // self.row_bytes)
        nbytes = rows * self.row_bytes
        share = nbytes // (len(stages) * _LINE_BYTES) * _LINE_BYTES
        for number, stage in enumerate(stages):
            own = nbytes - share * number if stage is stages[-1] else share
            stage.jobs.append(clearing.span(self.operands.table.address + share * number, own))
        return rows

    def _clear_rows(self, occurring: clearing.Occurring, start: Size) -> list[BlockJob]:
        if self.op.accumulate:
            return []
        return [clearing.absent_rows(self.shapes, occurring, self.operands, self.lanes, start, self.rows)]

    def _rows_clear_fast(self) -> bool:
        whole_vectors = self.lanes * self.op.table.dtype.itemsize >= VECTOR_BYTES
        return whole_vectors and self.shapes.at_least(self.row_bytes, _NARROWEST_LEFT_OUT)

    def _is_one_span(self) -> bool:
        table, (step, *others) = self.op.table, self.operands.table.strides
        return (
            not others
            and (self.width == 1 or self.shapes.equal(table.strides[-1], 1))
            and (self.rows == 1 or self.shapes.equal(step, self.width))
            and self.planner.is_aligned(table, VECTOR_BYTES)
        )
