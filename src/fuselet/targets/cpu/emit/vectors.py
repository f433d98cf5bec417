"""Vector loads and stores: dense, strided and gathered, with a masked last vector.

A loop has one copy of its body, in which the last vector may be short. A group of accesses first tests
whether the vector is whole: masks are slow or missing, and even AVX-512's take a light loop a fifth longer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from fuselet.codegen import halves
from fuselet.codegen.builder import Function, Pointer, Value
from fuselet.ir.dtypes import UNSIGNED, DType, bfloat16, bool_, float32, int32, int64, uint8, uint32, uint64
from fuselet.records import NamedTuple

LINE_BYTES = 64


def vector_width(features: frozenset[str]) -> int:
    """The float32 lanes of one register."""
    return 16 if "avx512" in features else 8 if "avx2" in features else 4


class Strided(NamedTuple):
    """The first lane's element is `offset` past `origin`, and each next lane's is `stride` elements on.

    A load of bfloat16 `may_widen` to float32, which is quickest straight from memory.
    """

    origin: Pointer
    stride: Value | int
    offset: Value | None = None
    may_widen: bool = False

    @property
    def pointer(self) -> Pointer:
        """Worked out where it is used, so that it becomes part of the access."""
        return self.origin if self.offset is None else self.origin + self.offset

    @property
    def is_dense(self) -> bool:
        return isinstance(self.stride, int) and self.stride == 1

    def elements(self, count: int) -> Iterator[Pointer]:
        """Four share a base, and x86's addressing does the rest."""
        dtype, base = self.origin.dtype, self.pointer.to(uint8)
        *offsets, leap = (self.stride * (lane * dtype.itemsize) for lane in range(1, 5))
        for _ in range(0, count, 4):
            yield base.to(dtype)
            yield from ((base + offset).to(dtype) for offset in offsets)
            base = base + leap


class Lanes:
    """`width` lanes, of which the first `remaining`, or all, are in use. The others load as zero."""

    def __init__(self, fn: Function, width: int, remaining: Value) -> None:
        self.fn, self.width, self._remaining = fn, width, remaining
        self._has_masks = "avx512" in fn.module.features
        self._has_word_masks = "avx2" in fn.module.features and not self._has_masks

    @property
    def count(self) -> Value:
        return self._remaining.min(self.width)

    @property
    def mask(self) -> Value:
        return self._first(self.count, self.width)

    def ramp(self, stride: Value | int) -> Value:
        if isinstance(stride, int):
            return self.fn.vector([lane * stride for lane in range(self.width)], int64)
        return self.ramp(1) * stride

    def _first(self, count: Value, lanes: int) -> Value:
        if not self._has_masks:
            return self.fn.vector(range(lanes), int32) < count.cast(int32)
        bits = ~(self.fn.constant(-1, uint64) << count.cast(uint64))
        return bits.cast(UNSIGNED[lanes]).bitcast(bool_)

    # Loads

    def load(self, pointer: Pointer, stride: Value | int) -> Value:
        return self.load_all([Strided(pointer, stride)])[0]

    def load_all(self, places: Sequence[Strided]) -> list[Value]:
        widens = [p.may_widen and p.is_dense and self._has_word_masks for p in places]

        def whole() -> list[Value]:
            return [
                self._load_widened(p.pointer) if w else self._load_whole(p) for p, w in zip(places, widens)
            ]

        def short() -> list[Value]:
            values = self._load_short([self._for_short(place) for place in places])
            return [halves.widen(v, bfloat16) if w else v for v, w in zip(values, widens)]

        return self._either(places, whole, short)

    def _load_widened(self, pointer: Pointer) -> Value:
        """A load that fills both halves of a register is free, so this takes one instruction for each."""
        fn, registers = self.fn, []
        picks = fn.vector([byte for lane in range(8) for byte in (128, 128, 2 * lane, 2 * lane + 1)], uint8)
        for start in range(0, self.width, 8):
            twice = (pointer + start).to(uint8).load(16).shuffle([*range(16)] * 2)
            registers.append(halves.shuffle_bytes(twice, picks).bitcast(float32))
        return registers[0].shuffle(range(self.width), *registers[1:])

    def _load_whole(self, place: Strided) -> Value:
        pointer, stride = place.pointer, place.stride
        if place.is_dense:
            return pointer.load(self.width)
        if isinstance(stride, Value):
            return self.fn.pack([element.load() for element in place.elements(self.width)])
        # One load from each end of the lanes' span, so that neither goes past it.
        offsets = [lane * stride for lane in range(self.width)]
        length = self.width // 2 * abs(stride)
        low, high = min(offsets), max(offsets) + 1 - length
        picks = [offset - low if offset < low + length else offset - high + length for offset in offsets]
        return (pointer + low).load(length).shuffle(picks, (pointer + high).load(length))

    def _load_short(self, places: Sequence[Strided]) -> list[Value]:
        count = self._remaining
        stages = {n: self._stage(p.origin.dtype) for n, p in enumerate(places) if not self._can_mask(p)}
        if stages:
            with self.fn.loop(0, count) as lane:
                for n, stage in stages.items():
                    (stage + lane).store((places[n].pointer + lane * places[n].stride).load())
        return [
            stages[n].load(self.width) if n in stages else self._masked_load(place.pointer, count)
            for n, place in enumerate(places)
        ]

    def _masked_load(self, pointer: Pointer, count: Value) -> Value:
        if self._has_masks or pointer.dtype.bits >= 32:
            return pointer.masked_load(self._first(count, self.width))
        ramp = self.fn.vector(range(self.width), pointer.dtype)
        pairs = pointer.to(uint32).masked_load(self._first(count >> 1, self.width // 2))
        last = count - 1
        return ramp.eq(last.cast(pointer.dtype)).select((pointer + last).load(), pairs.bitcast(pointer.dtype))

    def load_where(self, pointer: Pointer, stride: Value | int, mask: Value) -> Value:
        """Lanes outside `mask` touch no memory."""
        if not Strided(pointer, stride).is_dense:
            return self.gather(pointer, self.ramp(stride), mask)
        if self._has_masks or (self._has_word_masks and pointer.dtype.bits >= 32):
            return pointer.masked_load(mask)
        value, has_gaps = self.fn.variable(self.fn.constant(0, pointer.dtype, self.width)), (~mask).any()
        with self.fn.when(~has_gaps):
            value.value = pointer.load(self.width)
        with self.fn.when(has_gaps & mask.any(), rarely=True):
            value.value = self.gather(pointer, self.ramp(1), mask)
        return value.value

    def gather(self, pointer: Pointer, offsets: Value, mask: Value) -> Value:
        if self._has_masks and pointer.dtype.bits >= 32:
            return pointer.gather(offsets, mask)
        # LLVM would branch on each lane. Here those outside the mask read the stack instead.
        stage, addresses = self._stage(pointer.dtype), self.fn.stack_array(int64, self.width)
        addresses.store(mask.select(offsets * pointer.dtype.itemsize + pointer.address(), stage.address()))
        with self.fn.loop(0, self.width) as lane:
            (stage + lane).store((addresses + lane).load().as_pointer(pointer.dtype).load())
        return stage.load(self.width)

    # Stores

    def store(self, pointer: Pointer, stride: Value | int, value: Value) -> None:
        self.store_all([(Strided(pointer, stride), value)])

    def store_all(self, writes: Sequence[tuple[Strided, Value]]) -> None:
        writes = [(place, value.splat(self.width)) for place, value in writes]
        places = [place for place, _ in writes]
        self._either(places, lambda: self._store_whole(writes), lambda: self._store_short(writes))

    def _store_whole(self, writes: Sequence[tuple[Strided, Value]]) -> None:
        for place, value in writes:
            if place.is_dense:
                place.pointer.store(value)
                continue
            for lane, element in enumerate(place.elements(self.width)):
                element.store(value.lane(lane))

    def _store_short(self, writes: Sequence[tuple[Strided, Value]]) -> None:
        count, strided = self._remaining, []
        for place, value in writes:
            place = self._for_short(place)
            if not place.is_dense:
                strided.append((place, self._stage(value.dtype, value)))
            elif self._has_masks:
                place.pointer.masked_store(value, self.mask)
            else:
                self._store_first(place.pointer, value, count)
        if strided:
            with self.fn.loop(0, count) as lane:
                for place, stage in strided:
                    (place.pointer + lane * place.stride).store((stage + lane).load())

    def _store_first(self, pointer: Pointer, value: Value, count: Value) -> None:
        """One store for each bit of `count`, to the stack if it is 0. AMD's masked stores are slow."""
        stage = self._stage(value.dtype, value)
        for bit in reversed(range(self.width.bit_length() - 1)):
            start = count & -(2 << bit)
            target = Pointer.select((count & 1 << bit).ne(0), pointer, stage)
            (target + start).store((stage + start).load(1 << bit))

    # Whole or short

    def _can_mask(self, place: Strided) -> bool:
        """AVX2's masks on 32-bit words serve pairs of halves too."""
        return place.is_dense and (
            self._has_masks or (self._has_word_masks and place.origin.dtype.bits >= 16)
        )

    def _for_short(self, place: Strided) -> Strided:
        """Hides a rare path's offset, or LLVM would keep counters for its addresses in the loop."""
        return place if place.offset is None else place._replace(offset=place.offset.opaque())

    def _stage(self, dtype: DType, contents: Value | None = None) -> Pointer:
        stage = self.fn.stack_array(dtype, self.width)
        stage.store(self.fn.constant(0, dtype, self.width) if contents is None else contents)
        return stage

    def _either(
        self,
        places: Sequence[Strided],
        whole: Callable[[], list[Value] | None],
        short: Callable[[], list[Value] | None],
    ) -> list[Value]:
        if not places:
            return []
        return self.fn.either(self._remaining < self.width, short, whole, rarely=True)
