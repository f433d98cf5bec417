"""Online softmax: the maximum and the sum of exponentials of a long row, from one read of it.

Each piece of the row stays on the chip for its own maximum and for the sum below that. The sums are then
scaled to the row's maximum, and added.
"""

from __future__ import annotations

import math

from fuselet.ir import graph, ops
from fuselet.ir.graph import Graph, Node, resized
from fuselet.ir.shapes import Shapes

_EXPONENTIALS = (ops.EXP, ops.ELEMENTWISE["exp_up_to_one"])


def cut_long_softmaxes(whole: Graph, shapes: Shapes, longest: int, longest_written: int, piece: int) -> Graph:
    """Of rows over `longest` elements. One that is written too is read again, so it has its own limit."""
    nodes, sums = whole.nodes(), {}
    for node in nodes:
        if (top := _maximum_below(node)) is None:
            continue
        length = top.args[0].shape[top.attr[1][0]]
        is_written = any(length in output.shape for output, _ in whole.outputs)
        if shapes.less(longest_written if is_written else longest, length):
            sums[node] = top
    if not sums:
        return whole
    copies: dict[Node, Node] = {}
    pieces: dict[Node, tuple[Node, Node]] = {}
    for node in nodes:
        args = tuple(copies[arg] for arg in node.args)
        if node in sums.values():
            pieces[node] = _in_pieces(args[0], node.attr[1][0], shapes, piece)
            copies[node] = pieces[node][0].reduce(*node.attr)
        elif node in sums:
            (tops, totals), shift = pieces[sums[node]], copies[node.args[0].args[0].args[1]]
            copies[node] = (totals * (tops - shift).apply("exp")).reduce(*node.attr)
        else:
            copies[node] = (
                node if args == node.args else Node(node.op, args, node.dtype, node.shape, node.attr)
            )
    return Graph([(copies[node], buffer) for node, buffer in whole.outputs])


def _maximum_below(node: Node) -> Node | None:
    """If `node` is `sum(exp(x - shift))` along one dim, and the shift is made of `max(x)`: that maximum."""
    if node.op is not ops.REDUCE or node.attr[0] != "add" or len(node.attr[1]) != 1:
        return None
    if node.args[0].op not in _EXPONENTIALS or (shifted := node.args[0].args[0]).op is not ops.SUB:
        return None
    x, shift = shifted.args
    top = shift.args[-1] if shift.op is ops.WHERE else shift  # `logsumexp` shifts by 0 in place of infinity
    is_maximum = top.op is ops.REDUCE and top.attr == ("maximum", node.attr[1]) and top.args[0] is x
    return top if is_maximum and shift.shape == node.shape else None


def _in_pieces(x: Node, dim: int, shapes: Shapes, piece: int) -> tuple[Node, Node]:
    """The maximum of each piece along `dim`, and the sum of the exponentials below it.

    The last piece takes the remainder too, so that it is never short.
    """
    length = x.shape[dim]
    count = length // piece - 1
    if not isinstance(count, int):
        count = shapes.symbol("pieces", shapes.hint(count), 1, count).size
    rest = length - count * piece
    head = x.slice(dim, 0, count * piece).reshape((*x.shape[:dim], count, piece, *x.shape[dim + 1 :]))
    found = []
    for part, along, number in ((head, dim + 1, count), (x.slice(dim, count * piece, rest), dim, 1)):
        top = part.reduce("maximum", [along])
        # A piece of -inf adds nothing, and one with +inf adds infinity.
        total = (part - abs(top).eq(math.inf).select(0, top)).apply("exp_for_sum").sum([along])
        total = top.eq(math.inf).select(top, total)
        found.append([each.reshape(resized(x.shape, dim, number)) for each in (top, total)])
    tops, totals = (graph.cat(parts, dim) for parts in zip(*found, strict=True))
    return tops, totals
