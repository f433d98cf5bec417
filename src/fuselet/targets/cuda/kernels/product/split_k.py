"""Split-K on CUDA: K is divided among 8 splits, whose partial sums are added in a fixed order.

A block takes a tile of columns. K is cut into chunks, which go to the splits round-robin; each split adds up
its even chunks and its odd chunks, and then the two. A split is one warp if tiles are many, two warps if they
are fewer, and a block of a cluster, with a warp for each chunk, if they are very few. All three give the same
bits. A very long K is first cut into pieces, which a second kernel adds up.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from fuselet.codegen import arguments, products
from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Module, Value
from fuselet.codegen.products import element
from fuselet.ir import sizes
from fuselet.ir.dtypes import int32, int64
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.loops.product import Product, in_pieces
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.threads import BLOCK, WARP
from fuselet.targets.cuda.kernels.product import blocks, instructions
from fuselet.targets.cuda.kernels.product.cluster_reduce import CLUSTER, Inbox
from fuselet.targets.cuda.kernels.product.tiles import Chunks, Tile, Tiling, sum_of_warps, sum_tile

_SPLITS = CLUSTER
_PIECE = 16384
_CLUSTER_WARPS = (4, 8, 16)

# A block asks for this many lines of weights before it waits. More only hold up its loads.
_EARLY_LINES, _LINE_BYTES = 128, 128

# A large card has about 132 multiprocessors, with room for 256 warps of clustered blocks, 8 times over.
_FEW_TILES, _MOST_CLUSTER_WARPS = 132, 256


# A first index and a count.
_Span = tuple[Value, Value]


class _Work(NamedTuple):
    product: Product
    tiles: Word | None
    """For each group of rows, if there are several."""
    leaves_pieces: bool


def plan_matmul(plan: Plan, product: Product, features: frozenset[str]) -> None:
    if product.columns == 0:
        return
    shapes, total = plan.shapes, None
    tiling = blocks.tiling_for(plan, product, features)
    tiles = sizes.ceil_div(product.columns, tiling.width)
    if shapes.less(_PIECE, product.depth):
        product, total = in_pieces(plan, product, _PIECE)
    block = _block(shapes, tiling, product, tiles * product.pieces, features)
    work = _Work(product, None if blocks.is_one_group(shapes, product) else tiles, total is not None)
    form, params = arguments.split(work)
    kernel = Kernel("matmul", (tiling, block, form), functools.partial(_emit, tiling, block, form, features))
    count = blocks.row_groups(product) * tiles * product.pieces * block.cluster
    plan.launches.append(Launch(kernel, params, count, block.warps * WARP))
    if total is not None:
        plan.launches.append(_add_pieces(total, features))


def _block(
    shapes: Shapes, tiling: Tiling, product: Product, tiles: Size, features: frozenset[str]
) -> blocks.Block:
    block = blocks.Block(_SPLITS, 1, 1, blocks.has_short_strides(shapes, product))
    chunks = sizes.ceil_div(product.depth, _SPLITS * tiling.chunk)
    if threads.has_clusters(features) and shapes.less(2, chunks):
        for warps in _CLUSTER_WARPS:
            fits = warps * WARP >= tiling.places and shapes.at_least(_MOST_CLUSTER_WARPS, warps * tiles)
            if fits and shapes.at_least(warps, chunks):
                return block._replace(warps=warps, cluster=CLUSTER)
    if not (tiling.tensor_cores or tiling.one_row or tiling.along_depth) and product.w.dtype.is_half:
        return block  # 32 sums and 8 rows of widened halves take over 128 registers
    if shapes.less(1, chunks) and shapes.at_least(_FEW_TILES, tiles):
        return block._replace(warps=2 * _SPLITS)
    # Tiles along the columns are fewer and longer, so it matters more that all of them run at once.
    return block._replace(resident=3 if tiling.tensor_cores and not tiling.along_depth else 2)


def _emit(tiling: Tiling, block: blocks.Block, form: _Work, features: frozenset[str]) -> Module:
    fn = block.early_entry_point("matmul", features)
    product, tiles, leaves_pieces = blocks.parameters(fn, form)
    product, thread = block.narrowed(product), threads.thread_index(fn)
    number, rank = threads.block_index(fn) // block.cluster, threads.block_index(fn) % block.cluster
    piece, start, depth = fn.constant(0), fn.constant(0), product.depth
    if leaves_pieces:
        number, piece = blocks.split_index(number, product.pieces)
        start = piece.cast(int64) * product.piece
        depth = (depth - start).min(product.piece)
    group, column = blocks.split_index(number, tiles)
    (row, rows), column = blocks.group_rows(product, group), column.cast(int32) * tiling.width
    columns = product.columns.cast(int32) - column
    if "early_start" in features and product.adapters is None and block.cluster == 1:
        _prefetch_weights(tiling, product, (column, columns), (start, depth))
    threads.wait_for_last_kernel(fn)
    choice = blocks.choose_checked(product, row)
    inbox = Inbox(fn, tiling.places, rows * columns.min(tiling.width)) if block.cluster > 1 else None
    instructions.prefetch_if(product.bias.address.ne(0) & thread.eq(0), element(product.bias, 0, column))

    tile = Tile(row, rows, column, columns, start, choice.only(depth.cast(int32)), choice.layer)
    apart = block.warps * block.cluster
    chunks = Chunks(thread // WARP * block.cluster + rank, apart, alternates=apart == _SPLITS)
    sum_tile(tiling, product, tile, chunks, block.warps)
    if inbox is not None:
        inbox.wait_until_open()
    m, n = tiling.position(thread)

    def finish(total: Value) -> None:
        products.finish(product, row + m, column + n, total, choice.scale, piece)

    with fn.when((thread < tiling.places) & (m < rows) & (n < columns)):
        if inbox is None:
            finish(
                sum_of_warps(tiling, thread, [range(split, block.warps, _SPLITS) for split in range(_SPLITS)])
            )
        else:
            inbox.send(
                thread, sum_of_warps(tiling, thread, [range(odd, block.warps, 2) for odd in (0, 1)]), [0]
            )
            with fn.when(rank.eq(0)):
                finish(inbox.receive(thread))
    fn.finish()
    return fn.module


def _prefetch_weights(tiling: Tiling, product: Product, across: _Span, along: _Span) -> None:
    """Asks for the first lines of a tile, so that the memory works while the last kernel's writes drain."""
    (column, columns), (start, depth) = across, along
    line = threads.thread_index(column.fn).cast(int32)
    n, k = line.like(0), line.cast(int64)
    if tiling.along_depth:
        n, k = line % tiling.width, k // tiling.width * (_LINE_BYTES // product.w.dtype.itemsize)
    is_wanted = (line < _EARLY_LINES) & (n < columns) & (k < depth)
    instructions.prefetch_if(is_wanted, element(product.w, start + k, column + n))


def _add_pieces(total: Product, features: frozenset[str]) -> Launch:
    form, params = arguments.split(total)

    def emit() -> Module:
        fn = threads.entry_point("matmul_pieces", features, BLOCK)
        product = blocks.parameters(fn, form)
        place = threads.block_index(fn).cast(int64) * BLOCK + threads.thread_index(fn).cast(int64)
        row, column = place // product.columns, place % product.columns
        with fn.when(row < product.rows):
            sums = products.sum_of_pieces(product, row, column)
            products.finish(product, row, column, sums, products.choose(product, row).scale)
        fn.finish()
        return fn.module

    count = sizes.ceil_div(total.rows * total.columns, BLOCK)
    return Launch(Kernel("matmul_pieces", form, emit), params, count, BLOCK)
