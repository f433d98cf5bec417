"""Split-K on the CPU: threads share the columns and the pieces of K, whose sums are added in order.

Threads share out columns and pieces of the depth. Neither the share nor the number of rows changes the
order in which a result is summed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from fuselet.codegen import arguments, products
from fuselet.codegen.builder import Function, Module, Pointer, Value, each
from fuselet.codegen.products import element
from fuselet.ir import sizes
from fuselet.ir.dtypes import int64
from fuselet.ir.reals import Number
from fuselet.loops import summation
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.loops.product import LowRank, Product, in_pieces, runs_along_depth
from fuselet.targets.cpu.emit.iteration import divide
from fuselet.targets.cpu.emit.vectors import vector_width
from fuselet.targets.cpu.kernels.entry_point import thread_and_count
from fuselet.targets.cpu.kernels.product import tiles

# The multiplications that one more thread must have to do before it pays for its start.
_WORK_PER_THREAD = 100_000


class ProductStage(NamedTuple):
    kind: Literal["along_depth", "along_columns", "pieces"]
    form: Product
    tile_rows: int = 1


def plan_matmul(plan: Plan, product: Product, features: frozenset[str]) -> None:
    _launch(plan, "matmul", [product], features)


def plan_lora(plan: Plan, pair: LowRank, features: frozenset[str]) -> None:
    _launch(plan, "lora", pair.through_memory(plan), features)


def _launch(plan: Plan, name: str, steps: Sequence[Product], features: frozenset[str]) -> None:
    stages: list[ProductStage] = []
    params: list[Number] = []
    for stage in itertools.chain.from_iterable(_stages(plan, product, features) for product in steps):
        form, numbers = arguments.split(stage.form)
        stages.append(stage._replace(form=form))
        params += numbers
    emit = functools.partial(_emit, name, stages, features)
    work = sizes.total((product.rows + 1) * product.depth * product.columns for product in steps)
    kernel = Kernel(name, (stages, sorted(features)), emit)
    plan.launches.append(Launch(kernel, params, work // _WORK_PER_THREAD + 1))


def _stages(plan: Plan, product: Product, features: frozenset[str]) -> list[ProductStage]:
    along_depth = runs_along_depth(plan, product)
    piece = summation.DOT_PIECE if along_depth else summation.SLICED_DOT_PIECE
    rows = product.rows if product.adapters is None else 1
    heights = tiles.heights(features, along_depth)
    height = next((h for h in heights[:-1] if plan.shapes.at_least(h, rows)), heights[-1])
    whole = ProductStage("along_depth" if along_depth else "along_columns", product, height)
    if plan.shapes.at_least(piece, product.depth):
        return [whole._replace(form=product._replace(piece=piece))]
    partial, total = in_pieces(plan, product, piece)
    return [whole._replace(form=partial), ProductStage("pieces", total)]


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


def _emit(name: str, stages: Sequence[ProductStage], features: frozenset[str]) -> Module:
    module = Module(features)
    fn = module.function(name)
    params = fn.pointer_parameter(int64, "noalias")
    thread, threads = thread_and_count(fn, params)
    slots = itertools.count(1)
    for number, stage in enumerate(stages):
        if number:
            with fn.when(threads > 1):
                fn.call_void("GOMP_barrier", [])
        # In functions of their own, the stages use the same stack by turns.
        part = module.function(f"stage{number}", prefix="internal", attributes="noinline")
        product = _load_product(stage.form, part.pointer_parameter(int64), slots)
        team = _Threads(part.parameter(int64), part.parameter(int64))
        if stage.kind == "pieces":
            _add_pieces(product, team)
        else:
            _multiply(part, stage, product, team)
        part.finish()
        fn.call_void(part.name, [params, thread, threads])
    fn.finish()
    return module


def _load_product(form: Product, params: Pointer, slots: Iterator[int]) -> Product:
    return arguments.replace(form, lambda _: (params + next(slots)).load(invariant=True))


def _multiply(fn: Function, stage: ProductStage, product: Product, team: _Threads) -> None:
    height = product.group_height
    schedule = tiles.AlongDepth if stage.kind == "along_depth" else tiles.AlongColumns
    tiler = schedule(fn, product.w, stage.tile_rows)
    tasks = divide(product.rows + (height - 1), height) * product.pieces
    with team.share(tasks, product.columns, tiler.grain, tiler.span) as (task, column, columns):
        group = divide(task, product.pieces)
        piece, first_row = task - group * product.pieces, group * height
        start, rows = piece * product.piece, (product.rows - first_row).min(height)
        choice = products.choose(product, first_row)
        depth = choice.only((product.depth - start).min(product.piece))
        with fn.loop(0, rows) as row:

            def stage_x(k: Value, lanes: int) -> None:
                value = products.read(element(product.x, first_row + row, start + k), product.x.dtype, lanes)
                (tiler.x_row(row) + k).store(value)

            _vector_loop(depth, product.x.column_stride.eq(1), stage_x)
        end = element(product.w, product.depth - 1, product.columns - 1, choice.layer) + 1
        tiler.multiply(element(product.w, start, column, choice.layer), end, rows, depth, columns)
        with fn.loop(0, rows) as row:

            def finish(n: Value, lanes: int) -> None:
                sums = (tiler.sums_row(row) + n).load(lanes)
                products.finish(product, first_row + row, column + n, sums, choice.scale, piece)

            _vector_loop(columns, _is_dense(product), finish)


def _add_pieces(product: Product, team: _Threads) -> None:
    with team.share(product.rows, product.columns, 32, 1 << 20) as (row, column, columns):
        scale = products.choose(product, row).scale

        def finish(n: Value, lanes: int) -> None:
            sums = products.sum_of_pieces(product, row, column + n, lanes)
            products.finish(product, row, column + n, sums, scale)

        _vector_loop(columns, _is_dense(product), finish)


def _is_dense(product: Product) -> Value:
    bias_step: Value = product.bias.address.eq(0).select(1, product.bias.column_stride)
    out_step: Value = product.out.column_stride
    return bias_step.eq(1) & out_step.eq(1)


def _vector_loop(count: Value, dense: Value, body: Callable[[Value, int], None]) -> None:
    """Calls `body(index, lanes)` on whole vectors if memory is `dense`, and on the rest one by one."""
    width = vector_width(count.fn.module.features)
    in_vectors = dense.select(count & -width, 0)
    with each(0, in_vectors, width) as index:
        body(index, width)
    with each(in_vectors, count) as index:
        body(index, 1)
