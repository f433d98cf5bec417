"""Rewrites `argtopk` as maxima, counts and gathers, for a target that has no kernel for it."""

from __future__ import annotations

from typing import Any

from fuselet.ir import graph, ops
from fuselet.ir.dtypes import float32, float64, int32, int64
from fuselet.ir.graph import Graph, Node, where
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size, product
from fuselet.records import NamedTuple

_LOW = (1 << 32) - 1
# Ranking by counting compares every pair, so it gets only rows of a few times k, or few pairs in all.
_RANKED, _SHORTEST_TO_CUT, _FEW_PAIRS = 3, 96, 1 << 22


def expand_topk(whole: Graph, shapes: Shapes) -> Graph:
    copies: dict[Node, Node] = {}
    for node in whole.nodes():
        args = tuple(copies[arg] for arg in node.args)
        if node.op is ops.ARGTOPK:
            k, largest = node.attr
            copies[node] = _select(shapes, keys_of(args[0].widen(), largest), k)
        else:
            copies[node] = (
                node if args == node.args else Node(node.op, args, node.dtype, node.shape, node.attr)
            )
    return Graph([(copies[node], buffer) for node, buffer in whole.outputs])


class Keys(NamedTuple):
    """Distinct within a row, and largest for the best value. `minor` breaks the ties of a 64-bit `major`."""

    major: Node
    minor: Node | None

    def map(self, change: Any) -> Keys:
        return Keys(*(None if node is None else change(node) for node in self))  # type: ignore[arg-type]

    def beats(self, other: Keys) -> Node:
        if self.minor is None or other.minor is None:
            return self.major > other.major
        return (self.major > other.major) | (self.major.eq(other.major) & (self.minor > other.minor))

    def best(self, dim: int) -> Keys:
        major = self.major.reduce("maximum", [dim])
        if self.minor is None:
            return Keys(major, None)
        return Keys(major, where(self.major.eq(major), self.minor, int64.lowest).reduce("maximum", [dim]))

    def position(self) -> Node:
        return _LOW - (self.major & _LOW) if self.minor is None else -self.minor


def keys_of(x: Node, largest: bool) -> Keys:
    """As in torch, NaN is above every number. A lower position wins a tie."""
    order = x
    if x.dtype.is_float:
        bits = x.apply("float_bits" if x.dtype is float32 else "double_bits")
        magnitude = bits & bits.dtype.highest
        order = where(x.is_nan(), bits.dtype.highest, where(bits < 0, -magnitude, magnitude))
    order = order.cast(int64) if largest else ~order.cast(int64)
    position = graph.iota(x.shape, x.ndim - 1)
    if x.dtype in (float64, int64):
        return Keys(order, (-position).expand(x.shape))
    return Keys(order.apply("shl", 32) + (_LOW - position), None)


def _select(shapes: Shapes, keys: Keys, k: int) -> Node:
    """The places of the `k` largest keys of each row, the largest first."""
    *rows, length = keys.major.shape
    last = len(rows)

    def shaped(keys: Keys, *tail: Size) -> Keys:
        return keys.map(lambda node: node.reshape((*rows, *tail)))

    is_short = shapes.at_least(max(_RANKED * k, _SHORTEST_TO_CUT), length)
    if is_short or shapes.at_least(_FEW_PAIRS // shapes.hint(length), product([*rows, length])):
        above = shaped(keys, 1, length).beats(shaped(keys, length, 1)).cast(int32)
        rank = above.sum([last + 1]).reshape((*rows, 1, length))
        shape = (*rows, k, length)
        is_it = rank.eq(graph.iota(shape, last).cast(int32))
        return (
            where(is_it, graph.iota(shape, last + 1).cast(int32), 0)
            .sum([last + 1])
            .reshape((*rows, k))
            .cast(int64)
        )

    # The best k lie in the k groups that have the best maxima, or in the tail that fits no group.
    size = 2
    while shapes.at_least(length, 2 * size * size * k):
        size *= 2
    groups = shapes.dimension(length // size)
    tail = shapes.dimension(shapes.resolve(length - groups * size))
    maxima = shaped(keys.map(lambda node: node.slice(last, 0, groups * size)), size, groups).best(last)
    chosen = _select(shapes, shaped(maxima, groups), k).reshape((*rows, 1, k))
    members = chosen + graph.iota((*rows, size, k), last) * graph.scalar(groups)
    rest = (graph.iota((*rows, tail), last) + graph.scalar(groups * size)).expand((*rows, tail))
    places = graph.cat([members.reshape((*rows, size * k)), rest], last)
    return places.take_along(last, _select(shapes, keys.map(lambda node: node.take_along(last, places)), k))
