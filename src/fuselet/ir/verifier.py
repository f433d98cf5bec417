"""Checks that a graph is well formed. The scheduler trusts its input, so a bad graph reads wild memory.

Sizes are compared by their values in one example: capture may know equalities that the graph does not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from fuselet.ir import ops, sizes
from fuselet.ir.dtypes import int64
from fuselet.ir.graph import Buffer, Graph, Node, broadcast_shape, resized
from fuselet.ir.packing import TILE
from fuselet.ir.sizes import Shape, Symbol

Concrete = Callable[[Shape], tuple[int, ...]]
Rules = Iterator[tuple[bool, str]]


def verify(graph: Graph, hints: Mapping[Symbol, int]) -> None:
    """Raises AssertionError, naming the first node that breaks a rule as `str(graph)` numbers it."""

    def concrete(shape: Shape) -> tuple[int, ...]:
        return tuple(sizes.evaluate(size, hints) for size in shape)

    checks = [(f"%{n} = {node.op}", _node_rules(node, concrete)) for n, node in enumerate(graph.nodes())]
    checks += [(f"output {n}", _output_rules(*output, concrete)) for n, output in enumerate(graph.outputs)]
    for name, rules in checks:
        for holds, rule in rules:
            if not holds:
                raise AssertionError(f"malformed graph at {name}: {rule}\n{graph}")


def _buffer_rules(node: Node, buffer: Buffer, concrete: Concrete) -> Rules:
    yield buffer.dtype is node.dtype, "the buffer must have the value's dtype"
    yield concrete(buffer.shape) == concrete(node.shape), "the buffer must have the value's shape"
    yield len(buffer.strides) == node.ndim, "the buffer must have one stride a dim"


def _output_rules(node: Node, buffer: Buffer, concrete: Concrete) -> Rules:
    yield from _buffer_rules(node, buffer, concrete)
    shape = concrete(buffer.shape)
    moves = all(size < 2 or stride for size, stride in zip(shape, concrete(buffer.strides), strict=True))
    yield moves or 0 in shape, "a written buffer must not be broadcast"


def _node_rules(node: Node, concrete: Concrete) -> Rules:
    yield len(node.args) == node.op.arity or (node.op.arity is None and bool(node.args)), "wrong arity"
    shape = concrete(node.shape)
    yield all(size >= 0 for size in shape), "sizes must not be negative"
    if node.op is ops.INPUT:
        yield node.attr.address is not None, "an input must have an address"
        yield from _buffer_rules(node, node.attr, concrete)
    elif node.op.is_elementwise:
        yield from _elementwise_rules(node, concrete)
    elif node.op is ops.PRODUCT:
        x, w = (concrete(arg.shape) for arg in node.args)
        yield len(x) == len(w) in (2, 3) and (x[:-2], x[-1]) == (w[:-2], w[-1]), "the operands do not match"
        yield shape == (*x[:-1], w[-2]), "wrong shape"
    elif node.op is ops.UNPACK:
        for name, array in zip(node.attr.arrays, node.args, strict=True):
            wanted = [-(-shape[0] // TILE), node.attr.count(name, shape[1]), TILE]
            yield [*concrete(array.shape)] == wanted, f"the {name} have the wrong shape"
    elif node.op is ops.ATTENTION:
        q, k, v, *mask = (concrete(arg.shape) for arg in node.args)
        yield k == (q[0], *v[1:3], q[3]) and q[1] % k[1] == 0, "the operands do not match"
        yield shape == (*q[:3], v[3]) and mask in ([], [(*q[:3], k[2])]), "wrong shape"
    elif node.op is ops.ARGTOPK:
        *rows, length = concrete(node.args[0].shape)
        yield shape == (*rows, node.attr[0]) and node.attr[0] <= length, "wrong shape"
    elif node.args:
        yield node.op is ops.CAST or node.dtype is node.args[0].dtype, "only a cast changes the dtype"
        yield from _shape_rules(node, shape, concrete)


def _elementwise_rules(node: Node, concrete: Concrete) -> Rules:
    try:
        result = node.op.result_dtype([arg.dtype for arg in node.args])
    except AssertionError as error:
        yield False, str(error)
    yield node.dtype is result, f"the result must be {result}"
    yield concrete(node.shape) == concrete(broadcast_shape([arg.shape for arg in node.args])), "wrong shape"
    yield from _broadcast_rules(node, concrete)


def _broadcast_rules(node: Node, concrete: Concrete) -> Rules:
    for arg in node.args:
        yield arg.ndim <= node.ndim, "an operand has too many dims"
        pairs = zip(arg.shape[::-1], concrete(arg.shape)[::-1], concrete(node.shape)[::-1], strict=False)
        yield all(size == 1 or own == full for size, own, full in pairs), "only a literal 1 is broadcast"


def _index_rules(
    axes: ops.Axes,
    table: tuple[int, ...],
    positions: tuple[int, ...],
    indices: Sequence[Node],
    concrete: Concrete,
) -> Rules:
    yield len(axes) == len(table) and axes.count(None) == len(indices), "one axis a dim, and one index a None"
    followed = [(size, axis) for size, axis in zip(table, axes, strict=True) if axis is not None]
    yield all(size in (1, positions[axis]) for size, axis in followed), "a dim must match its axis"
    for index in indices:
        yield index.dtype is int64 and index.ndim == len(positions), "an index must be int64, of full rank"
        pairs = zip(index.shape, concrete(index.shape), positions, strict=True)
        yield all(size == 1 or own == full for size, own, full in pairs), "only a literal 1 is broadcast"


def _shape_rules(node: Node, shape: tuple[int, ...], concrete: Concrete) -> Rules:
    source = concrete(node.args[0].shape)
    match node.op:
        case ops.EXPAND | ops.ACCUMULATE:
            yield from _broadcast_rules(node, concrete)
        case ops.RESHAPE:
            yield math.prod(shape) == math.prod(source), "it must keep the number of elements"
        case ops.PERMUTE:
            yield sorted(node.attr) == list(range(len(source))), "the order must name each dim once"
            yield shape == tuple(source[dim] for dim in node.attr), "wrong shape"
        case ops.SLICE:
            dim, start, step = node.attr
            (first,) = concrete((start,))
            ends = (first, first + (shape[dim] - 1) * step) if shape[dim] else ()
            yield all(0 <= end < source[dim] for end in ends), "it must stay inside its source"
            yield shape == resized(source, dim, shape[dim]), "wrong shape"
        case ops.CAT:
            dim, pieces = node.attr, [concrete(arg.shape) for arg in node.args]
            yield all(arg.dtype is node.dtype for arg in node.args), "pieces must share a dtype"
            length = sum(piece[dim] for piece in pieces)
            yield all(shape == resized(piece, dim, length) for piece in pieces), "the pieces must fill it"
        case ops.REDUCE:
            kind, dims = node.attr
            yield (
                bool(ops.OPS[kind].reducer) and not node.dtype.is_half,
                f"no {kind} reduction of {node.dtype}",
            )
            yield shape == tuple(1 if dim in dims else size for dim, size in enumerate(source)), "wrong shape"
        case ops.GATHER:
            yield from _index_rules(node.attr, source, shape, node.args[1:], concrete)
        case ops.SCATTER:
            yield shape == source and node.args[1].dtype is node.dtype.compute, "wrong shape or dtype"
            yield from _index_rules(
                node.attr.axes, source, concrete(node.args[1].shape), node.args[2:], concrete
            )
        case ops.SCAN:
            yield all(concrete(arg.shape) == shape for arg in node.args), "its operands must have its shape"
            yield (
                node.dtype.compute is node.dtype and shape[node.attr.dim] > 1,
                "nothing to scan in that type",
            )
        case _:
            yield shape == source, "it must keep its operand's shape"
