"""A vector's worth of consecutive indices, and the memory accesses that respect where they end.

A loop has one copy of its body, in which the last vector may be short. AVX-512 masks every access. Elsewhere
masks are slow or emulated, so each access first tests whether the vector is whole.
"""

from __future__ import annotations

from collections.abc import Callable

from fuselet.codegen.builder import Function
from fuselet.codegen.values import Pointer, Value
from fuselet.ir.dtypes import UNSIGNED, bool_, int32, int64, uint64


def vector_width(features: frozenset[str]) -> int:
    """The float32 lanes of one register."""
    return 16 if "avx512" in features else 8 if "avx2" in features else 4


class Lanes:
    """`width` lanes, of which the first `count` are in use. Strides count elements."""

    def __init__(self, fn: Function, width: int, remaining: Value) -> None:
        self.fn, self.width = fn, width
        self._has_masks = "avx512" in fn.module.features
        self.count = remaining.min(width)
        self._whole = remaining >= width

    @property
    def mask(self) -> Value:
        if not self._has_masks:
            return self.fn.vector(range(self.width), int32) < self.count.cast(int32)
        bits = ~(self.fn.constant(-1, uint64) << self.count.cast(uint64))
        return bits.cast(UNSIGNED[self.width]).bitcast(bool_)

    def ramp(self, stride: Value | int) -> Value:
        if isinstance(stride, int):
            return self.fn.vector([lane * stride for lane in range(self.width)], int64)
        return self.ramp(1) * stride

    def only(self, value: Value, otherwise: Value) -> Value:
        """`value` in the lanes in use."""
        return self._by_wholeness(lambda: value, lambda: self.mask.select(value, otherwise))

    def load(self, pointer: Pointer, stride: Value | int) -> Value:
        if isinstance(stride, int) and stride == 1:
            return self._by_wholeness(
                lambda: pointer.load(self.width), lambda: pointer.masked_load(self.mask)
            )
        if self._has_masks and isinstance(stride, int):
            return self.load_where(pointer, stride, self.mask)
        # Lanes past the end read the last element again, which needs no mask.
        step = stride if isinstance(stride, Value) else self.fn.constant(stride)
        element, last = pointer, pointer + (self.count - 1) * step
        elements = [pointer.load()]
        for lane in range(1, self.width):
            element = element + step
            chosen = self.fn.assign(f"select {self.count > lane}, {element}, {last}")
            elements.append(Pointer(self.fn, chosen, pointer.dtype).load())
        return self.fn.pack(elements)

    def load_where(self, pointer: Pointer, stride: Value | int, mask: Value) -> Value:
        if isinstance(stride, Value) or (stride != 1 and not self._has_masks):
            return pointer.gather(self.ramp(stride), mask)
        if stride == 1:
            return pointer.masked_load(mask)
        start, places = self._span(stride)
        return (pointer + start).masked_load(self._spread(mask, places, stride)).shuffle(places)

    def store(self, pointer: Pointer, stride: Value | int, value: Value) -> None:
        value = value.splat(self.width)
        if isinstance(stride, int) and stride == 1:
            self._either(lambda: pointer.store(value), lambda: pointer.masked_store(value, self.mask))
        elif self._has_masks and isinstance(stride, int):
            start, places = self._span(stride)
            spread = self._spread(value, places, stride)
            (pointer + start).masked_store(spread, self._spread(self.mask, places, stride))
        else:
            staged = self.fn.stack_array(value.dtype, self.width)
            staged.store(value)
            with self.fn.loop(0, self.count) as lane:
                (pointer + lane * stride).store((staged + lane).load())

    def _span(self, stride: int) -> tuple[int, list[int]]:
        """Where a run that covers every lane of a small stride starts, and each lane's place in it."""
        start = min(0, stride * (self.width - 1))
        return start, [lane * stride - start for lane in range(self.width)]

    def _spread(self, value: Value, places: list[int], stride: int) -> Value:
        length = self.width << (abs(stride) - 1).bit_length()
        lanes = {place: lane for lane, place in enumerate(places)}
        return value.shuffle([lanes.get(place, self.width) for place in range(length)], value.like(0))

    def _by_wholeness(self, whole: Callable[[], Value], short: Callable[[], Value]) -> Value:
        results: list[tuple[Value, str]] = []
        self._either(
            lambda: results.append((whole(), self.fn.block)), lambda: results.append((short(), self.fn.block))
        )
        value = results[0][0]
        if len(results) == 1:
            return value
        incoming = ", ".join(f"[{result.ref}, %{block}]" for result, block in results)
        return self.fn.value(f"phi {value.type} {incoming}", value.dtype, value.lanes)

    def _either(self, whole: Callable[[], None], short: Callable[[], None]) -> None:
        if self._has_masks:
            return short()
        fn = self.fn
        if_whole, if_short, after = fn.label("whole"), fn.label("short"), fn.label("after")
        fn.branch(~self._whole, if_short, if_whole, rarely=True)
        for label, emit in ((if_whole, whole), (if_short, short)):
            fn.begin(label)
            emit()
            fn.jump(after)
        fn.begin(after)
