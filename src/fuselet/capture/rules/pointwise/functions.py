"""Elementary functions: rounding, signs, roots, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.arguments import constant
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.pointwise.comparisons import is_infinite
from fuselet.capture.rules.pointwise.selection import clamped
from fuselet.capture.rules.registry import rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import ops
from fuselet.ir.dtypes import float32, float64
from fuselet.ir.graph import Node, const, where
from fuselet.passes.autodiff import with_gradient, with_zero_gradient

Elementwise = Callable[[Node], Node]


def formula(names: str) -> Callable[[Elementwise], Elementwise]:
    """Registers a function of one tensor, computed in the result's arithmetic type and rounded once."""

    def register(compute: Elementwise) -> Elementwise:
        rule(names)(lambda call, x: call.pointwise(compute(call.load(x)), x))
        return compute

    return register


def _primitive(op: str, x: Node) -> Node:
    return x.apply(op)


def _rounding(op: str, x: Node) -> Node:
    return x.apply(op) if x.dtype.is_float else x


for _op in ["sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"]:
    formula(_op)(partial(_primitive, _op))
for _op in ["asin", "acos", "atan", "asinh", "acosh", "atanh"]:
    formula(f"{_op} arc{_op[1:]}")(partial(_primitive, _op))
for _op in ["exp2", "expm1", "log1p", "erf", "erfc", "erfinv", "digamma"]:
    formula(f"{_op} special_{_op}")(partial(_primitive, _op))
for _op, _names in {
    "neg": "neg negative __neg__",
    "abs": "abs absolute __abs__",
    "not": "bitwise_not __invert__",
    "sigmoid": "sigmoid special_expit",
    "lgamma": "lgamma special_gammaln",
    "erfcx": "special_erfcx",
}.items():
    formula(_names)(partial(_primitive, _op))
for _op, _names in {"floor": "floor", "ceil": "ceil", "trunc": "trunc fix"}.items():
    formula(_names)(partial(_rounding, _op))


@rule("round special_round")
def round_(call: Call, x: Traced, *, decimals: Any = 0) -> Traced:
    source, places = call.load(x), constant(call.shapes, decimals)
    if places == 0:
        return call.pointwise(_rounding("round", source), x)
    scale = const(10.0 ** abs(places), source.dtype)
    value = (source * scale).apply("round") / scale if places > 0 else (source / scale).apply("round") * scale
    return call.pointwise(with_zero_gradient(value.detach(), source), x)


@formula("frac")
def frac(x: Node) -> Node:
    return x - x.apply("trunc").detach()


@formula("sign sgn")
def sign(x: Node) -> Node:
    return with_zero_gradient(ops.sign(x), x) if x.dtype.is_float or x.dtype.kind == "signed" else x.ne(0)


@formula("angle")
def angle(x: Node) -> Node:
    return with_zero_gradient(where(x.is_nan(), x, where(x < 0, const(math.pi, x.dtype), 0)).detach(), x)


@formula("reciprocal")
def reciprocal(x: Node) -> Node:
    return with_gradient(1 / x, lambda g, y, x: [-g * (y * y)], x)


@formula("rsqrt")
def rsqrt(x: Node) -> Node:
    return with_gradient(1 / x.apply("sqrt"), lambda g, y, x: [g * -0.5 * (y * y * y)], x)


@formula("deg2rad")
def deg2rad(x: Node) -> Node:
    return x * (math.pi / 180)


@formula("rad2deg")
def rad2deg(x: Node) -> Node:
    return x * (180 / math.pi)


@formula("sinc special_sinc")
def sinc(x: Node) -> Node:
    is_tiny = abs(x) < 2.0**-100  # Further down, the terms of the gradient would overflow.
    turn = where(is_tiny, 1, x) * math.pi
    return where(is_tiny, 1, turn.apply("sin") / turn)


@rule("logit special_logit")
def logit(call: Call, x: Traced, eps: Any = None) -> Traced:
    source = call.load(x)
    clamps = eps is not None and call.compare("le", 0, eps)
    margin = call.load(eps) if clamps else const(0, source.dtype)
    p = where(source < margin, margin, clamped(source, None, 1 - margin)) if clamps else source
    outside = 0 if clamps else math.nan

    def derivative(g: Node, y: Node, x: Node, margin: Node) -> list[Node]:
        return [where((x < margin) | (x > 1 - margin), outside, g / (x * (1 - x)))]

    return call.pointwise(with_gradient((p / (1 - p)).apply("log"), derivative, source, margin), x)


def _log_of_sum(scale: float, call: Call, x: Traced, other: Traced) -> Traced:
    """In the base whose natural logarithm is `scale`."""
    a, b = call.load_all(x, other)
    gap = (-abs(a - b) * scale).apply("exp").apply("log1p") * (1 / scale)
    value = where(is_infinite(a) & a.eq(b), a, a.apply("maximum", b) + gap)

    def derivative(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
        return [g * ((a - b) * scale).apply("sigmoid"), g * ((b - a) * scale).apply("sigmoid")]

    return call.pointwise(with_gradient(value, derivative, a, b), x, other)


rule("logaddexp")(partial(_log_of_sum, 1.0))
rule("logaddexp2")(partial(_log_of_sum, math.log(2)))


def _times_log(op: str, call: Call, x: Any, other: Any) -> Traced:
    a, b = call.load_all(x, other)
    shift = int(op == "log1p")

    def derivative(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
        return [where(a.eq(0) & (b <= -shift), 0, g * b.apply(op)), g * a / (b + shift)]

    value = where(a.eq(0) & ~b.is_nan(), 0, a * b.apply(op))
    return call.pointwise(with_gradient(value, derivative, a, b), x, other)


rule("xlogy special_xlogy")(partial(_times_log, "log"))
rule("special_xlog1py")(partial(_times_log, "log1p"))


@rule("ldexp")
def ldexp(call: Call, x: Traced, other: Traced) -> Any:
    if other.dtype.is_float or not x.dtype.is_float:
        takes_own_type = x.dtype.is_float and x.dtype is not float32
        two = call.run(torch.Tensor.new_full, x, (), 2.0) if takes_own_type else 2.0
        return call.run(torch.mul, x, call.run(torch.pow, two, other))
    require(not x.requires_grad, "torch raises 2 to an integer power in the gradient")
    wide, exponent = call.align(call.load(x).cast(float64), call.load(other, float64))
    return call.pointwise(times_power_of_two(wide, exponent).cast(call.dtype.compute), x, other)


def times_power_of_two(x: Node, exponent: Node) -> Node:
    """For float64. In three steps, since the power alone may be out of range where the product is not."""
    exponent = exponent.apply("maximum", -3000).apply("minimum", 3000)
    third = (exponent / 3).apply("trunc")
    step = third.apply("exp2")
    return x * step * step * (exponent - 2 * third).apply("exp2")
