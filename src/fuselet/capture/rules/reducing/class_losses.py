"""Losses over classes. A label is a gather, whose gradient is a comparison with each class's number."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F

from fuselet.capture.rules.arguments import constant, integer, same_shape
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.indexing.indices import in_range, index_values, placed
from fuselet.capture.rules.reducing.losses import reduced, reduction_of
from fuselet.capture.rules.registry import bare_rule
from fuselet.capture.values.strides import contiguous
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import int64, uint8
from fuselet.ir.graph import Node, resized, where
from fuselet.passes.autodiff import with_gradient
from fuselet.records import NamedTuple


class _Scores(NamedTuple):
    """`dim` has the classes. Everything here keeps that dim."""

    values: Node
    dim: int
    weight: Node | None

    @staticmethod
    def of(call: Call, x: Traced, weight: Traced | None) -> _Scores:
        require(x.ndim > 0 and 0 not in x.shape, "scores with no dims or no elements")
        dim = min(x.ndim - 1, 1)
        if weight is None:
            return _Scores(call.load(x), dim, None)
        require(same_shape(call.shapes, weight.shape, [x.shape[dim]]), "sizes that do not match")
        return _Scores(call.load(x), dim, call.respell(placed(call.load(weight), dim, x.ndim), x.shape))

    def labels(self, call: Call, target: Traced) -> Node:
        shape = self.values.shape
        require(
            same_shape(call.shapes, target.shape, (*shape[: self.dim], *shape[self.dim + 1 :])),
            "sizes that do not match",
        )
        require(self.weight is None or not self.weight.needs_grad, "a weight with a gradient")
        labels, each = (
            index_values(call, target, [int64, uint8]).expand(target.shape),
            resized(shape, self.dim, 1),
        )
        return labels.reshape(each)

    def weighted(self, terms: Node) -> Node:
        return terms if self.weight is None else terms * self.weight

    def without_classes(self, losses: Node) -> Node:
        return losses.reshape((*losses.shape[: self.dim], *losses.shape[self.dim + 1 :]))


def _log_partition(x: Node, dim: int) -> tuple[Node, Node]:
    """`x` less its maximum, and the log of the sum of its exponentials. Backward needs no sum of its own."""
    shifted = x - x.detach().reduce("maximum", [dim])
    value = shifted.apply("exp").sum([dim]).apply("log")
    return shifted, with_gradient(value, lambda g, y, x: [g * (x - y).apply("exp_up_to_one")], shifted)


def _of_labels(
    call: Call,
    scores: _Scores,
    total: Node | None,
    target: Traced,
    ignore_index: Any,
    smoothing: Any,
    options: dict[str, Any],
) -> Traced:
    """The log-probabilities are the scores less `total`."""
    values, dim, weight = scores
    labels = scores.labels(call, target)
    counts = labels.ne(graph.scalar(integer(ignore_index)))
    labels = in_range(call, where(counts, labels, 0), values.shape[dim], IndexError)
    share = values.like(1) if weight is None else weight.take_along(dim, labels)
    picked = values.take_along(dim, labels)
    losses = -(picked if total is None else picked - total) * share
    if total is not None and call.compare("lt", 0, smoothing):
        classes, part = values.count([dim]), call.parameter(smoothing)
        spread = total * (classes if weight is None else weight.sum([dim])) - scores.weighted(values).sum(
            [dim]
        )
        losses = (1 - part) * losses + part / classes * spread
    losses, dims = where(counts, losses, 0), range(values.ndim)
    if reduction_of(**options) == "mean":
        losses, options = losses.sum(dims) / where(counts, share, 0).sum(dims), {"reduction": "sum"}
    return reduced(call, scores.without_classes(losses), options)


@bare_rule("F.cross_entropy")
def cross_entropy(
    call: Call,
    x: Traced,
    target: Traced,
    weight: Traced | None = None,
    ignore_index: Any = -100,
    label_smoothing: Any = 0.0,
    **options: Any,
) -> Traced:
    require(
        call.compare("le", 0, label_smoothing) and call.compare("le", label_smoothing, 1),
        "smoothing outside 0 to 1",
    )
    is_soft = target.dtype.is_float
    require(not is_soft or call.compare("lt", ignore_index, 0), "ignore_index with probabilities")
    # The stand-in's labels are all 1, which need not be a class.
    call.probe(F.cross_entropy, x, target, weight, ignore_index=-1 if is_soft else 1)
    scores = _Scores.of(call, x, weight)
    shifted, total = _log_partition(scores.values, scores.dim)
    if not is_soft:
        return _of_labels(
            call, scores._replace(values=shifted), total, target, ignore_index, label_smoothing, options
        )
    require(same_shape(call.shapes, x.shape, target.shape), "sizes that do not match")
    chances = call.respell(call.load(target), x.shape)
    if call.compare("lt", 0, label_smoothing):
        part = call.parameter(label_smoothing)
        chances = chances * (1 - part) + part / shifted.count([scores.dim])
    losses = -scores.weighted((shifted - total) * chances).sum([scores.dim])
    return reduced(call, scores.without_classes(losses), options)


@bare_rule("F.nll_loss")
def nll_loss(
    call: Call,
    x: Traced,
    target: Traced,
    weight: Traced | None = None,
    ignore_index: Any = -100,
    **options: Any,
) -> Traced:
    is_plain = x.ndim != 4 or not x.requires_grad or x.strides == contiguous(x.shape)
    require(is_plain, "eager may refuse the gradient of images that are not contiguous")
    call.probe(F.nll_loss, x, target, weight, ignore_index=1)
    return _of_labels(call, _Scores.of(call, x, weight), None, target, ignore_index, 0, options)


@bare_rule("F.multi_margin_loss")
def multi_margin_loss(
    call: Call,
    x: Traced,
    target: Traced,
    p: Any = 1,
    margin: Any = 1.0,
    weight: Traced | None = None,
    **options: Any,
) -> Traced:
    require(x.ndim in (1, 2) and x.shape[-1] != 1, "scores that are no rows of several classes")
    call.probe(F.multi_margin_loss, x, target, p, margin, weight)
    values, dim, shares = scores = _Scores.of(call, x, weight)
    labels = in_range(call, scores.labels(call, target), x.shape[dim], RuntimeError)
    gaps = call.parameter(margin) - values.take_along(dim, labels) + values
    gaps = where((gaps > 0) & graph.iota(x.shape, dim).ne(labels), gaps, 0)
    losses = (gaps if constant(call.shapes, p) == 1 else gaps * gaps).mean([dim])
    losses = losses if shares is None else losses * shares.take_along(dim, labels)
    return reduced(call, scores.without_classes(losses), options)


@bare_rule("F.multilabel_margin_loss")
def multilabel_margin_loss(call: Call, x: Traced, target: Traced, **options: Any) -> Traced:
    require(x.ndim in (1, 2) and x.shape[-1] != 1, "scores that are no rows of several classes")
    require(same_shape(call.shapes, x.shape, target.shape), "sizes that do not match")
    call.probe(F.multilabel_margin_loss, x, target)
    values, dim, _ = _Scores.of(call, x, None)
    labels = index_values(call, target, [int64]).expand(target.shape).reshape(x.shape)
    labels = in_range(call, labels + 1, x.shape[dim] + 1, RuntimeError) - 1
    # A row's labels end at its first -1.
    labels = where(labels.scan("minimum", dim) < 0, -1, labels)
    counts = values.like(0, x.shape).scatter("add", [*range(dim), None], values.like(1, x.shape), labels)
    across, down = (*x.shape[:dim], 1, x.shape[dim]), (*x.shape, 1)
    gaps = 1 - values.reshape(down) + values.reshape(across)
    terms = where((gaps > 0) & counts.reshape(across).eq(0), gaps * counts.reshape(down), 0)
    return reduced(call, (terms.sum([dim, dim + 1]) / values.count([dim])).reshape(x.shape[:dim]), options)
