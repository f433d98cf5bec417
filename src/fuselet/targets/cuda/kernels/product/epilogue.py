"""A product's epilogue on CUDA: a thread runs the map at one index, with its sums in registers."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Pointer, Value
from fuselet.codegen.steps import Evaluator, storage
from fuselet.ir import ops
from fuselet.ir.dtypes import int32, int64, uint32
from fuselet.loops.nest import Access, Param, Step
from fuselet.loops.product import Dot, Task
from fuselet.targets.cuda.emit import instructions, threads
from fuselet.targets.cuda.kernels.product.operands import checked


def _unflatten(task: Task, axes: Sequence[int], flat: Value) -> dict[int, Value]:
    index, flat = {}, flat.cast(uint32)
    for axis in reversed(axes[1:]):
        extent = task.params[task.epilogue.nest.kept[axis].slot].cast(uint32)
        index[axis], flat = flat % extent, flat // extent
    return {**dict.fromkeys(axes[:1], flat), **index}


def column_of(task: Task, dot: Dot, flat: Value) -> Value:
    """The column of the dot's product, at this index of the epilogue's column axes."""
    index, column = _unflatten(task, task.epilogue.column_axes, flat), dot.first.cast(int32)
    for axis, stride in zip(task.epilogue.column_axes, dot.strides, strict=True):
        column += index[axis].cast(int32) * stride.cast(int32)
    return column  # type: ignore[no-any-return]


class Element:
    """The epilogue at one member of the batch, row and column."""

    def __init__(self, task: Task, member: Value, row: Value, column: Value) -> None:
        self._fn, self._epilogue, self._params = row.fn, task.epilogue, task.params
        self._loaded: dict[Access, Value] = {}
        roles = self._epilogue.batch_axes, self._epilogue.row_axes, self._epilogue.column_axes
        parts = (_unflatten(task, axes, flat) for axes, flat in zip(roles, (member, row, column)))
        self._index = {axis: at.cast(int64) for part in parts for axis, at in part.items()}

    def prefetch(self, is_wanted: Value) -> None:
        """Asks for what it will load, such as a bias, which is in no cache."""
        for number, step in enumerate(self._epilogue.nest.steps):
            if step.op is ops.LOAD and number not in self._epilogue.sums:
                instructions.prefetch_if(is_wanted, self._pointer(step.attr))

    def preload(self) -> None:
        """Starts its plain loads, such as a residual's, so that they are not waited for after the sums."""
        for number, step in enumerate(self._epilogue.nest.steps):
            if step.op is ops.LOAD and not step.args and number not in self._epilogue.sums:
                self._loaded[step.attr] = self._pointer(step.attr).load()

    def finish(self, sums: Sequence[Value]) -> None:
        nest, values = self._epilogue.nest, dict(zip(self._epilogue.sums, sums, strict=True))
        evaluator = Evaluator(self._fn, nest)
        scattered = {n: nest.steps[n].args for _, n in nest.stores if nest.steps[n].op is ops.STORE_AT}
        evaluator.evaluate(
            (each for _, n in nest.stores for each in scattered.get(n, [n])), values, self._read
        )
        for access, number in nest.stores:
            if number in scattered:
                value, address = scattered[number]
                with self._fn.when(values[address].ne(0)):
                    target = values[address].as_pointer(storage(access.dtype), threads.GLOBAL)
                    target.store(evaluator.encode(value, values))
            else:
                self._pointer(access).store(evaluator.encode(number, values))

    def _offset(self, access: Access) -> Value:
        offset = self._fn.constant(0)
        for axis, stride in enumerate(access.strides):
            if stride != 0:
                offset += self._index[axis] * (
                    self._params[stride.slot] if isinstance(stride, Param) else stride
                )
        return offset

    def _pointer(self, access: Access) -> Pointer:
        base: Value = self._params[access.base.slot]
        return base.as_pointer(storage(access.dtype), threads.GLOBAL) + self._offset(access)

    def _read(self, step: Step, args: list[Value]) -> Value:
        if step.op is ops.SCALAR:
            param: Value = self._params[step.attr.slot]
            return param.bitcast(step.dtype)
        if step.op is ops.CHECK:
            return checked(*args)
        if step.op is ops.INDEX:
            first: Value = self._params[step.attr.base.slot]
            return first + self._offset(step.attr)
        pointer = self._pointer(step.attr)
        if not args:
            return self._loaded[step.attr] if step.attr in self._loaded else pointer.load()
        is_valid, *offsets = args
        loaded = self._fn.variable(self._fn.constant(0, pointer.dtype))
        with self._fn.when(is_valid):
            loaded.value = (pointer + offsets[0] if offsets else pointer).load()
        return loaded.value
