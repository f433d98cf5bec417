"""Counter-based random numbers: Philox2x32-10, by Salmon, Moraes, Dror and Shaw."""

from __future__ import annotations

from fuselet.codegen.builder import Value
from fuselet.codegen.ramps import Ramp
from fuselet.ir.dtypes import float32, int32, int64, uint32, uint64

_MULTIPLIER = 0xD256D193
_KEY_STEP = 0x9E3779B9
_ROUNDS = 10
_WORD = 0xFFFFFFFF


def _multiply(word: Value) -> tuple[Value, Value]:
    """The low and the high word of the product."""
    if word.dtype is uint64:
        product = (word & _WORD) * _MULTIPLIER
        return product, product >> 32
    # Taken apart by shifts, one wide multiply would become two narrow ones.
    words, count = (word.cast(uint64) * _MULTIPLIER).bitcast(uint32), 2 * word.lanes
    return words.shuffle(range(0, count, 2)), words.shuffle(range(1, count, 2))


def _philox(key: Value, counter: Value) -> tuple[Value, Value]:
    """Philox's key has 32 bits, so the upper half of `key` is folded into the upper half of the counter."""
    # x86 multiplies the low words of 64-bit lanes, so there the state stays in such lanes throughout.
    word = uint64 if key.fn.module.features & {"avx2", "avx512"} else uint32
    key, counter = key.unsigned_bits(), counter.unsigned_bits()
    first, second = counter.cast(word), (counter >> 32).cast(word) ^ (key >> 32).cast(word)
    key = key.cast(word)
    for index in range(_ROUNDS):
        low, high = _multiply(first)
        first, second = high ^ second ^ (key + index * _KEY_STEP), low
    return first, second


def random_bits(key: Value, counter: Value) -> Value:
    first, second = _philox(key, counter)
    return ((first.cast(uint64) & _WORD) | (second.cast(uint64) << 32)).bitcast(int64)


class EvenRun(Value):
    """Counters that go up by one from an even `first`, so that each two of them share one Philox call."""

    __slots__ = ("first",)

    def __init__(self, counters: Value, first: Value) -> None:
        super().__init__(counters.fn, counters.ref, counters.dtype, counters.lanes)
        self.first = first


def random_uniform(key: Value, counter: Value) -> Value:
    """A multiple of 2^-24 in [0, 1): the top of word `counter % 2` of `random_bits` at `counter // 2`."""
    if isinstance(counter, Ramp) and counter.step == 1 and key.lanes == 1:
        first, lanes = counter.first, counter.lanes
        from_even = random_uniform(key, EvenRun(counter, first & -2))

        def from_odd() -> list[Value]:
            last = random_uniform(key, first + (lanes - 1))
            return [from_even.shuffle(range(1, lanes + 1), last.splat(lanes))]

        return key.fn.either((first & 1).ne(0), from_odd, lambda: [from_even], rarely=True)[0]
    if isinstance(counter, EvenRun) and counter.lanes > 2:
        pairs = counter.lanes // 2
        key = key.shuffle(range(pairs)) if key.lanes > 1 else key
        even, odd = _philox(key, (counter.first >> 1) + key.fn.vector(range(pairs), int64))
        word = even.shuffle([lane // 2 + lane % 2 * pairs for lane in range(counter.lanes)], odd)
    else:
        even, odd = _philox(key, counter >> 1)
        word = (counter.cast(even.dtype) & 1).eq(0).select(even, odd)
    return (word.cast(uint32) >> 8).bitcast(int32).cast(float32) * 2.0**-24
