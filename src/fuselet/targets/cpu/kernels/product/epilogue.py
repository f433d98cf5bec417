"""An epilogue that takes one product's columns in order runs on each thread's own sums, from its stack.

That spares a small product the memory for its sums, and a barrier.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Pointer, Value
from fuselet.ir.dtypes import float32
from fuselet.loops.product import Task
from fuselet.targets.cpu.emit.iteration import divide
from fuselet.targets.cpu.emit.scope import Scope


def is_in_order(task: Task) -> bool:
    """Whether its last axis is just the columns of its only dot."""
    (product, first, strides), *others = task.dots
    is_last = task.epilogue.column_axes == (task.epilogue.nest.lane_axis,)
    return not others and is_last and (first, strides, task.columns) == (0, (1,), product.columns)


def finish(task: Task, member: Value, row: Value, column: Value, sums: Pointer, count: Value) -> None:
    """Runs the epilogue on `count` columns of one row."""
    epilogue, params = task.epilogue, list(task.params)
    nest, own = epilogue.nest, task.dots[0].product.sums
    access = nest.steps[epilogue.sums[0]].attr
    # The address from which the nest's own strides lead to the stack.
    offset = member * own.stack_stride + row * own.line_stride + column
    params[access.base.slot] = sums.address() - offset * float32.itemsize
    scope = Scope(row.fn, nest, params)
    index = {nest.lane_axis: column}
    for axes, flat in ((epilogue.batch_axes, member), (epilogue.row_axes, row)):
        index |= _unflatten(axes, scope.extents(nest.kept), flat)
    line = scope.moved(index)
    line.hoist((store.value for store in nest.stores), 1 << nest.lane_axis)
    with line.vectors(nest.lane_axis, count) as (vector, _):
        vector.store(nest.stores)


def _unflatten(axes: Sequence[int], extents: Sequence[Value], flat: Value) -> dict[int, Value]:
    index = {}
    for axis in reversed(axes[1:]):
        outer = divide(flat, extents[axis])
        index[axis], flat = flat - outer * extents[axis], outer
    return {**dict.fromkeys(axes[:1], flat), **index}
