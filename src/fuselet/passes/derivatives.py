"""The derivative of each op of the graph, with torch's conventions at kinks and ties.

An entry takes the cotangent `g`, the result `y` and the operands. It gives a cotangent for each operand,
which may still have the result's shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fuselet.ir.graph import Node, const, where
from fuselet.ir.sizes import Shape
from fuselet.passes.zeta import trigamma

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def sum_to(value: Node, shape: Shape) -> Node:
    """Undoes the broadcast of `shape`: sums the leading dims, and those where `shape` has a 1."""
    extra = value.ndim - len(shape)
    total = value.sum(dim for dim in range(value.ndim) if dim < extra or shape[dim - extra] == 1)
    return total.reshape(total.shape[extra:]) if extra > 0 else total


def sign(x: Node) -> Node:
    return where(x > 0, const(1, x.dtype), where(x < 0, const(-1, x.dtype), 0))


def shared(g: Node, chosen: Node, dims: Sequence[int]) -> Node:
    """`g` in equal shares to the `chosen` values along `dims`."""
    weight = chosen.cast(g.dtype)
    return g / weight.sum(dims) * weight


def _flat(g: Node, y: Node, *operands: Node) -> list[Node]:
    return [const(0, x.dtype, x.shape) for x in operands]


def _mul(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    return [g * (a + a)] if a is b else [g * b, g * a]


def _div(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    # A broadcast divisor divides its sum once, not each term.
    return [g / b, -sum_to(g * y, b.shape) / b]


def _extreme(g: Node, a: Node, b: Node, a_loses: Node, b_loses: Node) -> list[Node]:
    g = where(a.eq(b), g * 0.5, g)
    return [where(a_loses, 0, g), where(b_loses, 0, g)]


def _pow(g: Node, y: Node, base: Node, power: Node) -> list[Node]:
    return [
        where(power.eq(0), 0, g * (power * base.apply("pow", power - 1))),
        g * where(base.eq(0) & (power >= 0), 0, y * base.apply("log")),
    ]


def _atan2(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    squares = a * a + b * b
    scale = where(squares.eq(0), 0, 1 / squares)
    return [g * b * scale, -g * a * scale]


def _product(g: Node, y: Node, x: Node, dims: Sequence[int]) -> Node:
    """The product of the other values. Zeros stay in it as variables, which keeps the second order right."""
    is_zero = x.eq(0)
    nonzero, zero = where(is_zero, 1, x), where(is_zero, x, 0)
    count = is_zero.cast(x.dtype)
    other_zeros = count.sum(dims) - count
    zero_factor = where(other_zeros.eq(0), 1, where(other_zeros.eq(1), zero.sum(dims) - zero, 0))
    return g * (nonzero.reduce("mul", dims) / nonzero * zero_factor)


ELEMENTWISE: dict[str, Callable[..., Sequence[Node | None]]] = {
    **dict.fromkeys(["floor", "ceil", "trunc", "round", "floor_div", "trunc_div"], _flat),
    "neg": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [g * sign(x)],
    "square": lambda g, y, x: [g * (x + x)],
    "sqrt": lambda g, y, x: [g / (y + y)],
    **dict.fromkeys(["exp", "exp_up_to_one"], lambda g, y, x: [g * y]),
    "exp2": lambda g, y, x: [g * y * math.log(2)],
    "expm1": lambda g, y, x: [g * (y + 1)],
    "log": lambda g, y, x: [g / x],
    "log2": lambda g, y, x: [g / (x * math.log(2))],
    "log10": lambda g, y, x: [g / (x * math.log(10))],
    "log1p": lambda g, y, x: [g / (x + 1)],
    "sin": lambda g, y, x: [g * x.apply("cos")],
    "cos": lambda g, y, x: [g * -x.apply("sin")],
    "tan": lambda g, y, x: [g * y.apply("fma", y, 1)],
    "asin": lambda g, y, x: [g / ((1 - x) * (1 + x)).apply("sqrt")],
    "acos": lambda g, y, x: [-g / ((1 - x) * (1 + x)).apply("sqrt")],
    "atan": lambda g, y, x: [g / x.apply("fma", x, 1)],
    "sinh": lambda g, y, x: [g * x.apply("cosh")],
    "cosh": lambda g, y, x: [g * x.apply("sinh")],
    "tanh": lambda g, y, x: [g * (-y).apply("fma", y, 1)],
    "asinh": lambda g, y, x: [g / x.apply("fma", x, 1).apply("sqrt")],
    "acosh": lambda g, y, x: [g / ((x - 1) * (x + 1)).apply("sqrt")],
    "atanh": lambda g, y, x: [g / ((1 - x) * (1 + x))],
    "erf": lambda g, y, x: [g * ((-x * x).apply("exp") * _ERF_SLOPE)],
    "erfc": lambda g, y, x: [g * ((-x * x).apply("exp") * -_ERF_SLOPE)],
    "erfcx": lambda g, y, x: [g * (2 * x * y - _ERF_SLOPE)],
    "erfinv": lambda g, y, x: [g * ((y * y).apply("exp") * (1 / _ERF_SLOPE))],
    "sigmoid": lambda g, y, x: [g * (1 - y) * y],
    "lgamma": lambda g, y, x: [g * x.apply("digamma")],
    "digamma": lambda g, y, x: [g * trigamma(x)],
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -sum_to(g, b.shape)],
    "mul": _mul,
    "div": _div,
    "maximum": lambda g, y, a, b: _extreme(g, a, b, a < b, a > b),
    "minimum": lambda g, y, a, b: _extreme(g, a, b, a > b, a < b),
    "remainder": lambda g, y, a, b: [g, -g * a.apply("floor_div", b)],
    "fmod": lambda g, y, a, b: [g, -g * a.apply("trunc_div", b)],
    "copysign": lambda g, y, a, b: [g * where(a.eq(0), 0, y / a), *_flat(g, y, b)],
    "nextafter": lambda g, y, a, b: [where(a.ne(b), g, 0), *_flat(g, y, b)],
    "pow": _pow,
    "atan2": _atan2,
    "hypot": lambda g, y, a, b: [g * (a / y), g * (b / y)],
    "where": lambda g, y, condition, a, b: [None, where(condition, g, 0), where(condition, 0, g)],
    "fma": lambda g, y, a, b, c: [g * b, g * a, g],
}

REDUCTIONS: dict[str, Callable[[Node, Node, Node, Sequence[int]], Node]] = {
    "add": lambda g, y, x, dims: g,
    "mul": _product,
    "maximum": lambda g, y, x, dims: shared(g, x.eq(y), dims),
    "minimum": lambda g, y, x, dims: shared(g, x.eq(y), dims),
}
