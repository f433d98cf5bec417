"""Joins the maps that read a stage's sums to its products, so that the sums never go to memory.

The kernel runs over the map's own axes, and each load of a sum becomes a dot product. So a map that reads two
products, or two columns of one as a rotary embedding does, has both at hand.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.ir import ops, reals, sizes
from fuselet.ir.dtypes import float32
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.nest import Access, Nest, Param, Part, Step, Store
from fuselet.loops.product import Dot, Epilogue, Levels, Product, Stage, Task
from fuselet.loops.scatter import ScatterPart

_MOST_DOTS = 8


def join(stage: Stage, shapes: Shapes) -> tuple[Levels, list[Task], Levels]:
    """The nests to run before the products, the products' tasks, and the nests that are left."""
    addresses = frozenset().union(*(sizes.symbols(product.sums.address) for product in stage.products))

    def reads_sums(part: Part | ScatterPart) -> bool:
        if isinstance(part, ScatterPart):
            return reads_sums(part.keys) or reads_sums(part.values)
        return any(not addresses.isdisjoint(reals.symbols(param)) for param in part.params)

    reading = [number for number, level in enumerate(stage.after) if any(map(reads_sums, level))]
    if len(reading) == 1:
        (number,) = reading
        found = [_task(part, stage.products, shapes) for part in stage.after[number] if reads_sums(part)]
        tasks = [task for task in found if task]
        pitches = {dot.product.sums.line_stride for task in tasks for dot in task.dots}
        taken = [product for product in stage.products if product.sums.line_stride in pitches]
        kept = [product for product, is_kept in zip(stage.products, stage.kept) if is_kept]
        work = sizes.total(task.columns * len(task.dots) for task in tasks)
        repeats = shapes.less(sizes.total(product.columns for product in taken), work)
        if len(tasks) == len(found) and not repeats and not any(product in taken for product in kept):
            others = [part for part in stage.after[number] if not reads_sums(part)]
            left = [level for level in (others, *stage.after[number + 1 :]) if level]
            return stage.before + stage.after[:number], tasks + list(map(_storing_sums, kept)), left
    return stage.before, list(map(_storing_sums, stage.products)), stage.after


def _storing_sums(product: Product) -> Task:
    sums, extents = product.sums, tuple(map(Param, range(3)))
    source, target = (Access(float32, Param(slot), (Param(3), Param(4), 1)) for slot in (5, 6))
    steps = (Step(ops.LOAD, float32, (), source, 0b111, 0),)
    nest = Nest("map", extents, (), steps, (Store(target, 0),), (), None, 7)
    params = (
        product.batch,
        product.rows,
        product.columns,
        sums.stack_stride,
        sums.line_stride,
        0,
        sums.address,
    )
    return Task(Epilogue(nest, (0,), (1,), (2,), (0,)), params, (_dot(product, 0, (1,)),), product.columns)


def _dot(product: Product, first: Size, strides: tuple[Size, ...]) -> Dot:
    """The sums get no memory if no launch is given their address."""
    return Dot(product._replace(sums=product.sums._replace(address=0)), first, strides)


def _task(part: Part | ScatterPart, products: Sequence[Product], shapes: Shapes) -> Task | None:
    """None unless the nest takes whole batches and rows of the sums, in the same order in all its loads."""
    if isinstance(part, ScatterPart):
        return None
    nest, extents = part.nest, [*map(part.size, part.nest.kept)]
    dots: dict[int, Dot] = {}
    roles = set()
    for number, step in enumerate(nest.steps):
        base = part.size(step.attr.base) if isinstance(step.attr, Access) else 0
        product = next((p for p in products if sizes.symbols(p.sums.address) <= sizes.symbols(base)), None)
        if product is None:
            continue
        pitches = product.sums.stack_stride, product.sums.line_stride
        first, rest = sizes.divide_out(base - product.sums.address, float32.itemsize)
        strides = [*map(part.size, step.attr.strides)]
        batch, rows = (_axes(strides, pitch, extents, n, shapes) for pitch, n in zip(pitches, product[:2]))
        if nest.kind != "map" or step.op is not ops.LOAD or rest != 0 or batch is None or rows is None:
            return None
        columns = tuple(axis for axis in range(len(extents)) if axis not in batch + rows)
        along = tuple(strides[axis] for axis in columns)
        if any(sizes.symbols(pitch) <= sizes.symbols(size) for pitch in pitches for size in (first, *along)):
            return None
        roles.add((batch, rows, columns))
        dots[number] = _dot(product, first, along)
    if len(roles) != 1 or len(dots) > _MOST_DOTS:
        return None
    ((batch, rows, columns),) = roles
    unused = frozenset().union(*(sizes.symbols(product.sums.address) for product in products))
    params = tuple(p if unused.isdisjoint(reals.symbols(p)) else 0 for p in part.params)
    count = sizes.product(extents[axis] for axis in columns)
    return Task(Epilogue(nest, batch, rows, columns, tuple(dots)), params, tuple(dots.values()), count)


def _axes(
    strides: Sequence[Size], pitch: Size, extents: Sequence[Size], count: Size, shapes: Shapes
) -> tuple[int, ...] | None:
    """The axes, outermost first, that together step once through `count` lines which are `pitch` apart."""
    steps = {axis: sizes.divide_out(stride, pitch) for axis, stride in enumerate(strides)}
    axes = sorted((axis for axis in steps if steps[axis][0] != 0), key=lambda a: shapes.hint(steps[a][0]))
    covered: Size = 1
    for axis in axes:
        if steps[axis][1] != 0 or not shapes.equal(steps[axis][0], covered):
            return None
        covered = covered * extents[axis]
    return tuple(reversed(axes)) if shapes.equal(covered, count) else None
