"""Plans the gradient: the launches of a sort, and one launch that sums.

The sort is all latency and moves next to nothing, so its launches also zero the start of the table. The rest
is zeroed beside the sums, where the rows that they write can be left out.
"""

from __future__ import annotations

from fuselet.ir.dtypes import uint32, uint64
from fuselet.ir.sizes import Size, Symbol, ceil_div
from fuselet.schedule.embedding import GROUP, Gradient, Ids, Matrix, Planner, digits
from fuselet.schedule.plan import Plan
from fuselet.targets.cuda.embedding import clearing, lookup, roles, sorting, sums, vectors
from fuselet.targets.cuda.embedding.roles import Role
from fuselet.targets.cuda.embedding.sorting import RADIX, Digit
from fuselet.targets.cuda.embedding.sums import Entries, Sums
from fuselet.targets.cuda.threads import BLOCK

_RANKED = 4096
_ITEMS = 4
_MOST_CHUNKS = 128
_EARLY_BYTES = 10 << 20
_NARROWEST_SEARCHED = 512
_LOADS = 8
_WINDOW = 8
_THREADS_TO_FILL = 1 << 18
_ATOMICS = 0


def plan(op: Gradient, hints: dict[Symbol, int], features: frozenset[str]) -> Plan:
    planner = _Planner(op, hints) if 0 not in op.table.shape else None
    if planner is None:
        return Planner(hints).plan
    for name, parts in planner.stages():
        if parts:
            planner.plan.launches.append(roles.launch(f"embedding_{name}", parts, features))
    return planner.plan


Stage = tuple[str, list[Role]]


class _Planner(Planner):
    def __init__(self, op: Gradient, hints: dict[Symbol, int]) -> None:
        super().__init__(hints)
        self.op, self.source = op, self.ids(op)
        self.rows, self.width = op.table.shape
        self.columns, self.lanes = vectors.cut(self.shapes, self.width, op.grad.dtype)
        self.table = self.matrix(op.table, self.lanes)

    def stages(self) -> list[Stage]:
        op, length = self.op, self.source.length
        if length == 0 or self._prefers_atomics():
            early, late = self._clear(1, None)
            adding = [] if length == 0 else [lookup.atomic_sums(self, op)]
            return [("clear", early[0] + late), ("atomic_sums", adding)]

        ranked = self.shapes.at_least(_RANKED, length)
        passes = digits(self.bit_length(self.rows - 1), RADIX.bit_length() - 1)
        tiles = 0 if ranked else ceil_div(length, BLOCK * _ITEMS)
        chunk_size = BLOCK * _ITEMS * ceil_div(tiles, _MOST_CHUNKS)
        chunks = 0 if ranked else ceil_div(length, chunk_size)
        slots = ceil_div(length, GROUP)

        # One allocation, of which the counts of later passes and the arrivals must start as zeros.
        wide = op.table.dtype.compute
        nbytes = [
            uint32.itemsize,
            length * uint64.itemsize,
            0 if ranked or len(passes) == 1 else length * uint64.itemsize,
            slots * self.width * wide.itemsize,
            chunks * RADIX * uint32.itemsize,
            chunks * RADIX * uint32.itemsize * (len(passes) - 1),
            slots * self.columns.vectors * uint32.itemsize,
        ]
        (found, ordered, spare, partials, counts, zeros, arrivals), end = self._carve(nbytes)
        entries = Entries(ordered, found)
        if ranked:
            blocks = ceil_div(length + 1, sorting.RANKED_BY_BLOCK)
            stages = [("rank", [Role(sorting.rank, sorting.Ranking(self.source, ordered, found), blocks)])]
        else:
            each = [
                Digit(low, 1 << bits, counts + chunks * RADIX * 4 * n) for n, (low, bits) in enumerate(passes)
            ]
            stages = self._radix_sort(each, entries, spare, chunks, chunk_size)
        stages[0][1].append(clearing.span(zeros, end - zeros))
        early, late = self._clear(len(stages), entries)
        for (_, parts), more in zip(stages, early):
            parts += more
        partial_rows = Matrix(wide, partials, (self.width,), (), None)
        return [*stages, ("sums", self._sums(entries, partial_rows, arrivals, slots) + late)]

    def _prefers_atomics(self) -> bool:
        op = self.op
        if op.deterministic or op.table.dtype.is_half:
            return False
        return self.shapes.at_least(_ATOMICS, self.source.length * self.width)

    def _carve(self, nbytes: list[Size]) -> tuple[list[Size], Size]:
        offsets: list[Size] = [0]
        for size in nbytes:
            offsets.append(offsets[-1] + ceil_div(size, 128) * 128)
        base = self.scratch(uint32, offsets[-1] // uint32.itemsize)
        return [base + offset for offset in offsets[:-1]], base + offsets[-1]

    def _radix_sort(
        self, passes: list[Digit], entries: Entries, spare: Size, chunks: Size, chunk_size: Size
    ) -> list[Stage]:
        stages: list[Stage] = []
        ids: Ids | None = self.source
        source = None
        for number, (digit, following) in enumerate(zip(passes, [*passes[1:], None])):
            target = entries.address if (len(passes) - number) % 2 else spare
            args = sorting.Pass(
                ids, source, target, entries.length_address, chunks, chunk_size, digit, following
            )
            if not stages:
                stages.append(
                    ("count", [Role(sorting.count, args._replace(following=None), chunks, (_ITEMS,))])
                )
            stages.append(("place", [Role(sorting.place, args, chunks, (_ITEMS,))]))
            ids, source = None, target
        return stages

    def _sums(self, entries: Entries, partials: Matrix, arrivals: Size, slots: Size) -> list[Role]:
        op, across, length = self.op, self.columns.vectors, self.source.length
        args = Sums(entries, self.matrix(op.grad, self.lanes), self.table, self.columns, op.accumulate)
        window = GROUP if self.shapes.at_least(slots * across, _THREADS_TO_FILL) else _WINDOW
        long = args._replace(partials=partials, arrivals=arrivals)
        short_blocks = ceil_div(ceil_div(length, window) * across, BLOCK)
        short_loads = _LOADS // 2 if op.accumulate else _LOADS
        return [
            Role(sums.long_runs, long, ceil_div(slots * across, BLOCK), (self.lanes, _LOADS)),
            Role(sums.short_runs, args._replace(window=window), short_blocks, (self.lanes, short_loads)),
        ]

    def _clear(self, launches: int, entries: Entries | None) -> tuple[list[list[Role]], list[Role]]:
        """What zeroes the table: in each of the `launches` before the sums, and beside the sums."""
        table, shapes = self.op.table, self.shapes
        early: list[list[Role]] = [[] for _ in range(launches)]
        if self.op.accumulate:
            return early, []
        row_bytes, done = self.width * table.dtype.itemsize, 0
        if self._is_one_span():
            searching_pays = (
                entries is not None
                and self.lanes * table.dtype.itemsize >= vectors.VECTOR_BYTES
                and shapes.at_least(row_bytes, _NARROWEST_SEARCHED)
            )
            done = (
                shapes.min(self.rows, launches * _EARLY_BYTES // row_bytes) if searching_pays else self.rows
            )
            share = ceil_div(done * row_bytes, launches * 4096) * 4096
            for number, parts in enumerate(early):
                start = shapes.min(share * number, done * row_bytes)
                stop = shapes.min(start + share, done * row_bytes)
                parts.append(clearing.span(self.table.address + start, stop - start))
        return early, [
            clearing.absent_rows(shapes, entries, self.table, self.columns, self.lanes, (done, self.rows))
        ]

    def _is_one_span(self) -> bool:
        table = self.op.table
        return (
            (self.width == 1 or self.shapes.equal(table.strides[1], 1))
            and (self.rows == 1 or self.shapes.equal(table.strides[0], self.width))
            and self.is_aligned(table, vectors.VECTOR_BYTES)
        )
