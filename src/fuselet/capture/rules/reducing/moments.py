"""Variances and norms. Squares are summed in a type whose range holds them, where there is one."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.arguments import as_real, constant
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.pointwise.arithmetic import constant_power
from fuselet.capture.rules.reducing.reductions import finish, reduced_dims
from fuselet.capture.rules.registry import bare_rule, rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir.dtypes import DType, float16, float32, float64
from fuselet.ir.graph import Node, const, where
from fuselet.ir.ops import shared, sign
from fuselet.passes.autodiff import with_gradient


def _for_squares(x: Node, stored: DType) -> Node:
    return x.cast(float32 if stored is float16 and x.dtype is float32 else float64)


def mean_and_squares(x: Node, dims: list[int], stored: DType) -> tuple[Node, Node]:
    """The mean of values that were `stored` in that dtype, and the sum of their squared distances from it.

    Distances are taken from a pivot, and their sum corrects both results. So a large mean costs no accuracy,
    and equal values have no spread. If `x` is float64 with bits to spare, its first value will do, which
    saves a pass: that is within the spread, so the correction cancels at most as many bits as the count has.
    """
    if 0 in x.shape or (stored.is_half and x.dtype is float32):  # The mean has bits to spare already.
        mean = x.mean(dims)
        return mean, ((x - mean) * (x - mean)).sum(dims)
    first = x.detach()
    for dim in dims:
        first = first.slice(dim, 0, 1)
    pivot = x.detach().mean(dims) if stored is x.dtype else first
    # No wider type holds a sum of float64 values, which may overflow where their mean and spread do not.
    pivot = _finite_or(pivot, _finite_or(first, 0) if stored is float64 else 0)
    offset = x - pivot
    total = offset.sum(dims)
    shift = total / x.count(dims)
    # Finite values whose squares overflow give infinity, and only others give NaN.
    excess = where(abs(total) < math.inf, (total * shift).apply("minimum", x.dtype.highest), math.nan)
    return pivot + shift, ((offset * offset).sum(dims) - excess).apply("maximum", 0)


def _finite_or(value: Node, other: Node | int) -> Node:
    return where(abs(value) < math.inf, value, other)


def _compensated_mean(x: Node, dims: list[int]) -> Node:
    """In twice the precision of `x`, so that large values which cancel leave the small ones.

    Adding and subtracting `pivot` rounds the values to a grid on which their sum is exact in any order.
    """
    if 0 in x.shape:
        return x.mean(dims)
    pivot = abs(x).reduce("maximum", dims) * x.count(dims) * 4
    high = where(pivot < math.inf, (x + pivot) - pivot, 0)
    return (high.sum(dims) + (x - high).sum(dims)) / x.count(dims)


def _pull_back_length(g: Node, x: Node, length: Node) -> Node:
    """`g * x / length` with no division for each element, and 0 at a length of 0, which is a subgradient.

    The reciprocal is of a length cut to the range of `x`'s type. `excess` makes up for the cut.
    """
    most = x.dtype.highest / 8
    inverse = 1 / length.detach().apply("maximum", 1 / most).apply("minimum", most).cast(x.dtype)
    vanishes, excess = length.eq(0), (length * inverse.cast(length.dtype)).cast(x.dtype)
    return x * inverse * where(vanishes, 0, g.cast(x.dtype) / where(vanishes, 1, excess))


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
    if 0 in x.shape:
        call.probe(torch.mean, x)
    else:
        call.probe(call.func, x, dim, correction=0, keepdim=keepdim)
    dims, source = reduced_dims(call, x, dim), call.load(x)
    wide = _for_squares(source, x.dtype)
    lost = call.value(as_real(int(unbiased) if correction is None else correction), wide.dtype)
    freedom = (wide.count(dims) - lost).apply("maximum", 0)
    centre, squares = mean_and_squares(wide, dims, x.dtype)
    variance = squares / freedom

    def derivative(g: Node, y: Node, x: Node, centre: Node, freedom: Node) -> list[Node]:
        return [_pull_back_length(g / freedom, x - centre, y) if root else g * 2 / freedom * (x - centre)]

    def as_mean(value: Node) -> Node:
        return with_gradient(value.cast(source.dtype), lambda g, y, x: [g / x.count(dims)], source)

    value = variance.apply("sqrt") if root else variance
    if x.dtype is float64 and 0 not in x.shape:  # No wider type holds its squares.
        deviation = _length_in_three_ranges(wide - centre, dims) / freedom.apply("sqrt")
        is_in_range = (squares > 2.0**-900) & (squares < math.inf)
        value = where(is_in_range, value, deviation if root else deviation * deviation)
    spread = with_gradient(
        value.cast(source.dtype), derivative, source, as_mean(centre), freedom.cast(source.dtype)
    )
    result = finish(call, spread, dims, keepdim)
    if not with_mean:
        return result
    # The centre is accurate only beside the spread, which may be far larger than the mean.
    mean = _compensated_mean(source.cast(float64), dims)
    if x.dtype is float64:
        mean = _finite_or(mean, _finite_or(centre, mean))
    return result, finish(call, as_mean(mean), dims, keepdim)


for _name in ("var", "std"):
    rule(_name, probed=False)(partial(_spread, _name == "std", False))
    rule(f"{_name}_mean", probed=False)(partial(_spread, _name == "std", True))


def _length_in_three_ranges(x: Node, dims: list[int]) -> Node:
    """Blue's norm, for float64: one pass sums large, middling and small squares, each at its own scale."""
    up, down = 2.0**600, 2.0**-600
    is_large, is_small = abs(x) > 2.0**480, abs(x) < 2.0**-480
    scaled = x * where(is_large, down, where(is_small, up, const(1, float64)))
    large, middle, small = (
        where(chosen, scaled * scaled, 0).sum(dims) for chosen in (is_large, ~(is_large | is_small), is_small)
    )
    has_large, all_small = large > 0, middle.eq(0)
    leading = where(has_large, large, where(all_small, small, middle))
    trailing = where(has_large, middle, where(all_small, 0, small))
    unit = where(has_large, up, where(all_small, down, const(1, float64)))
    return (leading + trailing * down * down).apply("sqrt") * unit


def _euclidean_norm(x: Traced, dims: list[int], dtype: DType, precision: DType) -> Node:
    source = x.node.widen().cast(precision)
    wide = _for_squares(source.cast(dtype), x.dtype)
    if x.dtype is float64:
        value = _length_in_three_ranges(wide, dims)
    elif precision is float64:
        value = (wide * wide).sum(dims).apply("sqrt")
    else:
        value = wide.apply("square").sum(dims).apply("sqrt")
    return with_gradient(value.cast(dtype), lambda g, y, x: [_pull_back_length(g, x, y)], source)


def _norm(x: Node, order: float, dims: list[int]) -> Node:
    def at_extreme(g: Node, y: Node, x: Node) -> list[Node]:
        return [sign(x) * shared(g, abs(x).eq(y) | x.is_nan(), dims)]

    def derivative(g: Node, y: Node, x: Node) -> list[Node]:
        flat = x.eq(0) | y.eq(0)
        share = where(flat, 1, abs(x)) / where(flat, 1, y)
        return [where(flat, 0, g * sign(x) * constant_power(share, order - 1))]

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
    dims, order = reduced_dims(call, x, dim), constant(call.shapes, ord)
    wide = call.dtype.compute
    value = _euclidean_norm(x, dims, wide, wide) if order == 2 else _norm(call.load(x), order, dims)
    return finish(call, value, dims, keepdim)


@bare_rule("fuselet.wide_norm")
def wide_norm(call: Call, x: Traced, dim: Any) -> Traced:
    dims = reduced_dims(call, x, dim)
    return finish(call, _euclidean_norm(x, dims, float64, x.dtype.compute), dims, dim is not None, float64)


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
