"""`argtopk` on the CPU: a threshold leaves few of a row's values, and those are ranked by counting.

The k-th largest of the maxima of 2k groups is no more than the k-th largest value, and about 1.4k values
reach it. Values are compared as keys: integers of the same order.
"""

from __future__ import annotations

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Function, Pointer, Value, Variable, each
from fuselet.ir.dtypes import SIGNED, DType, bool_, int32, int64, uint32
from fuselet.ir.graph import Buffer
from fuselet.loops.plan import Plan
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit.costs import WORK_PER_THREAD
from fuselet.targets.cpu.emit.vectors import vector_width
from fuselet.targets.cpu.kernels.launching import Worker, launch

_BLOCK = 32
_MOST_K = 64
# Past this many candidates, all but the best k are dropped.
_MOST_CANDIDATES = 3 * _MOST_K
_ROOM = _MOST_CANDIDATES + _BLOCK
_SORT = "sort_candidates"


class _Topk(NamedTuple):
    dtype: DType
    largest: bool
    values: Word
    row_stride: Word
    rows: Word
    length: Word
    positions: Word
    k: Word


def add_launches(
    plan: Plan, values: Buffer, positions: Buffer, largest: bool, features: frozenset[str]
) -> None:
    (rows, length), k = values.shape, positions.shape[-1]
    assert isinstance(k, int) and k <= _MOST_K
    args = _Topk(values.dtype, largest, values.address, values.strides[0], rows, length, positions.address, k)
    work = rows * (8 * length + 8 * k * k)
    plan.launches.append(launch("topk", _emit, args, work // WORK_PER_THREAD + 1, features))


def _emit(worker: Worker, a: _Topk) -> None:
    fn, raw = worker.number.fn, SIGNED[a.dtype.bits] if a.dtype.is_float else a.dtype
    with each(*worker.share(a.rows)) as row:
        selection = _Selection(fn, a, a.values.as_pointer(raw) + row * a.row_stride)
        selection.run(a.positions.as_pointer(int64) + row * a.k)


class _Selection:
    """Of one row. Among equal candidates, those from lower positions come first."""

    def __init__(self, fn: Function, a: _Topk, row: Pointer) -> None:
        self._fn, self._a, self._row = fn, a, row
        self._dtype = int64 if a.dtype.bits == 64 else int32
        self._keys, self._positions = (fn.stack_array(self._dtype, _ROOM) for _ in range(2))
        _define_sort(fn.module.function(_SORT, prefix="internal", attributes="noinline"), self._dtype)

    def run(self, result: Pointer) -> None:
        fn, a = self._fn, self._a
        least, count = fn.variable(fn.constant(self._dtype.lowest, self._dtype)), fn.variable(fn.constant(0))
        groups = (2 * a.k + (_BLOCK - 1)) & -_BLOCK
        with fn.when(a.length >= 2 * groups):
            least.value = self._threshold(groups)
        with fn.loop(0, a.length, _BLOCK, carry=[least, count]) as start:
            self._admit(start, least.value, count)
            with fn.when((count.value > _MOST_CANDIDATES) | (start + _BLOCK >= a.length), rarely=True):
                last, count.value = self._kth_after_sorting(count.value), a.k
                least.value = last.min(self._dtype.highest - 1) + 1  # A later value loses a tie.
        with fn.loop(0, a.k) as place:
            (result + place).store((self._positions + place).load().cast(int64))

    def _block(self, source: Pointer) -> Value:
        """Its keys. Zeros of both signs are equal, as are all NaNs."""
        keys, dtype = source.load(_BLOCK).cast(self._dtype), self._a.dtype
        if dtype.is_float:
            unsigned = (1 << (dtype.bits - 1)) - 1
            size, infinity = keys & unsigned, unsigned & (-1 << dtype.mantissa_bits)
            keys = (size > infinity).select(infinity + 1, (keys < 0).select(-size, size))
        return keys if self._a.largest else ~keys

    def _threshold(self, groups: Value) -> Value:
        fn, offset = self._fn, Variable(self._fn.constant(0))
        with fn.loop(0, groups, _BLOCK) as start:
            (self._keys + start).store(fn.constant(self._dtype.lowest, self._dtype, _BLOCK))
        with fn.loop(0, self._a.length & -_BLOCK, _BLOCK, carry=[offset]) as start:
            maxima = self._keys + offset.value
            maxima.store(maxima.load(_BLOCK).max(self._block(self._row + start)))
            offset.value = (offset.value + _BLOCK < groups).select(offset.value + _BLOCK, 0)
        return self._kth_after_sorting(groups)

    def _admit(self, start: Value, least: Value, count: Variable) -> None:
        """Adds a block's values that reach `least` to the candidates."""
        fn, left = self._fn, self._a.length - start
        source, in_use = fn.variable((self._row + start).address()), fn.variable(fn.constant(-1, uint32))
        with fn.when(left < _BLOCK, rarely=True):  # No load may pass the end of the row.
            copy = fn.stack_array(self._row.dtype, _BLOCK)
            copy.store(fn.constant(0, copy.dtype, _BLOCK))
            with fn.loop(0, left) as lane:
                (copy + lane).store((self._row + start + lane).load())
            source.value, in_use.value = copy.address(), ~(in_use.value << left.cast(uint32))
        keys, held = (
            self._block(source.value.as_pointer(self._row.dtype)),
            fn.stack_array(self._dtype, _BLOCK),
        )
        lanes = Variable((keys >= least).bitcast(uint32) & in_use.value)
        with fn.when(lanes.value.ne(0)):
            held.store(keys)
            with fn.repeat(lambda: lanes.value.ne(0), lanes, count):
                lane = fn.call("llvm.cttz.i32", [lanes.value, fn.constant(1, bool_)], uint32).cast(int64)
                (self._keys + count.value).store((held + lane).load())
                (self._positions + count.value).store((start + lane).cast(self._dtype))
                lanes.value, count.value = lanes.value & (lanes.value - 1), count.value + 1

    def _kth_after_sorting(self, count: Value) -> Value:
        self._fn.call_void(_SORT, [self._keys, self._positions, count])
        last: Value = self._a.k - 1
        return (self._keys + last).load()


def _define_sort(fn: Function, dtype: DType) -> None:
    """`(keys, positions, count)` sorts both by key, stably, with the largest first."""
    keys, positions, count = fn.pointer_parameter(dtype), fn.pointer_parameter(dtype), fn.parameter(int64)
    ranks, old_keys, old_positions = (fn.stack_array(dtype, _ROOM) for _ in range(3))
    lanes = min(4 * vector_width(fn.module.features) * 32 // dtype.bits, _BLOCK)
    with fn.loop(0, count, lanes) as start:
        own, end = (keys + start).load(lanes), (start + lanes).min(count)
        (old_keys + start).store(own)
        (old_positions + start).store((positions + start).load(lanes))
        # An earlier key is ahead unless it is smaller, and a later one only if it is larger.
        rank = fn.variable(start.cast(dtype).splat(lanes))
        with each(0, start, carry=[rank]) as other:
            rank.value -= (own > (keys + other).load()).cast(dtype)
        with fn.loop(start, end, carry=[rank]) as other:
            key, gap = (keys + other).load(), (other - start).cast(dtype) - fn.vector(range(lanes), dtype)
            rank.value -= own.eq(key).select(gap >> (dtype.bits - 1), -(own < key).cast(dtype))
        with each(end, count, carry=[rank]) as other:
            rank.value += (own < (keys + other).load()).cast(dtype)
        (ranks + start).store(rank.value)
    with fn.loop(0, count) as number:
        place = (ranks + number).load()
        (keys + place).store((old_keys + number).load())
        (positions + place).store((old_positions + number).load())
    fn.finish()
