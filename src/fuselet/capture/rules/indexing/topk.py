"""`topk` along the last dim, from a pass for each of a few results, or else from `argtopk` and a gather."""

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
from fuselet.ir import graph, ops
from fuselet.ir.dtypes import bool_, int64
from fuselet.ir.graph import Node, where
from fuselet.ir.sizes import Size
from fuselet.passes.autodiff import with_gradient
from fuselet.passes.topk import Keys, keys_of

LARGEST_K = 64
# Up to here, one pass over the row for each result is quickest.
_MOST_PASSES, _LONGEST_FOR_PASSES = 8, 2048


def _takes_passes(call: Call, k: int, length: Size) -> bool:
    """Each pass repeats part of those before it, so the CPU's own kernel soon wins."""
    longest = _LONGEST_FOR_PASSES // (k * k if k > 2 and call.device.type == "cpu" else 1)
    return k <= _MOST_PASSES and call.shapes.at_least(longest, length)


def _by_passes(keys: Keys, k: int) -> list[Node]:
    last, positions, left = keys.major.ndim - 1, [], keys
    for _ in range(k):
        best = left.best(last)
        positions.append(best.position())
        is_left = best.beats(keys)
        left = keys.map(lambda node, is_left=is_left: where(is_left, node, int64.lowest))
    return positions


@rule("topk", probed=False, writable=False)
def topk(call: Call, x: Traced, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True) -> Any:
    last, count = x.ndim - 1, call.shapes.pin(arguments.integer(k))
    require(x.ndim > 0 and call.dim(dim, x.ndim) == last and 0 not in x.shape, "another dim than the last")
    require(x.dtype is not bool_ and not x.dtype.is_float8, "a dtype that torch refuses")
    length = x.shape[last]
    require(0 < count <= LARGEST_K and call.shapes.at_least(length, count), f"k is not from 1 to {LARGEST_K}")
    require(call.shapes.less(length, 1 << 31), "a row of 2**31 values")
    source = x.node.widen()
    if _takes_passes(call, count, length):
        positions = _by_passes(keys_of(source.detach(), largest), count)
        values, indices = (
            graph.cat([_value_at(source, at) for at in positions], last),
            graph.cat(positions, last),
        )
    else:
        indices = Node(
            ops.ARGTOPK, [x.node.detach()], int64, (*x.shape[:last], count), (count, bool(largest))
        )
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
