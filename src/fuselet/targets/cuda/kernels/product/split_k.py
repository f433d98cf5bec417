"""Split-K on CUDA: K is divided among 8 splits, whose partial sums are added in a fixed order.

A block takes a tile of one task's columns. K is cut into chunks, which go to the splits round-robin; each
split adds up its even chunks and its odd chunks, and then the two. A split is one warp if tiles are many, two
warps if they are fewer, and a block of a cluster, with a warp for each chunk, if they are very few. All three
give the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fuselet.codegen import arguments
from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Module, Value
from fuselet.codegen.products import Values
from fuselet.ir import sizes
from fuselet.ir.dtypes import float32, int32, uint32
from fuselet.ir.packing import Encoding
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.descriptions import describe
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.loops.product import ROWS, Computed, Matrix, Packed, Task
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.threads import WARP
from fuselet.targets.cuda.kernels.product import blocks, prefetching, prologue, stored_rows
from fuselet.targets.cuda.kernels.product.cluster_reduce import CLUSTER, Inbox
from fuselet.targets.cuda.kernels.product.epilogue import Element, column_of
from fuselet.targets.cuda.kernels.product.tiles import (
    Chunks,
    Tile,
    Tiling,
    Weights,
    share_sums,
    sum_of_warps,
    sum_tile,
)

_SPLITS = CLUSTER
_CLUSTER_WARPS = (4, 8, 16, 32)

# A large card has about 132 multiprocessors, with room for 256 warps of clustered blocks, 8 times over.
_FEW_TILES, _MOST_CLUSTER_WARPS = 132, 256

# For more than 8 rows on tensor cores: a tile's height, its quads' columns, and the steps that it holds.
_TALL_TILES = {16: (16, 2, 4), 32: (32, 4, 1)}

# Weights that take no more steps than this are computed within 64 registers.
_FEW_STEPS = 64

# A block has 48 KB of shared memory.
_MOST_SHARED_SUMS = 12 * 1024

# Every driver takes 4 KB of parameters.
_MOST_PARAMS = 512


class _Pass(NamedTuple):
    """Dots that go through K together, since they have the same x. `source` is the first dot with that x."""

    dots: tuple[int, ...]
    tiling: Tiling
    source: int


class _BlockWork(NamedTuple):
    """A task, and the counts that number its blocks. One that is sure to be 1 is None."""

    task: Task
    groups: Word | None
    tiles: Word | None
    """For each member of the batch."""
    blocks: Word


def add_launches(plan: Plan, tasks: Sequence[Task], features: frozenset[str]) -> None:
    batch: list[Task] = []
    for task in stored_rows.add_launches(plan, tasks, features):
        if batch and len(arguments.split((*batch, task))[1]) + 3 * (len(batch) + 1) > _MOST_PARAMS:
            plan.launches.append(_launch(plan, batch, features))
            batch = []
        batch.append(task)
    if batch:
        plan.launches.append(_launch(plan, batch, features))


def _launch(plan: Plan, tasks: Sequence[Task], features: frozenset[str]) -> Launch:
    shapes, passes, works = plan.shapes, [_passes(plan, task, features) for task in tasks], []
    for task, ((_, tiling, _), *_) in zip(tasks, passes):
        product, tiles = task.dots[0].product, sizes.ceil_div(task.columns, tiling.width)
        groups = (
            None
            if shapes.at_least(tiling.height, product.rows)
            else sizes.ceil_div(product.rows, tiling.height)
        )
        count = product.batch * tiles * (1 if groups is None else groups)
        works.append(_BlockWork(task, groups, None if product.batch == 1 else tiles, count))
    count = sizes.total(work.blocks for work in works)
    block = _block(shapes, tasks, passes, count, features)
    form, params = arguments.split(tuple(works))
    products = list(dict.fromkeys(dot.product for task in tasks for dot in task.dots))
    description = describe(products, (), [step for task in tasks for step in task.epilogue.nest.steps])
    emit = functools.partial(_emit, passes, block, form, features)
    kernel = Kernel("matmul", (passes, block, form), emit, description)
    return Launch(kernel, params, count * block.cluster, block.warps * WARP)


def _passes(plan: Plan, task: Task, features: frozenset[str]) -> list[_Pass]:
    """All have tiles of one shape. Where dots come in pairs, a quad takes half as many columns of each.

    Packed weights keep all their columns, since fewer would make short loads.
    """
    shapes, products = plan.shapes, [dot.product for dot in task.dots]
    tilings = [blocks.tiling_for(plan, product, features) for product in products]
    lines, height, unrolled = max(tiling.quad_columns for tiling in tilings), ROWS, 4
    if all(tiling.tensor_cores for tiling in tilings) and shapes.less(ROWS, products[0].rows):
        is_lower = any(isinstance(p.w, Packed) for p in products) or shapes.at_least(16, products[0].rows)
        height, wide, unrolled = _TALL_TILES[16 if is_lower else 32]
        lines = max(lines, wide)
    alike: dict[tuple[Tiling, Encoding | None, object], list[int]] = {}
    for number, (product, tiling) in enumerate(zip(products, tilings)):
        encoding = product.w.encoding if isinstance(product.w, Packed) else None
        if not tiling.along_depth and not _has_whole_vectors(task, number, lines, shapes):
            tiling = tiling._replace(aligned_w=False, unrolled=tiling.unrolled if encoding else 1)
        tiling = tiling._replace(
            height=height, unrolled=tiling.unrolled if encoding else min(tiling.unrolled, unrolled)
        )
        alike.setdefault((tiling, encoding, (product.x, product.depth, product.w.dtype)), []).append(number)
    can_halve = all(
        t.along_depth and (len(dots) % 2 == 0 or not t.tensor_cores) for (t, *_), dots in alike.items()
    )
    halves = can_halve and any(len(dots) > 1 for dots in alike.values())
    sources, passes = [(product.x, product.depth) for product in products], []
    for (tiling, encoding, _), dots in alike.items():
        has_room = encoding and tiling.tensor_cores and height == ROWS and _is_light(encoding)
        together, tiling = (
            2 if halves or has_room else 1,
            tiling._replace(quad_columns=lines // 2 if halves else lines),
        )
        for at in range(0, len(dots), together):
            passes.append(_Pass((*dots[at : at + together],), tiling, sources.index(sources[dots[0]])))
    return passes


def _is_light(encoding: Encoding) -> bool:
    """Whether the registers hold a chunk of two such weights."""
    return encoding.bits == 4 and not encoding.super_group


def _has_whole_vectors(task: Task, number: int, lanes: int, shapes: Shapes) -> bool:
    """Whether each quad's columns of the epilogue are neighbours in the weights, from an aligned start."""
    axes, (_, first, strides) = task.epilogue.column_axes, task.dots[number]
    if not axes or not shapes.equal(strides[-1], 1):
        return False
    length = task.params[task.epilogue.nest.kept[axes[-1]].slot]
    is_padded = len(axes) == 1 and isinstance(task.dots[number].product.w, Packed)
    return all(shapes.divisible(size, lanes) for size in (first, 0 if is_padded else length, *strides[:-1]))


def _block(
    shapes: Shapes,
    tasks: Sequence[Task],
    passes: Sequence[Sequence[_Pass]],
    tiles: Size,
    features: frozenset[str],
) -> blocks.Block:
    products = [dot.product for task in tasks for dot in task.dots]
    block = blocks.Block(_SPLITS, 1, 1, blocks.has_short_strides(shapes, *products))
    every = [
        (task.dots[each.dots[0]].product, each.tiling) for task, own in zip(tasks, passes) for each in own
    ]
    chunks = functools.reduce(shapes.max, (sizes.ceil_div(p.depth, _SPLITS * t.chunk) for p, t in every))
    tilings = [tiling for _, tiling in every]
    if threads.has_clusters(features) and len(products) == len(tasks) and shapes.less(2, chunks):
        # With 32 warps, a thread has 64 registers.
        for warps in _CLUSTER_WARPS[: None if all(t.one_row for t in tilings) else -1]:
            fits = all(
                t.places <= warps * WARP and (warps + CLUSTER) * t.places < _MOST_SHARED_SUMS for t in tilings
            )
            if (
                fits
                and shapes.at_least(_MOST_CLUSTER_WARPS, warps * tiles)
                and shapes.at_least(warps, chunks)
            ):
                return block._replace(warps=warps, cluster=CLUSTER)
    # Tiles along the columns are few and long. Blocks that start early would crowd some multiprocessors.
    if any(isinstance(p.w, Matrix) and not t.along_depth for p, t in every):
        block = block._replace(releases=shapes.less(tiles, _FEW_TILES // 2))
    # With 32 sums, or with 8 rows of widened halves, a thread takes over 128 registers.
    if any(t.height > 2 * ROWS for t in tilings) or any(
        not (t.tensor_cores or t.one_row or (t.along_depth and t.vector <= 8))
        and (p.w.dtype.is_half or t.vector > 8)
        for p, t in every
    ):
        return block
    if shapes.less(1, chunks) and shapes.at_least(_FEW_TILES, tiles):
        return block._replace(warps=2 * _SPLITS)
    (product, tiling), *others = every
    if others or tiling.height > ROWS or isinstance(product.x, Computed) or not tiling.tensor_cores:
        return block._replace(resident=2)
    if isinstance(product.w, Packed):
        return block._replace(resident=2)
    if isinstance(product.w, Computed):  # More warps hide the time that unpacking takes.
        is_light = tiling.vector <= 32 and len(product.w.expression.steps) <= _FEW_STEPS
        return block._replace(resident=(4 if tiling.vector <= 16 else 3) if is_light else 2)
    # Tiles along the columns are fewer and longer, so it matters more that all of them run at once.
    return block._replace(resident=2 if tiling.along_depth else 3)


def _emit(
    passes: Sequence[Sequence[_Pass]],
    block: blocks.Block,
    form: tuple[_BlockWork, ...],
    features: frozenset[str],
) -> Module:
    fn = block.early_entry_point("matmul", features)
    works, number = blocks.parameters(fn, form), threads.block_index(fn) // block.cluster
    if len(works) == 1:
        _emit_task(works[0], passes[0], block, number)
    for work, own in zip(works, passes) if len(works) > 1 else ():
        with fn.when(number < work.blocks.cast(uint32)):
            _emit_task(work, own, block, number)
        number -= work.blocks.cast(uint32)  # For a block that has had its task, it wraps around.
    fn.finish()
    return fn.module


def _emit_task(work: _BlockWork, passes: Sequence[_Pass], block: blocks.Block, number: Value) -> None:
    fn, task, shape = number.fn, work.task, passes[0].tiling
    thread, rank = threads.thread_index(fn), threads.block_index(fn) % block.cluster
    products = [block.narrowed(dot.product) for dot in task.dots]
    # Groups of rows that read the same weights run at the same time.
    number, group = (
        (number, number.like(0)) if work.groups is None else blocks.split_index(number, work.groups)
    )
    member, column = blocks.split_index(number, work.tiles)
    (row, rows), column = (
        blocks.group_rows(products[0], group, shape.height),
        column.cast(int32) * shape.width,
    )
    columns = task.columns.cast(int32) - column
    tiles = [Tile(member, row, rows, columns, product.depth.cast(int32)) for product in products]
    weights = [
        Weights(product.w, functools.partial(lambda dot, n: column_of(task, dot, column + n), dot))
        for product, dot in zip(products, task.dots)
    ]
    places = [thread + first for first in range(0, shape.places, block.warps * WARP)]
    spots = [shape.position(place) for place in places]
    are_real = [(place < shape.places) & (m < rows) & (n < columns) for place, (m, n) in zip(places, spots)]

    if "early_start" in fn.module.features:
        # Later blocks start with no kernel left to wait for.
        with fn.when(rank.eq(0) & (threads.block_index(fn) < _FEW_TILES * max(block.resident, 2))):
            for each in passes:
                for dot in each.dots:
                    prefetching.weights(
                        each.tiling, weights[dot], tiles[dot], len(each.dots), block.warps * WARP
                    )
            for source in dict.fromkeys(each.source for each in passes):
                prefetching.shared_by_rows(products[source].x, tiles[source])
    elements = [Element(task, member, row + m.min(rows - 1), column + n.min(columns - 1)) for m, n in spots]
    elements[0].prefetch(thread.eq(0))
    threads.wait_for_last_kernel(fn)
    if len(elements) == 1 and block.resident < 3:
        elements[0].preload()
    inbox = Inbox(fn, shape.places, rows * columns.min(shape.width)) if block.cluster > 1 else None

    apart = block.warps * block.cluster
    chunks = Chunks(thread // WARP * block.cluster + rank, apart, alternates=apart == _SPLITS)
    splits = [range(split, block.warps, 2 if inbox else _SPLITS) for split in range(2 if inbox else _SPLITS)]
    known: dict[int, Callable[[Value], Values]] = {}
    totals: list[dict[int, Value]] = [{} for _ in places]
    for dots, tiling, source in passes:
        x, tile = products[source].x, tiles[dots[0]]
        if source not in known:
            name = f"statistics{len(fn.module.globals)}"
            known[source] = prologue.reduce_rows(x, tile, shape.height, block.warps, name)
        sums = sum_tile(tiling, x, [weights[dot] for dot in dots], tile, chunks, known[source])
        if totals[0]:
            threads.barrier(fn)  # The last pass's sums have been read.
        table = share_sums(tiling, sums, block.warps)
        for place, is_real, found in zip(places, are_real, totals):
            own = [fn.variable(fn.constant(0, float32)) for _ in dots]
            with fn.when(is_real):
                for at, total in enumerate(own):
                    total.value = sum_of_warps(
                        tiling, table + (place + at * block.warps * tiling.places), splits
                    )
            found.update((dot, total.value) for dot, total in zip(dots, own))
    if inbox is not None:
        inbox.wait_until_open()
    for own_element, is_real, found in zip(elements, are_real, totals):
        with fn.when(is_real):
            if inbox is None:
                own_element.finish([found[dot] for dot in sorted(found)])
            else:
                inbox.send(thread, found[0], [0])
                with fn.when(rank.eq(0)):
                    own_element.finish([inbox.receive(thread)])
