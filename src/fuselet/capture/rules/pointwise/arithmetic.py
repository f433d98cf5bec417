"""Arithmetic on two or three operands, and bit operations. Single operations round as CPU eager does."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.arguments import check_range, constant, is_number
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.pointwise.comparisons import is_infinite
from fuselet.capture.rules.registry import Function, rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir.dtypes import bool_, float64, int32
from fuselet.ir.graph import Node, const, where
from fuselet.passes.autodiff import with_gradient, with_zero_gradient


def _binary(op: str, call: Call, x: Any, other: Any) -> Traced:
    a, b = call.load_all(x, other)
    return call.pointwise(a.apply(op, b), x, other)


for _op, _names in {
    "and": "bitwise_and __and__ __rand__",
    "or": "bitwise_or __or__ __ror__",
    "xor": "bitwise_xor __xor__ __rxor__",
    "shl": "bitwise_left_shift __lshift__",
    "shr": "bitwise_right_shift __rshift__",
    "atan2": "atan2 arctan2",
    **{name: name for name in ("maximum", "minimum", "copysign", "hypot", "gcd")},
}.items():
    rule(_names)(partial(_binary, _op))


def _reflected(func: Function, call: Call, x: Traced, other: Any) -> Any:
    return call.run(func, other, x)


_REFLECTED: dict[str, Function] = {
    "__rfloordiv__": torch.floor_divide,
    "__rmod__": torch.remainder,
    "__rpow__": torch.pow,
    "__rlshift__": torch.bitwise_left_shift,
    "__rrshift__": torch.bitwise_right_shift,
}
for _name, _func in _REFLECTED.items():
    rule(_name, probed=False)(partial(_reflected, _func))


def _sum(op: str, call: Call, x: Any, other: Any, *, alpha: Any = 1) -> Traced:
    a, b = call.load_all(x, other)
    if isinstance(alpha, int | float) and alpha == 1:
        return call.pointwise(a.apply(op, b), x, other)
    check_range(call.shapes, alpha, call.dtype)
    factor = call.load(alpha) if op == "add" else -call.load(alpha)
    return call.pointwise(b.apply("fma", factor, a) if call.dtype.is_float else a + b * factor, x, other)


rule("add __add__ __radd__")(partial(_sum, "add"))
rule("sub subtract __sub__")(partial(_sum, "sub"))


@rule("rsub __rsub__")
def rsub(call: Call, x: Traced, other: Any, alpha: Any = 1) -> Traced:
    return _sum("sub", call, other, x, alpha=alpha)


def _is_single(operand: Any) -> bool:
    return not isinstance(operand, Traced) or all(size == 1 for size in operand.shape)


def _factors(call: Call, x: Any, other: Any) -> list[Node]:
    """Eager multiplies and divides a half type by a single value without rounding that value first."""
    return call.align(call.load(x), call.load(other, call.dtype.compute if _is_single(other) else None))


@rule("mul multiply __mul__ __rmul__")
def mul(call: Call, x: Any, other: Any) -> Traced:
    a, b = _factors(call, x, other)
    return call.pointwise(a * b, x, other)


def _check_divisor(call: Call, x: Any, other: Any, divisor: Node) -> None:
    if call.dtype.is_float or any(isinstance(t, Traced) and 0 in t.shape for t in (x, other)):
        return
    if isinstance(other, Traced):
        if call.device.type == "cpu":  # Eager checks nothing on CUDA.
            call.scope.raise_if(divisor.eq(0), RuntimeError("ZeroDivisionError"))
    else:
        check_range(call.shapes, other, call.dtype)
        require(not call.compare("eq", other, 0), "integer division by zero")


@rule("div divide true_divide __div__ __truediv__")
def div(call: Call, x: Any, other: Any, *, rounding_mode: str | None = None) -> Traced:
    a, b = _factors(call, x, other)
    if rounding_mode is None:
        return call.pointwise(a / b, x, other)
    _check_divisor(call, x, other, b)
    if rounding_mode == "trunc" and call.dtype.is_half and not _is_single(other):
        quotient = with_zero_gradient((a / b).detach().cast(call.dtype).widen().apply("trunc"), a, b)
    else:
        quotient = a.apply(f"{rounding_mode}_div", b)
    return call.pointwise(quotient, x, other)


@rule("floor_divide __floordiv__")
def floor_divide(call: Call, x: Any, other: Any) -> Traced:
    require(not any(tensor.requires_grad for tensor in call.tensors), "torch cannot differentiate it")
    return div(call, x, other, rounding_mode="floor")


@rule("__rdiv__ __rtruediv__", probed=False)
def rdiv(call: Call, x: Traced, other: Any) -> Any:
    return call.run(torch.mul, call.run(torch.reciprocal, x), other)


def _remainder(op: str, call: Call, x: Any, other: Any) -> Traced:
    a, b = call.load_all(x, other)
    _check_divisor(call, x, other, b)
    return call.pointwise(a.apply(op, b), x, other)


rule("remainder __mod__")(partial(_remainder, "remainder"))
rule("fmod")(partial(_remainder, "fmod"))


@rule("lcm")
def lcm(call: Call, x: Traced, other: Traced) -> Traced:
    # As in C, a narrow product takes its absolute value before it wraps.
    a, b = (node.cast(int32) if node.dtype.bits < 32 else node for node in call.load_all(x, other))
    divisor = a.apply("gcd", b)
    return call.pointwise(where(divisor.eq(0), 0, abs(a.apply("trunc_div", divisor) * b)), x, other)


@rule("nextafter")
def nextafter(call: Call, x: Traced, other: Traced) -> Traced:
    a, b = call.load_all(x, other)
    value = a.apply("nextafter", b)
    if call.dtype.is_half:
        # A step of between 0.6 and 1.3 of the half type's spacing rounds to the neighbour.
        top, spacing = call.dtype.highest, 2.0**-call.dtype.mantissa_bits
        smallest = math.ldexp(spacing, 2 - math.frexp(top)[1])
        step = (abs(a) * (0.625 * spacing)).apply("maximum", smallest)
        moved = where(is_infinite(a), const(top, a.dtype), where(a < b, a + step, a - step))
        moved = moved.apply("copysign", value)
        stays = a.eq(b) | value.is_nan()
        value = with_gradient(where(stays, value, moved), lambda g, y, value: [g], value)
    return call.pointwise(value, x, other)


def constant_power(x: Node, exponent: float) -> Node:
    """Small powers are products and square roots, as in eager."""
    if exponent == 0:
        return with_zero_gradient(const(1, x.dtype, x.shape), x)
    if exponent in (1, 2, 3):
        return x if exponent == 1 else x * x if exponent == 2 else x * x * x
    if exponent in (-0.5, -1, -2):
        value = 1 / constant_power(x, -exponent)
    else:
        value = x.apply("sqrt") if exponent == 0.5 else x.apply("pow", exponent)
    return with_gradient(value, lambda g, y, x: [g * (exponent * constant_power(x, exponent - 1))], x)


@rule("pow __pow__ float_power")
def power(call: Call, x: Any, exponent: Any) -> Traced:
    require(call.dtype is not bool_, "a power of booleans")
    if is_number(exponent):
        return call.pointwise(constant_power(call.load(x), constant(call.shapes, exponent)), x)
    base, powers = call.load_all(x, exponent)
    result = base.apply("pow", powers)
    return call.fresh(result.cast(call.dtype)) if is_number(x) else call.pointwise(result, x, exponent)


@rule("square")
def square(call: Call, x: Traced) -> Traced:
    return power(call, x, 2)


@rule("addcmul")
def addcmul(call: Call, x: Traced, tensor1: Traced, tensor2: Traced, *, value: Any = 1) -> Traced:
    a, b, c = call.load_all(x, tensor1, tensor2)
    return call.pointwise(a + _scaled(call, b, value) * c, x, tensor1, tensor2)


@rule("addcdiv")
def addcdiv(call: Call, x: Traced, tensor1: Traced, tensor2: Traced, *, value: Any = 1) -> Traced:
    a, b, c = call.load_all(x, tensor1, tensor2)
    return call.pointwise(a + _scaled(call, b, value) / c, x, tensor1, tensor2)


def _scaled(call: Call, x: Node, factor: Any) -> Node:
    return x if isinstance(factor, int | float) and factor == 1 else call.parameter(factor) * x


@rule("lerp")
def lerp(call: Call, x: Traced, end: Traced, weight: Any) -> Traced:
    share = call.load(weight) if isinstance(weight, Traced) else call.parameter(weight)
    a, b, share = call.align(call.load(x), call.load(end), share)
    # Measured from the nearer end, so that both ends are exact.
    near_start = abs(share) < 0.5
    value = where(near_start, share, share - 1).apply("fma", b - a, where(near_start, a, b))
    # A number near 1 is taken from 1 before it is rounded.
    rest = 1 - share if isinstance(weight, Traced) else (1 - call.value(weight, float64)).cast(share.dtype)
    result = with_gradient(value, lambda g, y, a, b, w, r: [g * r, g * w, g * (b - a)], a, b, share, rest)
    return call.pointwise(result, *call.tensors)
