"""The Hurwitz zeta function and trigamma, as formulas of simpler ops, so that they can be differentiated."""

from __future__ import annotations

import math
from typing import Any

from fuselet.ir.dtypes import float64

Expr = Any
"""A `graph.Node`. The graph is built on the op table, so the table's formulas use only a node's methods."""

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_LEADING_TERMS = 12


def hurwitz_zeta(s: int, q: Expr) -> Expr:
    """The sum of `(q + k) ** -s` over k >= 0, for q > 0 and s >= 2, by the Euler-Maclaurin formula."""
    step = 1 / (q + _LEADING_TERMS)
    series = [
        b * math.perm(s + 2 * k, 2 * k + 1) / math.factorial(2 * k + 2) for k, b in enumerate(_BERNOULLI)
    ]
    total = power(step, s - 1) * (1 / (s - 1) + step * (0.5 + step * polynomial(step * step, series)))
    for k in reversed(range(_LEADING_TERMS)):
        total = total + 1 / power(q + k, s)
    return total


def periodic_zeta(s: int, x: Expr) -> Expr:
    """The sum of `(x + k) ** -s` over all integers k: a derivative of the cotangent."""
    angle = (x - x.apply("round").detach()) * math.pi
    cotangent = angle.apply("cos") / angle.apply("sin")
    # Each derivative of cot is a polynomial in cot, since cot' = -(1 + cot ** 2).
    factors = [0.0, 1.0]
    for order in range(1, s):
        slope = [k * factor / order for k, factor in enumerate(factors)][1:]
        factors = [a + b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    return polynomial(cotangent, factors) * math.pow(math.pi, s)


def polygamma(order: int, x: Expr) -> Expr:
    """For order >= 1. Works in float64, and reflects negative arguments."""
    s, wide = order + 1, x.cast(float64)
    negative, sign = wide < 0, -1 if s % 2 else 1
    tail = hurwitz_zeta(s, negative.select(1 - wide, wide))
    reflected = periodic_zeta(s, negative.select(wide, 0.5)) - tail * sign
    return (negative.select(reflected, tail) * (sign * math.factorial(order))).cast(x.dtype)


def power(x: Expr, exponent: int) -> Expr:
    """For a constant exponent >= 1."""
    if exponent == 1:
        return x
    half = power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def polynomial(x: Expr, factors: list[float]) -> Expr:
    """At least two factors, the lowest power first."""
    total = x * factors[-1] + factors[-2]
    for factor in reversed(factors[:-2]):
        total = total.apply("fma", x, factor)
    return total
