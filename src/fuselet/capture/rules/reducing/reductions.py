"""Sums, products, extremes and their indices."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.arguments import wrap_dims
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.pointwise.comparisons import is_infinite
from fuselet.capture.rules.registry import rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import DType, bool_, int32, int64
from fuselet.ir.graph import Node, where
from fuselet.ir.ops import shared
from fuselet.ir.sizes import product
from fuselet.passes.autodiff import with_gradient


def reduced_dims(call: Call, x: Traced, dim: Any) -> list[int]:
    """No dim, or an empty list of them, means all."""
    dims = [] if dim is None else wrap_dims(call.shapes, dim, x.ndim)
    return sorted(dims) if dims and x.ndim else list(range(x.ndim))


def finish(call: Call, node: Node, dims: list[int], keepdim: bool, dtype: DType | None = None) -> Traced:
    kept = (size for dim, size in enumerate(node.shape) if keepdim or dim not in dims)
    return call.fresh(node.cast(dtype or call.dtype).reshape(kept))


def _fold(
    kind: str, call: Call, x: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    dims = reduced_dims(call, x, dim)
    return finish(call, call.load(x).reduce(kind, dims), dims, keepdim)


rule("sum")(partial(_fold, "add"))
rule("prod")(partial(_fold, "mul"))
rule("amax")(partial(_fold, "maximum"))
rule("amin")(partial(_fold, "minimum"))


@rule("mean")
def mean(call: Call, x: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    dims = reduced_dims(call, x, dim)
    return finish(call, call.load(x, call.dtype.compute).mean(dims), dims, keepdim)


@rule("nansum")
def nansum(call: Call, x: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    dims, source = reduced_dims(call, x, dim), x.node.widen()
    return finish(call, where(source.is_nan(), 0, source).cast(call.dtype).widen().sum(dims), dims, keepdim)


@rule("nanmean")
def nanmean(call: Call, x: Traced, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    dims, source = reduced_dims(call, x, dim), call.load(x)
    missing = source.is_nan()
    total = with_gradient(
        where(missing, 0, source), lambda g, y, x: [g * (~x.is_nan()).cast(g.dtype)], source
    )
    return finish(call, total.sum(dims) / (~missing).cast(int64).sum(dims).cast(source.dtype), dims, keepdim)


@rule("count_nonzero")
def count_nonzero(call: Call, x: Traced, dim: Any = None) -> Traced:
    dims = reduced_dims(call, x, dim)
    return finish(call, x.node.cast(bool_).cast(int64).sum(dims), dims, False)


def _quantify(kind: str, call: Call, x: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    dims = [] if dim in ((), []) else reduced_dims(call, x, dim)
    return finish(call, x.node.cast(bool_).reduce(kind, dims), dims, keepdim)


rule("all")(partial(_quantify, "minimum"))
rule("any")(partial(_quantify, "maximum"))


def _attains(x: Node, extreme: Node) -> Node:
    """A NaN beats every number."""
    return x.eq(extreme) | x.is_nan() if x.dtype.is_float else x.eq(extreme)


def _first_index(call: Call, x: Node, extreme: Node, dims: list[int]) -> tuple[Node, Node]:
    """Each element's flat position among `dims`, and the first position that holds `extreme`."""
    span = tuple(size if dim in dims else 1 for dim, size in enumerate(x.shape))
    count = product(span)
    # Narrow indices fill a vector as well as the values do.
    dtype = int32 if call.shapes.less(count, 2**31) else int64
    position = graph.iota((count,), 0).reshape(span).cast(dtype)
    return position, where(_attains(x, extreme), position, dtype.highest).reduce("minimum", dims)


def _arg_extreme(kind: str, call: Call, x: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    dims, source = reduced_dims(call, x, dim), x.node.detach().widen()
    return finish(call, _first_index(call, source, source.reduce(kind, dims), dims)[1], dims, keepdim)


rule("argmax")(partial(_arg_extreme, "maximum"))
rule("argmin")(partial(_arg_extreme, "minimum"))


def _extreme(
    kind: str, call: Call, x: Traced, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Any:
    if isinstance(dim, Traced) or other is not None:
        return call.run(getattr(torch, kind), x, dim if other is None else other)
    dims, source = reduced_dims(call, x, dim), call.load(x)
    value = source.detach().reduce(kind, dims)
    if dim is None:
        value = with_gradient(value, lambda g, y, x: [shared(g, _attains(x, y), dims)], source)
        return finish(call, value, dims, False)
    position, index = _first_index(call, source.detach(), value, dims)
    value = with_gradient(value, lambda g, y, x, chosen: [where(chosen, g, 0)], source, position.eq(index))
    pair = finish(call, value, dims, keepdim), finish(call, index, dims, keepdim, int64)
    return getattr(torch.return_types, kind[:3])(pair)


rule("max")(partial(_extreme, "maximum"))
rule("min")(partial(_extreme, "minimum"))


@rule("aminmax")
def aminmax(call: Call, x: Traced, *, dim: Any = None, keepdim: bool = False) -> Any:
    pair = [_fold(kind, call, x, dim, keepdim) for kind in ("minimum", "maximum")]
    return torch.return_types.aminmax(pair)  # type: ignore[arg-type]


@rule("logsumexp special_logsumexp")
def logsumexp(call: Call, x: Traced, dim: Any, keepdim: bool = False) -> Traced:
    require(x.ndim == 0 or dim not in ((), []), "logsumexp over no dims")
    dims, source = reduced_dims(call, x, dim), call.load(x)
    top = source.detach().reduce("maximum", dims)
    shift = where(is_infinite(top), 0, top)
    value = (source - shift).apply("exp").sum(dims).apply("log") + shift
    return finish(
        call, with_gradient(value, lambda g, y, x: [g * (x - y).apply("exp")], source), dims, keepdim
    )
