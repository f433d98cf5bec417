"""The graph: one small node type, whose operators build more nodes.

Elementwise ops broadcast as torch does. Whoever builds a node has already made sure that its sizes agree,
and that a dim is the literal 0 or 1 whenever it has that size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from fuselet.ir import ops
from fuselet.ir.dtypes import DType, float32, float64, int64
from fuselet.ir.reals import Number, Real
from fuselet.ir.sizes import Shape, Size, product, total


class Buffer:
    """Strided memory. `address` is None if the kernels' launcher is to allocate it."""

    def __init__(self, dtype: DType, shape: Shape, strides: Shape, address: Size | None = None) -> None:
        self.dtype, self.shape, self.strides, self.address = dtype, shape, strides, address


class Node:
    __slots__ = ("args", "attr", "dtype", "needs_grad", "op", "shape")

    def __init__(
        self, op: ops.OpDef, args: Sequence[Node], dtype: DType, shape: Shape, attr: Any = None
    ) -> None:
        self.op, self.args, self.dtype, self.shape, self.attr = op, tuple(args), dtype, shape, attr
        self.needs_grad: bool = dtype.is_float and op is not ops.DETACH and any(a.needs_grad for a in args)

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth at compile time: use where")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def apply(self, op: str, *others: Operand) -> Node:
        return elementwise(op, self, *others)

    def __add__(self, other: Operand) -> Node:
        return elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return elementwise("sub", self, other)

    def __mul__(self, other: Operand) -> Node:
        return elementwise("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return elementwise("div", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Node:
        return elementwise("sub", other, self)

    def __rtruediv__(self, other: float) -> Node:
        return elementwise("div", other, self)

    def __and__(self, other: Operand) -> Node:
        return elementwise("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return elementwise("or", self, other)

    def __neg__(self) -> Node:
        return elementwise("neg", self)

    def __invert__(self) -> Node:
        return elementwise("not", self)

    def __abs__(self) -> Node:
        return elementwise("abs", self)

    def __lt__(self, other: Operand) -> Node:
        return elementwise("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return elementwise("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return elementwise("gt", self, other)

    def __ge__(self, other: Operand) -> Node:
        return elementwise("ge", self, other)

    def eq(self, other: Operand) -> Node:
        return elementwise("eq", self, other)

    def ne(self, other: Operand) -> Node:
        return elementwise("ne", self, other)

    def is_nan(self) -> Node:
        return self.ne(self)

    def select(self, if_true: Operand, if_false: Operand) -> Node:
        return elementwise("where", self, if_true, if_false)

    def like(self, number: float, shape: Shape = ()) -> Node:
        """A constant of this node's dtype."""
        return const(number, self.dtype, shape)

    def cast(self, dtype: DType) -> Node:
        return self if dtype is self.dtype else Node(ops.CAST, [self], dtype, self.shape)

    def widen(self) -> Node:
        return self.cast(self.dtype.compute)

    def copy(self) -> Node:
        return Node(ops.COPY, [self], self.dtype, self.shape)

    def detach(self) -> Node:
        return Node(ops.DETACH, [self], self.dtype, self.shape) if self.needs_grad else self

    def reduce(self, kind: str, dims: Iterable[int]) -> Node:
        """Combines the values along `dims` with the op `kind`. The dims stay, with size 1."""
        dims = tuple(sorted(dim for dim in dims if self.shape[dim] != 1))
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        return Node(ops.REDUCE, [self], self.dtype, shape, (kind, dims)) if dims else self

    def scan(
        self, kind: str, dim: int, reverse: bool = False, exclusive: bool = False, *others: Node
    ) -> Node:
        """The running result of `kind` along `dim`. For "linear" this node holds a, and the other b."""
        shape = broadcast_shape([node.shape for node in (self, *others)])
        operands = [node.expand(shape) for node in (self, *others)]
        if shape[dim] not in (0, 1):
            return Node(ops.SCAN, operands, self.dtype, shape, ops.Scan(kind, dim, reverse, exclusive))
        start = const(ops.scan_identity(kind, self.dtype)[-1], self.dtype, shape)
        return start if exclusive else start.apply("add", *others) if others else start.apply(kind, self)

    def gather(self, axes: Iterable[int | None], shape: Shape, *indices: Node) -> Node:
        """This node's element at each position of `shape`, by the index map `axes`: see `ops.Axes`.

        An index out of range gives some element, or zero if there is none, and no gradient.
        """
        return Node(
            ops.GATHER, [self, *(index.cast(int64) for index in indices)], self.dtype, shape, (*axes,)
        )

    def take_along(self, dim: int, index: Node) -> Node:
        """`torch.take_along_dim`: the other dims broadcast."""
        shape = broadcast_shape([resized(self.shape, dim, 1), index.shape])
        axes = (None if axis == dim else axis for axis in range(self.ndim))
        return self.gather(axes, shape, index)

    def scatter(
        self, kind: str, axes: Iterable[int | None], values: Node, *indices: Node, ordered: bool = True
    ) -> Node:
        """This node, with each of `values` combined into the element that `gather` would take for it.

        They are combined in the type of arithmetic, and rounded once. An index out of range is skipped.
        """
        operands = [self, values.cast(self.dtype.compute), *(index.cast(int64) for index in indices)]
        return Node(ops.SCATTER, operands, self.dtype, self.shape, ops.Scatter(kind, (*axes,), ordered))

    def is_below(self, size: Size) -> Node:
        """Whether this int64 is an index into a dim of `size`."""
        return (self >= 0) & (self < scalar(size))

    def sum(self, dims: Iterable[int]) -> Node:
        return self.reduce("add", dims)

    def sum_to(self, shape: Shape) -> Node:
        """Undoes the broadcast of `shape`: sums the leading dims, and those where `shape` has a 1."""
        extra = self.ndim - len(shape)
        summed = self.sum(dim for dim in range(self.ndim) if dim < extra or shape[dim - extra] == 1)
        return summed.reshape(summed.shape[extra:]) if extra > 0 else summed

    def count(self, dims: Iterable[int]) -> Node:
        """How many values lie along `dims`, in this node's dtype."""
        return scalar(product(self.shape[dim] for dim in dims)).cast(self.dtype)

    def mean(self, dims: Sequence[int]) -> Node:
        return self.sum(dims) / self.count(dims)

    def reshape(self, shape: Iterable[Size]) -> Node:
        shape = tuple(shape)
        return self if shape == self.shape else Node(ops.RESHAPE, [self], self.dtype, shape)

    def permute(self, order: Iterable[int]) -> Node:
        order = tuple(order)
        if order == tuple(range(self.ndim)):
            return self
        return Node(ops.PERMUTE, [self], self.dtype, tuple(self.shape[dim] for dim in order), order)

    def transposed(self) -> Node:
        return self.permute((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def product(self, w: Node) -> Node:
        """`self @ w.mT`, summed in float32 and not rounded."""
        return Node(ops.PRODUCT, [self, w], float32, (*self.shape[:-1], w.shape[-2]))

    def blas_product(self, w: Node) -> Node:
        return Node(ops.BLAS_PRODUCT, [self, w], self.dtype, (*self.shape[:-1], w.shape[-2]))

    def expand(self, shape: Iterable[Size]) -> Node:
        shape = tuple(shape)
        return self if shape == self.shape else Node(ops.EXPAND, [self], self.dtype, shape)

    def slice(self, dim: int, start: Size, length: Size, step: int = 1) -> Node:
        if (start, length, step) == (0, self.shape[dim], 1):
            return self
        return Node(ops.SLICE, [self], self.dtype, resized(self.shape, dim, length), (dim, start, step))


Operand = Node | float
_Item = TypeVar("_Item", bound=Any)  # a node, or anything else that has `args`


def resized(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def read(buffer: Buffer, needs_grad: bool = False) -> Node:
    node = Node(ops.INPUT, (), buffer.dtype, buffer.shape, buffer)
    node.needs_grad = needs_grad
    return node


def const(number: float, dtype: DType, shape: Shape = ()) -> Node:
    """A number that is compiled into the kernel."""
    if dtype.compute is not dtype:
        return const(number, float32, shape).cast(dtype)
    return Node(ops.CONST, (), dtype, shape, float(number) if dtype.is_float else int(number))


def scalar(number: Number) -> Node:
    """A number that is a parameter of the kernel: its value is no part of the code."""
    return Node(ops.SCALAR, (), float64 if isinstance(number, float | Real) else int64, (), number)


def iota(shape: Shape, dim: int) -> Node:
    """Each element's index along `dim`, with size 1 in the other dims."""
    index = Node(ops.IOTA, (), int64, (shape[dim],))
    return index.reshape(resized((1,) * len(shape), dim, shape[dim]))


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    longest: Shape = max(shapes, key=len)
    result = list(longest)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
    return tuple(result)


def elementwise(name: str, *operands: Operand) -> Node:
    op = ops.ELEMENTWISE[name]
    dtype = next(operand.dtype for operand in operands[op.conditions :] if isinstance(operand, Node))
    args = [operand if isinstance(operand, Node) else const(operand, dtype) for operand in operands]
    result = op.result_dtype([arg.dtype for arg in args])
    return Node(op, args, result, broadcast_shape([arg.shape for arg in args]))


where = Node.select


def cat(pieces: Sequence[Node], dim: int) -> Node:
    filled = [piece for piece in pieces if piece.shape[dim] != 0] or [pieces[0]]
    if len(filled) == 1:
        return filled[0]
    shape = resized(filled[0].shape, dim, total(piece.shape[dim] for piece in filled))
    return Node(ops.CAT, filled, filled[0].dtype, shape, dim)


def in_order(roots: Iterable[_Item], stop: Callable[[_Item], bool] = lambda node: False) -> list[_Item]:
    """Every node that `roots` depend on, depth first. The operands of a `stop` node are left out."""
    ordered: list[_Item] = []
    seen: set[_Item] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, operands_done = pending.pop()
        if operands_done:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            if not stop(node):
                for arg in reversed(node.args):
                    if arg not in seen:
                        pending.append((arg, False))
    return ordered


class Graph:
    """Values and the buffers that they go to. All reads see memory as it was before any write."""

    def __init__(self, outputs: list[tuple[Node, Buffer]]) -> None:
        self.outputs = outputs

    def nodes(self) -> list[Node]:
        return in_order(node for node, _ in self.outputs)

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes())}
        lines = []
        for node, name in names.items():
            detail = f"strides {list(node.attr.strides)}" if node.op is ops.INPUT else node.attr
            operands = [names[arg] for arg in node.args] + ([] if detail is None else [str(detail)])
            lines.append(f"{name} = {node.op}({', '.join(operands)}): {node.dtype}{list(node.shape)}")
        lines += [f"write {names[node]}, strides {list(buffer.strides)}" for node, buffer in self.outputs]
        return "\n".join(lines)
