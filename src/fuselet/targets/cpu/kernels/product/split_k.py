"""Split-K on the CPU: threads share the columns and the pieces of K, whose sums are added in order.

Neither a thread's share nor the number of rows changes the order in which a result is summed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from fuselet.codegen import arguments, products
from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Function, Pointer, Value, each
from fuselet.codegen.products import element
from fuselet.ir import sizes
from fuselet.ir.dtypes import float32
from fuselet.ir.graph import Buffer
from fuselet.ir.reals import Number
from fuselet.ir.shapes import Shapes
from fuselet.loops import summation
from fuselet.loops.plan import Plan
from fuselet.loops.product import ROWS, Matrix, Packed, Product, Task
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit.iteration import divide
from fuselet.targets.cpu.emit.vectors import vector_width
from fuselet.targets.cpu.kernels.product import epilogue, packed, tiles


class _Work(NamedTuple):
    """`partials` is a stack with a matrix for each piece of K, whose lines are the whole batch's rows."""

    product: Product
    pieces: Word
    partials: Matrix
    task: Task | None = None
    """The epilogue, if the sums go straight to it."""


class ProductBody(NamedTuple):
    kind: Literal["along_depth", "along_columns", "pieces"]
    form: _Work
    tile_rows: int = 1

    def emit(self, fn: Function, params: Pointer, thread: Value, threads: Value) -> None:
        slots = itertools.count()
        work = arguments.replace(self.form, lambda _: (params + next(slots)).load(invariant=True))
        if self.kind == "pieces":
            _add_pieces(work, _Threads(thread, threads))
        else:
            _multiply(fn, self, work, _Threads(thread, threads))


def _layout(shapes: Shapes, product: Product) -> tuple[bool, int]:
    """Whether each column's weights lie along K, and the length of a piece."""
    along_depth = not isinstance(product.w, Matrix) or shapes.equal(product.w.depth_stride, 1)
    return along_depth, summation.DOT_PIECE if along_depth else summation.SLICED_DOT_PIECE


def can_finish(shapes: Shapes, task: Task) -> bool:
    product = task.dots[0].product
    return epilogue.is_in_order(task) and shapes.at_least(_layout(shapes, product)[1], product.depth)


def bodies(
    plan: Plan, product: Product, task: Task | None, features: frozenset[str]
) -> list[tuple[ProductBody, list[Number]]]:
    """The product, and then the addition of its pieces if it has several."""
    shapes = plan.shapes
    along_depth, piece = _layout(shapes, product)
    is_packed = isinstance(product.w, Packed)
    heights = packed.heights(features) if is_packed else tiles.heights(features, along_depth)
    height = next((h for h in heights[:-1] if shapes.at_least(h, product.rows)), heights[-1])
    work, is_whole = _Work(product, 1, product.sums, task), shapes.at_least(piece, product.depth)
    if not is_whole:
        pieces, count = sizes.ceil_div(product.depth, piece), product.batch * product.rows * product.columns
        address = plan.allocations[Buffer(float32, (pieces * count,), (1,))] = shapes.symbol("partials", 0)
        work = _Work(product, pieces, Matrix(float32, address.size, product.columns, 1, count))
    form, params = arguments.split(work)
    first = ProductBody("along_depth" if along_depth else "along_columns", form, height), params
    return [first] if is_whole else [first, (ProductBody("pieces", form), params)]


class _Threads(NamedTuple):
    thread: Value
    threads: Value

    @contextmanager
    def share(
        self, tasks: Value, columns: Value, grain: int, span: int
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over this thread's share of each task's columns: gives a task, a first column and a count."""
        fn = tasks.fn
        grains = divide(columns + (grain - 1), grain)
        start, stop = (divide(tasks * grains * (self.thread + side), self.threads) for side in range(2))
        position = fn.variable(start)
        with fn.when(start < stop), fn.repeat(lambda: position.value < stop, position):
            task = divide(position.value, grains)
            first = position.value - task * grains
            count = (grains - first).min(stop - position.value).min(span // grain)
            yield task, first * grain, (count * grain).min(columns - first * grain)
            position.value += count


def _multiply(fn: Function, body: ProductBody, work: _Work, team: _Threads) -> None:
    product, pieces, partials, *_ = work
    x, w = product.x, product.w
    assert isinstance(x, Matrix)
    schedule = tiles.AlongDepth if body.kind == "along_depth" else tiles.AlongColumns
    tiler = (
        packed.PackedTiles(fn, w, body.tile_rows)
        if isinstance(w, Packed)
        else schedule(fn, w, body.tile_rows)
    )
    groups = divide(product.rows + (ROWS - 1), ROWS)
    tasks = product.batch * groups * pieces
    with team.share(tasks, product.columns, tiler.grain, tiler.span) as (task, column, columns):
        group = divide(task, pieces)
        piece, member = task - group * pieces, divide(group, groups)
        first_row, start = (group - member * groups) * ROWS, piece * tiler.piece
        rows, depth = (product.rows - first_row).min(ROWS), (product.depth - start).min(tiler.piece)
        layer = products.OperandEvaluator.layer_of(x, member)
        tiler.pad_x(rows, depth)
        with fn.loop(0, rows) as row:

            def stage_x(k: Value, lanes: int) -> None:
                value = products.read(element(x, first_row + row, start + k, layer), x.dtype, lanes)
                tiler.stage_x(row, k, value)

            _vector_loop(depth, x.depth_stride.eq(1), stage_x)
        if isinstance(tiler, packed.PackedTiles):
            tiler.multiply(column, start, rows, depth, columns)
        elif isinstance(w, Matrix):
            layer = products.OperandEvaluator.layer_of(w, member)
            end = element(w, product.columns - 1, product.depth - 1, layer) + 1
            tiler.multiply(element(w, column, start, layer), end, rows, depth, columns)
        else:
            assert isinstance(tiler, tiles.AlongDepth)
            tiler.multiply_computed((member, column, start), rows, depth, columns)
        with fn.loop(0, rows) as row:
            own = tiler.sums_row(row)
            if work.task:
                epilogue.finish(work.task, member, first_row + row, column, own, columns)
            else:
                sums = element(partials, member * product.rows + first_row + row, column, piece)
                _vector_loop(columns, None, lambda n, lanes: (sums + n).store((own + n).load(lanes)))


def _add_pieces(work: _Work, team: _Threads) -> None:
    product, pieces, partials, *_ = work
    fn = pieces.fn
    with team.share(product.batch * product.rows, product.columns, 32, 1 << 20) as (row, column, columns):

        def add(n: Value, lanes: int) -> None:
            total = fn.variable(fn.constant(0, float32, lanes))
            with fn.loop(0, pieces, carry=[total]) as piece:
                total.value += element(partials, row, column + n, piece).load(lanes)
            element(product.sums, row, column + n).store(total.value)

        _vector_loop(columns, None, add)


def _vector_loop(count: Value, dense: Value | None, body: Callable[[Value, int], None]) -> None:
    """Calls `body(index, lanes)` on whole vectors, unless `dense` is false, and on the rest one by one."""
    width = vector_width(count.fn.module.features)
    in_vectors = count & -width if dense is None else dense.select(count & -width, 0)
    with each(0, in_vectors, width) as index:
        body(index, width)
    with each(in_vectors, count) as index:
        body(index, 1)
