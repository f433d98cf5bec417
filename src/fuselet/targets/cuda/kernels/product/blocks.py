"""What the matmul and LoRA kernels share: the choice of a tiling, and how blocks find their rows."""

from __future__ import annotations

from typing import Any

from fuselet.codegen import arguments
from fuselet.codegen.builder import Function, Value
from fuselet.ir import packing, sizes
from fuselet.ir.dtypes import int32, int64, uint32
from fuselet.ir.shapes import Shapes
from fuselet.loops.plan import Plan
from fuselet.loops.product import ROWS, Computed, Matrix, Packed, Product
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import instructions, threads
from fuselet.targets.cuda.emit.instructions import QUAD
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES
from fuselet.targets.cuda.emit.threads import WARP
from fuselet.targets.cuda.kernels.product.loads import is_aligned
from fuselet.targets.cuda.kernels.product.packed import OWN, STEP
from fuselet.targets.cuda.kernels.product.tiles import Tiling

# For each layout, a quad's columns and a chunk's steps. A warp then reads runs of 64 bytes or more.
_ALONG_DEPTH, _ALONG_COLUMNS = (2, 4), (4, 2)
# The weights that a thread computes of one column in a chunk, unless one run is longer.
_COMPUTED_IN_CHUNK = 32
# For packed weights, a quad's columns and a chunk's length.
_PACKED_COLUMNS, _PACKED_CHUNK = 4, 128


class Block(NamedTuple):
    warps: int
    cluster: int
    resident: int
    """How many must fit on a multiprocessor. Unless told, the assembler delays loads to save registers."""
    short_strides: bool
    releases: bool = True
    """Whether the next kernel may start before this one's blocks end."""

    def early_entry_point(self, name: str, features: frozenset[str]) -> Function:
        cluster = {"cluster_dim": self.cluster} if self.cluster > 1 else {}
        return threads.early_entry_point(
            name, features, self.warps * WARP, releases=self.releases, minctasm=self.resident, **cluster
        )

    def narrowed(self, product: Product) -> Product:
        """A stride that is known to fit 32 bits takes one instruction to multiply, and not four."""

        def narrow(operand: Any) -> Any:
            if not isinstance(operand, Matrix) or not self.short_strides:
                return operand
            line, depth, stack = (stride.cast(uint32).cast(int64) for stride in operand[2:5])
            return operand._replace(line_stride=line, depth_stride=depth, stack_stride=stack)

        return product._replace(x=narrow(product.x), w=narrow(product.w))


def has_short_strides(shapes: Shapes, *products: Product) -> bool:
    matrices = [side for product in products for side in (product.x, product.w) if isinstance(side, Matrix)]
    strides = [stride for matrix in matrices for stride in matrix[2:5]]
    return all(shapes.at_least(s, 0) for s in strides) and shapes.less(sizes.total(strides), 2**31)


def tiling_for(plan: Plan, product: Product, features: frozenset[str]) -> Tiling:
    """All that decides the order of the sums follows from the operands, and not from the number of rows."""
    shapes, x, w = plan.shapes, product.x, product.w
    tensor_cores = "sm_80" in features and w.dtype.is_half and x.dtype is w.dtype
    one_row = not tensor_cores and shapes.equal(product.rows, 1)
    if isinstance(w, Packed):
        assert isinstance(x, Matrix)
        aligned_x = is_aligned(plan, x, product.depth, 2 * OWN)
        aligned_w = all(plan.is_aligned(array.address, VECTOR_BYTES) for array in w.arrays.present().values())
        steps = _PACKED_CHUNK // STEP
        unrolled = steps if tensor_cores else packing.RUN // STEP
        choices = tensor_cores, one_row, aligned_x, aligned_w, instructions.STREAMING, unrolled, True
        return Tiling(False, _PACKED_COLUMNS, OWN, steps, *choices)
    along_depth = isinstance(w, Computed) or shapes.equal(w.depth_stride, 1)
    quad_columns, steps = _ALONG_DEPTH if along_depth else _ALONG_COLUMNS
    if isinstance(w, Computed):
        vector, aligned_w = w.expression.lanes, True
        steps = min(max(_COMPUTED_IN_CHUNK // vector, 1), steps)
    else:
        vector = VECTOR_BYTES // w.dtype.itemsize
        along = (w, product.depth, vector) if along_depth else (w.transposed(), product.columns, quad_columns)
        aligned_w = is_aligned(plan, *along)
    aligned_x = (
        shapes.divisible(product.depth, vector)
        if isinstance(x, Computed)
        else is_aligned(plan, x, product.depth, vector)
    )
    has_room = tensor_cores or one_row or (along_depth and x.dtype.bits < w.dtype.bits and vector <= 8)
    unrolled = steps if aligned_x and aligned_w and has_room else 1
    is_plain = isinstance(x, Matrix) and isinstance(w, Matrix)
    has_tail = is_plain or not shapes.divisible(product.depth, steps * QUAD * vector)
    choices = tensor_cores, one_row, aligned_x, aligned_w, instructions.STREAMING, unrolled, has_tail
    return Tiling(along_depth, quad_columns, vector, steps, *choices)


def parameters(fn: Function, form: arguments.Tree) -> arguments.Tree:
    return arguments.replace(form, lambda _: fn.parameter(int64))


def split_index(index: Value, count: Value | None) -> tuple[Value, Value]:
    """`divmod`, which is worth sparing a short kernel: None stands for a count above any index."""
    if count is None:
        return index.like(0), index
    return index // count.cast(uint32), index % count.cast(uint32)


def group_rows(product: Product, group: Value, height: int = ROWS) -> tuple[Value, Value]:
    """The first row of a group that shares its weights, and how many there are."""
    row = group.cast(int32) * height
    return row, (product.rows.cast(int32) - row).min(height)
