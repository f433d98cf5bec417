"""Counter-based random numbers: Philox2x32-10, by Salmon, Moraes, Dror and Shaw."""

from __future__ import annotations

from fuselet.codegen.values import Value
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


def random_uniform(key: Value, counter: Value) -> Value:
    """A multiple of 2^-24 in [0, 1): bits 8 to 31 of `random_bits`."""
    first, _ = _philox(key, counter)
    return (first.cast(uint32) >> 8).bitcast(int32).cast(float32) * 2.0**-24
