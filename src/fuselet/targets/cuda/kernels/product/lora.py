"""Two products in a row in one CUDA kernel, where the first has few columns, as in a low-rank adapter.

Each cluster of blocks works out the few hidden values for itself, and keeps them in shared memory. Then each
thread takes single elements of the result. It starts to load its first weights before anything else.
"""

from __future__ import annotations

import functools

from fuselet.codegen import arguments
from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Module, Pointer, Value, each
from fuselet.codegen.products import element
from fuselet.codegen.steps import decode
from fuselet.ir import sizes
from fuselet.ir.dtypes import float32, int32
from fuselet.loops.descriptions import describe
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.loops.product import ROWS, Matrix, Product, Task
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.threads import BLOCK, WARP
from fuselet.targets.cuda.kernels.product import blocks, prologue
from fuselet.targets.cuda.kernels.product.cluster_reduce import CLUSTER, Inbox
from fuselet.targets.cuda.kernels.product.epilogue import Element, column_of
from fuselet.targets.cuda.kernels.product.loads import StridedRun, elements, is_aligned
from fuselet.targets.cuda.kernels.product.operands import layer_of
from fuselet.targets.cuda.kernels.product.tiles import (
    Chunks,
    Tile,
    Tiling,
    Weights,
    share_sums,
    sum_of_warps,
    sum_tile,
)

# The ranks that kernels are made for. Past the last, working the hidden values out in every cluster costs
# more than a second launch.
_RANKS = (16, 32, 64)
_LONGEST_FOR_ONE_BLOCK, _LONGEST = 1024, 1 << 17
_MOST_STEPS = 8

# All the clusters must fit on the card at once. With many groups of rows, one for each fills it.
_MOST_CLUSTERS, _MANY_GROUPS = 8, 32


class _Shape(NamedTuple):
    tiling: Tiling
    block: blocks.Block
    most_rank: int
    columns: int
    """How many of them a block takes at once. It has that many threads for each row."""
    aligned_b: bool


class _LoraWork(NamedTuple):
    down: Product
    up: Task
    blocks: Word | None
    """For each group of rows, if there are several."""
    groups: Word | None
    """For each member of the batch, if there are several."""
    stride: Word
    """Between a thread's columns."""


def launch(plan: Plan, down: Product, task: Task, features: frozenset[str]) -> Launch | None:
    """None unless the task's only dot takes the sums of `down` as they are, and these are few."""
    shapes, (dot, *others) = plan.shapes, task.dots
    up = dot.product
    if others or not all(isinstance(side, Matrix) for side in (down.w, up.x, up.w)):
        return None
    assert isinstance(down.w, Matrix) and isinstance(up.x, Matrix) and isinstance(up.w, Matrix)
    same = [
        (up.batch, down.batch),
        (up.rows, down.rows),
        (up.depth, down.columns),
        (up.x.address, down.sums.address),
    ]
    most_rank = next((rank for rank in _RANKS if shapes.at_least(rank, up.depth)), None)
    if any(shapes.resolve(a) != shapes.resolve(b) for a, b in same) or most_rank is None:
        return None
    if not shapes.equal(down.w.depth_stride, 1) or shapes.less(_LONGEST, down.depth):
        return None
    per_member = sizes.ceil_div(up.rows, ROWS)
    groups, one_group = up.batch * per_member, up.batch == 1 and shapes.at_least(ROWS, up.rows)
    shape = _choose_shape(plan, down, up, most_rank, one_group, features)
    most = _MOST_CLUSTERS if one_group or shapes.less(groups, _MANY_GROUPS) else 1
    if shape.tiling.tensor_cores and most_rank < _RANKS[-1] and most > 1:
        most *= 2  # two such blocks fit on a multiprocessor
    cluster = shape.block.cluster
    count = shapes.min(sizes.ceil_div(task.columns, cluster * shape.columns) * cluster, most * CLUSTER)
    task = task._replace(dots=(dot._replace(product=up._replace(x=Matrix(float32, 0))),))
    work = _LoraWork(
        down._replace(sums=Matrix(float32, 0)),
        task,
        None if one_group else count,
        None if up.batch == 1 else per_member,
        count * shape.columns,
    )
    form, params = arguments.split(work)
    description = describe([down, up], (), task.epilogue.nest.steps)
    kernel = Kernel("lora", (shape, form), functools.partial(_emit, shape, form, features), description)
    return Launch(kernel, params, groups * count, shape.block.warps * WARP)


def _choose_shape(
    plan: Plan, down: Product, up: Product, most_rank: int, one_group: bool, features: frozenset[str]
) -> _Shape:
    shapes, tiling = plan.shapes, blocks.tiling_for(plan, down, features)
    assert isinstance(up.w, Matrix)
    size = 2 * BLOCK if tiling.tensor_cores and most_rank == _RANKS[-1] else BLOCK
    is_long = threads.has_clusters(features) and shapes.less(_LONGEST_FOR_ONE_BLOCK, down.depth)
    # Threads that would idle beside one row take more columns, unless a block would then wait too long for b.
    is_wide = shapes.equal(up.rows, 1) and (most_rank == _RANKS[0] or not one_group)
    steps = min(most_rank // tiling.vector * BLOCK // size, _MOST_STEPS)
    return _Shape(
        tiling._replace(steps=steps, unrolled=steps if tiling.unrolled > 1 else 1, hints="", has_tail=True),
        blocks.Block(size // WARP, CLUSTER if is_long else 1, 1, blocks.has_short_strides(shapes, down, up)),
        most_rank,
        size if is_wide else size // ROWS,
        is_aligned(plan, up.w, up.depth, most_rank),
    )


def _emit(shape: _Shape, form: _LoraWork, features: frozenset[str]) -> Module:
    fn = shape.block.early_entry_point("lora", features)
    work, thread = blocks.parameters(fn, form), threads.thread_index(fn)
    task, (dot,) = work.up, work.up.dots
    down, b = shape.block.narrowed(work.down), shape.block.narrowed(dot.product).w
    assert isinstance(b, Matrix)
    group, block = blocks.split_index(threads.block_index(fn), work.blocks)
    member, group = blocks.split_index(group, work.groups)
    first_row, rows = blocks.group_rows(down, group)
    m = (thread // shape.columns).cast(int32)
    own = (block * shape.columns + thread % shape.columns).cast(int32)
    rank, columns = down.columns.cast(int32), (m < rows).select(task.columns.cast(int32), 0)
    Element(task, member, first_row + m, own).prefetch(own < columns)
    threads.wait_for_last_kernel(fn)
    inbox = Inbox(fn, ROWS * shape.most_rank, rows * rank) if shape.block.cluster > 1 else None
    layer = layer_of(b, member)

    def load(column: Value) -> list[Value]:
        run = StridedRun(
            element(b, column_of(task, dot, column), 0, layer), None if shape.aligned_b else b.depth_stride
        )
        return run.load(shape.most_rank, (column < columns).select(rank, 0))

    loaded = [fn.variable(words) for words in load(own)]
    tile = Tile(member, first_row, rows, rank, down.depth.cast(int32))
    hidden = _hidden_values(shape, down, tile, inbox) + m * shape.most_rank
    with each(own, columns, work.stride.cast(int32), loaded) as column:
        with fn.when(column > own):
            for variable, words in zip(loaded, load(column)):
                variable.value = words
        values, total = hidden.load(shape.most_rank, align=16), fn.constant(0, float32)
        for at, raw in enumerate(elements([variable.value for variable in loaded], b.dtype)):
            total = values.lane(at).fma(decode(raw, b.dtype), total)
        Element(task, member, first_row + m, column).finish([total])
    fn.finish()
    return fn.module


def _hidden_values(shape: _Shape, down: Product, whole: Tile, inbox: Inbox | None) -> Pointer:
    """`x @ a.T` in shared memory, by row and then by rank, with zeros past the last rank."""
    tiling, block, fn = shape.tiling, shape.block, whole.row.fn
    thread, team = threads.thread_index(fn), block.warps * tiling.width // shape.most_rank
    known = prologue.reduce_rows(down.x, whole, ROWS, block.warps, "statistics")
    column = (thread // (team * WARP) * tiling.width).cast(int32)
    tile = whole._replace(
        columns=whole.columns - column, depth=(column < whole.columns).select(whole.depth, 0)
    )
    chunks = Chunks(
        threads.block_index(fn) % block.cluster * team + thread // WARP % team, block.cluster * team
    )
    sums = sum_tile(tiling, down.x, [Weights(down.w, lambda n: column + n)], tile, chunks, known)
    table = share_sums(tiling, sums, block.warps)
    if inbox is not None:
        inbox.wait_until_open()

    count = ROWS * shape.most_rank
    hidden = threads.shared_array(fn, "hidden", float32, count)
    spots = []
    for first in range(0, count, block.warps * WARP):
        slot = thread + first
        number, place = slot // tiling.places, slot % tiling.places
        m, n = tiling.position(place)
        n += (number * tiling.width).cast(int32)
        total, is_real = fn.variable(fn.constant(0, float32)), (m < whole.rows) & (n < whole.columns)
        with fn.when(is_real):
            total.value = sum_of_warps(
                tiling, table + (number * (team * tiling.places) + place), [range(team)]
            )
            if inbox is not None:
                inbox.send(slot, total.value, range(CLUSTER))
        spots.append((slot, is_real, total, hidden + (m * shape.most_rank + n)))
    # A thread sends all that it has before it waits, since the others wait for that.
    for slot, is_real, total, spot in spots:
        if inbox is not None:
            with fn.when(is_real):
                total.value = inbox.receive(slot)
        with fn.when(slot < count):
            spot.store(total.value)
    threads.barrier(fn)
    return hidden
