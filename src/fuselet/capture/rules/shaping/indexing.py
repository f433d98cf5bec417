"""Parts of a tensor: indexing, narrow, chunk, split and unbind."""

from __future__ import annotations

from typing import Any

from fuselet.capture.rules.arguments import integer, integers
from fuselet.capture.rules.call import Call, store
from fuselet.capture.rules.creating.conversions import fill_with
from fuselet.capture.rules.registry import bare_rule
from fuselet.capture.rules.shaping.reshapes import exact_quotient
from fuselet.capture.rules.shaping.views import squeeze, unsqueeze
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import bool_
from fuselet.ir.graph import resized
from fuselet.ir.sizes import Size, ceil_div, total

# Past this many pieces, one view each costs more to trace than torch takes to make them.
_MOST_PIECES = 256

# Each number of a list of indices takes a comparison in the kernel.
_LONGEST_LIST = 16


def part(call: Call, x: Traced, dim: int, start: Size, length: Size, step: int = 1) -> Traced:
    """A slice that is known to lie inside `x`."""
    shapes = call.shapes
    length = shapes.dimension(length)
    if x.requires_grad and length != 0:
        # The gradient pads the slice with zeros, and padding that is empty must be literally so.
        start = 0 if shapes.equal(start, 0) else start
        end = start + (length - 1) * step + 1
        if shapes.equal(end, x.shape[dim]) and shapes.resolve(end) != shapes.resolve(x.shape[dim]):
            x = x.view(resized(x.shape, dim, end), x.strides)
    return x.slice(dim, start, length, step)


def _axis(call: Call, x: Traced, dim: Any) -> int:
    require(x.ndim > 0, "a tensor with no dims")
    return call.dim(dim, x.ndim)


def _position(call: Call, index: Any, size: Size) -> Size:
    """`index`, counted from the end if it is negative."""
    return integer(index) if call.shapes.at_least(integer(index), 0) else size + index


def _sliced(call: Call, x: Traced, dim: int, index: slice) -> Traced:
    shapes, size = call.shapes, x.shape[dim]

    def bound(value: Any, default: Size, least: Size) -> Size:
        at = default if value is None else shapes.max(_position(call, value, size), least)
        return at if shapes.at_least(size, at) else size

    step = 1 if index.step is None else shapes.pin(integer(index.step))
    require(step > 0, "a step that is not positive")
    start = bound(index.start, 0, 0)
    length = ceil_div(bound(index.stop, size, start) - start, step)
    if step > 1:
        # So that x[::2] and x[1::2] of an even size have one length.
        shapes.factor(size // step)
    return part(call, x, dim, start, shapes.resolve(length), step)


@bare_rule("select")
def select(call: Call, x: Traced, dim: Any, index: Any) -> Traced:
    at = _axis(call, x, dim)
    start = _position(call, index, x.shape[at])
    require(call.shapes.at_least(start, 0) and call.shapes.less(start, x.shape[at]), "an index out of range")
    return squeeze(call, part(call, x, at, start, 1), at)


@bare_rule("narrow")
def narrow(call: Call, x: Traced, dim: Any, start: Any, length: Any) -> Traced:
    at, at_least = _axis(call, x, dim), call.shapes.at_least
    first = _position(call, start, x.shape[at])
    inside = at_least(first, 0) and at_least(integer(length), 0) and at_least(x.shape[at], first + length)
    require(inside, "a range outside the tensor")
    return part(call, x, at, first, length)


@bare_rule("__getitem__")
def getitem(call: Call, x: Traced, index: Any) -> Traced:
    view, picks = _basic_part(call, x, index)
    require(not any(map(_is_mask, picks.values())), "indexing by a mask")
    if not picks:
        return view
    from fuselet.capture.rules.indexing import gathers

    return gathers.index(call, view, picks)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Traced) and item.dtype is bool_


def _basic_part(call: Call, x: Traced, index: Any) -> tuple[Traced, dict[int, Traced]]:
    """The view that the numbers and slices give, and the index tensors by its dims."""
    picks: dict[int, Traced] = {}
    items = index if isinstance(index, tuple) else (index,)
    taken = sum(item.ndim if _is_mask(item) else item is not None and item is not Ellipsis for item in items)
    require(taken <= x.ndim and sum(item is Ellipsis for item in items) <= 1, "too many indices")
    result, dim = x, 0
    for item in items:
        if item is Ellipsis:
            dim += x.ndim - taken
        elif item is None:
            result, dim = unsqueeze(call, result, dim), dim + 1
        elif isinstance(item, slice):
            result, dim = result if item == slice(None) else _sliced(call, result, dim, item), dim + 1
        elif isinstance(item, Traced):
            require(item.dtype.kind == "signed" or _is_mask(item), "indexing by a mask")
            require(item.ndim > 0, "indexing by a tensor with no dims gives a view")
            picks[dim], dim = item, dim + (item.ndim if _is_mask(item) else 1)
        elif isinstance(item, list) and 0 < len(item) <= _LONGEST_LIST:
            numbers = graph.cat([graph.scalar(integer(number)).reshape([1]) for number in item], 0)
            picks[dim], dim = call.fresh(numbers, device=x.device), dim + 1
        else:
            require(not isinstance(item, list | tuple | bool), "indexing by a long or empty list, or a mask")
            result = select(call, result, dim, item)
    return x.alias() if result is x and not picks else result, picks


@bare_rule("__setitem__")
def setitem(call: Call, x: Traced, index: Any, value: Any) -> None:
    target, picks = _basic_part(call, x, index)
    if picks:
        call.tensors, call.writes = [target, *call.tensors[1:]], True
        while isinstance(value, Traced) and value.ndim > 0 and value.shape[0] == 1:
            value = squeeze(call, value, 0)
        from fuselet.capture.rules.indexing import scatters

        assign = scatters.masked if any(map(_is_mask, picks.values())) else scatters.assigned
        store(call, target, assign(call, target, picks, value))
        return
    if not isinstance(value, Traced):
        call.tensors = [target]
        fill_with(call, target, call.parameter(value, x.dtype))
        return
    require(value.device == x.device, "tensors on different devices")
    call.tensors = [target, value]
    node = value.node
    while node.ndim > target.ndim and node.shape[0] == 1:
        node = node.reshape(node.shape[1:])
    fill_with(call, target, node)


def _pieces(call: Call, x: Traced, dim: int, lengths: list[Size]) -> tuple[Traced, ...]:
    pieces = []
    start: Size = 0
    for length in lengths:
        pieces.append(part(call, x, dim, start, length))
        start = start + pieces[-1].shape[dim]
    return tuple(pieces)


def _count(call: Call, count: Size) -> int:
    require(0 <= call.shapes.hint(count) <= _MOST_PIECES, "too many pieces")
    return call.shapes.pin(count)


@bare_rule("split unsafe_split")
def split(
    call: Call, x: Traced, split_size_or_sections: Any = None, dim: Any = 0, split_size: Any = None
) -> Any:
    length = split_size if split_size_or_sections is None else split_size_or_sections
    if isinstance(length, list | tuple):
        return split_with_sizes(call, x, length, dim)
    at = _axis(call, x, dim)
    size = x.shape[at]
    require(call.shapes.at_least(integer(length), int(size != 0)), "a piece with no length")
    whole = 0 if size == 0 else _count(call, ceil_div(size, length)) - 1
    last = length if call.shapes.equal(size, (whole + 1) * length) and size != 0 else size - whole * length
    return _pieces(call, x, at, [length] * whole + [last])


@bare_rule("split_with_sizes")
def split_with_sizes(call: Call, x: Traced, split_sizes: Any, dim: Any = 0) -> tuple[Traced, ...]:
    at, lengths = _axis(call, x, dim), list(integers(split_sizes))
    require(all(call.shapes.at_least(length, 0) for length in lengths), "a negative length")
    require(call.shapes.equal(total(lengths), x.shape[at]), "lengths that do not add up")
    return _pieces(call, x, at, lengths)


@bare_rule("chunk unsafe_chunk")
def chunk(call: Call, x: Traced, chunks: Any, dim: Any = 0) -> Any:
    at, count = _axis(call, x, dim), _count(call, integer(chunks))
    require(count > 0, "no chunks")
    if call.shapes.divisible(x.shape[at], count):
        return _pieces(call, x, at, [exact_quotient(call, x.shape[at], count)] * count)
    return split(call, x, call.shapes.dimension(ceil_div(x.shape[at], count)), at)


@bare_rule("unbind")
def unbind(call: Call, x: Traced, dim: Any = 0) -> tuple[Traced, ...]:
    at = _axis(call, x, dim)
    call.shapes.equal(x.shape[at], _count(call, x.shape[at]))
    return tuple(select(call, x, at, index) for index in range(call.shapes.hint(x.shape[at])))
