"""Reads weights in the layout of `ir.packing`: a thread's share of some runs, for its quad's columns.

Tensor cores take the levels, which are exact in half precision unless a table has fractions, and a group's
scale and min are applied to its float32 sum. Without tensor cores, each weight is computed in float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from fuselet.codegen import float8, halves
from fuselet.codegen.builder import Value
from fuselet.codegen.steps import decode, storage
from fuselet.ir.dtypes import (
    FLOAT8,
    DType,
    bfloat16,
    float16,
    float32,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
)
from fuselet.ir.packing import RUN, TILE, Encoding
from fuselet.loops.product import Packed
from fuselet.targets.cuda.emit import instructions, threads
from fuselet.targets.cuda.emit.instructions import QUAD
from fuselet.targets.cuda.kernels.product.loads import Lines

STEP, OWN = 16, 4
"""A thread takes so many neighbours of every step along K."""

_BOTH_HALVES = 0x10001
_E4M3 = next(dtype for dtype in FLOAT8 if dtype.name == "float8_e4m3fn")
# The bits of the power of two whose last place is 1.
_UNITS = {float16: 0x6400, bfloat16: 0x4300}


def takes_pairs(encoding: Encoding) -> bool:
    """Whether a thread takes two words of one run, and not a word of each of two runs that share a scale.

    Then it loads x in whole vectors, and so takes half as many turns of the L1 cache, which bounds many rows.
    """
    return encoding.bits == 4 and encoding.group % (2 * RUN) == 0


def x_for_pairs(x: Lines, k: Value, member: Value, length: int) -> list[list[Value]]:
    """What goes with each step of the words of `takes_pairs`."""
    own, steps = k + (member >> 1) * RUN + (member & 1) * (2 * OWN), []
    for start in range(0, length, 2 * RUN):
        (near,), (far,) = (x.load(own, start + offset, 2 * OWN) for offset in (0, STEP))
        steps += [near[:OWN], far[:OWN], near[OWN:], far[OWN:]]
    return steps


class PackedColumns:
    """`count` neighbouring columns, from a multiple of `count` on."""

    def __init__(
        self, w: Packed, first: Value, count: int, depth: Value, hints: str, is_for_cores: bool
    ) -> None:
        self.is_for_cores = is_for_cores
        self.fn, self.encoding, self.count, self.dtype = first.fn, w.encoding, count, w.dtype
        self.depth, self._arrays, self._hints = depth, w.arrays.present(), hints
        self.member, column = threads.thread_index(self.fn) % QUAD, first.cast(uint32)
        self._starts = {
            name: array.address.as_pointer(storage(array.dtype), threads.GLOBAL)
            + (array.stack_stride * (column // TILE).cast(int64) + (column % TILE).cast(int64))
            for name, array in self._arrays.items()
        }
        self.takes_pairs = is_for_cores and takes_pairs(w.encoding)
        table = self.encoding.table or ()
        # A table is brought into float16's range by a power of two, which the scales make up for.
        size = max((abs(x) for x in table if math.isfinite(x)), default=0) or 1
        self.excess = 1 if 2**-4 <= size < 2**15 else 2.0 ** min(math.frexp(size)[1], 127)
        if table:
            name = f"levels{len(self.fn.module.globals)}"
            entries = self.fn.table(name, [x / self.excess for x in table], float32)
            self.entry = (entries + threads.thread_index(self.fn) % len(table)).load()

    def load(self, name: str, index: Value, offset: int, is_inside: Value) -> Value:
        """The columns' entries at `index + offset` of an array's middle dim, in whole registers."""
        place = self._starts[name] + index.cast(int64) * TILE + offset * TILE
        return instructions.load_if(is_inside, place, self.count, self._hints)

    def widened(self, name: str, loaded: Value) -> Value:
        dtype = self._arrays[name].dtype
        raw = loaded.bitcast(storage(dtype))
        if dtype.bits > 8:
            return decode(raw, dtype).cast(float32)
        # A GPU converts integers at an eighth of the rate at which it adds.
        magic = self.fn.constant(1.5 * 2**23, float32)
        return (raw.cast(int32) + magic.signed_bits()).bitcast(float32) - magic


class Stretch:
    """Loads `length` weights of the columns from `k` on, which is a multiple of it. Past K's end they are 0.

    Offsets count from `k`. A *step* is 16 weights, and a *span* is as many as are sure to share a scale.
    """

    def __init__(self, columns: PackedColumns, k: Value, length: int) -> None:
        self._columns, self._fn, self._encoding = columns, k.fn, columns.encoding
        encoding, left, k = columns.encoding, columns.depth - k, k.cast(uint32)
        self._words = {
            (run, plane.low + word): columns.load(
                "codes",
                k // RUN * encoding.bits
                + (columns.member * 2 if columns.takes_pairs else columns.member * plane.width // 4),
                run // 2 * 8 + run % 2 if columns.takes_pairs else run * encoding.bits + plane.low + word,
                left > run * RUN,
            )
            for run in range(length // RUN)
            for plane in encoding.planes
            for word in range(math.ceil(plane.width / 4))
        }
        self._spans, self._loaded = {}, {}
        for name in encoding.arrays[1:]:
            group = encoding.super_group if name.startswith("super") else encoding.group
            span = self._spans[name] = math.gcd(group, length)
            for at in range(0, length, span):
                index = (k // group, at // group) if span == group else ((k + at) // group, 0)
                self._loaded[name, at] = columns.load(name, *index, left > at)
        self.span = min(self._spans.values())
        # bfloat16 cannot take any zero point from a code in one exact step. As a min, it takes none.
        is_short = columns.is_for_cores and columns.dtype is bfloat16 and encoding.bits < 8
        self._folds_zeros = is_short and "zeros" in self._spans
        self._array = functools.cache(self._widened)

    def _widened(self, name: str, start: int) -> Value:
        return self._columns.widened(name, self._loaded[name, start])

    def _factor(self, name: str, offset: int) -> Value | None:
        if name not in self._spans:
            return None
        own = self._array(name, offset - offset % self._spans[name])
        shared = self._factor(f"super_{name}", offset)
        return own if shared is None else shared * own

    def factors(self, offset: int) -> list[tuple[Value, Value | None]]:
        """Each column's scale and min."""
        scales, mins = self._factor("scales", offset), self._factor("mins", offset)
        assert scales is not None
        scales = scales if self._columns.excess == 1 else scales * self._columns.excess
        if self._folds_zeros and (zeros := self._factor("zeros", offset)) is not None:
            less = scales * (-128 - zeros)
            mins = less if mins is None else mins + less
        return [(scales.lane(n), None if mins is None else mins.lane(n)) for n in range(self._columns.count)]

    def _fields(self, offset: int, column: int) -> list[list[tuple[Value, int]]]:
        """For each of the step's two pairs of codes, a word and a mask for each plane, to be joined."""
        pairs: list[list[tuple[Value, int]]] = [[], []]
        for plane in self._encoding.planes:
            for number, fields in enumerate(pairs):
                place, shift = plane.place(offset % RUN + 2 * number)
                word = self._words[offset // RUN, place].lane(column)
                if plane.width < 4:
                    word >>= self._columns.member * (4 * plane.width) % 16
                word = word >> shift - plane.low if shift >= plane.low else word << plane.low - shift
                fields.append((word, ((1 << plane.width) - 1 << plane.low) * _BOTH_HALVES))
        return pairs

    def _looked_up(self, fields: Sequence[tuple[Value, int]], entry: Value) -> list[Value]:
        """The warp holds the table over and over, so the bits above a code do not matter."""
        word = fields[0][0] if len(fields) == 1 else _joined(fields, 0)
        return [threads.value_of(entry, index) for index in (word, word >> 16)]

    def weights(self, offset: int) -> list[list[Value]]:
        """For each column, the thread's float32 weights of a step."""
        encoding, zeros, found = self._encoding, self._factor("zeros", offset), []
        for column, (scale, least) in enumerate(self.factors(offset)):
            pairs = self._fields(offset, column)
            codes = self._fn.pack([_joined(fields, 0) for fields in pairs]).bitcast(uint16)
            if encoding.table:
                levels = self._fn.pack([x for p in pairs for x in self._looked_up(p, self._columns.entry)])
            elif encoding.is_float8:
                levels = float8.widen(codes.cast(uint8), _E4M3)
            else:
                levels = (codes.cast(uint32) | 0x4B000000).bitcast(float32) - (2**23 + encoding.zero)
                levels = levels if zeros is None else levels - zeros.lane(column)
            values = levels * scale if least is None else levels * scale + least
            found.append([*map(values.lane, range(OWN))])
        return found

    def levels(self, offset: int) -> list[list[Value]]:
        """For each column, the thread's levels of a step, as two pairs of halves."""
        zeros = self._factor("zeros", offset)
        return [
            [
                self._pair(fields, None if zeros is None else zeros.lane(column)).bitcast(uint32)
                for fields in self._fields(offset, column)
            ]
            for column in range(self._columns.count)
        ]

    def _pair(self, fields: Sequence[tuple[Value, int]], zero: Value | None) -> Value:
        encoding, dtype = self._encoding, self._columns.dtype
        if encoding.table:
            entry = halves.narrow(self._columns.entry, dtype).cast(uint32)
            return self._fn.pack([x.cast(uint16) for x in self._looked_up(fields, entry)])
        if encoding.is_float8:
            return _from_float8(fields[0][0], dtype)
        # A code becomes the mantissa of a half whose last place is 1. `excess` is what that adds to it.
        unit, excess = _UNITS[dtype] * _BOTH_HALVES, 1 << dtype.mantissa_bits
        if encoding.bits > dtype.mantissa_bits:
            ((word, _),) = fields
            low = _joined([(word, 0x7F * _BOTH_HALVES)], unit)
            top = _joined([(~word, 0x80 * _BOTH_HALVES)], unit)  # 128 if the eighth bit is set, or else 256
            pair, excess = low.bitcast(dtype) - top.bitcast(dtype), -128
        else:
            pair = _joined(fields, unit).bitcast(dtype)
        if self._folds_zeros:
            return pair
        if dtype is bfloat16 and excess + encoding.zero > 256:
            pair, excess = pair - _both(self._fn.constant(excess, float32), dtype), 0
        if zero is None and encoding.zero + excess == 0:
            return pair
        less = self._fn.constant(encoding.zero + excess, float32) if zero is None else zero + excess
        return pair - _both(less, dtype)


def _both(x: Value, dtype: DType) -> Value:
    return halves.narrow(x.splat(2), dtype).bitcast(dtype)


def _joined(fields: Sequence[tuple[Value, int]], others: int) -> Value:
    joined = fields[0][0].like(others)
    for word, mask in fields:
        joined = instructions.and_or(word, mask, joined)
    return joined


def _from_float8(word: Value, dtype: DType) -> Value:
    """Of the low byte of each half. Its bits become those of a smaller half, which is then scaled."""
    size, shift = word & 0x7F * _BOTH_HALVES, dtype.mantissa_bits - 3
    nans = (size + _BOTH_HALVES & 0x80 * _BOTH_HALVES) * (0x100 - (1 << shift))
    pair = instructions.and_or(word << 8, 0x8000 * _BOTH_HALVES, size << shift | nans)
    bias = (1 << 14 - dtype.mantissa_bits) - 1
    return pair.bitcast(dtype) * _both(word.fn.constant(2.0 ** (bias - 7), float32), dtype)
