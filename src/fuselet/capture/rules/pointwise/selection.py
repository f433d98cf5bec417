"""Ops that choose among their operands: where, masked_fill, clamp and their kin."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.arguments import check_range, is_number
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.pointwise.comparisons import is_finite
from fuselet.capture.rules.registry import rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import bool_
from fuselet.ir.graph import Node, const, where
from fuselet.ir.ops import OPS, Derivative
from fuselet.passes.autodiff import with_gradient

# From torch 2.14 on, tensors that tie in `clamp` or `fmax` share the gradient; a tie with a number has none.
_SHARES_TIES = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)


def _choice(call: Call, operand: Any) -> Node:
    return call.parameter(operand, call.dtype) if is_number(operand) else call.value(operand)


@rule("where")
def select(call: Call, condition: Traced, x: Any, other: Any) -> Traced:
    require(condition.dtype is bool_, "a condition that is not boolean")
    chosen = where(*call.align(condition.node, _choice(call, x), _choice(call, other)))
    return call.pointwise(chosen, condition, x, other, has_condition=True)


@rule("Tensor.where")
def select_method(call: Call, x: Traced, condition: Traced, other: Any) -> Traced:
    return select(call, condition, x, other)


@rule("masked_fill")
def masked_fill(call: Call, x: Traced, mask: Traced, value: Any) -> Traced:
    if isinstance(value, Traced):
        require(
            value.dtype is x.dtype or (x.dtype.bits == 64 and x.dtype.is_float), "a value that may overflow"
        )
    return call.fresh(where(*call.align(mask.node, _choice(call, value), x.node)))


def clamped(x: Node, low: Node | None, high: Node | None) -> Node:
    """For bounds that are not NaN. A NaN or a zero in `x` passes unchanged."""
    raised = x if low is None else where(x < low, low, x)
    return raised if high is None else where(raised > high, high, raised)


def _between(g: Node, y: Node, x: Node, low: Node, high: Node) -> list[Node]:
    return [
        where((x >= low) & (x <= high), g, 0),
        where((x < low) & (low < high), g, 0),
        where((x > high) | (high < low), g, 0),
    ]


def _between_sharing_ties(g: Node, y: Node, x: Node, low: Node, high: Node) -> list[Node]:
    at_low, at_high = (where((low < high) & x.eq(bound), g * 0.5, 0) for bound in (low, high))
    return [
        where((x < low) | (x > high), 0, where((low < high) & (x.eq(low) | x.eq(high)), g * 0.5, g)),
        where((x < low) & (low <= high), g, at_low),
        where(((x > high) & (low <= high)) | (high < low), g, at_high),
    ]


def _sharing_ties(extreme: str) -> Derivative:
    derivative = OPS[extreme].derivative
    assert derivative
    return derivative


def _clamp_derivative(has_low: bool, has_high: bool, are_numbers: bool) -> Derivative:
    if has_low and has_high:
        if _SHARES_TIES and are_numbers:
            return lambda g, y, x, low, high: [where((x > low) & (x < high), g, 0)]
        return _between_sharing_ties if _SHARES_TIES else _between
    inside, outside = ("gt", "lt") if has_low else ("lt", "gt")
    if _SHARES_TIES and are_numbers:
        return lambda g, y, x, bound: [where(x.apply(inside, bound), g, 0)]
    if _SHARES_TIES:
        return _sharing_ties("maximum" if has_low else "minimum")
    return lambda g, y, x, bound: [
        where(x.apply("ge" if has_low else "le", bound), g, 0),
        where(x.apply(outside, bound), g, 0),
    ]


@rule("clamp clip")
def clamp(call: Call, x: Traced, min: Any = None, max: Any = None) -> Traced:
    bounds = [bound for bound in (min, max) if bound is not None]
    for bound in filter(is_number, bounds):
        check_range(call.shapes, bound, call.dtype)
    source, *limits = call.load_all(x, *bounds)
    low, high = None if min is None else limits[0], None if max is None else limits[-1]
    if all(is_number(bound) and call.compare("eq", bound, bound) for bound in bounds):
        value = clamped(source, low, high)
    else:
        value = source if low is None else source.apply("maximum", low)
        value = value if high is None else value.apply("minimum", high)
    derivative = _clamp_derivative(low is not None, high is not None, all(map(is_number, bounds)))
    return call.pointwise(with_gradient(value, derivative, source, *limits), *call.tensors)


@rule("clamp_min")
def clamp_min(call: Call, x: Traced, min: Any) -> Traced:
    return clamp(call, x, min, None)


@rule("clamp_max")
def clamp_max(call: Call, x: Traced, max: Any) -> Traced:
    return clamp(call, x, None, max)


def _ignoring_nan(op: str, call: Call, x: Traced, other: Traced) -> Traced:
    a, b = call.load_all(x, other)
    value = where(a.apply(op, b) | b.is_nan(), a, b)
    if _SHARES_TIES:
        value = with_gradient(value, _sharing_ties("maximum" if op == "ge" else "minimum"), a, b)
    return call.pointwise(value, x, other)


rule("fmax")(partial(_ignoring_nan, "ge"))
rule("fmin")(partial(_ignoring_nan, "le"))


@rule("heaviside")
def heaviside(call: Call, x: Traced, values: Traced) -> Traced:
    require(not x.requires_grad and not values.requires_grad, "torch cannot differentiate it")
    a, b = call.load_all(x, values)
    return call.pointwise(where(a.eq(0), b, (a > 0).cast(a.dtype)), x, values)


@rule("nan_to_num")
def nan_to_num(call: Call, x: Traced, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Traced:
    if not x.dtype.is_float:
        return call.like(x.node, x)
    source = call.load(x)
    zero, top, bottom = (
        const(default, source.dtype) if given is None else call.load(given)
        for given, default in ((nan, 0), (posinf, x.dtype.highest), (neginf, x.dtype.lowest))
    )
    value = where(
        source.is_nan(), zero, where(source.eq(math.inf), top, where(source.eq(-math.inf), bottom, source))
    )
    value = with_gradient(value, lambda g, y, x: [g * is_finite(x).cast(g.dtype)], source)
    return call.like(value.cast(x.dtype), x)


def _triangle(op: str, call: Call, x: Traced, diagonal: Any = 0) -> Traced:
    offset = graph.iota(x.shape, x.ndim - 1) - graph.iota(x.shape, x.ndim - 2)
    return call.fresh(where(offset.apply(op, call.value(diagonal, offset.dtype)), x.node, 0))


rule("tril")(partial(_triangle, "le"))
rule("triu")(partial(_triangle, "ge"))
