"""Reshapes: a view where the strides allow one, as in eager, and a copy elsewhere."""

from __future__ import annotations

from typing import Any

import torch

from fuselet.capture.rules.arguments import dimension, integers
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.registry import bare_rule
from fuselet.capture.values import strides
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import sizes
from fuselet.ir.shapes import Shapes, view_strides
from fuselet.ir.sizes import Shape, Size, product


def exact_quotient(call: Call, size: Size, divisor: Size) -> Size:
    """`size / divisor` as a dim, spelled so that multiplying back gives `size` again wherever it can be."""
    shapes = call.shapes
    size, divisor = shapes.resolve(size), shapes.resolve(divisor)
    for symbol in sorted(sizes.symbols(divisor), key=lambda symbol: symbol.order):
        (top, top_rest), (bottom, bottom_rest) = (sizes.divide_out(n, symbol.size) for n in (size, divisor))
        if top_rest == 0 and bottom_rest == 0:
            size, divisor = top, bottom
    require(shapes.divisible(size, divisor), "a size that does not divide")
    shapes.factor(size // divisor)
    return shapes.dimension(shapes.resolve(size // divisor))


def infer_shape(call: Call, wanted: Shape, count: Size) -> Shape:
    """`wanted`, with its -1 filled in so that it holds `count` elements."""
    free = [at for at, size in enumerate(wanted) if call.shapes.equal(size, -1)]
    shape = [1 if at in free else dimension(call.shapes, size) for at, size in enumerate(wanted)]
    if free:
        require(len(free) == 1 and 0 not in shape, "a size that cannot be inferred")
        shape[free[0]] = exact_quotient(call, count, product(shape))
    return tuple(shape)


def _match_runs(shapes: Shapes, old: Shape, new: Shape) -> None:
    """Checks that the counts agree, a run of dims at a time: smaller equations solve for more symbols."""
    if 0 in old or 0 in new:
        require(0 in old and 0 in new, "a shape of another size")
        return
    left, right = list(old), list(new)
    while left or right:
        a: Size = left.pop() if left else 1
        b: Size = right.pop() if right else 1
        while (gap := shapes.hint(a - b)) != 0:
            require(bool(left if gap < 0 else right), "a shape of another size")
            a, b = (a * left.pop(), b) if gap < 0 else (a, b * right.pop())
        shapes.equal(a, b)


def _view_strides(shapes: Shapes, x: Traced, shape: Shape) -> Shape | None:
    if 0 in x.shape:
        return x.strides if x.shape == shape else strides.contiguous(shape)
    if x.strides == strides.contiguous(x.shape):
        return strides.contiguous(shape)
    return view_strides(shapes, x.shape, x.strides, shape)


def _reshaped(call: Call, x: Traced, wanted: Shape, may_copy: bool = True) -> Traced:
    if x.shape and wanted and call.shapes.hint(x.shape[-1] - wanted[-1]) == 0:
        # As in `logits.view(-1, classes)`. A last dim that is only a multiple of that would mix the rows.
        call.shapes.equal(x.shape[-1], wanted[-1])
    shape = infer_shape(call, wanted, product(x.shape))
    _match_runs(call.shapes, x.shape, shape)
    steps = _view_strides(call.shapes, x, shape)
    if steps is not None:
        return x.view(shape, steps)
    require(may_copy, "strides that allow no such view")
    return call.fresh(x.node.reshape(shape))


@bare_rule("view")
def view(call: Call, x: Traced, *sizes: Any, size: Any = None) -> Traced:
    return _reshaped(call, x, integers(sizes if size is None else size), may_copy=False)


@bare_rule("reshape")
def reshape(call: Call, x: Traced, *sizes: Any, shape: Any = None) -> Traced:
    return _reshaped(call, x, integers(sizes if shape is None else shape))


@bare_rule("view_as")
def view_as(call: Call, x: Traced, other: Traced) -> Traced:
    return _reshaped(call, x, other.shape, may_copy=False)


@bare_rule("reshape_as")
def reshape_as(call: Call, x: Traced, other: Traced) -> Traced:
    return _reshaped(call, x, other.shape)


@bare_rule("flatten")
def flatten(call: Call, x: Traced, start_dim: Any = 0, end_dim: Any = -1) -> Traced:
    first, last = call.dim(start_dim, x.ndim), call.dim(end_dim, x.ndim)
    require(first <= last, "dims out of order")
    if first == last and x.ndim:
        return x
    return _reshaped(call, x, (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@bare_rule("unflatten")
def unflatten(call: Call, x: Traced, dim: Any, sizes: Any) -> Traced:
    at = call.dim(dim, x.ndim)
    parts = infer_shape(call, integers(sizes), x.shape[at])
    require(bool(parts) and call.shapes.equal(product(parts), x.shape[at]), "sizes of another product")
    return _reshaped(call, x, (*x.shape[:at], *parts, *x.shape[at + 1 :]), may_copy=False)


@bare_rule("ravel")
def ravel(call: Call, x: Traced) -> Traced:
    return _reshaped(call, call.run(torch.Tensor.contiguous, x), (product(x.shape),))
