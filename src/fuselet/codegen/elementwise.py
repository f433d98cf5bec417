"""Every elementwise op and cast of the IR, for all targets. No operand makes one trap or give poison."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from importlib import import_module

from fuselet.codegen import float8, halves, random
from fuselet.codegen.builder import Value
from fuselet.codegen.math import division, floats, integers, rounded
from fuselet.codegen.ramps import Ramp
from fuselet.ir.dtypes import DType, bool_, float32, float64, int32, int64, uint8

Emitter = Callable[..., Value]


class ExactProduct(Value):
    """A product that was not rounded, so that adding it in one fused instruction changes no bit."""

    __slots__ = ("factors",)

    def __init__(self, a: Value, b: Value) -> None:
        product = a * b
        super().__init__(product.fn, product.ref, product.dtype, product.lanes)
        self.factors = a, b


def apply(op: str, *values: Value) -> Value:
    """Operands of one lane are broadcast to the lanes of the others."""
    if op in _ANY_OPERANDS:
        return _ANY_OPERANDS[op](*values)
    if op in _COMPARISONS and isinstance(values[0], Ramp) and values[1].lanes == 1:
        return values[0].compare(_COMPARISONS[op], values[1])
    dtype = values[0].dtype
    if dtype.is_float and op in _MATH_MODULES:
        emit: Emitter | None = getattr(import_module(f"fuselet.codegen.math.{_MATH_MODULES[op]}"), op)
    else:
        emit = (_FLOAT if dtype.is_float else _BOOL if dtype is bool_ else _INTEGER).get(op)
    if emit is None:
        raise TypeError(f"{op}: not defined for {dtype}")
    return emit(*values[0].unify(*values[1:]))


def convert(value: Value, source: DType, target: DType, *, clean_nans: bool = False) -> Value:
    """A cast, as eager does it: to a half type by way of float32."""
    if source is target:
        return value
    if target.is_float8:
        return float8.widen(float8.narrow(value.cast(float32), target), target)
    if target.is_half:
        return halves.round_to(value.cast(float32), target, clean_nans=clean_nans or not source.is_float)
    if source.is_float and target.kind in ("signed", "unsigned"):
        return _truncate(value, target)
    return value.cast(target)


def _truncate(x: Value, target: DType) -> Value:
    """As x86 does it: NaN or an overflow gives the lowest int32 or int64, and narrower types wrap."""
    wide = int64 if target is int64 or (target is uint8 and x.dtype is float64) else int32
    return (abs(x) < 2.0 ** (wide.bits - 1)).select(x.cast(wide), wide.lowest).cast(target)


def _extremum(name: str, a: Value, b: Value) -> Value:
    """IEEE's maximum or minimum: NaN if either is, and -0 is below +0."""
    largest = name == "maximum"
    if floats.has_nan_maximum(a):
        return a.intrinsic(name, b)
    if a.number is not None:
        a, b = b, a
    if b.number is not None and abs(b.number) > 0:
        return b.max(a) if largest else b.min(a)
    if largest and b.number is not None and b.number == 0 and math.copysign(1, b.number) > 0:
        return (a <= b).select(b, a)
    if floats.fills_avx512(a):
        ordered = floats.avx512("range", a, b, 0b0101 if largest else 0b0100)
    elif largest:
        ordered = (a.max(b).signed_bits() & b.max(a).signed_bits()).bitcast(a.dtype)
    else:
        ordered = (a.min(b).signed_bits() | b.min(a).signed_bits()).bitcast(a.dtype)
    return a.unordered(b).select(a + b, ordered)


def _add(a: Value, b: Value) -> Value:
    if isinstance(b, ExactProduct) and not a.fn.module.features.isdisjoint({"avx2", "neon", "cuda"}):
        return b.factors[0].fma(b.factors[1], a)
    return a + b


def _nextafter(x: Value, target: Value) -> Value:
    bits = x.signed_bits()
    stepped = ((x < target) ^ (x < 0)).select(bits + 1, bits - 1).bitcast(x.dtype)
    smallest = floats.copysign(bits.like(1).bitcast(x.dtype), target)
    return floats.choose(
        stepped, (x.unordered(target), x + target), (x.eq(target), target), (x.eq(0), smallest)
    )


def _intrinsic(name: str) -> Emitter:
    return lambda x, *others: x.intrinsic(name, *others)


def _identity(x: Value) -> Value:
    return x


def _integer_extremum(name: str) -> Emitter:
    return lambda a, b: a.intrinsic(("s" if a.dtype.kind == "signed" else "u") + name, b)


# These take their operands as they come: of mixed types, or with one lane where that is cheaper.
_ANY_OPERANDS: dict[str, Emitter] = {
    "where": Value.select,
    "random_bits": random.random_bits,
    "random_uniform": random.random_uniform,
}

_COMPARISONS: dict[str, Emitter] = {
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}

_ARITHMETIC: dict[str, Emitter] = {
    "neg": operator.neg,
    "abs": operator.abs,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}

_DISCRETE: dict[str, Emitter] = {
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "signbit": lambda x: x < 0,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), _identity),
}

_BOOL: dict[str, Emitter] = {
    **_COMPARISONS,
    **_DISCRETE,
    "abs": _identity,
    "add": operator.or_,
    "mul": operator.and_,
    "maximum": operator.or_,
    "minimum": operator.and_,
    "fma": lambda a, b, c: (a & b) | c,
}

_INTEGER: dict[str, Emitter] = {
    **_COMPARISONS,
    **_ARITHMETIC,
    **_DISCRETE,
    "maximum": _integer_extremum("max"),
    "minimum": _integer_extremum("min"),
    "fma": lambda a, b, c: a * b + c,
    "floor_div": integers.floor_div,
    "trunc_div": integers.trunc_div,
    "remainder": integers.remainder,
    "fmod": integers.fmod,
    "pow": integers.power,
    "gcd": integers.gcd,
    "shl": integers.shl,
    "shr": integers.shr,
}

_FLOAT: dict[str, Emitter] = {
    "square": lambda x: x * x,
    **_COMPARISONS,
    **_ARITHMETIC,
    **{name: _intrinsic(name) for name in ("floor", "ceil", "trunc", "copysign", "fma")},
    "add": halves.arithmetic(_add),
    "sub": halves.arithmetic(operator.sub),
    "mul": halves.arithmetic(operator.mul),
    "neg": halves.negate,
    "round": _intrinsic("roundeven"),
    "div": rounded.div,
    "sqrt": rounded.sqrt,
    "signbit": floats.signbit,
    "float_bits": lambda x: x.cast(float32).bitcast(int32),
    "double_bits": lambda x: x.cast(float64).bitcast(int64),
    "maximum": lambda a, b: _extremum("maximum", a, b),
    "minimum": lambda a, b: _extremum("minimum", a, b),
    "nextafter": _nextafter,
    "floor_div": division.floor_div,
    "trunc_div": division.trunc_div,
    "remainder": division.remainder,
    "fmod": division.fmod,
}

# Imported on first use, since most kernels need one of them at most.
_MATH_MODULES = {
    op: module
    for module, ops in {
        "exponential": "exp exp_up_to_one exp_for_sum exp2 expm1 sigmoid tanh sinh cosh",
        "logarithm": "log log2 log10 log1p asinh acosh atanh",
        "power": "pow hypot",
        "trigonometric": "sin cos tan",
        "inverse_trigonometric": "asin acos atan atan2",
        "error_function": "erf erfc erfcx erfinv",
        "gamma": "lgamma digamma",
    }.items()
    for op in ops.split()
}
