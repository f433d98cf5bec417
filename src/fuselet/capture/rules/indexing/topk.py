"""`topk` along the last dim, from maxima, counts and gathers."""

from __future__ import annotations

import math
from typing import Any

import torch

from fuselet.capture.rules import arguments
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.indexing.indices import take
from fuselet.capture.rules.registry import rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import bool_, float32, float64, int32, int64
from fuselet.ir.graph import Node, where
from fuselet.ir.sizes import Size, product
from fuselet.passes.autodiff import with_gradient
from fuselet.records import NamedTuple

LARGEST_K = 64
_LOW = (1 << 32) - 1
# Up to here, one pass over the row for each result is quickest.
_MOST_PASSES, _LONGEST_FOR_PASSES = 8, 2048
# Ranking by counting compares every pair, so it gets only rows of a few times k, or few pairs in all.
_RANKED, _SHORTEST_TO_CUT, _FEW_PAIRS = 3, 96, 1 << 18


class _Keys(NamedTuple):
    """Distinct within a row, and largest for the best value. `minor` breaks the ties of a 64-bit `major`."""

    major: Node
    minor: Node | None

    def map(self, change: Any) -> _Keys:
        return _Keys(*(None if node is None else change(node) for node in self))  # type: ignore[arg-type]

    def beats(self, other: _Keys) -> Node:
        if self.minor is None or other.minor is None:
            return self.major > other.major
        return (self.major > other.major) | (self.major.eq(other.major) & (self.minor > other.minor))

    def best(self, dim: int) -> _Keys:
        major = self.major.reduce("maximum", [dim])
        if self.minor is None:
            return _Keys(major, None)
        return _Keys(major, where(self.major.eq(major), self.minor, int64.lowest).reduce("maximum", [dim]))

    def position(self) -> Node:
        return _LOW - (self.major & _LOW) if self.minor is None else -self.minor


def _keys(x: Node, largest: bool) -> _Keys:
    """As in torch, NaN is above every number. A lower position wins a tie."""
    order = x
    if x.dtype.is_float:
        bits = x.apply("float_bits" if x.dtype is float32 else "double_bits")
        magnitude = bits & bits.dtype.highest
        order = where(x.is_nan(), bits.dtype.highest, where(bits < 0, -magnitude, magnitude))
    order = order.cast(int64) if largest else ~order.cast(int64)
    position = graph.iota(x.shape, x.ndim - 1)
    if x.dtype in (float64, int64):
        return _Keys(order, (-position).expand(x.shape))
    return _Keys(order.apply("shl", 32) + (_LOW - position), None)


def _by_passes(keys: _Keys, k: int) -> list[Node]:
    last, positions, left = keys.major.ndim - 1, [], keys
    for _ in range(k):
        best = left.best(last)
        positions.append(best.position())
        is_left = best.beats(keys)
        left = keys.map(lambda node, is_left=is_left: where(is_left, node, int64.lowest))
    return positions


def _select(call: Call, keys: _Keys, k: int) -> Node:
    """The places of the `k` largest keys of each row, the largest first."""
    *rows, length = keys.major.shape
    last = len(rows)

    def shaped(keys: _Keys, *tail: Size) -> _Keys:
        return keys.map(lambda node: node.reshape((*rows, *tail)))

    is_short = call.shapes.at_least(max(_RANKED * k, _SHORTEST_TO_CUT), length)
    if is_short or call.shapes.at_least(_FEW_PAIRS // call.shapes.hint(length), product([*rows, length])):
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
    while call.shapes.at_least(length, 2 * size * size * k):
        size *= 2
    groups = call.shapes.dimension(length // size)
    tail = call.shapes.dimension(call.shapes.resolve(length - groups * size))
    maxima = shaped(keys.map(lambda node: node.slice(last, 0, groups * size)), size, groups).best(last)
    chosen = _select(call, shaped(maxima, groups), k).reshape((*rows, 1, k))
    members = chosen + graph.iota((*rows, size, k), last) * graph.scalar(groups)
    rest = (graph.iota((*rows, tail), last) + graph.scalar(groups * size)).expand((*rows, tail))
    places = graph.cat([members.reshape((*rows, size * k)), rest], last)
    return places.take_along(last, _select(call, keys.map(lambda node: node.take_along(last, places)), k))


@rule("topk", probed=False, writable=False)
def topk(call: Call, x: Traced, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True) -> Any:
    last, count = x.ndim - 1, call.shapes.pin(arguments.integer(k))
    require(x.ndim > 0 and call.dim(dim, x.ndim) == last and 0 not in x.shape, "another dim than the last")
    require(x.dtype is not bool_ and not x.dtype.is_float8, "a dtype that torch refuses")
    length = x.shape[last]
    require(0 < count <= LARGEST_K and call.shapes.at_least(length, count), f"k is not from 1 to {LARGEST_K}")
    require(call.shapes.less(length, 1 << 31), "a row of 2**31 values")
    source = x.node.widen()
    keys = _keys(source.detach(), largest)
    if count <= _MOST_PASSES and call.shapes.at_least(_LONGEST_FOR_PASSES, length):
        positions = _by_passes(keys, count)
        values, indices = (
            graph.cat([_value_at(source, at) for at in positions], last),
            graph.cat(positions, last),
        )
    else:
        indices = _select(call, keys, count)
        values = take(call, source, [*range(last), None], indices.shape, indices)
    pair: Any = torch.return_types.topk
    return pair([call.fresh(values.cast(x.dtype)), call.fresh(indices)])


def _value_at(x: Node, position: Node) -> Node:
    """As a reduction, which stays in the kernel that computes the row."""
    is_chosen, lowest = (
        graph.iota(x.shape, x.ndim - 1).eq(position),
        -math.inf if x.dtype.is_float else x.dtype.lowest,
    )
    value = where(is_chosen, x, lowest).reduce("maximum", [x.ndim - 1])
    return with_gradient(value, lambda g, y, x, is_chosen: [where(is_chosen, g, 0)], x, is_chosen)
