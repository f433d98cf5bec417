"""The op table: every operation that a graph may hold."""

import math

from fuselet.ir.dtypes import DType

# Elementwise ops by their number of operands. Operands share a dtype, except the condition of `where`.
# None of them sees a half type: capture computes in float32 and rounds with a cast, as eager does.
# `square` is `x * x`, but a sum of squares of widened floats is owed only their narrow type's precision.
# `exp_up_to_one` is `exp` of an operand that is never positive, which takes less work.
_ELEMENTWISE = {
    1: "neg abs sqrt floor ceil trunc round not signbit exp exp2 expm1 log log2 log10 log1p sin cos tan "
    "asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfcx erfinv sigmoid lgamma digamma square "
    "exp_up_to_one",
    2: "add sub mul div maximum minimum floor_div trunc_div remainder fmod copysign nextafter pow gcd "
    "and or xor shl shr atan2 hypot eq ne lt le gt ge random_bits random_uniform",
    3: "where fma",
}
ARITY = {op: arity for arity, names in _ELEMENTWISE.items() for op in names.split()}

PREDICATES = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "signbit"})

DIVISIONS = frozenset({"div", "sqrt", "floor_div", "trunc_div", "remainder", "fmod"})
_MATH_FUNCTIONS = (
    "pow gcd atan2 hypot random_bits random_uniform exp exp2 expm1 log log2 log10 log1p sin cos tan asin "
    "acos atan sinh cosh tanh asinh acosh atanh erf erfc erfcx erfinv sigmoid lgamma digamma exp_up_to_one"
)

# Worth keeping on chip between two passes over a row, rather than computing again.
COSTLY = DIVISIONS.union(_MATH_FUNCTIONS.split())

# A reduction's kind is the elementwise op that combines two of its values.
REDUCTIONS = frozenset({"add", "mul", "maximum", "minimum"})

# What `Node.attr` holds for the ops that are not elementwise arithmetic.
STRUCTURAL = {
    "input": "the Buffer that it reads",
    "const": "a number that is part of the code",
    "scalar": "a Number that the launcher passes",
    "iota": "nothing: the value is the index along the only dim",
    "cast": "nothing",
    "copy": "nothing: the same value under another identity",
    "detach": "nothing: the same value, with no gradient",
    "with_gradient": "the derivative of a compound op; the value is the first operand, and the rest feed it",
    "accumulate": "nothing: a sum of two gradients, from which a constant zero may be dropped",
    "reduce": "(kind, dims); the dims stay, with size 1",
    "reshape": "nothing",
    "permute": "the order of the source's dims",
    "expand": "nothing",
    "slice": "(dim, start, step); the step may be negative",
    "cat": "the dim",
}

VIEWS = frozenset({"reshape", "permute", "expand", "slice"})


def identity(kind: str, dtype: DType) -> float:
    """The value that a reduction starts from. A sum of negative zeros is positive, as in torch."""
    if kind in ("add", "mul"):
        return int(kind == "mul")
    if dtype.is_float:
        return -math.inf if kind == "maximum" else math.inf
    return dtype.lowest if kind == "maximum" else dtype.highest
