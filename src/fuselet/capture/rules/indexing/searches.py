"""Binary searches, as chains of gathers: searchsorted, bucketize, and repeats of known total size."""

from __future__ import annotations

from typing import Any

from fuselet.capture.rules import arguments
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.indexing.indices import in_range, index_values, placed, take
from fuselet.capture.rules.registry import bare_rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import bool_, int32, int64
from fuselet.ir.graph import Node, resized
from fuselet.ir.sizes import product

# The number of steps is a multiple of this, so that lengths within a factor of 16 share a kernel.
_STEPS_AT_ONCE = 4

# `isin` compares every pair.
_MOST_COMPARED = 64


def search(call: Call, ordered: Node, values: Node, right: bool, order: Node | None = None) -> Node:
    """Where each value would go in the last dim of `ordered`. The steps are eager's, so NaNs fare alike."""
    length, steps = ordered.shape[-1], 0
    while call.shapes.at_least(length, 1 << steps):
        steps += _STEPS_AT_ONCE
    axes = (*range(ordered.ndim - 1), None)
    low, high = graph.const(0, int64, values.shape), graph.scalar(length).expand(values.shape)
    for _ in range(steps):
        middle = (low + high).apply("shr", 1)
        place = middle if order is None else order.gather(axes, values.shape, middle)
        found = ordered.gather(axes, values.shape, place)
        is_beyond = ~(found > values if right else found >= values) & (low < high)
        low, high = is_beyond.select(middle + 1, low), is_beyond.select(high, middle)
    return low


@bare_rule("searchsorted")
def searchsorted(
    call: Call,
    sorted_sequence: Traced,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool | None = None,
    side: str | None = None,
    sorter: Traced | None = None,
) -> Traced:
    sequence, shape = sorted_sequence, x.shape if isinstance(x, Traced) else ()
    require(side in (None, "right") or (side == "left" and not right), "sides that disagree")
    require(sequence.ndim > 0 and sequence.dtype is not bool_, "a sequence with no dims, or of bools")
    is_batched = len(shape) == sequence.ndim and arguments.same_shape(
        call.shapes, shape[:-1], sequence.shape[:-1]
    )
    require(sequence.ndim == 1 or is_batched, "sizes that do not match")
    require(not out_int32 or call.shapes.less(sequence.shape[-1], 2**31 - 1), "a sequence that is too long")
    dtype, order = call.common_dtype(sequence, x), None
    if sorter is not None:
        require(arguments.same_shape(call.shapes, sorter.shape, sequence.shape), "sizes that do not match")
        order = in_range(call, index_values(call, sorter, [int64]), sequence.shape[-1], RuntimeError)
    ordered, values = (call.load(each, dtype).detach() for each in (sequence, x))
    places = search(call, ordered, values, bool(right) or side == "right", order)
    return call.fresh(places.cast(int32 if out_int32 else int64))


@bare_rule("bucketize")
def bucketize(
    call: Call, x: Any, boundaries: Traced, *, out_int32: bool = False, right: bool = False
) -> Traced:
    require(boundaries.ndim == 1, "boundaries that are no vector")
    return searchsorted(call, boundaries, x, out_int32=out_int32, right=right)


@bare_rule("isin")
def isin(call: Call, elements: Traced, test_elements: Traced, *, invert: bool = False) -> Traced:
    require(len(call.tensors) == 2, "a number as an operand")
    count = product(test_elements.shape)
    require(count != 0 and call.shapes.at_least(_MOST_COMPARED, count), "so many values that sorting pays")
    require(bool_ not in (elements.dtype, test_elements.dtype), "a dtype that torch refuses")
    require(not any(x.dtype.is_float for x in call.tensors), "floats, which eager compares in several ways")
    values, wanted = (x.node.cast(int64) for x in (elements, test_elements))
    matches = values.reshape((*elements.shape, 1)).eq(wanted.reshape([count])).cast(int32)
    found = matches.sum([elements.ndim]).reshape(elements.shape)
    return call.fresh(found.eq(0) if invert else found.ne(0))


def repeat_each(call: Call, source: Node, dim: int, repeats: Traced, output_size: Any) -> Node:
    """`repeat_interleave` with a count for each element along `dim`."""
    require(output_size is not None, "its shape depends on data")
    length, total = source.shape[dim], arguments.dimension(call.shapes, output_size)
    fits = repeats.ndim <= 1 and (product(repeats.shape) == 1 or call.shapes.equal(repeats.shape[0], length))
    require(fits and 0 not in (*source.shape, total), "counts that do not match, or no elements")
    counts = index_values(call, repeats).expand([length])
    is_wrong = (counts < 0) | counts.sum([0]).ne(graph.scalar(total))
    call.scope.raise_if(
        is_wrong, RuntimeError("repeats must not be negative, and must add up to output_size")
    )
    places = search(call, counts.scan("add", 0), graph.iota((total,), 0), right=True)
    axes = [None if axis == dim else axis for axis in range(source.ndim)]
    return take(call, source, axes, resized(source.shape, dim, total), placed(places, dim, source.ndim))
