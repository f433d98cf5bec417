"""What the matmul and LoRA kernels share: the choice of a tiling, and how blocks find their rows."""

from __future__ import annotations

from typing import Any, NamedTuple

from fuselet.codegen import arguments, products
from fuselet.codegen.builder import Function, Value
from fuselet.ir import sizes
from fuselet.ir.dtypes import int32, int64, uint32
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.plan import Plan
from fuselet.loops.product import ROWS, Matrix, Product, runs_along_depth
from fuselet.targets.cuda.emit import assertions, threads
from fuselet.targets.cuda.emit.threads import WARP
from fuselet.targets.cuda.kernels.product import instructions
from fuselet.targets.cuda.kernels.product.loads import VECTOR_BYTES, is_aligned
from fuselet.targets.cuda.kernels.product.tiles import Tiling

# For each layout, a quad's columns and a chunk's steps. A warp then reads runs of 64 bytes or more.
_ALONG_DEPTH, _ALONG_COLUMNS = (2, 4), (4, 2)


class Block(NamedTuple):
    warps: int
    cluster: int
    resident: int
    """How many must fit on a multiprocessor. Unless told, the assembler delays loads to save registers."""
    short_strides: bool

    def early_entry_point(self, name: str, features: frozenset[str]) -> Function:
        cluster = {"cluster_dim": self.cluster} if self.cluster > 1 else {}
        return threads.early_entry_point(name, features, self.warps * WARP, minctasm=self.resident, **cluster)

    def narrowed(self, product: Product) -> Product:
        """A stride that is known to fit 32 bits takes one instruction to multiply, and not four."""

        def narrow(matrix: Matrix) -> Matrix:
            return Matrix(*matrix[:2], *(stride.cast(uint32).cast(int64) for stride in matrix[2:]))

        changes: dict[str, Any] = {name: narrow(getattr(product, name)) for name in _MATRICES}
        return product._replace(**changes) if self.short_strides else product


_MATRICES = ("x", "w", "out", "bias")


def has_short_strides(shapes: Shapes, *products: Product) -> bool:
    strides = [stride for product in products for name in _MATRICES for stride in getattr(product, name)[2:]]
    return shapes.less(sizes.total(strides), 2**31)


def tiling_for(plan: Plan, product: Product, features: frozenset[str]) -> Tiling:
    shapes, x, w = plan.shapes, product.x, product.w
    along_depth, vector = runs_along_depth(plan, product), VECTOR_BYTES // w.dtype.itemsize
    quad_columns, steps = _ALONG_DEPTH if along_depth else _ALONG_COLUMNS
    tensor_cores = "sm_80" in features and w.dtype.is_half and x.dtype is w.dtype
    one_row = not tensor_cores and is_one_row(shapes, product)
    aligned_x = is_aligned(shapes, x, product.depth, vector)
    if along_depth:
        aligned_w = is_aligned(shapes, w.transposed(), product.depth, vector)
    else:
        aligned_w = is_aligned(shapes, w, product.columns, quad_columns)
    has_room = tensor_cores or one_row or (along_depth and x.dtype.bits < w.dtype.bits)
    is_unrolled = aligned_x and aligned_w and has_room
    choices = tensor_cores, one_row, aligned_x, aligned_w, instructions.STREAMING, is_unrolled
    return Tiling(along_depth, quad_columns, vector, steps, *choices)


def is_one_row(shapes: Shapes, product: Product) -> bool:
    """Whether each group of rows has only one."""
    return product.adapters is not None or shapes.equal(product.rows, 1)


def is_one_group(shapes: Shapes, product: Product) -> bool:
    return product.adapters is None and shapes.at_least(ROWS, product.rows)


def row_groups(product: Product) -> Size:
    return sizes.ceil_div(product.rows, product.group_height)


def parameters(fn: Function, form: arguments.Tree) -> arguments.Tree:
    return arguments.replace(form, lambda _: fn.parameter(int64))


def split_index(index: Value, count: Value | None) -> tuple[Value, Value]:
    """`divmod`, which is worth sparing a short kernel: None stands for a count above any index."""
    if count is None:
        return index.like(0), index
    return index // count.cast(uint32), index % count.cast(uint32)


def group_rows(product: Product, group: Value) -> tuple[Value, Value]:
    """The first row of a group that shares its weights, and how many there are."""
    row = group.cast(int32) * product.group_height
    return row, (product.rows.cast(int32) - row).min(product.group_height)


def choose_checked(product: Product, row: Value) -> products.Choice:
    """The row's adapter. A bad id is a device-side assertion, and reads no weights meanwhile."""
    if product.adapters is not None:
        fn = row.fn
        with fn.when(
            products.has_bad_id(product.adapters, row) & threads.thread_index(fn).eq(0), rarely=True
        ):
            assertions.fail(fn, "lora", "-1 <= adapter_id && adapter_id < num_adapters")
    return products.choose(product, row)
