"""Flattens the graph of one item of some lists to one dim, so that it serves items of any rank.

Afterwards a node has the shape `(LENGTH,)` if it has a value for each element, and `()` if it has only one.
That is possible when the graph is elementwise but for reductions over whole tensors, and reads of a first
element, such as a variance makes. Elements are then taken in memory order, which the caller must find to be
the same in all of the item's tensors.
"""

from __future__ import annotations

from collections.abc import Set

from fuselet.errors import Unsupported
from fuselet.ir import ops, reals, sizes
from fuselet.ir.graph import Buffer, Graph, Node, in_order
from fuselet.ir.sizes import Shape, Symbol

LENGTH = Symbol("length", 1).size

_NOT_WHOLE = "it broadcasts, slices or reduces along only some dims"


def flatten(graph: Graph, shape: Shape, varying: Set[Symbol]) -> Graph:
    """`graph` is simplified, and `shape` is the item's. The `varying` symbols differ from item to item.

    Outputs keep their order. Those that have no elements get the shape `(0,)`.
    """
    count = sizes.product(shape)

    def flat_buffer(buffer: Buffer, is_written: bool) -> Buffer:
        is_shared = buffer.address is not None and varying.isdisjoint(reals.symbols(buffer.address))
        if is_shared and is_written:
            raise Unsupported("it writes to a tensor that all items share")
        if not is_shared and (buffer.shape == shape or sizes.product(buffer.shape) == count == 1):
            return Buffer(buffer.dtype, (0 if count == 0 else LENGTH,), (1,), buffer.address)
        if sizes.product(buffer.shape) != 1:
            whose = "a shared tensor" if is_shared else "a result"
            raise Unsupported(f"{whose} has neither one element nor the place of an item's tensor")
        return Buffer(buffer.dtype, (), (), buffer.address)

    flat: dict[Node, Node] = {}
    parts: dict[Node, Node] = {}  # those that start where a flat node does, and so have its first element

    def whole(node: Node) -> Node:
        if node not in flat:
            raise Unsupported(_NOT_WHOLE)
        return flat[node]

    for node in graph.nodes():
        is_prefix = node.op is ops.SLICE and node.attr[1] == 0 and sizes.product(node.shape) != count
        if is_prefix or (node.op is ops.RESHAPE and node.args[0] in parts):
            source = parts[node.args[0]] if node.args[0] in parts else whole(node.args[0])
            if sizes.product(node.shape) == 1:
                flat[node] = _first_element(source)
            else:
                parts[node] = source
            continue
        args = list(map(whole, node.args))
        if sizes.product(node.shape) not in (1, count):
            raise Unsupported(_NOT_WHOLE)
        if node.op is ops.INPUT:
            buffer = flat_buffer(node.attr, False)
            flat[node] = Node(ops.INPUT, (), node.dtype, buffer.shape, buffer)
        elif node.op is ops.SCALAR and node.attr == count and not isinstance(count, int):
            flat[node] = Node(ops.SCALAR, (), node.dtype, (), LENGTH)
        elif node.op is ops.REDUCE and sizes.product(node.shape) == 1:
            flat[node] = Node(ops.REDUCE, args, node.dtype, (), node.attr[0])
        elif node.op in (ops.RESHAPE, ops.EXPAND) or (node.op.is_view and not args[0].shape):
            flat[node] = args[0]
        elif node.op.is_elementwise or node.op in (ops.CONST, ops.SCALAR, ops.CAST):
            longest = max((arg.shape for arg in args), key=len, default=())
            flat[node] = Node(node.op, args, node.dtype, longest, node.attr)
        else:
            raise Unsupported(f"it depends on where elements lie ({node.op})")
    return Graph([(whole(node), flat_buffer(buffer, True)) for node, buffer in graph.outputs])


def _first_element(root: Node) -> Node:
    """Of a flat node. It is first in memory too, whatever the order of the dims."""
    firsts: dict[Node, Node] = {}
    for node in in_order([root], lambda node: not node.shape):
        if not node.shape:
            firsts[node] = node
        elif node.op is ops.INPUT:
            firsts[node] = Node(ops.INPUT, (), node.dtype, (), Buffer(node.dtype, (), (), node.attr.address))
        else:
            firsts[node] = Node(node.op, [firsts[arg] for arg in node.args], node.dtype, (), node.attr)
    return firsts[root]
