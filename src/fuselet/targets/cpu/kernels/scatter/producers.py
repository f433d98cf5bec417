"""Computes a scatter's keys and values where its kernels need them, at any position."""

from __future__ import annotations

from fuselet.codegen.arguments import Static, Word
from fuselet.codegen.builder import Value
from fuselet.ir import ops
from fuselet.loops.nest import Nest, Part
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit.iteration import divide
from fuselet.targets.cpu.emit.scope import Scope
from fuselet.targets.cpu.emit.vectors import Lanes


class Producer(NamedTuple):
    """A nest whose first `axes` axes count the positions."""

    nest: Static[Nest]
    axes: Static[int]
    params: tuple[Word, ...]

    @staticmethod
    def of(part: Part, *, has_columns: bool) -> Producer:
        return Producer(Static(part.nest), Static(len(part.nest.kept) - has_columns), tuple(part.params))

    def scope(self, position: Value) -> Scope:
        scope, index = Scope(position.fn, self.nest.value, self.params), {}
        for axis in range(self.axes.value - 1, 0, -1):
            extent = scope.param(scope.nest.kept[axis])
            outer = divide(position, extent)
            index[axis], position = position - outer * extent, outer
        return scope.moved({0: position, **index})

    def element(self, position: Value) -> Value:
        return _result(self.scope(position))

    def prefetch_scalars(self, position: Value) -> None:
        """Asks for what a position has one of, such as an index that its row is found by."""
        scope = self.scope(position)
        for access in scope.nest.loads:
            if access.axes and access.strides[-1] == 0:
                scope.pointer(access).prefetch(level=1)


class Row:
    """The values at one position, from the column `first` on."""

    def __init__(self, values: Producer, position: Value, first: Value) -> None:
        self._axis = values.axes.value
        self._scope = values.scope(position).moved({self._axis: first}).rebased()
        self._scope.hoist([len(self._scope.nest.steps) - 1], 1 << self._axis)

    def vector(self, lanes: Lanes, column: Value) -> Value:
        return _result(self._scope.in_vector(self._axis, column, lanes)).splat(lanes.width)

    def prefetch(self, column: Value) -> None:
        scope = self._scope.moved({self._axis: column})
        for step in scope.nest.steps:
            if not step.op.reads_memory or step.attr.strides[-1] != 1:
                continue
            if step.op is ops.LOAD_AT and step.args[1] in scope.values:
                scope.pointer(step.attr, scope.values[step.args[1]]).prefetch(level=1)
            elif step.op is ops.LOAD and step.axes != 1 << self._axis:
                scope.pointer(step.attr).prefetch(level=1)


def _result(scope: Scope) -> Value:
    last = len(scope.nest.steps) - 1
    scope.evaluate([last])
    return scope.values[last]
