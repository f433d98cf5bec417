"""A nest's body in one thread: its loads, arithmetic and stores at given indices.

Nothing here knows how indices are dealt out to threads, or where the parameters came from. Indices are always
in range, so that loads need no branch and several can be in flight; a point that stands in for one beyond the
end is not `valid`, and is left out of stores and reductions.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from fuselet.codegen.builder import Function
from fuselet.codegen.terms import Evaluator, storage
from fuselet.codegen.values import Pointer, Value
from fuselet.ir.dtypes import int64, uint32
from fuselet.schedule.nest import Access, Step, Store, Stride
from fuselet.targets.cuda.division import divide
from fuselet.targets.cuda.layout import Code, Divisor, Space, alignment, lane_axis
from fuselet.targets.cuda.threads import GLOBAL


class Body:
    """`params` holds a 64-bit integer for each of the part's parameters."""

    def __init__(self, fn: Function, code: Code, params: Sequence[Value]) -> None:
        self.fn, self.code, self.nest, self.params = fn, code, code.nest, params
        self.evaluator = Evaluator(fn, code.nest)
        self.index_type = int64 if code.wide else uint32

    def number(self, stride: Stride) -> Value:
        return self.fn.constant(stride) if isinstance(stride, int) else self.params[stride.slot]

    def count(self, stride: Stride) -> Value:
        """A parameter in the type of indices."""
        return self.number(stride).cast(self.index_type)

    def divmod(self, index: Value, divisor: Divisor) -> tuple[Value, Value]:
        value = self.number(divisor.value).cast(index.dtype)
        quotient = divide(index, value, self.number(divisor.reciprocal))
        return quotient, index - quotient * value

    def unflatten(self, flat: Value, space: Space) -> list[Value]:
        indices: list[Value] = []
        for extent in reversed(space.inner):
            flat, index = self.divmod(flat, extent)
            indices.insert(0, index)
        return [flat, *indices]

    def piece_bounds(self, piece: Value, length: Value) -> tuple[Value, Value]:
        """Where the nest's piece number `piece` of `length` indices starts and stops."""
        assert self.nest.piece is not None
        size = self.count(self.nest.piece)
        return piece * size, (piece * size + size).min(length)


class Point:
    """`lanes` neighbouring elements, of which the first has `indices` along the nest's leading axes."""

    def __init__(self, body: Body, indices: Sequence[Value], lanes: int, valid: Value | None = None) -> None:
        self.body, self.indices, self.lanes, self.valid = body, indices, lanes, valid
        self.values: dict[int, Value] = {}
        self._loaded: dict[Access, Value] = {}

    def if_valid(self) -> AbstractContextManager[None]:
        return nullcontext() if self.valid is None else self.body.fn.when(self.valid)

    # Steps

    def preload(self, steps: Iterable[int]) -> None:
        """Starts the loads among `steps`, ahead of the arithmetic that waits for them."""
        for number in steps:
            step = self.body.nest.steps[number]
            if step.op == "load" and number not in self.values:
                self._read(step, [])

    def evaluate(self, wanted: Iterable[int]) -> None:
        self.body.evaluator.evaluate(wanted, self.values, self._read)

    def hoist(self, wanted: Iterable[int], axes: int) -> None:
        """Evaluates what `wanted` needs that does not vary along the mask `axes`."""
        self.body.evaluator.hoist(wanted, axes, self.values, self._read)

    def store(self, stores: Sequence[Store]) -> None:
        if stores:
            self.evaluate(store.value for store in stores)
            encoded = [self.body.evaluator.encode(store.value, self.values) for store in stores]
            with self.if_valid():
                for store, value in zip(stores, encoded, strict=True):
                    self.write(store.access, value)

    def _read(self, step: Step, args: list[Value]) -> Value:
        access = step.attr
        if step.op == "scalar":
            return self.body.number(access).bitcast(step.dtype)
        if step.op == "index":
            first = self.body.number(access.base) + self._offset(access)
            return self.body.fn.pack([first + offset for offset in self._lane_offsets(access)])
        if step.op != "load":
            return self._load_where(access, *args)
        if access not in self._loaded:
            self._loaded[access] = self._load(access)
        return self._loaded[access]

    # Memory

    def write(self, access: Access, raw: Value, shift: Value | int = 0) -> None:
        """Writes this point's elements of `access`, `shift` elements further on."""
        first = self._address(access) + shift
        if self._moves_vectors(access):
            first.store(raw.splat(self.lanes), align=alignment(access, self.lanes))
        else:
            for lane, offset in enumerate(self._lane_offsets(access)):
                (first + offset).store(raw.lane(lane))

    def prefetch(self, access: Access) -> None:
        """Asks for the memory to be brought into the L2 cache, which takes no register."""
        self.body.fn.call_void("llvm.nvvm.prefetch.global.L2", [self._address(access)])

    def _load(self, access: Access) -> Value:
        first, invariant = self._address(access), access not in self.body.code.overwritten
        if self._moves_vectors(access):
            return first.load(self.lanes, align=alignment(access, self.lanes), invariant=invariant)
        offsets = self._lane_offsets(access)
        return self.body.fn.pack([(first + offset).load(invariant=invariant) for offset in offsets])

    def _load_where(self, access: Access, wanted: Value, shift: Value | None = None) -> Value:
        fn, offsets = self.body.fn, self._lane_offsets(access)
        if shift is None and wanted.lanes == 1:
            loaded = fn.variable(fn.constant(0, storage(access.dtype), len(offsets)))
            with fn.when(wanted):
                loaded.value = self._load(access)
            return loaded.value
        first, elements = self._address(access), []
        for lane in range(max(len(offsets), wanted.lanes, 1 if shift is None else shift.lanes)):
            address = first + offsets[lane % len(offsets)] + (0 if shift is None else shift.lane(lane))
            loaded = fn.variable(fn.constant(0, first.dtype))
            with fn.when(wanted.lane(lane)):
                loaded.value = address.load(invariant=access not in self.body.code.overwritten)
            elements.append(loaded.value)
        return fn.pack(elements)

    def _moves_vectors(self, access: Access) -> bool:
        return self.lanes > 1 and access in self.body.code.aligned

    def _address(self, access: Access) -> Pointer:
        return self.body.number(access.base).as_pointer(storage(access.dtype), GLOBAL) + self._offset(access)

    def _offset(self, access: Access) -> Value:
        offset = self.body.fn.constant(0)
        for index, stride in zip(self.indices, access.strides, strict=False):
            if stride != 0:
                offset = offset + index.cast(int64) * self.body.number(stride)
        return offset

    def _lane_offsets(self, access: Access) -> list[Value | int]:
        """From the first lane to each lane; only one if all the lanes are the same element."""
        stride = access.strides[lane_axis(self.body.nest)]
        if stride == 0 or self.lanes == 1:
            return [0]
        step = stride if isinstance(stride, int) else self.body.number(stride)
        return [0, *(step * lane for lane in range(1, self.lanes))]
