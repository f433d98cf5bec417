"""Coalesces the stores of very short rows, which by element would fill only parts of their sectors.

A block's rows follow each other in memory, so it gathers them in shared memory and writes whole vectors.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Pointer, Value
from fuselet.codegen.steps import storage
from fuselet.ir.dtypes import uint8
from fuselet.loops.nest import Access
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import Code, NestLayout, alignment, lanes_of
from fuselet.targets.cuda.emit.scope import Body
from fuselet.targets.cuda.emit.threads import SCRATCH, WARP
from fuselet.targets.cuda.kernels.row_config import RowConfig

_SHARED_BYTES = 16384


class StagedStores(NamedTuple):
    """The results that go through shared memory, from up to `most` threads of `held` elements each."""

    accesses: tuple[Access, ...]
    held: int
    most: int


def choose(layout: NestLayout, code: Code, config: RowConfig) -> StagedStores | None:
    nest = layout.nest
    if config.group >= WARP // 2 or code.lanes > 1 or code.rereads or nest.partials:
        return None
    chosen, room = [], _SHARED_BYTES
    for access in dict.fromkeys(store.access for store in nest.stores):
        needed = config.most * config.held * access.dtype.itemsize
        if needed <= room and layout.is_aligned(access, lanes_of(access.dtype.itemsize), flat=True):
            chosen.append(access)
            room -= needed
    return StagedStores(tuple(chosen), config.held, config.most) if chosen else None


class StagingBody(Body):
    """`body`, for a block that has the elements from `start` to `stop` of the staged results."""

    def __init__(self, body: Body, stage: StagedStores, start: Value, stop: Value) -> None:
        super().__init__(body.fn, body.code, body.params)
        self._stage, self._start, self._stop = stage, start, stop

    def address(self, access: Access, indices: Sequence[Value]) -> Pointer:
        if access not in self._stage.accesses:
            return super().address(access, indices)
        place = -self._start
        for index, stride in zip(indices, access.strides, strict=True):
            place += index * self.count(stride)
        return self._table(access) + place

    def write_out(self) -> None:
        """Every thread of the block must get here."""
        fn, count = self.fn, self._stop - self._start
        thread, size = (each(fn).cast(self.index_type) for each in (threads.thread_index, threads.block_size))
        threads.barrier(fn)
        for access in self._stage.accesses:
            lanes, table = lanes_of(access.dtype.itemsize), self._table(access)
            target, align = super().address(access, []) + self._start, alignment(access, lanes)
            whole = count & -lanes
            for turn in range(-(-self._stage.held // lanes)):
                place = (thread + size * turn) * lanes
                with fn.when(place < whole):
                    (target + place).store((table + place).load(lanes, align=align), align=align)
            with fn.when(whole + thread < count):
                (target + (whole + thread)).store((table + (whole + thread)).load())

    def _table(self, access: Access) -> Pointer:
        accesses, held, most = self._stage
        sizes = [most * held * each.dtype.itemsize for each in accesses]
        shared = threads.shared_array(self.fn, SCRATCH, uint8, sum(sizes))
        return (shared + sum(sizes[: accesses.index(access)])).to(storage(access.dtype))
