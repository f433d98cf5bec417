"""Special functions that are formulas of the graph's own. Most work in float64, for accuracy over speed."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.arguments import constant
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.pointwise.comparisons import is_finite, is_infinite
from fuselet.capture.rules.pointwise.functions import formula, times_power_of_two
from fuselet.capture.rules.registry import rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import zeta
from fuselet.ir.dtypes import float64, int32
from fuselet.ir.graph import Node, where
from fuselet.passes.autodiff import with_gradient

_ROOT_HALF, _ROOT_TAU = math.sqrt(0.5), math.sqrt(2 * math.pi)
# The power series and the asymptotic one of a modified Bessel function both reach float64's precision here.
_BESSEL_SWITCH = 20
_HIGHEST_POLYGAMMA = 8


@formula("special_ndtr")
def normal_cdf(x: Node) -> Node:
    return (x * -_ROOT_HALF).apply("erfc") * 0.5


@formula("special_log_ndtr")
def log_normal_cdf(x: Node) -> Node:
    t = x * _ROOT_HALF
    value = where(
        x < -1, ((-t).apply("erfcx") * 0.5).apply("log") - t * t, (t.apply("erfc") * -0.5).apply("log1p")
    )
    return with_gradient(value, lambda g, y, x: [g / _mills_ratio(x)], x)


def _mills_ratio(x: Node) -> Node:
    """The normal distribution function over its density."""
    return (x * -_ROOT_HALF).apply("erfcx") * (_ROOT_TAU / 2)


@formula("special_ndtri")
def normal_quantile(x: Node) -> Node:
    p = x.detach().cast(float64)
    tail = p.apply("minimum", 1 - p)
    # erfinv cannot see a tail far below the rounding of 1: Newton's steps on the logarithm do.
    target = tail.apply("log")
    far = -(target * -2 - (target * (-4 * math.pi)).apply("log")).apply("sqrt")
    for _ in range(3):
        far = far - (log_normal_cdf(far) - target) * _mills_ratio(far)
    near = (2 * p - 1).apply("erfinv") * math.sqrt(2)
    value = where((tail > 0) & (tail < 0.01), far.apply("copysign", p - 0.5), near)
    return with_gradient(value.cast(x.dtype), lambda g, y, x: [g * (y * y * 0.5).apply("exp") * _ROOT_TAU], x)


@formula("special_entr")
def entropy(x: Node) -> Node:
    value = where(x < 0, -math.inf, where(x.eq(0), 0, -x * x.apply("log")))
    return with_gradient(value, lambda g, y, x: [-g * (1 + x.apply("log"))], x)


def _modified_bessel(order: int, scaled: bool, x: Node) -> Node:
    """Of the first kind and order 0 or 1, times `exp(-|x|)` if `scaled`."""
    wide = x.cast(float64)
    is_near = abs(wide) < _BESSEL_SWITCH
    near, far = where(is_near, wide, 0), where(is_near, _BESSEL_SWITCH, abs(wide))
    rising = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(37)]
    falling = [1.0]
    for k in range(1, 24):
        falling.append(falling[-1] * ((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    small = zeta.polynomial(near * near * 0.25, rising)
    large = zeta.polynomial(1 / far, falling) / (far.apply("sqrt") * _ROOT_TAU)
    if order:
        small, large = small * near * 0.5, where(wide < 0, -large, large)
    if scaled:
        return where(is_near, small * (-abs(near)).apply("exp"), large).cast(x.dtype)
    return where(is_near, small, large * far.apply("exp")).cast(x.dtype)


def _without_gradient(order: int, x: Node) -> Node:
    return _modified_bessel(order, False, x.detach())


for _order, _alias in enumerate(["i0", ""]):
    formula(f"special_i{_order} {_alias}")(partial(_modified_bessel, _order, False))
    formula(f"special_i{_order}e")(partial(_modified_bessel, _order, True))
    formula(f"special_modified_bessel_i{_order}")(partial(_without_gradient, _order))


@formula("special_spherical_bessel_j0")
def spherical_bessel(x: Node) -> Node:
    return where(x.eq(0), 1, where(is_infinite(x), 0, x.apply("sin") / x)).detach()


@rule("polygamma special_polygamma")
def polygamma(call: Call, n: Any, x: Traced) -> Traced:
    order, source = int(constant(call.shapes, n)), call.load(x)
    require(order <= _HIGHEST_POLYGAMMA, "a polygamma function of high order")
    return call.pointwise(zeta.polygamma(order, source) if order else source.apply("digamma"), x)


@rule("Tensor.polygamma")
def polygamma_method(call: Call, x: Traced, n: Any) -> Traced:
    return polygamma(call, n, x)


@rule("mvlgamma special_multigammaln")
def multivariate_log_gamma(call: Call, x: Traced, p: Any) -> Traced:
    count, source = int(constant(call.shapes, p)), call.load(x)
    require(count <= 16, "many dimensions")
    total = source.apply("lgamma") + count * (count - 1) * math.log(math.pi) / 4
    for k in range(1, count):
        total = total + (source - k / 2).apply("lgamma")
    return call.fresh(total.cast(call.dtype))


@rule("frexp")
def frexp(call: Call, x: Traced) -> Any:
    wide = x.node.widen().cast(float64)
    plain = is_finite(wide) & wide.ne(0)
    guess = where(plain, abs(wide.detach()).apply("log2").apply("floor") + 1, 0)
    # Just below a power of two, the logarithm rounds up to it.
    exponent = where(plain & (abs(times_power_of_two(wide, -guess)) < 0.5), guess - 1, guess)
    pair = call.like(times_power_of_two(wide, -exponent).cast(x.dtype), x), call.like(exponent.cast(int32), x)
    return torch.return_types.frexp(pair)  # type: ignore[arg-type]
