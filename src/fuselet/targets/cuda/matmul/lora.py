"""Both of LoRA's products in one CUDA kernel.

Each cluster of blocks works out the few hidden values for itself, a piece of the depth in each block, and
keeps them in shared memory. Then each thread takes single elements of the result. What it needs for its
first is on the way from memory before the hidden values are begun.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from fuselet.codegen import arguments, products
from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Function, Module
from fuselet.codegen.products import each, element
from fuselet.codegen.terms import decode
from fuselet.codegen.values import Pointer, Value
from fuselet.ir import sizes
from fuselet.ir.dtypes import float32, int32, int64, uint32
from fuselet.schedule.plan import Kernel, Launch, Plan
from fuselet.schedule.product import LowRank, Product, runs_along_depth
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.matmul import inline, product
from fuselet.targets.cuda.matmul.tiles import Tile, Tiling, cluster_sum, load_run, sum_tile, tile_sum
from fuselet.targets.cuda.threads import WARP

# Past this rank, working the hidden values out in every cluster costs more than a second launch.
_MOST_RANK = 64
_CLUSTER = 8
_LONGEST_FOR_ONE_BLOCK = 1024
_RANKS_PER_STEP = 16
_MOST_BLOCKS = 128
SHAPE = [8, 2, 1, 2]


class _Work(NamedTuple):
    down: Product
    up: Product
    aligned_b: bool
    row_bits: Word
    """A block has `1 << row_bits` threads for each row."""
    blocks: Word
    """For each group of rows."""
    one_group: bool


def plan_lora(plan: Plan, pair: LowRank, features: frozenset[str]) -> None:
    shapes, (down, up) = plan.shapes, pair
    if not (runs_along_depth(plan, down) and shapes.at_least(_MOST_RANK, up.depth)):
        for step in pair.through_memory(plan):
            product.plan_matmul(plan, step, features)
        return
    tiling = product.tiling_for(plan, down, features)._replace(hints="", most_warps=SHAPE[0], turn=SHAPE[1], turns_in_flight=SHAPE[2], resident=SHAPE[3])
    if _CLUSTER > 1 and inline.has_clusters(features) and shapes.less(_LONGEST_FOR_ONE_BLOCK, down.depth):
        tiling, down = product.in_cluster(tiling, down, _CLUSTER)
    else:
        down = down._replace(piece=down.depth)
    size = tiling.most_warps * WARP
    alone = up.adapters is not None or shapes.equal(up.rows, 1)
    row_bits = size.bit_length() - (1 if alone else 4)
    clusters = shapes.min(sizes.ceil_div(up.columns, tiling.cluster << row_bits), _MOST_BLOCKS // tiling.cluster)
    aligned_b = product.is_aligned(shapes, product.transposed(up.w), up.depth, _RANKS_PER_STEP)
    groups, blocks = product.row_groups(up), clusters * tiling.cluster
    form, params = arguments.split(_Work(down, up, aligned_b, row_bits, blocks, product.is_one_group(shapes, up)))
    kernel = Kernel("lora", (tiling, form), functools.partial(_emit, tiling, form, features))
    plan.launches.append(Launch(kernel, params, groups * blocks, size))


def _emit(tiling: Tiling, form: _Work, features: frozenset[str]) -> Module:
    fn = product.entry_point("lora", tiling, features)
    work = product.parameters(fn, form)
    up, bits, thread = work.up, work.row_bits.cast(uint32), threads.thread_index(fn)
    group, block = product.split_index(threads.block_index(fn), None if work.one_group else work.blocks)
    first_row, rows = product.group_rows(up, group)
    m, first_column = (thread >> bits).cast(int32), ((block << bits) + (thread & ~(bits.like(-1) << bits)))
    row, first_column = first_row + m.cast(int64), first_column.cast(int64)
    choice = products.choose(up, first_row)
    rank, columns = choice.only(up.depth.cast(int32)), (m < rows).select(up.columns, 0)
    with fn.when((first_column < columns) & (rank > 0)):
        for end in (0, rank - 1):
            inline.prefetch(element(up.w, end, first_column, choice.layer))
        with fn.when(up.accumulate.ne(0)):
            inline.prefetch(element(up.out, row, first_column))

    hidden = _hidden_values(fn, tiling, work.down, first_row, rows, rank, choice.layer) + m * _MOST_RANK
    with each(first_column, columns, work.blocks << work.row_bits) as column:
        before = inline.load_if(up.accumulate.ne(0), element(up.out, row, column), 1)
        total = fn.variable(fn.constant(0, float32))
        with each(0, rank, _RANKS_PER_STEP, [total]) as first:
            pointer = element(up.w, first, column, choice.layer)
            weights = load_run(pointer, up.w.row_stride, _RANKS_PER_STEP, rank - first, work.aligned_b)
            values = (hidden + first).load(_RANKS_PER_STEP, align=16)
            for at, raw in enumerate(weights):
                total.value = values.lane(at).fma(decode(raw, up.w.dtype), total.value)
        result = total.value * choice.scale + decode(before, up.out.dtype)
        products.write(element(up.out, row, column), up.out.dtype, result)
    if tiling.cluster > 1:
        inline.outlive_cluster(fn)
    fn.finish()
    return fn.module


def _hidden_values(
    fn: Function, tiling: Tiling, down: Product, row: Value, rows: Value, rank: Value, layer: Value
) -> Pointer:
    """`x @ a.T` in shared memory, by row and then by rank, with zeros to the end of the last step."""
    thread, room = threads.thread_index(fn), tiling.rows * _MOST_RANK
    start, depth = product.piece_span(down, threads.block_index(fn) % tiling.cluster)
    own = threads.shared_array(fn, "block_sums", float32, room)
    m, n = (thread // tiling.width).cast(int32), (thread % tiling.width).cast(int32)
    with each(0, rank, tiling.width) as first:
        sum_tile(tiling, down, Tile(row, rows, first.cast(int64), rank - first, start, depth, layer))
        with fn.when(m < rows):
            (own + (m * _MOST_RANK + first + n)).store((first + n < rank).select(tile_sum(tiling, thread), 0.0))
        threads.barrier(fn)
    if tiling.cluster == 1:
        return own
    hidden = threads.shared_array(fn, "hidden", float32, room)
    inline.cluster_barrier(fn)
    with fn.when(m < rows), each(0, rank, tiling.width) as first:
        place = m * _MOST_RANK + first + n
        (hidden + place).store(cluster_sum(tiling, own + place))
    threads.barrier(fn)
    inline.leave_cluster(fn)
    return hidden
