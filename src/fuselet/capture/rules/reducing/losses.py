"""Losses that compare element with element, or row with row. Each rounds once, at its end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

from fuselet.capture.rules.arguments import broadcast, same_shape
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.indexing.indices import checked, to_check
from fuselet.capture.rules.registry import bare_rule, rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir.dtypes import uint8
from fuselet.ir.graph import Node, where
from fuselet.passes.autodiff import with_gradient

_Loss = TypeVar("_Loss", bound=Callable[..., Traced])


def loss_rule(name: str) -> Callable[[_Loss], _Loss]:
    return rule(f"F.{name}", writable=False)


def reduction_of(reduction: str = "mean", size_average: Any = None, reduce: Any = None) -> str:
    require(size_average is None and reduce is None, "eager warns of size_average and reduce")
    require(reduction in ("none", "sum", "mean"), f"the reduction {reduction!r}")
    return reduction


def reduced(call: Call, losses: Node, options: dict[str, Any], *layouts: Traced) -> Traced:
    """Unreduced losses are laid out as an elementwise op on `layouts` is."""
    reduction, dims = reduction_of(**options), range(losses.ndim)
    if reduction == "none":
        return call.pointwise(losses, *layouts)
    total = losses.sum(dims) if reduction == "sum" else losses.mean(dims)
    return call.fresh(total.reshape(()).cast(call.dtype))


def _pair(call: Call, x: Traced, target: Traced) -> list[Node]:
    require(same_shape(call.shapes, x.shape, target.shape), "eager warns of, or refuses, sizes that differ")
    require(x.dtype.is_float, "a loss of integers")
    return call.load_all(x, target)


def _weighted(call: Call, losses: Node, weight: Traced | None) -> Node:
    return losses if weight is None else losses * call.expand(call.load(weight), losses.shape)


def _widened(call: Call, *tensors: Traced) -> list[Traced]:
    """In the type of arithmetic, for other rules to work on."""
    require(call.dtype.is_float, "a loss of integers")
    return [call.like(call.load(x), x) for x in tensors]


def _hinge(x: Node) -> Node:
    """As `clamp_min(0)`."""
    return with_gradient(where(x < 0, 0, x), lambda g, y, x: [where(x >= 0, g, 0)], x)


def _softplus(x: Node) -> Node:
    value = x.apply("maximum", 0) + (-abs(x)).apply("exp_up_to_one").apply("log1p")
    return with_gradient(value, lambda g, y, x: [g * x.apply("sigmoid")], x)


# Regression


def _regression(
    call: Call, losses: Node, x: Traced, target: Traced, weight: Traced | None, options: dict[str, Any]
) -> Traced:
    if weight is None:
        return reduced(call, losses, options, x, target)
    require(same_shape(call.shapes, weight.shape, x.shape), "sizes that do not match")
    losses = _weighted(call, losses, weight)
    if reduction_of(**options) == "mean" and call.func is not F.huber_loss:
        losses, options = (
            losses.sum(range(x.ndim)) / call.load(weight).sum(range(x.ndim)),
            {"reduction": "sum"},
        )
    return reduced(call, losses, options, x, target, weight)


@loss_rule("mse_loss")
def mse_loss(call: Call, x: Traced, target: Traced, weight: Traced | None = None, **options: Any) -> Traced:
    a, b = _pair(call, x, target)
    error = a - b
    return _regression(call, error * error, x, target, weight, options)


@loss_rule("l1_loss")
def l1_loss(call: Call, x: Traced, target: Traced, weight: Traced | None = None, **options: Any) -> Traced:
    a, b = _pair(call, x, target)
    return _regression(call, abs(a - b), x, target, weight, options)


def _huber(call: Call, x: Traced, target: Traced, delta: Any) -> tuple[Node, Node]:
    require(call.compare("lt", 0, delta), "a threshold that is not positive")
    (a, b), limit = _pair(call, x, target), call.parameter(delta)
    error = a - b
    value = where(abs(error) < limit, 0.5 * error * error, limit * (abs(error) - 0.5 * limit))
    return with_gradient(
        value, lambda g, y, e, top: [g * where(e < -top, -top, where(e > top, top, e))], error, limit
    ), limit


@loss_rule("huber_loss")
def huber_loss(
    call: Call, x: Traced, target: Traced, delta: Any = 1.0, weight: Traced | None = None, **options: Any
) -> Traced:
    return _regression(call, _huber(call, x, target, delta)[0], x, target, weight, options)


@loss_rule("smooth_l1_loss")
def smooth_l1_loss(call: Call, x: Traced, target: Traced, beta: Any = 1.0, **options: Any) -> Traced:
    if call.compare("eq", beta, 0):
        return l1_loss(call, x, target, **options)
    losses, limit = _huber(call, x, target, beta)
    return reduced(call, losses / limit, options, x, target)


# Distributions


@bare_rule("F.kl_div")
def kl_div(call: Call, x: Traced, target: Traced, log_target: bool = False, **options: Any) -> Traced:
    call.probe(F.kl_div, x, target, reduction="sum", log_target=log_target)
    (a, b), run = _widened(call, x, target), call.run
    if log_target:
        terms = run(torch.mul, run(torch.exp, b), run(torch.sub, b, a))
    else:
        terms = run(torch.sub, run(torch.xlogy, b, b), run(torch.mul, b, a))
    losses = terms.node
    if options.get("reduction") == "batchmean":
        losses, options = (
            losses.sum(range(terms.ndim)) / a.node.count(range(x.ndim)[:1]),
            options | {"reduction": "sum"},
        )
    return reduced(call, losses, options, terms)


@loss_rule("binary_cross_entropy")
def binary_cross_entropy(
    call: Call, x: Traced, target: Traced, weight: Traced | None = None, **options: Any
) -> Traced:
    require(weight is None or not weight.requires_grad, "a weight with a gradient")
    for tensor in (x, target):
        to_check(call, tensor)
    p, t = _pair(call, x, target)
    p = checked(call, p, (p >= 0) & (p <= 1) & (t >= 0) & (t <= 1), RuntimeError)
    value = (t - 1) * (-p).apply("log1p").apply("maximum", -100) - t * p.apply("log").apply("maximum", -100)

    def derivative(g: Node, y: Node, p: Node, t: Node) -> list[Node]:
        return [g * (p - t) / ((1 - p) * p).apply("maximum", 1e-12), -g * (p / (1 - p)).apply("log")]

    return reduced(call, _weighted(call, with_gradient(value, derivative, p, t), weight), options, x)


@loss_rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    call: Call,
    x: Traced,
    target: Traced,
    weight: Traced | None = None,
    pos_weight: Traced | None = None,
    **options: Any,
) -> Traced:
    require(not any(w.requires_grad for w in (weight, pos_weight) if w), "a weight with a gradient")
    logits, t = _pair(call, x, target)
    positive = t if pos_weight is None else _weighted(call, t, pos_weight)
    losses = positive * _softplus(-logits) + (1 - t) * _softplus(logits)
    return reduced(call, _weighted(call, losses, weight), options, target)


# Distances


def _norm(call: Call, x: Traced, order: Any, dim: Any, keepdim: bool) -> Traced:
    norm: Traced = call.run(torch.linalg.vector_norm, x, order, dim, keepdim)
    return norm


def _summed(call: Call, x: Node, dim: int) -> Node:
    return x.sum([dim]).reshape((*x.shape[:dim], *x.shape[dim + 1 :]))


@rule("cosine_similarity", writable=False)
def cosine_similarity(call: Call, x1: Traced, x2: Traced, dim: Any = 1, eps: Any = 1e-8) -> Traced:
    shape = broadcast(call.shapes, [x1.shape, x2.shape])
    require(len(shape) > 0 and call.compare("le", 0, eps), "no dims, or a negative eps")
    at, units = call.dim(dim, len(shape)), []
    for x in (x1, x2):
        node = call.expand(call.load(x), shape)
        norm = _norm(call, call.fresh(node), 2, at, True).node
        # Eager's gradient passes through the floor.
        floored = with_gradient(norm.apply("maximum", call.parameter(eps)), lambda g, y, norm: [g], norm)
        units.append(node / floored)
    return call.fresh(_summed(call, units[0] * units[1], at).cast(call.dtype))


def _distance(call: Call, x1: Traced, x2: Traced, order: Any, eps: Any, keepdim: bool = False) -> Node:
    require(x1.dtype.is_float and x2.dtype.is_float, "a distance of integers")
    a, b = call.load_all(x1, x2)
    return _norm(call, call.fresh(a - b + call.parameter(eps)), order, -1, keepdim).node


@rule("pairwise_distance", writable=False)
def pairwise_distance(
    call: Call, x1: Traced, x2: Traced, p: Any = 2.0, eps: Any = 1e-6, keepdim: bool = False
) -> Traced:
    return call.fresh(_distance(call, x1, x2, p, eps, keepdim).cast(call.dtype))


# Margins


@loss_rule("margin_ranking_loss")
def margin_ranking_loss(
    call: Call, x1: Traced, x2: Traced, target: Traced, margin: Any = 0, **options: Any
) -> Traced:
    require(x1.dtype.is_float and x2.dtype.is_float and target.dtype is not uint8, "a loss of integers")
    a, b, t = call.load_all(x1, x2, target)
    return reduced(call, _hinge(-t * (a - b) + call.parameter(margin)), options, target, x1, x2)


@loss_rule("hinge_embedding_loss")
def hinge_embedding_loss(call: Call, x: Traced, target: Traced, margin: Any = 1.0, **options: Any) -> Traced:
    require(x.dtype.is_float, "a loss of integers")
    a, t = call.load_all(x, target)
    losses = where(t.ne(1), _hinge(call.parameter(margin) - a), 0) + where(t.ne(-1), a, 0)
    return reduced(call, losses, options, target, x)


@loss_rule("soft_margin_loss")
def soft_margin_loss(call: Call, x: Traced, target: Traced, **options: Any) -> Traced:
    require(not target.requires_grad, "a target with a gradient")
    a, t = _pair(call, x, target)
    return reduced(call, _softplus(-a * t), options)


@loss_rule("multilabel_soft_margin_loss")
def multilabel_soft_margin_loss(
    call: Call, x: Traced, target: Traced, weight: Traced | None = None, **options: Any
) -> Traced:
    require(x.ndim > 0, "a tensor with no dims")
    a, t = _pair(call, x, target)
    terms = _weighted(call, t * _softplus(-a) + (1 - t) * _softplus(a), weight)
    return reduced(call, _summed(call, terms, x.ndim - 1) / terms.count([x.ndim - 1]), options)


@loss_rule("cosine_embedding_loss")
def cosine_embedding_loss(
    call: Call, x1: Traced, x2: Traced, target: Traced, margin: Any = 0, **options: Any
) -> Traced:
    a, b = _pair(call, x1, x2)
    dot, first, second = (_summed(call, terms, a.ndim - 1) for terms in (a * b, a * a, b * b))
    cosine, t = call.align(dot / ((first + 1e-12) * (second + 1e-12)).apply("sqrt"), call.load(target))
    losses = where(t.eq(1), 1 - cosine, 0) + where(t.eq(-1), _hinge(cosine - call.parameter(margin)), 0)
    return reduced(call, losses, options)


@loss_rule("triplet_margin_loss")
def triplet_margin_loss(
    call: Call,
    anchor: Traced,
    positive: Traced,
    negative: Traced,
    margin: Any = 1.0,
    p: Any = 2,
    eps: Any = 1e-6,
    swap: bool = False,
    **options: Any,
) -> Traced:
    require(call.compare("lt", 0, margin), "a margin that is not positive")
    pairs = [(anchor, positive), (anchor, negative), (positive, negative)][: 2 + bool(swap)]
    near, far, *other = call.align(*(_distance(call, a, b, p, eps) for a, b in pairs))
    far = far.apply("minimum", *other) if other else far
    return reduced(call, _hinge(call.parameter(margin) + near - far), options)
