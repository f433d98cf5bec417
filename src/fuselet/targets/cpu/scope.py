"""A point inside a nest's loops: where each access is there, and which steps are already in registers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from fuselet.codegen.builder import Function, Variable
from fuselet.codegen.terms import Evaluator, storage
from fuselet.codegen.values import Pointer, Value
from fuselet.ir.dtypes import DType, bool_, uint8
from fuselet.schedule.nest import Access, Nest, Param, Step, Stride
from fuselet.targets.cpu.lanes import Lanes, vector_width


class Scope:
    """`params` are the nest's parameters as int64. Inside `vectors`, `lanes` run along `axis`."""

    def __init__(self, fn: Function, nest: Nest, params: Sequence[Value]) -> None:
        self.fn, self.nest, self._params = fn, nest, params
        self.width = vector_width(fn.module.features)
        self.values: dict[int, Value] = {}
        self._evaluator = Evaluator(fn, nest)
        self._vector: tuple[Lanes, int] | None = None
        self._indices = {step.attr for step in nest.steps if step.op == "index"}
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
        self, axis: int, count: Value, carry: Sequence[Variable] = ()
    ) -> Iterator[tuple[Scope, Value]]:
        """Loops over the next `count` indices of `axis`. Gives each vector's scope, and where it starts."""
        outer = self.moved({})
        outer._bases = {access: self._origin(access) for access in self._bases}
        outer._offsets = dict.fromkeys(self._offsets)
        with self.fn.loop(0, count, self.width, carry=carry) as start:
            inner = outer.moved({axis: start})
            inner._vector = Lanes(self.fn, self.width, count - start), axis
            yield inner, start

    def _origin(self, access: Access) -> Value:
        offset, base = self._offsets[access.strides], self._bases[access]
        if offset is None:
            return base
        return base + (offset if access in self._indices else offset * access.dtype.itemsize)

    def _pointer(self, access: Access, extra: Value | None = None) -> Pointer:
        pointer = self._bases[access].as_pointer(storage(access.dtype))
        for offset in (extra, self._offsets[access.strides]):
            pointer = pointer if offset is None else pointer + offset
        return pointer

    def _lane_stride(self, access: Access) -> Value | int | None:
        """None if every lane is at the same element."""
        stride = access.strides[self._vector[1]] if self._vector else 0
        return None if stride == 0 else self.stride(stride)

    # Steps

    def evaluate(self, wanted: Iterable[int]) -> None:
        self._evaluator.evaluate(wanted, self.values, self._read)

    def hoist(self, wanted: Iterable[int], axes: int) -> None:
        """Evaluates what `wanted` needs that does not vary along the mask `axes`."""
        self._evaluator.hoist(wanted, axes, self.values, self._read)

    def _read(self, step: Step, args: list[Value]) -> Value:
        if step.op == "scalar":
            return self.param(step.attr).bitcast(step.dtype)
        stride = self._lane_stride(step.attr)
        if step.op == "index":
            first = self._origin(step.attr)
            return first if stride is None else first + self.lanes.ramp(stride)
        if step.op == "load":
            return self.load(step.attr)
        valid, *offsets = args
        pointer = self._pointer(step.attr)
        if offsets and offsets[0].lanes == 1:
            pointer = pointer + offsets.pop()
        if stride is None and not offsets:
            element = self.fn.variable(self.fn.constant(0, pointer.dtype))
            with self.fn.when(valid if valid.lanes == 1 else (valid & self.lanes.mask).any()):
                element.value = pointer.load()
            return element.value
        if offsets:
            spread = offsets[0] if stride is None else offsets[0] + self.lanes.ramp(stride)
            return pointer.gather(spread, valid & self.lanes.mask)
        assert stride is not None
        return self.lanes.load_where(pointer, stride, valid & self.lanes.mask)

    # Memory

    def load(self, access: Access, extra: Value | None = None) -> Value:
        pointer, stride = self._pointer(access, extra), self._lane_stride(access)
        return pointer.load() if stride is None else self.lanes.load(pointer, stride)

    def write(self, access: Access, raw: Value, extra: Value | None = None) -> None:
        pointer, stride = self._pointer(access, extra), self._lane_stride(access)
        if stride is None:
            pointer.store(raw.lane(0))
        else:
            self.lanes.store(pointer, stride, raw)

    def store(self, stores: Sequence[tuple[Access, int]]) -> None:
        self.evaluate(value for _, value in stores)
        for access, value in stores:
            self.write(access, self._evaluator.encode(value, self.values))


class Scratch:
    """Register values on the stack, with room for a whole vector past the last."""

    def __init__(self, scope: Scope, dtype: DType, length: int) -> None:
        self.dtype, self._width = dtype.compute, scope.width
        self._memory = scope.fn.stack_array(uint8 if dtype is bool_ else self.dtype, length + scope.width)

    def __getitem__(self, start: Value) -> Value:
        return (self._memory + start).load(self._width).cast(self.dtype)

    def __setitem__(self, start: Value, value: Value) -> None:
        (self._memory + start).store(value.splat(self._width).cast(self._memory.dtype))
