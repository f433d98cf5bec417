"""A nest's body in one thread: its loads, arithmetic and stores at given indices.

Nothing here knows how indices are assigned to threads, or where the parameters came from. Indices are always
in range, so that loads need no branch and several can be in flight; a point that stands in for one beyond the
end is not `valid`, and is left out of stores and reductions.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from fuselet.codegen.builder import Function, Pointer, Value
from fuselet.codegen.random import EvenRun
from fuselet.codegen.steps import Evaluator, storage
from fuselet.ir import ops
from fuselet.ir.dtypes import int32, int64, uint8, uint32
from fuselet.loops.nest import Access, Step, Store, Stride
from fuselet.targets.cuda.emit import assertions
from fuselet.targets.cuda.emit.division import divide_with_remainder
from fuselet.targets.cuda.emit.layout import Code, Divisor, Space, alignment
from fuselet.targets.cuda.emit.threads import GLOBAL


class Body:
    """`params` holds a 64-bit integer for each of the part's parameters.

    What it loads is `invariant` if no kernel that may still be running writes there.
    """

    def __init__(self, fn: Function, code: Code, params: Sequence[Value], invariant: bool = False) -> None:
        self.invariant = invariant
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
        return divide_with_remainder(index, value, self.number(divisor.reciprocal))

    def unflatten(self, flat: Value, space: Space) -> list[Value]:
        indices: list[Value] = []
        for extent in reversed(space.inner):
            flat, index = self.divmod(flat, extent)
            indices.insert(0, index)
        return [flat, *indices]

    def address(self, access: Access, indices: Sequence[Value]) -> Pointer:
        """One multiply-add for each axis, and the points of a thread share those of the leading axes."""
        pointer = self.number(access.base).as_pointer(uint8, GLOBAL)
        for index, stride in zip(indices, access.strides, strict=False):
            pointer += self._times(index, stride, access.dtype.itemsize)
        return pointer.to(storage(access.dtype))

    def position(self, access: Access, indices: Sequence[Value]) -> Value:
        """The value of an `index` step."""
        position = self.number(access.base)
        for index, stride in zip(indices, access.strides, strict=False):
            position += self._times(index, stride, 1)
        return position

    def _times(self, index: Value, stride: Stride, unit: int) -> Value | int:
        if stride == 0 or index.number == 0:
            return 0
        if isinstance(stride, int):
            return index.cast(int64) * (stride * unit)
        factor = int64 if self.code.wide else int32
        return index.cast(factor).cast(int64) * (self.number(stride).cast(factor) * unit).cast(int64)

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
        self.loaded: dict[Access, Value] = {}

    def if_valid(self) -> AbstractContextManager[None]:
        return nullcontext() if self.valid is None else self.body.fn.when(self.valid)

    # Steps

    def preload(self, steps: Iterable[int]) -> None:
        """Starts the loads among `steps`, ahead of the arithmetic that waits for them."""
        for number in steps:
            step = self.body.nest.steps[number]
            if step.op is ops.LOAD and number not in self.values:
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
        if step.op is ops.SCALAR:
            return self.body.number(access).bitcast(step.dtype)
        if step.op is ops.INDEX:
            return self._positions(access)
        if step.op is ops.CHECK:
            failed = (~args[1]).any()
            with self.body.fn.when(failed if self.valid is None else failed & self.valid, rarely=True):
                assertions.fail(self.body.fn, "fuse", "index out of bounds")
            return args[0]
        if step.op is not ops.LOAD:
            return self._load_where(access, *args)
        if access not in self.loaded:
            self.loaded[access] = self._load(access)
        return self.loaded[access]

    # Memory

    def write(self, access: Access, raw: Value, shift: Value | int = 0) -> None:
        """Writes this point's elements of `access`, `shift` elements further on."""
        if self._moves_vectors(access):
            (self._address(access) + shift).store(raw.splat(self.lanes), align=alignment(access, self.lanes))
        else:
            for lane, address in enumerate(self.addresses(access)):
                (address + shift).store(raw.lane(lane))

    def _load(self, access: Access, shift: Value | int = 0) -> Value:
        invariant = self.body.invariant
        if self._moves_vectors(access):
            align = alignment(access, self.lanes)
            return (self._address(access) + shift).load(self.lanes, align=align, invariant=invariant)
        return self.body.fn.pack([(at + shift).load(invariant=invariant) for at in self.addresses(access)])

    def _load_where(self, access: Access, wanted: Value, shift: Value | None = None) -> Value:
        fn, addresses = self.body.fn, self.addresses(access)
        if wanted.lanes == 1 and (shift is None or (access.jumps and shift.lanes == 1)):
            if wanted.number == 1:
                return self._load(access, 0 if shift is None else shift)
            loaded = fn.variable(fn.constant(0, storage(access.dtype), len(addresses)))
            with fn.when(wanted):
                loaded.value = self._load(access, 0 if shift is None else shift)
            return loaded.value
        elements = []
        for lane in range(max(len(addresses), wanted.lanes, 1 if shift is None else shift.lanes)):
            address = addresses[lane % len(addresses)] + (0 if shift is None else shift.lane(lane))
            loaded = fn.variable(fn.constant(0, address.dtype))
            with fn.when(wanted.lane(lane)):
                loaded.value = address.load()
            elements.append(loaded.value)
        return fn.pack(elements)

    def _moves_vectors(self, access: Access) -> bool:
        return self.lanes > 1 and access in self.body.code.aligned

    def _address(self, access: Access) -> Pointer:
        return self.body.address(access, self.indices)

    def addresses(self, access: Access) -> list[Pointer]:
        """Of each lane; only one if all the lanes are the same element."""
        first = self._address(access)
        return [first + offset for offset in self._lane_offsets(access)]

    def _positions(self, access: Access) -> Value:
        first = self.body.position(access, self.indices)
        positions = self.body.fn.pack([first + offset for offset in self._lane_offsets(access)])
        return EvenRun(positions, first) if self._moves_vectors(access) else positions

    def _lane_offsets(self, access: Access) -> list[Value | int]:
        stride = access.strides[self.body.nest.lane_axis]
        if stride == 0 or self.lanes == 1:
            return [0]
        step = stride if isinstance(stride, int) else self.body.number(stride)
        return [0, *(step * lane for lane in range(1, self.lanes))]


def start_loads(points: Sequence[Point], wanted: Sequence[int]) -> None:
    """Of all the points, ahead of their arithmetic: the plain ones, and then those that wait for an index.

    A check is a branch, which no load moves across, so all the checks come in between.
    """
    nest = points[0].body.nest
    for point in points:
        point.preload(nest.needed(wanted, point.values))
    for kinds in ((ops.CHECK,), (ops.LOAD_IF, ops.LOAD_AT)):
        for point in points:
            point.evaluate([n for n in nest.needed(wanted, point.values) if nest.steps[n].op in kinds])


def store_run(points: Sequence[Point], stores: Sequence[Store]) -> None:
    """Of evaluated points that follow each other in memory: each lane of them all goes as one vector."""
    first, body = points[0], points[0].body
    encoded = [[body.evaluator.encode(store.value, point.values) for point in points] for store in stores]
    with first.if_valid():
        for store, values in zip(stores, encoded, strict=True):
            for lane, address in enumerate(first.addresses(store.access)):
                vector = body.fn.pack([value.lane(lane) for value in values])
                address.store(vector, align=alignment(store.access, len(points)))


class FlatPoint(Point):
    """Neighbours in a map's flattened `space` from `first` on, which may run into the next rows.

    The aligned accesses cover the whole space in order. Any other finds each lane's element by itself.
    """

    def __init__(self, body: Body, first: Value, space: Space) -> None:
        super().__init__(body, [first.like(0)] * len(space.inner) + [first], body.code.lanes)
        self._places = [body.unflatten(first + lane, space) for lane in range(self.lanes)]

    def addresses(self, access: Access) -> list[Pointer]:
        if self._moves_vectors(access) or not access.axes:
            return super().addresses(access)
        return [self.body.address(access, place) for place in self._places]

    def _positions(self, access: Access) -> Value:
        if self._moves_vectors(access):
            return super()._positions(access)
        return self.body.fn.pack([self.body.position(access, place) for place in self._places])
