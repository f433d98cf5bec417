"""Softmax, and the norms over trailing dims. Each takes one reciprocal a row, and rounds once at its end."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.arguments import integer, integers, same_shape
from fuselet.capture.rules.call import Call, layout
from fuselet.capture.rules.pointwise.functions import rsqrt
from fuselet.capture.rules.reducing.moments import mean_and_squares
from fuselet.capture.rules.reducing.reductions import reduced_dims
from fuselet.capture.rules.registry import rule
from fuselet.capture.values import strides
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir.dtypes import DType, float64
from fuselet.ir.graph import Node, const
from fuselet.ir.sizes import Shape
from fuselet.passes.autodiff import with_gradient
from fuselet.records import NamedTuple


def softmax(x: Node, dims: list[int]) -> Node:
    grown = (x - x.reduce("maximum", dims)).apply("exp_up_to_one")
    return with_gradient(grown * (1 / grown.sum(dims)), lambda g, y, x: [y * (g - (g * y).sum(dims))], x)


def log_softmax(x: Node, dims: list[int]) -> Node:
    shifted = x - x.reduce("maximum", dims)
    value = shifted - shifted.apply("exp").sum(dims).apply("log")
    return with_gradient(value, lambda g, y, x: [g - y.apply("exp_up_to_one") * g.sum(dims)], x)


def _along_dim(
    compute: Callable[[Node, list[int]], Node],
    call: Call,
    x: Traced,
    dim: Any,
    dtype: Any = None,
    _stacklevel: int = 3,
) -> Traced:
    call.probe(torch.softmax, x, integer(dim), dtype=dtype)
    return call.fresh(compute(call.load(x), reduced_dims(call, x, dim)).cast(call.dtype))


rule("softmax special_softmax", probed=False)(partial(_along_dim, softmax))
rule("log_softmax special_log_softmax", probed=False)(partial(_along_dim, log_softmax))


@rule("softmin", probed=False)
def softmin(call: Call, x: Traced, dim: Any, _stacklevel: int = 3, dtype: Any = None) -> Any:
    return call.run(torch.softmax, call.run(torch.neg, x), dim, dtype=dtype)


class Moments(NamedTuple):
    """With no `mean`, the `variance` is about zero."""

    mean: Node | None
    variance: Node


def moments(x: Node, dims: list[int], stored: DType, *, in_one_pass: bool = False) -> Moments:
    """One pass costs float64 arithmetic, which pays where a second pass would read memory again."""
    wide = x.cast(float64) if in_one_pass else x
    mean, squares = mean_and_squares(wide, dims, stored)
    return Moments(mean.cast(x.dtype), (squares / wide.count(dims)).cast(x.dtype))


def standardise(x: Node, dims: list[int], eps: Node, known: Moments) -> Node:
    """Its derivative takes two independent row sums, or one if there is no mean."""
    mean, variance = known

    def derivative(g: Node, y: Node, x: Node, scale: Node) -> list[Node]:
        along = g if mean is None else g - g.mean(dims)
        return [y.apply("fma", -(g * y).mean(dims), along) * scale]

    offset, scale = x if mean is None else x - mean, rsqrt(variance + eps)
    return with_gradient(offset * scale, derivative, x, scale)


def affine(call: Call, y: Node, weight: Traced | None, bias: Traced | None, shape: Shape) -> Node:
    scale, shift = (
        None if tensor is None else call.respell(call.load(tensor, y.dtype).reshape(shape), y.shape)
        for tensor in (weight, bias)
    )
    if scale is not None and shift is not None:
        return y.apply("fma", scale, shift).cast(call.dtype)
    return (y * scale if scale is not None else y + shift if shift is not None else y).cast(call.dtype)


def _trailing_dims(call: Call, x: Traced, normalized_shape: Any, *parameters: Traced | None) -> list[int]:
    sizes = integers(normalized_shape)
    own = [x.shape[x.ndim - len(sizes) :], *(tensor.shape for tensor in parameters if tensor is not None)]
    require(all(same_shape(call.shapes, own[0], shape) for shape in [*own, sizes]), "sizes that do not match")
    return list(range(x.ndim - len(sizes), x.ndim))


def _tiny(shape: Shape) -> list[int]:
    return [min(size, 2) if isinstance(size, int) else 2 for size in shape]


@rule("layer_norm", probed=False)
def layer_norm(
    call: Call,
    x: Traced,
    normalized_shape: Any,
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
) -> Traced:
    dims = _trailing_dims(call, x, normalized_shape, weight, bias)
    row = x.shape[dims[0] :]
    call.probe(torch.layer_norm, x, _tiny(row), weight, bias)
    source = call.load(x)
    value = standardise(source, dims, call.load(eps, source.dtype), moments(source, dims, x.dtype))
    return call.fresh(affine(call, value, weight, bias, row))


@rule("rms_norm", probed=False)
def rms_norm(
    call: Call, x: Traced, normalized_shape: Any, weight: Traced | None = None, eps: Any = None
) -> Traced:
    dims = _trailing_dims(call, x, normalized_shape, weight)
    row = x.shape[dims[0] :]
    call.probe(torch.rms_norm, x, _tiny(row), weight)
    source = call.load(x)
    floor = (
        const(2.0**-source.dtype.mantissa_bits, source.dtype) if eps is None else call.load(eps, source.dtype)
    )
    about_zero = Moments(None, (source * source).mean(dims))
    value = affine(call, standardise(source, dims, floor, about_zero), weight, None, row)
    return call.like(value, x, strides.suggested_format(call.shapes, layout(x)))
