"""Cuts a long scan into pieces that blocks can share: a scan of each piece, and a scan of their totals."""

from __future__ import annotations

from fuselet.ir import graph, ops, sizes
from fuselet.ir.graph import Graph, Node, resized
from fuselet.ir.shapes import Shapes

_PIECE = 4096


def cut_long_scans(whole: Graph, shapes: Shapes, longest: int) -> Graph:
    copies: dict[Node, Node] = {}
    for node in whole.nodes():
        args = tuple(copies[arg] for arg in node.args)
        copy = node if args == node.args else Node(node.op, args, node.dtype, node.shape, node.attr)
        copies[node] = _cut(copy, shapes, longest) if node.op is ops.SCAN else copy
    return Graph([(copies[node], buffer) for node, buffer in whole.outputs])


def _cut(node: Node, shapes: Shapes, longest: int) -> Node:
    if node.op is not ops.SCAN or shapes.at_least(longest, node.shape[node.attr.dim]):
        return node
    kind, dim, reverse, exclusive = node.attr
    length = node.shape[dim]
    count = sizes.ceil_div(length, _PIECE)
    count = count if isinstance(count, int) else shapes.symbol("pieces", shapes.hint(count), 2, count).size
    spare = resized(node.shape, dim, shapes.dimension(count * _PIECE - length))
    padded, in_pieces = resized(node.shape, dim, count * _PIECE), (*node.shape[:dim], count, _PIECE)
    operands = [
        graph.cat([arg, arg.like(nothing, spare)], dim).reshape((*in_pieces, *node.shape[dim + 1 :]))
        for arg, nothing in zip(node.args, ops.scan_identity(kind, node.dtype), strict=True)
    ]

    def within(exclusive: bool) -> list[Node]:
        factors = [operands[0].scan("mul", dim + 1, reverse, exclusive)] * (kind == "linear")
        return [*factors, operands[0].scan(kind, dim + 1, reverse, exclusive, *operands[1:])]

    first, *rest = (part.slice(dim + 1, 0 if reverse else _PIECE - 1, 1) for part in within(False))
    state, own = _cut(first.scan(kind, dim, reverse, True, *rest), shapes, longest), within(exclusive)
    if kind == "linear":
        result = (state.eq(0) & ~own[0].is_nan()).select(own[1], own[0] * state + own[1])
    else:
        result = state.apply(kind, *own)
    return result.reshape(padded).slice(dim, 0, length)
