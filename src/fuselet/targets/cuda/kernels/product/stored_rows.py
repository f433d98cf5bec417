"""Computes x in a kernel of its own, where every block of a product would spend too long on it.

It runs the product's own code for x, so a row has the same bits either way.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fuselet.codegen import arguments
from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Module, each
from fuselet.codegen.products import element
from fuselet.ir import sizes
from fuselet.ir.dtypes import int32, uint32
from fuselet.ir.graph import Buffer
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.loops.product import ROWS, Computed, Dot, Matrix, Packed, Product, Task
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES
from fuselet.targets.cuda.emit.threads import BLOCK
from fuselet.targets.cuda.kernels.product import blocks, prefetching, prologue
from fuselet.targets.cuda.kernels.product.operands import WarpOperandEvaluator
from fuselet.targets.cuda.kernels.product.tiles import Tile

# Up to so many columns, each multiprocessor takes about one tile, and so reduces the rows about once.
_FEW_COLUMNS = 2048


def add_launches(plan: Plan, tasks: Sequence[Task], features: frozenset[str]) -> list[Task]:
    """Gives the tasks as they read what was stored. Packed weights take their x only from memory."""
    shapes, columns = plan.shapes, sizes.total(task.columns * len(task.dots) for task in tasks)
    stored: dict[object, Matrix] = {}

    def reading(dot: Dot) -> Dot:
        product, x = dot.product, dot.product.x
        if isinstance(x, Matrix):
            return dot
        is_slow = (
            x.expression.reductions and shapes.less(ROWS, product.rows) and shapes.less(_FEW_COLUMNS, columns)
        )
        if not (is_slow or isinstance(product.w, Packed)):
            return dot
        if (key := (product.batch, product.rows, product.depth, x)) not in stored:
            stored[key] = _store(plan, product, features)
        return dot._replace(product=product._replace(x=stored[key]))

    return [task._replace(dots=tuple(map(reading, task.dots))) for task in tasks]


def _store(plan: Plan, product: Product, features: frozenset[str]) -> Matrix:
    batch, rows, depth, _, x, *_ = product
    assert isinstance(x, Computed)
    address = plan.placed(Buffer(x.dtype, (batch * rows * depth,), (1,))).address
    matrix = Matrix(x.dtype, address, depth, 1, rows * depth)
    form, params = arguments.split((x, matrix, rows, depth))
    kernel = Kernel("matmul_rows", form, functools.partial(_emit, form, features))
    plan.launches.append(Launch(kernel, params, batch * rows, BLOCK))
    return matrix


def _emit(form: tuple[Computed, Matrix, Word, Word], features: frozenset[str]) -> Module:
    """A block takes a row. Each of its warps reduces all of it, which takes no barrier."""
    fn = threads.early_entry_point("matmul_rows", features, BLOCK, minctasm=2)
    x, matrix, rows, depth = blocks.parameters(fn, form)
    (member, row), one = blocks.split_index(threads.block_index(fn), rows), fn.constant(1, int32)
    tile = Tile(member, row.cast(int32), one, one, depth.cast(int32))
    prefetching.shared_by_rows(x, tile)
    threads.wait_for_last_kernel(fn)
    evaluator = WarpOperandEvaluator(fn, x)
    values = evaluator.line(member, row, prologue.reduce_row(x, tile, tile.row))
    with each(threads.thread_index(fn), depth.cast(uint32) // evaluator.lanes, BLOCK) as run:
        found = evaluator.raw_run(values, run)
        place = element(matrix, row, 0, member) + run * evaluator.lanes
        place.store(found, align=min(found.lanes * found.dtype.itemsize, VECTOR_BYTES))
    fn.finish()
    return fn.module
