"""The microkernel for packed weights. A lane is a column, and a tile's weights stream past once, in order.

The levels are multiplied as they are, and each group's scale is applied to its sum. In a half-precision model
they meet x in 16-bit fixed point, two terms to a lane, and those sums are exact. Each run of 32 has its own
power of two, so x keeps 15 bits below the run's largest value. A table of fractions, as NF4's, is then held
in fixed point too, which is finer than rounding each weight to the model's type.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from fuselet.codegen import float8, products
from fuselet.codegen.builder import Function, Pointer, Value
from fuselet.codegen.steps import storage
from fuselet.codegen.syntax import type_suffix
from fuselet.ir.dtypes import FLOAT8, float32, int16, int32, uint8, uint16, uint32
from fuselet.ir.packing import RUN, TILE, Encoding
from fuselet.loops.product import ROWS, Matrix, Packed
from fuselet.loops.summation import DOT_PIECE
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit.vectors import LINE_BYTES, vector_width
from fuselet.targets.cpu.kernels.product.tiles import MOST_SUMS, Tiler, round_up

_BYTES_AHEAD = 2048
_MAGIC = 1.5 * 2**23  # Its last place is 1, so adding it rounds to a whole number.
_MOST_LEVEL = 4095  # The products of 16 such levels with x still fit 32 bits.

# In words, what is staged for a run of a row: its pairs in fixed point, and their unit. Then for each of its
# groups, the sum of x, and what the zero point adds to the products.
_UNIT = RUN // 2
_SUMS, _ZEROS, _STAGED = _UNIT + 1, _UNIT + 3, _UNIT + 8

_MULTIPLY_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PICK_BYTES = {8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"}


def heights(features: frozenset[str]) -> tuple[int, ...]:
    return (1, 2, 4, 8) if {"avx512", "neon"} & features else (1, 2, 4)


class _Place(NamedTuple):
    """A run of some columns, and of some rows."""

    arrays: dict[str, Pointer]
    """Where the run's first entry is, for the first of the columns."""
    x: Sequence[Pointer]
    staged: Pointer
    sums: Sequence[Pointer]


class PackedTiles(Tiler):
    def __init__(self, fn: Function, w: Packed, rows: int) -> None:
        super().__init__(fn, w, rows, DOT_PIECE, MOST_SUMS // 4)
        self.grain, self.vectors = TILE, min(4 if rows == 1 else 2, TILE // vector_width(fn.module.features))
        self._encoding, self._arrays = w.encoding, w.arrays.present()
        self._is_fixed_point = w.dtype.is_half and not w.encoding.is_float8
        self._held, self._block = ROWS if rows >= 4 else rows, min(w.encoding.group, RUN)
        table, self._zero_point, self._level_unit = w.encoding.table or (), w.encoding.zero, 1.0
        if table and w.encoding.has_whole_levels:
            self._zero_point = -int(min(table))
        elif table and self._is_fixed_point:
            self._block, self._level_unit = RUN // 2, max(map(abs, table)) / _MOST_LEVEL
        self._table = [round(level / self._level_unit) + self._zero_point for level in table]
        self._staged = fn.stack_array(int32, DOT_PIECE // RUN * self._held * _STAGED)

    def multiply(self, column: Value, start: Value, rows: Value, depth: Value, columns: Value) -> None:
        """`start` is the first term."""
        fn, runs, padded = self.fn, depth // RUN, round_up(rows, self.rows)
        with fn.loop(0, padded) as row:
            with fn.loop(0, round_up(columns, TILE), self.width) as n:
                (self.sums_row(row) + n).store(self._zero())
            if self._is_fixed_point or "mins" in self._arrays:
                with fn.loop(0, runs) as run:
                    self._stage((self.x_row(row) + run * RUN).load(RUN), self._staged_at(run, row))
        with fn.loop(0, columns, TILE) as n:
            tiles = {name: _tile(array, (column + n) // TILE) for name, array in self._arrays.items()}
            with fn.loop(0, runs) as run:
                k = (start + run * RUN).unsigned_bits()
                arrays = {name: tile + self._encoding.count(name, k) * TILE for name, tile in tiles.items()}
                self._prefetch(arrays)
                with self._steps(padded, self.rows, self._held) as row:
                    with self._steps(fn.constant(TILE), self.vectors * self.width, TILE) as first:
                        place = _Place(
                            {name: array + first for name, array in arrays.items()},
                            [x + run * RUN for x in self._x_rows(row)],
                            self._staged_at(run, row),
                            [sums + n + first for sums in self._sums_rows(row)],
                        )
                        for block in range(RUN // self._block):
                            self._add_block(place, block)

    def _steps(self, stop: Value, step: int, most: int) -> AbstractContextManager[Value]:
        """A loop up to `stop`, which is at most `most`."""
        return nullcontext(self.fn.constant(0)) if step == most else self.fn.loop(0, stop, step)

    def _staged_at(self, run: Value, row: Value) -> Pointer:
        return self._staged + (run * self._held + row) * _STAGED

    def _prefetch(self, arrays: dict[str, Pointer]) -> None:
        for name, array in arrays.items():
            size = max(self._encoding.count(name, RUN), 1) * TILE * array.dtype.itemsize
            ahead = _BYTES_AHEAD if name == "codes" else _BYTES_AHEAD // 4
            for offset in range(0, size, LINE_BYTES):
                (array.to(uint8) + (ahead + offset)).prefetch(1)

    def _stage(self, x: Value, staged: Pointer) -> None:
        blocks = [range(first, first + self._block) for first in range(0, RUN, self._block)]
        if not self._is_fixed_point:
            for block, lanes in enumerate(blocks):
                (staged + (_SUMS + block)).store(_add_by_halves(x.shuffle(lanes)))
            return
        most = _reduce("umax", abs(x).unsigned_bits())
        exponent = (most >> 23).max(16)
        unit = exponent.eq(255).select(math.nan, (exponent - 14 << 23).bitcast(float32))
        shifted = x * (268 - exponent << 23).bitcast(float32) + _MAGIC
        whole = shifted.signed_bits() - x.fn.constant(_MAGIC, float32).signed_bits()
        staged.to(int16).store(whole.cast(int16))
        (staged + _UNIT).store(unit * self._level_unit)
        for block, lanes in enumerate(blocks):
            total = _reduce("add", whole.shuffle(lanes))
            (staged + (_SUMS + block)).store(total.cast(float32) * unit)
            (staged + (_ZEROS + block)).store(total * (-1 if "zeros" in self._arrays else -self._zero_point))

    def _add_block(self, place: _Place, block: int) -> None:
        """Adds the terms of one group that lie in the run."""
        dots = (self._fixed_point_dots if self._is_fixed_point else self._float_dots)(place, block)
        group = block * self._block // self._encoding.group
        for vector, by_row in enumerate(dots):
            scale, offset = (self._factor(place, name, group, vector) for name in ("scales", "mins"))
            assert scale is not None
            for row, (dot, sums) in enumerate(zip(by_row, place.sums, strict=True)):
                pointer, staged = sums + vector * self.width, (place.staged + row * _STAGED).to(float32)
                dot = dot.cast(float32) * (staged + _UNIT).load() if self._is_fixed_point else dot
                total = self._add_product(dot, scale, pointer.load(self.width))
                if offset is not None:
                    total = self._add_product(offset, (staged + (_SUMS + block)).load(), total)
                pointer.store(total)

    def _add_product(self, a: Value, b: Value, total: Value) -> Value:
        return a.fma(b, total) if self.has_fma else a * b + total

    def _entry(self, place: _Place, name: str, index: int, vector: int) -> Pointer:
        return place.arrays[name] + (index * TILE + vector * self.width)

    def _factor(self, place: _Place, name: str, index: int, vector: int) -> Value | None:
        if name not in self._arrays:
            return None
        own = products.read(self._entry(place, name, index, vector), self._arrays[name].dtype, self.width)
        shared = self._factor(place, "super_" + name, 0, vector)
        return own if shared is None else shared * own

    def _zeros(self, place: _Place, block: int, vector: int) -> Value:
        return self._entry(place, "zeros", block, vector).load(self.width).cast(int32)

    def _codes(self, place: _Place, k: int, vector: int, *, in_pairs: bool) -> Value:
        """Weight `k` of each column, in 32 bits; or it and the next, in 16 bits each."""
        fields: list[Value] = []
        for plane in self._encoding.planes:
            word, shift = plane.place(k)
            bits = self._entry(place, "codes", word, vector).load(self.width)
            bits = bits.bitcast(uint16 if in_pairs else uint32)
            moved = bits >> shift - plane.low if shift >= plane.low else bits << plane.low - shift
            fields.append(moved & (1 << plane.width) - 1 << plane.low)
        return functools.reduce(Value.__or__, fields)

    def _terms(self, block: int, step: int) -> list[int]:
        """Those that share a word come together."""
        terms = range(block * self._block, (block + 1) * self._block, step)
        return sorted(terms, key=lambda k: self._encoding.planes[0].place(k)[0])

    def _fixed_point_dots(self, place: _Place, block: int) -> list[list[Value]]:
        """By vector of columns, and then by row."""
        rows = [place.staged + row * _STAGED for row in range(self.rows)]
        dots = [[(row + (_ZEROS + block)).load().splat(self.width) for row in rows]] * self.vectors
        if "zeros" in self._arrays:
            dots = [[dot * self._zeros(place, block, v) for dot in own] for v, own in enumerate(dots)]
        for k in self._terms(block, 2):
            pairs = [self._whole_levels(self._codes(place, k, v, in_pairs=True)) for v in range(self.vectors)]
            xs = [(row + k // 2).load().splat(self.width).bitcast(int16) for row in rows]
            dots = [[dot + _multiply_pairs(w, x) for dot, x in zip(own, xs)] for own, w in zip(dots, pairs)]
        return dots

    def _whole_levels(self, codes: Value) -> Value:
        """With the zero point still in them."""
        table = self._table
        if not table:
            return codes.bitcast(int16)
        if self.width not in _PICK_BYTES:
            return products.look_up(self.fn.vector(table, int16), codes)
        if self._encoding.has_whole_levels:
            return _pick_bytes(table, codes | 0x8000)  # A byte with its top bit set picks zero.
        # Each code's upper byte is zero, and picks the first entry. The upper bytes' table takes that away.
        upper = [(level >> 8) - table[0] for level in table]
        return _pick_bytes(table, codes) + (_pick_bytes(upper, codes) << 8)

    def _float_dots(self, place: _Place, block: int) -> list[list[Value]]:
        has_zeros, vectors = "zeros" in self._arrays, range(self.vectors)
        zeros = [self._zeros(place, block, v) if has_zeros else self._encoding.zero for v in vectors]
        dots = [[self._zero()] * self.rows] * self.vectors
        for k in self._terms(block, 1):
            codes = [self._codes(place, k, v, in_pairs=False).signed_bits() for v in vectors]
            levels = [_levels(self._encoding, code - zero) for code, zero in zip(codes, zeros)]
            xs = [(x + k).load().splat(self.width) for x in place.x]
            dots = [[self._add_product(w, x, dot) for dot, x in zip(own, xs)] for own, w in zip(dots, levels)]
        return dots


def _tile(array: Matrix, number: Value) -> Pointer:
    pointer: Pointer = array.address.as_pointer(storage(array.dtype)) + number * array.stack_stride
    return pointer


def _levels(encoding: Encoding, codes: Value) -> Value:
    if encoding.table:
        return products.look_up(codes.fn.vector(encoding.table, float32), codes)
    return float8.widen(codes, FLOAT8[0]) if encoding.is_float8 else codes.cast(float32)


def _multiply_pairs(a: Value, b: Value) -> Value:
    """For int16s, the int32 sum of each two neighbours' products."""
    fn, lanes = a.fn, a.lanes // 2
    if "neon" not in fn.module.features:
        return fn.call(f"llvm.x86.{_MULTIPLY_PAIRS[lanes]}", [a, b], int32, lanes)
    terms = a.cast(int32) * b.cast(int32)
    return terms.shuffle(range(0, a.lanes, 2)) + terms.shuffle(range(1, a.lanes, 2))


def _pick_bytes(table: list[int], picks: Value) -> Value:
    """For each byte of the picks, the low byte of its entry."""
    fn, width = picks.fn, picks.lanes // 2
    entries = fn.vector([entry % 256 for entry in (table + [0] * 16)[:16]] * (width // 4), uint8)
    name = f"llvm.x86.{_PICK_BYTES[width]}"
    return fn.call(name, [entries, picks.bitcast(uint8)], uint8, entries.lanes).bitcast(int16)


def _reduce(kind: str, x: Value) -> Value:
    return x.fn.call(f"llvm.vector.reduce.{kind}.{type_suffix(x.dtype, x.lanes)}", [x], x.dtype)


def _add_by_halves(x: Value) -> Value:
    while x.lanes > 1:
        x = x.shuffle(range(x.lanes // 2)) + x.shuffle(range(x.lanes // 2, x.lanes))
    return x
