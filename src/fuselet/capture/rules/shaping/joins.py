"""New tensors that rearrange old ones: cat, stack, pad, flip, roll and repeats. All are index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fuselet.capture.rules.arguments import dimension, integer, integers, new_shape, same_shape, wrap_dims
from fuselet.capture.rules.call import Call, layout
from fuselet.capture.rules.registry import bare_rule, rule
from fuselet.capture.rules.shaping.indexing import narrow, part
from fuselet.capture.rules.shaping.views import unsqueeze
from fuselet.capture.values import strides
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import bool_
from fuselet.ir.graph import Node, resized
from fuselet.ir.sizes import Size, product
from fuselet.passes.autodiff import with_zero_gradient

# Each piece starts at the sum of the lengths before it, so the time to compile grows with their square.
_MOST_LENGTHS = 256


@rule("cat concat concatenate", probed=False)
def cat(call: Call, tensors: Sequence[Traced], dim: Any = 0) -> Traced:
    # A tensor of shape (0,) may join any others.
    joined = [x for x in tensors if x.shape != (0,)] or tensors[:1]
    first = joined[0]
    require(first.ndim > 0, "tensors with no dims")
    at = call.dim(dim, first.ndim)
    call.probe(torch.cat, tensors, at)
    lengths = {call.shapes.resolve(x.shape[at]) for x in joined}
    unknown = sum(not isinstance(length, int) for length in lengths)
    require(unknown <= _MOST_LENGTHS, f"more than {_MOST_LENGTHS} tensors whose lengths may differ")
    pieces = []
    for x in joined:
        shape = resized(first.shape, at, x.shape[at])
        require(same_shape(call.shapes, x.shape, shape), "sizes that do not match")
        pieces.append(call.respell(call.value(x), shape))
    formats = {strides.suggested_format(call.shapes, layout(x)) for x in tensors}
    memory_format = formats.pop() if len(formats) == 1 else torch.contiguous_format
    node = graph.cat(pieces, at)
    if empty := [x.node for x in tensors if x.requires_grad and 0 in x.shape]:
        node = with_zero_gradient(node, *empty)
    return call.fresh(node, strides.in_format(node.shape, memory_format))


@rule("stack", probed=False)
def stack(call: Call, tensors: Sequence[Traced], dim: Any = 0) -> Traced:
    require(
        all(same_shape(call.shapes, x.shape, tensors[0].shape) for x in tensors), "sizes that do not match"
    )
    stacked, first = cat(call, [unsqueeze(call, x, dim) for x in tensors], dim), tensors[0]
    if (at := call.dim(dim, stacked.ndim)) == first.ndim or 0 in first.shape:
        return stacked
    # Eager joins them along a dim that they have, and splits that. So their own format is the result's.
    steps = cat(call, tensors, at).strides
    return call.fresh(stacked.node, (*steps[:at], steps[at] * first.shape[at], *steps[at:]))


def _with_dims(call: Call, x: Traced, ndim: int) -> Traced:
    while x.ndim < ndim:
        x = unsqueeze(call, x, 0)
    return x


@rule("hstack", probed=False)
def hstack(call: Call, tensors: Sequence[Traced]) -> Traced:
    return cat(call, [_with_dims(call, x, 1) for x in tensors], int(tensors[0].ndim > 1))


@rule("vstack row_stack", probed=False)
def vstack(call: Call, tensors: Sequence[Traced]) -> Traced:
    return cat(call, [_with_dims(call, x, 2) for x in tensors], 0)


@bare_rule("pad")
def pad(call: Call, x: Traced, pad: Any, mode: str = "constant", value: Any = None) -> Traced:
    if mode == "constant":
        return constant_pad(call, x, pad, 0 if value is None else value)
    shapes, amounts = call.shapes, integers(pad)
    call.probe(torch.nn.functional.pad, x, (0,) * len(amounts), mode, value)
    is_plain = strides.suggested_format(shapes, layout(x)) == torch.contiguous_format
    require(
        0 not in x.shape and (is_plain or mode == "circular"),
        "no elements, or a layout that varies by device",
    )
    node = x.node.widen()
    for dim, sides in zip(reversed(range(x.ndim)), zip(amounts[::2], amounts[1::2]), strict=False):
        cuts, added = ([shapes.dimension(shapes.max(sign * n, 0)) for n in sides] for sign in (-1, 1))
        require(shapes.less(cuts[0] + cuts[1], x.shape[dim]), "padding that crops everything")
        if mode == "circular":  # It alone crops first.
            node, cuts = _cropped(call, node, dim, *cuts), [0, 0]
        node = _cropped(call, _extended(call, node, dim, mode, *added), dim, *cuts)
    return call.fresh(node.cast(call.dtype))  # The CPU's autocast pads in float32.


def _cropped(call: Call, node: Node, dim: int, before: Size, after: Size) -> Node:
    return node.slice(dim, before, call.shapes.dimension(node.shape[dim] - before - after))


def _extended(call: Call, node: Node, dim: int, mode: str, before: Size, after: Size) -> Node:
    size = node.shape[dim]
    if mode == "replicate":
        edges = (0, before), (size - 1, after)
        head, tail = (node.slice(dim, at, 1).expand(resized(node.shape, dim, n)) for at, n in edges)
    else:
        require(
            all(call.shapes.at_least(size - (mode == "reflect"), n) for n in (before, after)),
            "too much padding",
        )
        starts, step = ((before, size - 2), -1) if mode == "reflect" else ((size - before, 0), 1)
        head, tail = (node.slice(dim, start, n, step) for start, n in zip(starts, (before, after)))
    return graph.cat([head, node, tail], dim)


@bare_rule("constant_pad_nd")
def constant_pad(call: Call, x: Traced, pad: Any, value: Any = 0) -> Traced:
    shapes, amounts = call.shapes, integers(pad)
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.ndim, "the wrong number of amounts")
    sides = dict(zip(reversed(range(x.ndim)), zip(amounts[::2], amounts[1::2], strict=True), strict=False))
    kept = x
    for dim, amount in sides.items():
        before, after = (-shapes.min(side, 0) for side in amount)
        kept = narrow(call, kept, dim, before, kept.shape[dim] - before - after)
    if all(shapes.at_least(0, amount) for amount in amounts):
        return call.like(kept.node, kept)
    node, filler = kept.node, call.parameter(value, x.dtype)
    for dim, amount in sides.items():
        ends = [filler.expand(resized(node.shape, dim, shapes.dimension(shapes.max(n, 0)))) for n in amount]
        node = graph.cat([ends[0], node, ends[1]], dim)
    require(all(node.shape[dim] != 0 for dim in sides), "a padded dim of size 0")
    if 0 in kept.shape:
        node = with_zero_gradient(node, x.node)
    return call.fresh(node, strides.in_format(node.shape, strides.suggested_format(shapes, layout(x))))


@bare_rule("flip")
def flip(call: Call, x: Traced, *flipped: Any, dims: Any = None) -> Traced:
    node = x.node
    for dim in wrap_dims(call.shapes, flipped if dims is None else dims, x.ndim):
        if x.ndim and x.shape[dim] not in (0, 1):
            node = node.slice(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return call.like(node, x)


@bare_rule("flipud")
def flipud(call: Call, x: Traced) -> Traced:
    require(x.ndim >= 1, "a tensor with no dims")
    return flip(call, x, 0)


@bare_rule("fliplr")
def fliplr(call: Call, x: Traced) -> Traced:
    return flip(call, x, 1)


@bare_rule("roll")
def roll(call: Call, x: Traced, shifts: Any, dims: Any = ()) -> Any:
    if 0 in x.shape:
        return call.like(x.node, x)
    if not integers(dims):
        flat = roll(call, call.run(torch.ravel, x), shifts, 0)
        return call.fresh(flat.node.reshape(x.shape))
    require(x.ndim > 0, "a tensor with no dims")
    require(x.device.type == "cpu" or x.strides == strides.contiguous(x.shape), "its layout varies by device")
    for shift, dim in zip(integers(shifts), integers(dims), strict=True):
        at = call.dim(dim, x.ndim)
        size = x.shape[at]
        cut = size - shift if call.shapes.less(0, shift) else -shift
        if call.shapes.less(cut, 0) or call.shapes.less(size, cut):
            cut = cut % size
        x = cat(call, [part(call, x, at, cut, size - cut), part(call, x, at, 0, cut)], at)
    return x


def _repeated(node: Node, dim: int, count: Size, each: bool) -> Node:
    """`count` times each element along `dim`, or else the whole of it."""
    at = dim + each
    column = node.reshape((*node.shape[:at], 1, *node.shape[at:]))
    return column.expand(resized(column.shape, at, count)).reshape(
        resized(node.shape, dim, node.shape[dim] * count)
    )


@bare_rule("Tensor.repeat")
def repeat(call: Call, x: Traced, *sizes: Any, repeats: Any = None) -> Traced:
    counts = new_shape(call.shapes, sizes if repeats is None else repeats)
    require(len(counts) >= x.ndim, "fewer counts than dims")
    node = _with_dims(call, x, len(counts)).node
    for dim, count in enumerate(counts):
        node = node if count == 1 else _repeated(node, dim, count, each=False)
    return call.fresh(node)


@bare_rule("tile")
def tile(call: Call, x: Traced, *sizes: Any, dims: Any = None) -> Traced:
    counts = integers(sizes if dims is None else dims)
    return repeat(call, x, (1,) * (x.ndim - len(counts)) + counts)


@bare_rule("repeat_interleave")
def repeat_interleave(
    call: Call, x: Traced, repeats: Any, dim: Any = None, *, output_size: Any = None
) -> Traced:
    node = x.node.reshape([product(x.shape)]) if dim is None else x.node
    require(node.ndim > 0, "a tensor with no dims")
    at = 0 if dim is None else call.dim(dim, x.ndim)
    if isinstance(repeats, Traced):
        from fuselet.capture.rules.indexing.searches import repeat_each

        return call.fresh(repeat_each(call, node, at, repeats, output_size))
    node = _repeated(node, at, dimension(call.shapes, repeats), each=True)
    require(
        output_size is None or call.shapes.equal(integer(output_size), node.shape[at]),
        "the wrong output_size",
    )
    return call.fresh(node)


@rule("outer ger")
def outer(call: Call, x: Traced, vec2: Traced) -> Any:
    return call.run(torch.mul, unsqueeze(call, x, 1), vec2)


@rule("diff", probed=False, writable=False)
def diff(call: Call, x: Traced, n: Any = 1, dim: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    require(x.ndim > 0, "a tensor with no dims")
    at, order = call.dim(dim, x.ndim), call.shapes.pin(integer(n))
    pieces = [piece for piece in (prepend, x, append) if piece is not None]
    require(all(piece.ndim == x.ndim for piece in pieces), "sizes that do not match")
    x = cat(call, pieces, at) if len(pieces) > 1 else x
    require(order > 0 and call.shapes.less(order, x.shape[at]), "no differences")
    subtract = torch.logical_xor if x.dtype is bool_ else torch.sub
    for _ in range(order):
        x = call.run(subtract, *(part(call, x, at, start, x.shape[at] - 1) for start in (1, 0)))
    return x


@bare_rule("cross linalg_cross")
def cross(call: Call, x: Traced, other: Traced, dim: Any = None) -> Traced:
    require(dim is not None or call.func.__name__ == "linalg_cross", "eager looks for a dim of size 3")
    require(
        x.ndim == other.ndim > 0 and x.dtype is other.dtype is not bool_, "operands of two ranks or dtypes"
    )
    at = call.dim(-1 if dim is None else dim, x.ndim)
    require(all(call.shapes.equal(each.shape[at], 3) for each in (x, other)), "vectors not of length 3")
    a, b = ([part(call, each, at, k, 1).node.widen() for k in range(3)] for each in (x, other))
    terms = (call.align(a[k - 2], b[k - 1], a[k - 1], b[k - 2]) for k in range(3))
    return call.fresh(graph.cat([p * q - r * s for p, q, r, s in terms], at).cast(x.dtype))
