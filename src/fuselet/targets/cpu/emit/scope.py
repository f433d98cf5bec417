"""The state inside a nest's loops: each access's address, and the steps that are already in registers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from fuselet.codegen.builder import Function, Pointer, Value, Variable
from fuselet.codegen.ramps import Ramp
from fuselet.codegen.steps import Evaluator, storage
from fuselet.ir import ops
from fuselet.ir.dtypes import DType, bfloat16, bool_, uint8
from fuselet.loops.nest import Access, Nest, Param, Step, Store, Stride
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit.costs import element_cost
from fuselet.targets.cpu.emit.vectors import LINE_BYTES, Lanes, Strided, vector_width

# So many accesses share one test of whether the vector is whole. More would not find registers.
_ACCESSES_AT_ONCE = 5

# A longer body has enough independent work as it is, and would take long to compile twice over.
_MOST_COST_TO_DOUBLE = 300

Distance = TypeVar("Distance", bound=Value | int)


class VectorWrite(NamedTuple):
    """`raw` goes to the access's place, `extra` elements on."""

    access: Access
    raw: Value
    extra: Value | None = None


def only_moves(nest: Nest) -> bool:
    """Whether a map only loads, chooses and stores what differs from lane to lane."""
    in_lanes = (step for step in nest.steps if step.axes >> nest.lane_axis & 1)
    return bool(nest.kind == "map" and nest.stores) and all(
        s.op.reads_memory or s.op is ops.WHERE for s in in_lanes
    )


def vector_lanes(nest: Nest, features: frozenset[str], *, lanes_reduce: bool = False) -> int:
    """Two registers' worth keeps two chains of instructions in flight.

    AVX-512 has so few ports that it gains only where each lane waits for a whole reduction of its own.
    """
    in_lanes = [step for step in nest.steps if step.axes] + [nest.steps[each.value] for each in nest.partials]
    if all(step.dtype.compute.bits <= 16 for step in in_lanes):
        return min(4 * vector_width(features), 32)
    bits = [access.dtype.bits for access in nest.accesses if access.strides[nest.lane_axis] != 0]
    if max(bits, default=0) == 16 and any(access.jumps for access in nest.accesses) and only_moves(nest):
        return min(4 * vector_width(features), 32)
    is_single = (
        ("avx512" in features and not lanes_reduce)
        or min(bits, default=0) == 64
        or element_cost(nest, nest.lane_axis) > _MOST_COST_TO_DOUBLE
    )
    return vector_width(features) * (1 if is_single else 2)


class Scope:
    """`params` are the nest's parameters as int64.

    Inside `vectors` there are `width` lanes. They are neighbours along the axis, or `step` indices apart.
    """

    def __init__(self, fn: Function, nest: Nest, params: Sequence[Value]) -> None:
        self.fn, self.nest, self._params = fn, nest, params
        self.width = vector_lanes(nest, fn.module.features)
        self.step: Value | None = None
        self.values: dict[int, Value] = {}
        self._evaluator = Evaluator(fn, nest)
        self._vector: tuple[Lanes, int] | None = None
        self._waiting: list[Access] = []
        self._loaded: dict[Access, Value] = {}
        self._indices = {step.attr for step in nest.steps if step.op is ops.INDEX}
        self._bases = {access: self.param(access.base) for access in nest.accesses}
        self._offsets: dict[tuple[Stride, ...], Value | None] = {
            access.strides: None for access in nest.accesses
        }

    def param(self, param: Param | None) -> Value:
        assert param is not None
        return self._params[param.slot]

    def stride(self, stride: Stride) -> Value | int:
        return self.param(stride) if isinstance(stride, Param) else stride

    def extents(self, axes: Iterable[Param]) -> list[Value]:
        return [self.param(axis) for axis in axes]

    @property
    def lanes(self) -> Lanes:
        assert self._vector
        return self._vector[0]

    # Moving

    def moved(self, positions: Mapping[int, Value]) -> Scope:
        """An inner scope, this much further along each of these axes."""
        inner = copy.copy(self)
        inner.values, inner._offsets = dict(self.values), dict(self._offsets)
        for strides, offset in self._offsets.items():
            for axis, position in positions.items():
                if strides[axis] != 0 and position.number != 0:
                    distance = position if strides[axis] == 1 else position * self.stride(strides[axis])
                    inner._offsets[strides] = offset = distance if offset is None else offset + distance
        return inner

    @contextmanager
    def vectors(
        self, axis: int, count: Value, carry: Sequence[Variable] = (), *, only_stores: bool = False
    ) -> Iterator[tuple[Scope, Value]]:
        """Loops over the next `count` indices of `axis`. Gives each vector's scope, and where it starts.

        If the body `only_stores`, the last vector may step back to be whole, which beats AVX2's masks.
        """
        steps_back = only_stores and not self.nest.overwrites and "avx512" not in self.fn.module.features
        last = (count - self.width).max(0) if steps_back else None
        outer = self.rebased()
        with self.fn.loop(0, count, self.width, carry=carry) as start:
            start, remaining = (start, count - start) if last is None else (start.min(last), count)
            yield outer.in_vector(axis, start, Lanes(self.fn, self.width, remaining)), start

    def rebased(self) -> Scope:
        """The same place, with its offsets added into the addresses ahead of a loop."""
        outer = self.moved({})
        outer._bases = {access: self._origin(access) for access in self._bases}
        outer._offsets = dict.fromkeys(self._offsets)
        return outer

    def in_vector(self, axis: int, start: Value, lanes: Lanes) -> Scope:
        inner = self.moved({axis: self._stepped(start)})
        inner._vector, inner.width = (lanes, axis), lanes.width
        return inner

    def _origin(self, access: Access) -> Value:
        offset, base = self._offsets[access.strides], self._bases[access]
        if offset is None:
            return base
        return base + (offset if access in self._indices else offset * access.dtype.itemsize)

    def pointer(self, access: Access, extra: Value | None = None) -> Pointer:
        pointer = self._bases[access].as_pointer(storage(access.dtype))
        for offset in (extra, self._offsets[access.strides]):
            pointer = pointer if offset is None else pointer + offset
        return pointer

    def _lane_stride(self, access: Access) -> Value | int | None:
        """None if every lane is at the same element."""
        stride = access.strides[self._vector[1]] if self._vector else 0
        return None if stride == 0 else self._stepped(self.stride(stride))

    def _stepped(self, distance: Distance) -> Distance | Value:
        return distance if self.step is None else self.step * distance

    # Steps

    def evaluate(self, wanted: Iterable[int]) -> None:
        needed = self.nest.needed(wanted, self.values)
        self._expect(self.nest.steps[number] for number in needed)
        self._evaluator.evaluate(needed, self.values, self._read)

    def hoist(self, wanted: Iterable[int], axes: int) -> None:
        """Evaluates what `wanted` needs that does not vary along the mask `axes`."""
        needed = self.nest.needed(wanted, self.values)
        self._expect(step for number in needed if not (step := self.nest.steps[number]).axes & axes)
        self._evaluator.hoist(needed, axes, self.values, self._read)

    def recall(self, wanted: Sequence[int], kept: Mapping[int, Scratch], position: Value) -> None:
        """Takes what `wanted` needs of the steps that are `kept` on the stack."""
        steps, needed = self.nest.steps, self.nest.needed(wanted, self.values.keys() | kept)
        inputs = {arg for number in needed for arg in steps[number].args}.union(wanted)
        for number in sorted(inputs.intersection(kept)):
            self.values[number] = kept[number][position].cast(steps[number].dtype.compute)

    def _expect(self, steps: Iterable[Step]) -> None:
        self._waiting, self._loaded = [step.attr for step in steps if step.op is ops.LOAD][::-1], {}

    def _next_load(self, access: Access) -> Value:
        if access not in self._loaded:
            group = [self._waiting.pop() for _ in range(min(_ACCESSES_AT_ONCE, len(self._waiting)))]
            self._loaded.update(zip(group, self.load([(each, None) for each in group]), strict=True))
        return self._loaded[access]

    def _read(self, step: Step, args: list[Value]) -> Value:
        if step.op is ops.SCALAR:
            return self.param(step.attr).bitcast(step.dtype)
        if step.op is ops.CHECK:  # A kernel cannot raise, so on the CPU an earlier one looks for bad indices.
            return args[0]
        stride = self._lane_stride(step.attr)
        if step.op is ops.INDEX:
            first = self._origin(step.attr)
            positions = first if stride is None else first + self.lanes.ramp(stride)
            return Ramp(positions, first, stride) if isinstance(stride, int) else positions
        if step.op is ops.LOAD:
            return self._next_load(step.attr)
        valid, *offsets = args
        if valid.number == 1 and offsets and offsets[0].lanes == 1:
            return self.load([(step.attr, offsets[0])])[0]
        pointer = self.pointer(step.attr)
        if offsets and offsets[0].lanes == 1:
            pointer = pointer + offsets.pop()
        if stride is None and not offsets:
            element = self.fn.variable(self.fn.constant(0, pointer.dtype))
            with self.fn.when(valid if valid.lanes == 1 else (valid & self.lanes.mask).any()):
                element.value = pointer.load()
            return element.value
        if offsets:
            spread = offsets[0] if stride is None else offsets[0] + self.lanes.ramp(stride)
            return self.lanes.gather(pointer, spread, valid & self.lanes.mask)
        assert stride is not None
        return self.lanes.load_where(pointer, stride, valid & self.lanes.mask)

    # Memory

    def load(self, places: Sequence[tuple[Access, Value | None]]) -> list[Value]:
        """The raw value of each access, so many elements on."""
        found = [self._strided(access, extra) for access, extra in places]
        spread = [place for place in found if place]
        vectors = iter(self.lanes.load_all(spread) if spread else ())
        return [next(vectors) if place else self.pointer(*at).load() for place, at in zip(found, places)]

    def _strided(self, access: Access, extra: Value | None) -> Strided | None:
        """None if every lane is at the same element."""
        if (stride := self._lane_stride(access)) is None:
            return None
        origin = self._bases[access].as_pointer(storage(access.dtype))
        origin = origin if extra is None else origin + extra
        may_widen = access.dtype is bfloat16 and not only_moves(self.nest)
        return Strided(origin, stride, self._offsets[access.strides], may_widen)

    def prefetch(self, accesses: Iterable[Access], axis: int, distance: Value | int) -> None:
        """Asks for this vector's elements so much further along `axis`."""
        for access in accesses:
            self.prefetch_at(self.pointer(access) + self.stride(access.strides[axis]) * distance)

    def prefetch_at(self, first: Pointer) -> None:
        for lane in range(0, self.width, LINE_BYTES // first.dtype.itemsize):
            (first + lane).prefetch()

    def write(self, writes: Iterable[VectorWrite]) -> None:
        spread = []
        for access, raw, extra in writes:
            if place := self._strided(access, extra):
                spread.append((place, raw))
            else:
                self.pointer(access, extra).store(raw.lane(0))
        if spread:
            self.lanes.store_all(spread)

    def encode(self, stores: Sequence[Store]) -> list[VectorWrite]:
        self.evaluate(store.value for store in stores)
        return [VectorWrite(access, self._evaluator.encode(value, self.values)) for access, value in stores]

    def store(self, stores: Sequence[Store]) -> None:
        """Where a store may overwrite what a later value needs, all the values come first."""
        at_once = max(len(stores), 1) if self.nest.overwrites else _ACCESSES_AT_ONCE
        for first in range(0, len(stores), at_once):
            self.write(self.encode(stores[first : first + at_once]))


class Scratch:
    """Register values on the stack, with room for a whole vector past the last."""

    def __init__(self, scope: Scope, dtype: DType, length: Value | int) -> None:
        self.dtype, self._width = dtype.compute, scope.width
        self._memory = scope.fn.stack_array(uint8 if dtype is bool_ else self.dtype, length + scope.width)

    def __getitem__(self, start: Value) -> Value:
        return (self._memory + start).load(self._width).cast(self.dtype)

    def __setitem__(self, start: Value, value: Value) -> None:
        self.put(start, value, self._width)

    def put(self, start: Value, value: Value, lanes: int) -> None:
        (self._memory + start).store(value.splat(lanes).cast(self._memory.dtype))
