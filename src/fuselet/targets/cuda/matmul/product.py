"""Plans skinny products for CUDA: a block for each tile of columns and piece of the depth.

The pieces and the warps' turns follow from the depth and the weights' dtype and layout alone, and so does
the order of each sum. A cluster of blocks adds its pieces up through shared memory; where there are no
clusters, or too many pieces, a second kernel does.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from fuselet.codegen import arguments, products
from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Function, Module
from fuselet.codegen.products import each, element
from fuselet.codegen.values import Value
from fuselet.ir import sizes
from fuselet.ir.dtypes import float32, int32, int64, uint32
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.schedule.plan import Kernel, Launch, Plan
from fuselet.schedule.product import ROWS, Matrix, Product, in_pieces, runs_along_depth
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.matmul import inline
from fuselet.targets.cuda.matmul.tiles import VECTOR_BYTES, Tile, Tiling, cluster_sum, sum_tile, tile_sum
from fuselet.targets.cuda.threads import BLOCK, WARP

# most_warps, turn, in flight, cluster
ALONG = [8, 2, 2, 1, 3]
ACROSS = [8, 1, 1, 4, 3]
HINTS = inline.STREAMING
NARROW = 1

# The most depth for one block, if the columns are contiguous and if they are not.
_LONGEST_ALONG_DEPTH, _LONGEST_ALONG_COLUMNS = 16384, 1024

# With fewer columns than fill this many tiles, the tiles are made narrower.
_FEWEST_TILES = 128


class _Work(NamedTuple):
    product: Product
    width: Word
    """The columns of a tile."""
    tiles: Word | None
    """For each group of rows, if there are several."""
    leaves_pieces: bool


def plan_matmul(plan: Plan, product: Product, features: frozenset[str]) -> None:
    if product.columns == 0:
        return
    shapes, tiling, total = plan.shapes, tiling_for(plan, product, features), None
    longest = _LONGEST_ALONG_DEPTH if tiling.along_depth else _LONGEST_ALONG_COLUMNS
    cluster = (ALONG if tiling.along_depth else ACROSS)[3]
    if cluster > 1 and inline.has_clusters(features) and shapes.less(1024, product.depth) and shapes.at_least(_LONGEST_ALONG_DEPTH, product.depth):
        tiling, product = in_cluster(tiling, product, cluster)
    elif shapes.at_least(longest, product.depth):
        product = product._replace(piece=product.depth)
    else:
        product, total = in_pieces(plan, product, longest)
    width: Size = tiling.width
    if NARROW and tiling.along_depth and shapes.less(product.columns, _FEWEST_TILES * tiling.width):
        width = sizes.ceil_div(product.columns, _FEWEST_TILES)
    tiles = sizes.ceil_div(product.columns, width)
    grouped = None if is_one_group(shapes, product) else tiles
    form, params = arguments.split(_Work(product, width, grouped, total is not None))
    kernel = Kernel("matmul", (tiling, form), functools.partial(_emit, tiling, form, features))
    blocks = row_groups(product) * tiles * product.pieces
    warps = warps_for(shapes, tiling, product.piece)
    plan.launches.append(Launch(kernel, params, blocks, warps * WARP))
    if total is not None:
        form, params = arguments.split(total)
        kernel = Kernel("matmul_pieces", form, functools.partial(_emit_pieces, form, features))
        plan.launches.append(Launch(kernel, params, sizes.ceil_div(total.rows * total.columns, BLOCK), BLOCK))


def tiling_for(plan: Plan, product: Product, features: frozenset[str]) -> Tiling:
    shapes, x, w = plan.shapes, product.x, product.w
    along_depth, vector = runs_along_depth(plan, product), VECTOR_BYTES // w.dtype.itemsize
    tensor_cores = "sm_80" in features and w.dtype.is_half and x.dtype is w.dtype
    one_row = not tensor_cores and (product.adapters is not None or shapes.equal(product.rows, 1))
    if along_depth:
        aligned_w = is_aligned(shapes, transposed(w), product.depth, vector)
    else:
        aligned_w = is_aligned(shapes, w, product.columns, vector)
    aligned_x = is_aligned(shapes, x, product.depth, vector)
    most_warps, turn, in_flight, _, resident = ALONG if along_depth else ACROSS
    if not (aligned_x and aligned_w and (tensor_cores or one_row)):
        in_flight, resident = 1, 2
    rows = 1 if one_row else ROWS
    return Tiling(along_depth, tensor_cores, rows, vector, aligned_x, aligned_w, most_warps, turn, in_flight, resident, 1, HINTS)


def transposed(matrix: Matrix) -> Matrix:
    return matrix._replace(row_stride=matrix.column_stride, column_stride=matrix.row_stride)


def is_aligned(shapes: Shapes, matrix: Matrix, length: Size, lanes: int) -> bool:
    """Whether each row, of `length` elements, is made of aligned vectors of up to `lanes`."""
    lanes = min(lanes, VECTOR_BYTES // matrix.dtype.itemsize)
    return (
        shapes.equal(matrix.column_stride, 1)
        and shapes.divisible(matrix.address, lanes * matrix.dtype.itemsize)
        and all(shapes.divisible(size, lanes) for size in (length, matrix.row_stride, matrix.stack_stride))
    )


def in_cluster(tiling: Tiling, product: Product, cluster: int) -> tuple[Tiling, Product]:
    turn = tiling.turn * tiling.step
    piece = sizes.ceil_div(product.depth, cluster * turn) * turn
    return tiling._replace(cluster=cluster), product._replace(pieces=cluster, piece=piece)


def warps_for(shapes: Shapes, tiling: Tiling, piece: Size) -> Size:
    """As many as have a turn to take."""
    turns = sizes.ceil_div(piece, tiling.turn * tiling.step)
    return shapes.min(shapes.max(turns, 1), tiling.most_warps)


def row_groups(product: Product) -> Size:
    return sizes.ceil_div(product.rows, _group_height(product))


def is_one_group(shapes: Shapes, product: Product) -> bool:
    return product.adapters is None and shapes.at_least(ROWS, product.rows)


def split_index(index: Value, count: Value | None) -> tuple[Value, Value]:
    """`divmod`, which is worth sparing a short kernel: None stands for a count above any index."""
    if count is None:
        return index.like(0), index
    return index // count.cast(uint32), index % count.cast(uint32)


def _group_height(product: Product) -> int:
    return ROWS if product.adapters is None else 1


def group_rows(product: Product, group: Value) -> tuple[Value, Value]:
    """The first row of a group that shares its weights, and how many there are."""
    height = _group_height(product)
    row = group.cast(int64) * height
    return row, (product.rows - row).min(height).cast(int32)


def piece_span(product: Product, piece: Value) -> tuple[Value, Value]:
    start = piece.cast(int64) * product.piece
    return start, (product.depth - start).min(product.piece).cast(int32)


def entry_point(name: str, tiling: Tiling, features: frozenset[str]) -> Function:
    cluster = {"cluster_dim": tiling.cluster} if tiling.cluster > 1 else {}
    return threads.entry_point(name, features, tiling.most_warps * WARP, minctasm=tiling.resident, **cluster)


def parameters(fn: Function, form: arguments.Tree) -> arguments.Tree:
    return arguments.replace(form, lambda _: fn.parameter(int64))


def _emit(tiling: Tiling, form: _Work, features: frozenset[str]) -> Module:
    fn = entry_point("matmul", tiling, features)
    product, width, tiles, leaves_pieces = parameters(fn, form)
    number, piece = split_index(threads.block_index(fn), product.pieces if leaves_pieces else fn.constant(tiling.cluster))
    group, tile = split_index(number, tiles)
    (row, rows), column, clustered = group_rows(product, group), tile.cast(int64) * width, tiling.cluster > 1
    columns = (product.columns - column).min(width).cast(int32)
    choice = products.choose(product, row)
    start, depth = piece_span(product, piece)
    thread, size = (value.cast(int32) for value in (threads.thread_index(fn), threads.block_size(fn)))
    with fn.when(product.bias.address.ne(0) & (thread < columns)):
        inline.prefetch(element(product.bias, 0, column + thread.cast(int64)))
    sum_tile(tiling, product, Tile(row, rows, column, columns, start, choice.only(depth), choice.layer))

    places = rows * tiling.width
    if clustered:
        block_sums = threads.shared_array(fn, "block_sums", float32, tiling.rows * tiling.width)
        with each(thread, places, size) as place:
            (block_sums + place).store(tile_sum(tiling, place))
        inline.cluster_barrier(fn)
        thread, size = thread + piece.cast(int32) * size, size * tiling.cluster
    with each(thread, places, size) as place:
        m, n = (part.cast(int64) for part in (place.cast(uint32) // tiling.width, place.cast(uint32) % tiling.width))
        with fn.when(n < columns.cast(int64)):
            total = cluster_sum(tiling, block_sums + place) if clustered else tile_sum(tiling, place)
            products.finish(product, row + m, column + n, total, choice.scale, piece if leaves_pieces else 0)
    if clustered:
        inline.leave_cluster(fn)
        inline.outlive_cluster(fn)
    fn.finish()
    return fn.module


def _emit_pieces(form: Product, features: frozenset[str]) -> Module:
    fn = threads.entry_point("matmul_pieces", features, BLOCK)
    product = parameters(fn, form)
    place = threads.block_index(fn).cast(int64) * BLOCK + threads.thread_index(fn).cast(int64)
    row, column = place // product.columns, place % product.columns
    with fn.when(row < product.rows):
        total = products.sum_of_pieces(product, row, column)
        products.finish(product, row, column, total, products.choose(product, row).scale)
    fn.finish()
    return fn.module
