"""Variances and norms. Squares are summed in a type whose range holds them, so no scale overflows."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.arguments import as_real, constant, require
from fuselet.capture.rules.arithmetic import constant_power
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.reductions import finish, reduced_dims
from fuselet.capture.rules.registry import rule
from fuselet.capture.traced import Traced
from fuselet.ir.dtypes import DType, float16, float32, float64
from fuselet.ir.graph import Node, where
from fuselet.passes.autodiff import with_gradient
from fuselet.passes.derivatives import shared, sign


def _for_squares(x: Node, stored: DType) -> Node:
    return x.cast(float32 if stored is float16 and x.dtype is float32 else float64)


def _inverse(scale: Node) -> Node:
    """0 for a scale so small that its reciprocal would overflow: the subgradient at a norm of 0."""
    vanishes = scale < 1 / scale.dtype.highest
    return where(vanishes, 0, 1 / where(vanishes, 1, scale))


def _spread(
    root: bool,
    with_mean: bool,
    call: Call,
    x: Traced,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    # The call itself would warn of too few values in a stand-in.
    call.probe(call.func, x, dim, correction=0, keepdim=keepdim) if 0 not in x.shape else call.probe(
        torch.mean, x
    )
    dims, source = reduced_dims(call, x, dim), call.load(x)
    wide = _for_squares(source, x.dtype)
    lost = call.value(as_real(int(unbiased) if correction is None else correction), wide.dtype)
    freedom = (wide.count(dims) - lost).apply("maximum", 0)
    centre = wide.mean(dims)
    offset = wide - centre
    variance = (offset * offset).sum(dims) / freedom

    def derivative(g: Node, y: Node, x: Node, centre: Node, freedom: Node) -> list[Node]:
        return [g / freedom * ((x - centre) * _inverse(y)) if root else g * 2 / freedom * (x - centre)]

    value = (variance.apply("sqrt") if root else variance).cast(source.dtype)
    mean = with_gradient(centre.cast(source.dtype), lambda g, y, x: [g / x.count(dims)], source)
    result = finish(
        call, with_gradient(value, derivative, source, mean, freedom.cast(source.dtype)), dims, keepdim
    )
    return (result, finish(call, mean, dims, keepdim)) if with_mean else result


for _name in ("var", "std"):
    rule(_name, probed=False)(partial(_spread, _name == "std", False))
    rule(f"{_name}_mean", probed=False)(partial(_spread, _name == "std", True))


def euclidean_norm(x: Node, dims: list[int], stored: DType) -> Node:
    wide = _for_squares(x, stored)
    value = (wide * wide).sum(dims).apply("sqrt").cast(x.dtype)
    return with_gradient(value, lambda g, y, x: [g * (x * _inverse(y))], x)


def _norm(x: Node, order: float, dims: list[int], stored: DType) -> Node:
    def at_extreme(g: Node, y: Node, x: Node) -> list[Node]:
        return [sign(x) * shared(g, abs(x).eq(y) | x.is_nan(), dims)]

    def derivative(g: Node, y: Node, x: Node) -> list[Node]:
        flat = x.eq(0) | y.eq(0)
        return [
            where(
                flat, 0, g * sign(x) * constant_power(where(flat, 1, abs(x)) / where(flat, 1, y), order - 1)
            )
        ]

    if order == 2:
        return euclidean_norm(x, dims, stored)
    if order == 1:
        return abs(x).sum(dims)
    if order == 0:
        return with_gradient(x.ne(0).cast(float64).sum(dims).cast(x.dtype), lambda g, y, x: [], x)
    if math.isinf(order):
        return with_gradient(abs(x).reduce("maximum" if order > 0 else "minimum", dims), at_extreme, x)
    total = constant_power(abs(x).cast(float64), order).sum(dims)
    return with_gradient(constant_power(total, 1 / order).cast(x.dtype), derivative, x)


@rule("linalg_vector_norm")
def vector_norm(
    call: Call, x: Traced, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    dims = reduced_dims(call, x, dim)
    return finish(call, _norm(call.load(x), constant(call.shapes, ord), dims, x.dtype), dims, keepdim)


@rule("norm")
def norm(
    call: Call, x: Traced, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Traced:
    return vector_norm(call, x, 2 if p in ("fro", None) else p, dim, keepdim)


@rule("linalg_norm")
def linalg_norm(
    call: Call, x: Traced, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    euclidean = ord in (None, "fro")
    require(euclidean or len(reduced_dims(call, x, dim)) == 1, "a matrix norm")
    return vector_norm(call, x, 2 if euclidean else ord, dim, keepdim)


@rule("normalize", probed=False, writable=False)
def normalize(call: Call, x: Traced, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Any:
    length = call.run(torch.clamp_min, call.run(torch.norm, x, p, dim, keepdim=True), eps)
    return call.run(torch.div, x, call.run(torch.Tensor.expand_as, length, x))
