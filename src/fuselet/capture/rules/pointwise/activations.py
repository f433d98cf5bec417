"""Activations. Each is computed in float32 or wider and rounded once."""

from __future__ import annotations

import math
from typing import Any

import torch

from fuselet.capture.rules.arguments import check_range
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.pointwise.functions import formula
from fuselet.capture.rules.pointwise.selection import clamped
from fuselet.capture.rules.registry import rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir.graph import Node, const, resized, where
from fuselet.ir.sizes import Shape
from fuselet.passes.autodiff import with_gradient

# tanh-GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x * x)), since 1 + tanh(u) = 2 * sigmoid(2 * u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@formula("relu")
def relu(x: Node) -> Node:
    return with_gradient(where(x < 0, 0, x), lambda g, y, x: [where(x <= 0, 0, g)], x)


@formula("silu")
def silu(x: Node) -> Node:
    gate = x.apply("sigmoid")
    return with_gradient(x * gate, lambda g, y, x, s: [g * s * x.apply("fma", 1 - s, 1)], x, gate)


def _tanh_gelu(x: Node) -> Node:
    def derivative(g: Node, y: Node, x: Node, square: Node, gate: Node) -> list[Node]:
        inner_slope = square.apply("fma", 3 * _CUBIC, _LINEAR)
        return [g * (x * gate * (1 - gate)).apply("fma", inner_slope, gate)]

    square = x * x
    gate = (x * square.apply("fma", _CUBIC, _LINEAR)).apply("sigmoid")
    return with_gradient(x * gate, derivative, x, square, gate)


def _erf_gelu(x: Node) -> Node:
    def derivative(g: Node, y: Node, x: Node, gate: Node) -> list[Node]:
        density = (x * x * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))
        return [g * x.apply("fma", density, gate)]

    gate = (x * math.sqrt(0.5)).apply("erf").apply("fma", 0.5, 0.5)
    return with_gradient(x * gate, derivative, x, gate)


@rule("gelu")
def gelu(call: Call, x: Traced, approximate: str = "none") -> Traced:
    return call.pointwise({"none": _erf_gelu, "tanh": _tanh_gelu}[approximate](call.load(x)), x)


@rule("softplus")
def softplus(call: Call, x: Traced, beta: Any = 1, threshold: Any = 20) -> Traced:
    def derivative(g: Node, y: Node, x: Node, scaled: Node, linear: Node) -> list[Node]:
        return [where(linear, g, g * scaled.apply("sigmoid"))]

    source = call.load(x)
    sharpness = None if isinstance(beta, int | float) and beta == 1 else call.parameter(beta)
    scaled = source if sharpness is None else source * sharpness
    linear, curve = scaled > call.parameter(threshold), scaled.apply("exp").apply("log1p")
    value = where(linear, source, curve if sharpness is None else curve / sharpness)
    return call.pointwise(with_gradient(value, derivative, source, scaled, linear), x)


@formula("mish")
def mish(x: Node) -> Node:
    def derivative(g: Node, y: Node, x: Node, gate: Node) -> list[Node]:
        return [g * (gate + x * x.apply("sigmoid") * (1 - gate * gate))]

    # tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2); past the cap it is 1 in any precision.
    grown = where(x > 30, 30, x).apply("exp")
    n = grown * (grown + 2)
    gate = n / (n + 2)
    return with_gradient(x * gate, derivative, x, gate)


def log_sigmoid(x: Node) -> Node:
    value = where(x < 0, x, 0) - (-abs(x)).apply("exp").apply("log1p")
    return with_gradient(value, lambda g, y, x: [g * (-x).apply("sigmoid")], x)


@rule("log_sigmoid")
def log_sigmoid_rule(call: Call, x: Traced) -> Traced:
    value = log_sigmoid(call.load(x))
    return call.fresh(value.cast(call.dtype)) if x.device.type == "cpu" else call.pointwise(value, x)


def _exponential_unit(x: Node, depth: Node, rate: Node, slope: Node) -> Node:
    def derivative(g: Node, y: Node, x: Node, depth: Node, rate: Node, slope: Node) -> list[Node]:
        return [g * where(x <= 0, depth * rate * (where(x <= 0, x, 0) * rate).apply("exp"), slope)]

    value = where(x < 0, (x * rate).apply("expm1") * depth, x * slope)
    return with_gradient(value, derivative, x, depth, rate, slope)


@rule("elu")
def elu(call: Call, x: Traced, alpha: Any = 1.0) -> Traced:
    one = const(1, call.dtype.compute)
    return call.pointwise(_exponential_unit(call.load(x), call.parameter(alpha), one, one), x)


@rule("celu")
def celu(call: Call, x: Traced, alpha: Any = 1.0) -> Traced:
    require(not call.compare("eq", alpha, 0), "celu with alpha 0")
    depth = call.parameter(alpha)
    return call.pointwise(_exponential_unit(call.load(x), depth, 1 / depth, const(1, depth.dtype)), x)


@formula("selu")
def selu(x: Node) -> Node:
    return _exponential_unit(x, *(const(c, x.dtype) for c in (_SELU_ALPHA * _SELU_SCALE, 1, _SELU_SCALE)))


@rule("leaky_relu")
def leaky_relu(call: Call, x: Traced, negative_slope: Any = 0.01) -> Traced:
    source = call.load(x)
    return call.pointwise(where(source > 0, source, source * call.parameter(negative_slope)), x)


@rule("prelu", probed=False)
def prelu(call: Call, x: Traced, weight: Traced) -> Traced:
    shape: Shape = (1,) * x.ndim
    require(weight.ndim <= 1, "a weight of several dims")
    if weight.shape not in ((), (1,)):
        require(x.ndim >= 2 and call.shapes.equal(weight.shape[0], x.shape[1]), "a weight of the wrong size")
        shape = resized(shape, 1, weight.shape[0])
    call.probe(torch.prelu, x, weight)
    source, slope = call.align(call.load(x), call.load(weight).reshape(shape))
    return call.pointwise(where(source > 0, source, source * slope), x)


@rule("hardtanh")
def hardtanh(call: Call, x: Traced, min_val: Any = -1.0, max_val: Any = 1.0) -> Traced:
    require(call.compare("le", min_val, max_val), "bounds out of order")
    require(x.dtype.kind != "unsigned" or call.compare("le", 0, min_val), "a negative bound for uint8")
    source = call.load(x)
    low, high = (call.parameter(bound, call.dtype).widen() for bound in (min_val, max_val))
    value = with_gradient(
        clamped(source, low, high),
        lambda g, y, x, low, high: [where((x <= low) | (x >= high), 0, g)],
        source,
        call.load(min_val, source.dtype),
        call.load(max_val, source.dtype),
    )
    return call.like(value.cast(call.dtype), x)


@rule("relu6")
def relu6(call: Call, x: Traced) -> Traced:
    return hardtanh(call, x, 0, 6)


def _ramp(x: Node) -> Node:
    return clamped(x + 3, const(0, x.dtype), const(6, x.dtype))


@formula("hardsigmoid")
def hardsigmoid(x: Node) -> Node:
    return with_gradient(_ramp(x) / 6, lambda g, y, x: [where(abs(x) < 3, g * (1 / 6), 0)], x)


@formula("hardswish")
def hardswish(x: Node) -> Node:
    def derivative(g: Node, y: Node, x: Node) -> list[Node]:
        return [where(x <= -3, 0, where(x < 3, g * x.apply("fma", 1 / 3, 0.5), g))]

    return with_gradient(x * _ramp(x) / 6, derivative, x)


@rule("hardshrink")
def hardshrink(call: Call, x: Traced, lambd: Any = 0.5) -> Traced:
    source = call.load(x)
    return call.pointwise(where(abs(source) <= call.parameter(lambd, call.dtype).widen(), 0, source), x)


@rule("softshrink")
def softshrink(call: Call, x: Traced, lambd: Any = 0.5) -> Traced:
    require(call.compare("le", 0, lambd), "a negative lambda")
    check_range(call.shapes, lambd, call.dtype)
    source, width = call.load(x), call.parameter(lambd)
    value = where(source > width, source - width, where(source < -width, source + width, source * 0))
    return call.pointwise(
        with_gradient(value, lambda g, y, x, w: [where(abs(x) <= w, 0, g)], source, width), x
    )


@rule("threshold _threshold")
def threshold(call: Call, x: Traced, threshold: Any, value: Any) -> Traced:
    source = call.load(x)
    return call.pointwise(
        where(source <= call.parameter(threshold), call.parameter(value, x.dtype), x.node), x
    )


@rule("softsign", probed=False)
def softsign(call: Call, x: Traced) -> Any:
    return call.run(torch.div, x, call.run(torch.add, call.run(torch.abs, x), 1))


@rule("tanhshrink", probed=False)
def tanhshrink(call: Call, x: Traced) -> Any:
    return call.run(torch.sub, x, call.run(torch.tanh, x))


@rule("glu")
def glu(call: Call, x: Traced, dim: Any = -1) -> Traced:
    size = x.shape[call.dim(dim, x.ndim)]
    require(size != 0 and call.shapes.divisible(size, 2), "glu of an odd size")
    value, gate = call.run(torch.chunk, x, 2, dim)
    a, b = call.load_all(value, gate)
    return call.pointwise(a * b.apply("sigmoid"), value, gate)
