"""Index tensors: their range checks, and the index map of advanced indexing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuselet.capture.rules import arguments
from fuselet.capture.rules.call import Call
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph, ops, ranges, sizes
from fuselet.ir.dtypes import DType, int32, int64
from fuselet.ir.graph import Node
from fuselet.ir.sizes import Shape, Size
from fuselet.loops.scatter import MOST
from fuselet.records import NamedTuple


def index_values(call: Call, index: Any, dtypes: Sequence[DType] = (int64, int32)) -> Node:
    """As int64, with size 1 along the dims that it is only expanded along."""
    require(isinstance(index, Traced) and index.dtype in dtypes, "an index that is no tensor of integers")
    require(index.device == call.tensors[0].device, "tensors on different devices")
    node = to_check(call, index)
    for dim, stride in enumerate(index.strides):
        node = node.slice(dim, 0, 1) if stride == 0 and node.shape[dim] != 0 else node
    return node.cast(int64)


def to_check(call: Call, x: Traced) -> Node:
    """The CPU's check would compute `x` a second time, so one that takes more than a map is computed now."""
    if x.device.type == "cpu" and not all(map(_is_pointwise, graph.in_order([x.node]))):
        call.scope.compute(x)
    return x.node


def _is_pointwise(node: Node) -> bool:
    op = node.op
    return (
        not node.args
        or op.is_elementwise
        or op.is_view
        or op.is_alias
        or op in (ops.CAST, ops.CAT, ops.GATHER)
    )


def checked(call: Call, index: Node, valid: Node, error: type[Exception]) -> Node:
    """`index`, which fails as in eager unless it is `valid`.

    The CPU raises `error` from a small kernel of its own, before anything is written. On a GPU the kernels
    that use the index assert it.
    """
    if call.tensors[0].device.type != "cpu":
        return Node(ops.CHECK, [index, valid], index.dtype, index.shape)
    call.scope.raise_if(~valid, error("index out of range"))
    return index


def in_range(call: Call, index: Node, size: Size, error: type[Exception], *, wraps: bool = False) -> Node:
    """If it `wraps`, a negative index counts from the end."""
    require(size != 0, "an index into a dim of size 0")
    if (most := ranges.most(index)) is not None and call.shapes.less(most, size):
        return index
    if wraps:
        index = (index < 0).select(index + graph.scalar(size), index)
    return checked(call, index, index.is_below(size), error)


def require_few(call: Call, *shapes: Shape) -> None:
    """Of a scatter's table and positions, or of a gather's if it needs a gradient."""
    for shape in shapes:
        require(call.shapes.at_least(MOST, sizes.product(shape)), "a scatter over 2**31 elements")


def take(call: Call, source: Node, axes: Sequence[int | None], shape: Shape, *indices: Node) -> Node:
    if source.needs_grad:
        has_columns = axes[-1] is not None and all(index.shape[axes[-1]] == 1 for index in indices)
        positions = shape if axes[-1] is None or not has_columns else graph.resized(shape, axes[-1], 1)
        require_few(call, source.shape[: source.ndim - has_columns], positions, source.shape[-1:])
    return source.gather(axes, shape, *indices)


def placed(index: Node, dim: int, ndim: int) -> Node:
    """With its dims from `dim` on among `ndim`, and size 1 in the others."""
    return index.reshape((*(1,) * dim, *index.shape, *(1,) * (ndim - dim - index.ndim)))


class IndexMap(NamedTuple):
    """The arguments of `Node.gather`. `block` is the dims of the result that the indices make."""

    axes: list[int | None]
    shape: Shape
    indices: list[Node]
    block: range


def advanced(call: Call, x: Traced, picks: dict[int, Traced]) -> IndexMap:
    """For index tensors by dim. Their dims take the place of those that they index, if those are adjacent."""
    nodes = [index_values(call, index) for index in picks.values()]
    block = arguments.broadcast(call.shapes, [index.shape for index in picks.values()])
    rest = [dim for dim in range(x.ndim) if dim not in picks]
    start = min(picks) if max(picks) - min(picks) + 1 == len(picks) else 0
    shape = (*(x.shape[dim] for dim in rest[:start]), *block, *(x.shape[dim] for dim in rest[start:]))
    require(0 not in shape, "indexing with an empty result")
    axes = {dim: number if number < start else number + len(block) for number, dim in enumerate(rest)}
    indices = []
    for dim, node in zip(picks, nodes, strict=True):
        index = placed(call.respell(node, block), start + len(block) - node.ndim, len(shape))
        axis = _counted_axis(index)
        if axis is not None and axis not in axes.values() and call.shapes.equal(shape[axis], x.shape[dim]):
            axes[dim] = axis  # as in `x[torch.arange(len(x)), labels]`
        else:
            indices.append(in_range(call, index, x.shape[dim], IndexError, wraps=True))
    return IndexMap([*map(axes.get, range(x.ndim))], shape, indices, range(start, start + len(block)))


def _counted_axis(index: Node) -> int | None:
    """The only dim of `index`, if it just counts along that."""
    source, dims = index, [dim for dim, size in enumerate(index.shape) if size != 1]
    while source.op in (ops.COPY, ops.RESHAPE):
        (source,) = source.args
    return dims[0] if source.op is ops.IOTA and len(dims) == 1 else None
