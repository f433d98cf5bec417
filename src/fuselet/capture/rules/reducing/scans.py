"""Cumulative sums, products and extremes, and linear recurrences."""

from __future__ import annotations

import math
from typing import Any

import torch

from fuselet.capture.rules.call import Call
from fuselet.capture.rules.registry import bare_rule, rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import bool_, int32
from fuselet.ir.graph import Node, where


def _vector(node: Node) -> Node:
    return node.reshape(node.shape or (1,))


def _accumulate(kind: str, call: Call, x: Traced, dim: Any, dtype: Any = None) -> Traced:
    require(call.dtype is not bool_, "a running total of bools")
    node = call.load(x)
    result = node.scan(kind, call.dim(dim, x.ndim)) if x.ndim else node
    return call.fresh(result.cast(call.dtype))


@rule("cumsum", writable=False)
def cumsum(call: Call, x: Traced, dim: Any, dtype: Any = None) -> Traced:
    return _accumulate("add", call, x, dim)


@rule("cumprod", writable=False)
def cumprod(call: Call, x: Traced, dim: Any, dtype: Any = None) -> Traced:
    return _accumulate("mul", call, x, dim)


@rule("cumsum_ cumprod_", writable=False)
def _in_place(call: Call, x: Traced, dim: Any, dtype: Any = None) -> Traced:
    """Unlike the functional forms, these do not widen whole numbers."""
    x.write(_accumulate("add" if call.func.__name__ == "cumsum_" else "mul", call, x, dim).node)
    return x


@rule("cummax cummin", writable=False)
def _extreme(call: Call, x: Traced, dim: Any) -> Any:
    name = call.func.__name__
    node, at = _vector(call.load(x) if x.dtype is not bool_ else x.node.cast(int32)), call.dim(dim, x.ndim)
    values = node.scan("maximum" if name == "cummax" else "minimum", at)
    # Of equal values torch takes the last, and so of NaNs.
    places = where(node.eq(values) | node.is_nan(), graph.iota(node.shape, at), 0).scan("maximum", at)
    return getattr(torch.return_types, name)(
        [call.fresh(y.reshape(x.shape)) for y in (values.cast(x.dtype), places)]
    )


@rule("logcumsumexp", writable=False)
def logcumsumexp(call: Call, x: Traced, dim: Any) -> Traced:
    """As an online softmax does, it rescales the sum whenever the maximum grows."""
    node, at = _vector(call.load(x)), call.dim(dim, x.ndim)
    top, before = (node.detach().scan("maximum", at, False, exclusive) for exclusive in (False, True))
    rescale = where(before.eq(top), 0, before - top).apply("exp")
    term = where(abs(top) < math.inf, node - top, 0).apply("exp")
    total = rescale.scan("linear", at, False, False, term)
    return call.fresh((top + total.apply("log")).cast(call.dtype).reshape(x.shape))


@bare_rule("fuselet.linear_recurrence")
def linear_recurrence(call: Call, a: Traced, b: Traced, dim: Any, reverse: bool) -> Traced:
    """`a` and `b` have one shape and one dtype."""
    factors: Node = call.expand(a.node.widen(), b.shape)
    # By way of the state before each step, which backward needs and so saves.
    before = factors.scan("linear", call.dim(dim, b.ndim), reverse, True, terms := b.node.widen())
    return call.fresh((factors * before + terms).cast(b.dtype))
