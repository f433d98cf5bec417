"""Both of LoRA's products in one CUDA kernel.

Each cluster of blocks works out the few hidden values for itself, and keeps them in shared memory. Then each
thread takes single elements of the result. It starts to load what its first needs before anything else.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from fuselet.codegen import arguments, products
from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Module, Pointer, Value, each
from fuselet.codegen.products import element
from fuselet.codegen.steps import decode
from fuselet.ir import sizes
from fuselet.ir.dtypes import float32, int32
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.loops.product import ROWS, LowRank, Product, runs_along_depth
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.threads import BLOCK, WARP
from fuselet.targets.cuda.kernels.product import blocks, instructions
from fuselet.targets.cuda.kernels.product.cluster_reduce import CLUSTER, Inbox
from fuselet.targets.cuda.kernels.product.loads import StridedRun, elements, is_aligned
from fuselet.targets.cuda.kernels.product.split_k import plan_matmul
from fuselet.targets.cuda.kernels.product.tiles import Chunks, Tile, Tiling, sum_of_warps, sum_tile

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
    one_group: bool


class _LoraWork(NamedTuple):
    down: Product
    up: Product
    blocks: Word
    """For each group of rows."""


def plan_lora(plan: Plan, pair: LowRank, features: frozenset[str]) -> None:
    shapes, (down, up) = plan.shapes, pair
    most_rank = next((rank for rank in _RANKS if shapes.at_least(rank, up.depth)), None)
    if most_rank is None or not runs_along_depth(plan, down) or shapes.less(_LONGEST, down.depth):
        for step in pair.through_memory(plan):
            plan_matmul(plan, step, features)
        return
    shape, groups = _choose_shape(plan, pair, most_rank, features), blocks.row_groups(up)
    most = _MOST_CLUSTERS if shape.one_group or shapes.less(groups, _MANY_GROUPS) else 1
    if shape.tiling.tensor_cores and most_rank < _RANKS[-1] and most > 1:
        most *= 2  # two such blocks fit on a multiprocessor
    cluster = shape.block.cluster
    count = shapes.min(sizes.ceil_div(up.columns, cluster * shape.columns) * cluster, most * CLUSTER)
    form, params = arguments.split(_LoraWork(down, up, count))
    kernel = Kernel("lora", (shape, form), functools.partial(_emit, shape, form, features))
    plan.launches.append(Launch(kernel, params, groups * count, shape.block.warps * WARP))


def _choose_shape(plan: Plan, pair: LowRank, most_rank: int, features: frozenset[str]) -> _Shape:
    shapes, (down, up) = plan.shapes, pair
    tiling, one_group = blocks.tiling_for(plan, down, features), blocks.is_one_group(shapes, up)
    size = 2 * BLOCK if tiling.tensor_cores and most_rank == _RANKS[-1] else BLOCK
    is_long = threads.has_clusters(features) and shapes.less(_LONGEST_FOR_ONE_BLOCK, down.depth)
    # Threads that would idle beside one row take more columns, unless a block would then wait too long for b.
    is_wide = blocks.is_one_row(shapes, up) and (most_rank == _RANKS[0] or not one_group)
    return _Shape(
        tiling._replace(steps=min(most_rank // tiling.vector * BLOCK // size, _MOST_STEPS), hints=""),
        blocks.Block(size // WARP, CLUSTER if is_long else 1, 1, blocks.has_short_strides(shapes, down, up)),
        most_rank,
        size if is_wide else size // ROWS,
        is_aligned(shapes, up.w.transposed(), up.depth, most_rank),
        one_group,
    )


def _emit(shape: _Shape, form: _LoraWork, features: frozenset[str]) -> Module:
    fn = shape.block.early_entry_point("lora", features)
    work, thread = blocks.parameters(fn, form), threads.thread_index(fn)
    down, up = shape.block.narrowed(work.down), shape.block.narrowed(work.up)
    group, block = blocks.split_index(threads.block_index(fn), None if shape.one_group else work.blocks)
    first_row, rows = blocks.group_rows(up, group)
    m = (thread // shape.columns).cast(int32)
    own = (block * shape.columns + thread % shape.columns).cast(int32)
    threads.wait_for_last_kernel(fn)
    choice = blocks.choose_checked(up, first_row)
    rank, columns = choice.only(up.depth.cast(int32)), (m < rows).select(up.columns.cast(int32), 0)
    inbox = Inbox(fn, ROWS * shape.most_rank, rows * rank) if shape.block.cluster > 1 else None

    def load(column: Value) -> list[Value]:
        """What `out` holds, and then the column's weights."""
        is_own = column < columns
        run = StridedRun(element(up.w, 0, column, choice.layer), None if shape.aligned_b else up.w.row_stride)
        weights = run.load(shape.most_rank, is_own.select(rank, 0))
        return [instructions.load_if(up.accumulate.ne(0) & is_own, element(up.out, row, column), 1), *weights]

    row = first_row + m
    loaded = [fn.variable(words) for words in load(own)]
    tile = Tile(first_row, rows, rank.like(0), rank, fn.constant(0), down.depth.cast(int32), choice.layer)
    hidden = _hidden_values(shape, down, tile, inbox) + m * shape.most_rank
    with each(own, columns, work.blocks.cast(int32) * shape.columns, loaded) as column:
        with fn.when(column > own):
            for variable, words in zip(loaded, load(column)):
                variable.value = words
        before, *weights = (variable.value for variable in loaded)
        values, total = hidden.load(shape.most_rank, align=16), fn.constant(0, float32)
        for at, raw in enumerate(elements(weights, up.w.dtype)):
            total = values.lane(at).fma(decode(raw, up.w.dtype), total)
        addend = decode(elements([before], up.out.dtype)[0], up.out.dtype)
        products.write(element(up.out, row, column), up.out.dtype, total * choice.scale + addend)
    fn.finish()
    return fn.module


def _hidden_values(shape: _Shape, down: Product, whole: Tile, inbox: Inbox | None) -> Pointer:
    """`x @ a.T` in shared memory, by row and then by rank, with zeros past the last rank."""
    tiling, block, fn = shape.tiling, shape.block, whole.row.fn
    thread, team = threads.thread_index(fn), block.warps * tiling.width // shape.most_rank
    column = (thread // (team * WARP) * tiling.width).cast(int32)
    depth = (column < whole.columns).select(whole.depth, 0)
    tile = whole._replace(column=column, columns=whole.columns - column, depth=depth)
    first_chunk = threads.block_index(fn) % block.cluster * team + thread // WARP % team
    sum_tile(tiling, down, tile, Chunks(first_chunk, block.cluster * team), block.warps)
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
            total.value = sum_of_warps(tiling, number * (team * tiling.places) + place, [range(team)])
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
