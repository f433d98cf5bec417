"""The op table: each operation of a graph or a nest, with its arity, type rule, cost, identity, derivative.

A derivative takes the cotangent `g`, the result `y` and the operands. It gives a cotangent for each leading
operand, which may still have the result's shape, and follows torch's conventions at kinks and ties.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fuselet.ir.dtypes import DType, bool_, float32, float64, int32, int64
from fuselet.ir.zeta import Expr, polygamma
from fuselet.records import NamedTuple

Derivative = Callable[..., Sequence[Any]]

OPS: dict[str, OpDef] = {}


class Cost(enum.IntEnum):
    """Roughly, in simple float32 instructions. Only elementwise arithmetic has a cost."""

    NONE, SIMPLE, DIVISION, MATH = 0, 1, 8, 16


class Reducer(NamedTuple):
    """How a binary op reduces. The derivative takes `g`, `y`, the operand and the reduced dims."""

    identity: Callable[[DType], float]
    derivative: Callable[[Expr, Expr, Expr, Sequence[int]], Expr]
    rounds: bool = False


@dataclass(eq=False, repr=False, slots=True)
class OpDef:
    """One op. Each has one instance, so they compare by identity. An `arity` of None means one or more."""

    name: str
    arity: int | None
    derivative: Derivative | None = None
    cost: Cost = Cost.NONE
    _: KW_ONLY
    result: DType | None = None
    """The dtype of an elementwise result, if it is not that of the operands."""
    conditions: int = 0
    """How many leading operands are bools. The others share a dtype."""
    reducer: Reducer | None = None
    torch_name: str = ""
    """The function under `torch` that means the same, if it is not called `name`."""
    is_view: bool = False
    is_alias: bool = False
    """Whether the value is just that of the first operand."""
    reads_memory: bool = False

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    @property
    def is_elementwise(self) -> bool:
        return self.cost is not Cost.NONE

    @property
    def is_costly(self) -> bool:
        """Whether a result is worth keeping on chip rather than computing again."""
        return self.cost > Cost.SIMPLE

    def result_dtype(self, dtypes: Sequence[DType]) -> DType:
        """The type rule of an elementwise op. Arithmetic never sees a half type: capture widens it first."""
        dtype = dtypes[-1]
        assert len(dtypes) == self.arity, f"{self} takes {self.arity} operands"
        assert all(each is bool_ for each in dtypes[: self.conditions]), f"{self} needs a bool condition"
        assert all(each is dtype for each in dtypes[self.conditions :]), f"{self} on mixed dtypes"
        assert self.conditions or dtype.compute is dtype, f"{self} on the narrow type {dtype}"
        return self.result or dtype


def reducer(kind: str) -> Reducer:
    """A reduction's `kind` is the name of the op that combines two of its values."""
    found = OPS[kind].reducer
    assert found, f"there is no {kind} reduction"
    return found


def identity(kind: str, dtype: DType) -> float:
    """The value that a reduction starts from. A sum of negative zeros is positive, as in torch."""
    return reducer(kind).identity(dtype)


class Scan(NamedTuple):
    """The `attr` of a scan. `kind` is a reduction's, or "linear" for `h = a * h + b` on the operands a and b.

    An `exclusive` scan gives the state before each position, and not after it.
    """

    kind: str
    dim: int
    reverse: bool
    exclusive: bool


def scan_identity(kind: str, dtype: DType) -> tuple[float, ...]:
    """The operands that leave a scan's state as it is."""
    return (1, 0) if kind == "linear" else (identity(kind, dtype),)


Axes = tuple[int | None, ...]
"""An index map. For each dim of a tensor: the dim of the positions that it follows, or None if the next of
the index operands picks along it. Those are int64, have the positions' rank, and broadcast."""


class Scatter(NamedTuple):
    """The `attr` of a scatter. `kind` is a reduction's, or "set", where the last of several values stays.

    Unless it is `ordered`, the order of a sum may vary from run to run.
    """

    kind: str
    axes: Axes
    ordered: bool = True


# Derivatives that are too long for the table


def sign(x: Expr) -> Expr:
    return (x > 0).select(x.like(1), (x < 0).select(x.like(-1), 0))


def shared(g: Expr, chosen: Expr, dims: Sequence[int]) -> Expr:
    """`g` in equal shares to the `chosen` values along `dims`."""
    weight = chosen.cast(g.dtype)
    return g / weight.sum(dims) * weight


def _zeros(g: Expr, y: Expr, *operands: Expr) -> list[Expr]:
    return [x.like(0, x.shape) for x in operands]


def _extreme(g: Expr, a: Expr, b: Expr, a_loses: Expr, b_loses: Expr) -> list[Expr]:
    g = a.eq(b).select(g * 0.5, g)
    return [a_loses.select(0, g), b_loses.select(0, g)]


def _pow(g: Expr, y: Expr, base: Expr, power: Expr) -> list[Expr]:
    return [
        power.eq(0).select(0, g * (power * base.apply("pow", power - 1))),
        g * (base.eq(0) & (power >= 0)).select(0, y * base.apply("log")),
    ]


def _atan2(g: Expr, y: Expr, a: Expr, b: Expr) -> list[Expr]:
    squares = a * a + b * b
    scale = squares.eq(0).select(0, 1 / squares)
    return [g * b * scale, -g * a * scale]


def _product(g: Expr, y: Expr, x: Expr, dims: Sequence[int]) -> Expr:
    """The product of the other values. Zeros stay in it as variables, which keeps the second order right."""
    is_zero = x.eq(0)
    nonzero, zero = is_zero.select(1, x), is_zero.select(x, 0)
    count = is_zero.cast(x.dtype)
    zero_factor = _zero_factor(count.sum(dims) - count, zero.sum(dims) - zero)
    return g * (nonzero.reduce("mul", dims) / nonzero * zero_factor)


def _zero_factor(count: Expr, total: Expr) -> Expr:
    """The product of `count` zeros whose sum is `total`."""
    return count.eq(0).select(1, count.eq(1).select(total, 0))


def _scan(g: Expr, y: Expr, x: Expr, *terms: Expr) -> list[Expr]:
    """Each kind is a linear recurrence in its state, whose cotangent is the same recurrence backwards."""
    kind, dim, reverse, exclusive = y.attr
    g = g.expand(y.shape)
    if kind == "add":
        return [g.scan(kind, dim, not reverse, exclusive)]
    is_extreme = kind in ("maximum", "minimum")
    is_taken = x.eq(x.scan(kind, dim, reverse, False, *terms)) | x.is_nan()
    factor = (~is_taken).cast(g.dtype) if is_extreme else x
    state = factor.scan("linear", dim, not reverse, True, g if exclusive else factor * g)
    state = state if exclusive else g + state
    before = y if exclusive else x.scan(kind, dim, reverse, True, *terms)
    return [is_taken.select(state, 0)] if is_extreme else [state * before, state]


def _gather(g: Expr, y: Expr, source: Expr, *indices: Expr) -> list[Expr]:
    checked = (index.args[0] if index.op is CHECK else index for index in indices)
    return [g.like(0, source.shape).scatter("add", y.attr, g, *checked)]


def _scatter(g: Expr, y: Expr, base: Expr, values: Expr, *indices: Expr) -> list[Expr]:
    return scatter_cotangents(*y.attr[:2], g, y, base, values, *indices)


def scatter_cotangents(
    kind: str, axes: Axes, g: Expr, y: Expr, base: Expr, values: Expr, *indices: Expr
) -> list[Expr]:
    """As in torch, a value that a later one replaces still gets a gradient, and ties share theirs."""
    g, y, base = g.expand(y.shape), y.widen(), base.widen()

    def taken(x: Expr) -> Expr:
        return x.gather(axes, values.shape, *indices)

    def put(x: Expr, kind: str, terms: Expr) -> Expr:
        return x.scatter(kind, axes, terms.expand(values.shape), *indices)

    if kind in ("add", "set"):
        own, theirs = g if kind == "add" else put(g, kind, g.like(0)), taken(g)
    elif kind == "mul":
        # As for a product along a dim, zeros stay in it as variables.
        # It is in float64 because the terms of the next derivative cancel.
        g, base, values = (x.cast(float64) for x in (g, base, values))
        factors = [x.eq(0).select(1, x) for x in (base, values)]
        zeros = [x.eq(0).select(x, 0) for x in (base, values)]
        counts = [x.eq(0).cast(g.dtype) for x in (base, values)]
        totals = [put(a, op, b) for op, (a, b) in (("mul", factors), ("add", zeros), ("add", counts))]
        totals[0] = g * totals[0]
        own, theirs = (
            scaled / factor * _zero_factor(all_counts - count, all_zeros - zero)
            for (scaled, all_zeros, all_counts), factor, zero, count in zip(
                (totals, [*map(taken, totals)]), factors, zeros, counts, strict=True
            )
        )
    else:
        kept, chosen = base.eq(y).cast(g.dtype), values.eq(taken(y)).cast(g.dtype)
        share = g / put(kept, "add", chosen)
        own, theirs = kept * share, chosen * taken(share)
    picked = (size for size, axis in zip(base.shape, axes, strict=True) if axis is None)
    for index, size in zip(indices, picked, strict=True):
        theirs = index.is_below(size).select(theirs, 0)
    return [own, theirs]


def _cat(g: Expr, y: Expr, *pieces: Expr) -> list[Expr]:
    lengths = [piece.shape[y.attr] for piece in pieces]
    return [g.slice(y.attr, start, n) for start, n in zip(itertools.accumulate(lengths, initial=0), lengths)]


def _matrix_product(g: Expr, y: Expr, x: Expr, w: Expr) -> list[Expr]:
    """The gradient is rounded to the operands' dtype, as eager's is. That of w has many rows."""
    g = g.cast(x.dtype)
    multiply = g.product if y.op is PRODUCT else g.blas_product
    return [multiply(w.transposed()), g.transposed().blas_product(x.transposed())]


_SIMPLE, _DIVISION, _MATH = Cost.SIMPLE, Cost.DIVISION, Cost.MATH
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_SUM = Reducer(lambda dtype: 0, lambda g, y, x, dims: g, rounds=True)
_PRODUCT = Reducer(lambda dtype: 1, _product, rounds=True)
_MAX = Reducer(lambda t: -math.inf if t.is_float else t.lowest, lambda g, y, x, d: shared(g, x.eq(y), d))
_MIN = Reducer(lambda t: math.inf if t.is_float else t.highest, _MAX.derivative)

# Arithmetic

ADD = OpDef("add", 2, lambda g, y, a, b: [g, g], _SIMPLE, reducer=_SUM)
SUB = OpDef("sub", 2, lambda g, y, a, b: [g, -g.sum_to(b.shape)], _SIMPLE)
MUL = OpDef(
    "mul", 2, lambda g, y, a, b: [g * (a + a)] if a is b else [g * b, g * a], _SIMPLE, reducer=_PRODUCT
)
DIV = OpDef("div", 2, lambda g, y, a, b: [g / b, -(g * y).sum_to(b.shape) / b], _DIVISION)
NEG = OpDef("neg", 1, lambda g, y, x: [-g], _SIMPLE)
# `x * x`, but a sum of squares of widened floats is owed only their narrow type's precision.
SQUARE = OpDef("square", 1, lambda g, y, x: [g * (x + x)], _SIMPLE)
OpDef("abs", 1, lambda g, y, x: [g * sign(x)], _SIMPLE)
SQRT = OpDef("sqrt", 1, lambda g, y, x: [g / (y + y)], _DIVISION)
OpDef("fma", 3, lambda g, y, a, b, c: [g * b, g * a, g], _SIMPLE)
OpDef("maximum", 2, lambda g, y, a, b: _extreme(g, a, b, a < b, a > b), _SIMPLE, reducer=_MAX)
OpDef("minimum", 2, lambda g, y, a, b: _extreme(g, a, b, a > b, a < b), _SIMPLE, reducer=_MIN)
OpDef("copysign", 2, lambda g, y, a, b: [g * a.eq(0).select(0, y / a), *_zeros(g, y, b)], _SIMPLE)
OpDef("nextafter", 2, lambda g, y, a, b: [a.ne(b).select(g, 0), *_zeros(g, y, b)], _SIMPLE)
OpDef("floor", 1, _zeros, _SIMPLE)
OpDef("ceil", 1, _zeros, _SIMPLE)
OpDef("trunc", 1, _zeros, _SIMPLE)
OpDef("round", 1, _zeros, _SIMPLE)
FLOOR_DIV = OpDef("floor_div", 2, _zeros, _DIVISION, torch_name="floor_divide")
OpDef("trunc_div", 2, _zeros, _DIVISION)
OpDef("remainder", 2, lambda g, y, a, b: [g, -g * a.apply("floor_div", b)], _DIVISION)
OpDef("fmod", 2, lambda g, y, a, b: [g, -g * a.apply("trunc_div", b)], _DIVISION)

# Math functions

EXP = OpDef("exp", 1, lambda g, y, x: [g * y], _MATH)
OpDef("exp_up_to_one", 1, EXP.derivative, _MATH, torch_name="exp")  # cheaper, for x <= 0
OpDef("exp_for_sum", 1, EXP.derivative, _MATH, torch_name="exp")  # for x <= 0, in a sum with exp(0)
OpDef("exp2", 1, lambda g, y, x: [g * y * math.log(2)], _MATH)
OpDef("expm1", 1, lambda g, y, x: [g * (y + 1)], _MATH)
OpDef("log", 1, lambda g, y, x: [g / x], _MATH)
OpDef("log2", 1, lambda g, y, x: [g / (x * math.log(2))], _MATH)
OpDef("log10", 1, lambda g, y, x: [g / (x * math.log(10))], _MATH)
OpDef("log1p", 1, lambda g, y, x: [g / (x + 1)], _MATH)
OpDef("pow", 2, _pow, _MATH)
OpDef("hypot", 2, lambda g, y, a, b: [g * (a / y), g * (b / y)], _MATH)
OpDef("sin", 1, lambda g, y, x: [g * x.apply("cos")], _MATH)
OpDef("cos", 1, lambda g, y, x: [g * -x.apply("sin")], _MATH)
OpDef("tan", 1, lambda g, y, x: [g * y.apply("fma", y, 1)], _MATH)
OpDef("asin", 1, lambda g, y, x: [g / ((1 - x) * (1 + x)).apply("sqrt")], _MATH)
OpDef("acos", 1, lambda g, y, x: [-g / ((1 - x) * (1 + x)).apply("sqrt")], _MATH)
OpDef("atan", 1, lambda g, y, x: [g / x.apply("fma", x, 1)], _MATH)
OpDef("atan2", 2, _atan2, _MATH)
OpDef("sinh", 1, lambda g, y, x: [g * x.apply("cosh")], _MATH)
OpDef("cosh", 1, lambda g, y, x: [g * x.apply("sinh")], _MATH)
OpDef("tanh", 1, lambda g, y, x: [g * (-y).apply("fma", y, 1)], _MATH)
OpDef("asinh", 1, lambda g, y, x: [g / x.apply("fma", x, 1).apply("sqrt")], _MATH)
OpDef("acosh", 1, lambda g, y, x: [g / ((x - 1) * (x + 1)).apply("sqrt")], _MATH)
OpDef("atanh", 1, lambda g, y, x: [g / ((1 - x) * (1 + x))], _MATH)
OpDef("sigmoid", 1, lambda g, y, x: [g * (1 - y) * y], _MATH)
OpDef("erf", 1, lambda g, y, x: [g * ((-x * x).apply("exp") * _ERF_SLOPE)], _MATH)
OpDef("erfc", 1, lambda g, y, x: [g * ((-x * x).apply("exp") * -_ERF_SLOPE)], _MATH)
OpDef("erfcx", 1, lambda g, y, x: [g * (2 * x * y - _ERF_SLOPE)], _MATH, torch_name="special.erfcx")
OpDef("erfinv", 1, lambda g, y, x: [g * ((y * y).apply("exp") * (1 / _ERF_SLOPE))], _MATH)
OpDef("lgamma", 1, lambda g, y, x: [g * x.apply("digamma")], _MATH)
OpDef("digamma", 1, lambda g, y, x: [g * polygamma(1, x)], _MATH)

# Comparisons, selection and integers

OpDef("eq", 2, None, _SIMPLE, result=bool_)
OpDef("ne", 2, None, _SIMPLE, result=bool_)
OpDef("lt", 2, None, _SIMPLE, result=bool_)
OpDef("le", 2, None, _SIMPLE, result=bool_)
OpDef("gt", 2, None, _SIMPLE, result=bool_)
GE = OpDef("ge", 2, None, _SIMPLE, result=bool_)
OpDef("signbit", 1, None, _SIMPLE, result=bool_)
OpDef("float_bits", 1, None, _SIMPLE, result=int32)
OpDef("double_bits", 1, None, _SIMPLE, result=int64)
WHERE = OpDef("where", 3, lambda g, y, c, a, b: [None, c.select(g, 0), c.select(0, g)], _SIMPLE, conditions=1)
NOT = OpDef("not", 1, None, _SIMPLE, torch_name="bitwise_not")
AND = OpDef("and", 2, None, _SIMPLE, torch_name="bitwise_and")
OpDef("or", 2, None, _SIMPLE, torch_name="bitwise_or")
OpDef("xor", 2, None, _SIMPLE, torch_name="bitwise_xor")
OpDef("shl", 2, None, _SIMPLE, torch_name="bitwise_left_shift")
OpDef("shr", 2, None, _SIMPLE, torch_name="bitwise_right_shift")
OpDef("gcd", 2, None, _MATH)
OpDef("random_bits", 2, None, _MATH)
RANDOM_UNIFORM = OpDef("random_uniform", 2, None, _MATH, result=float32)

# Structure. The comments say what `Node.attr` holds.

INPUT = OpDef("input", 0)  # the Buffer that it reads
CONST = OpDef("const", 0)  # a number that is part of the code
SCALAR = OpDef("scalar", 0)  # a Number that the launcher passes
IOTA = OpDef("iota", 0)  # nothing: the value is the index along the only dim
# Eager rounds a gradient that passes through a float8 type, and that loses too much to leave out.
CAST = OpDef("cast", 1, lambda g, y, x: [g.cast(y.dtype) if y.dtype.is_float8 else g])
COPY = OpDef("copy", 1, lambda g, y, x: [g], is_alias=True)
DETACH = OpDef("detach", 1, lambda g, y, x: [], is_alias=True)
# The derivative of a compound op. The value is the first operand, and the rest go to that derivative.
WITH_GRADIENT = OpDef("with_gradient", None, lambda g, y, _, *xs: [None, *y.attr(g, y, *xs)], is_alias=True)
# Nothing: a sum of two gradients, from which a constant zero may be dropped.
ACCUMULATE = OpDef("accumulate", 2, ADD.derivative, torch_name="add")
# (kind, dims). The dims stay, with size 1.
REDUCE = OpDef("reduce", 1, lambda g, y, x: [reducer(y.attr[0]).derivative(g, y, x, y.attr[1])])
SCAN = OpDef("scan", None, _scan)  # a Scan. Its operands have its shape.
GATHER = OpDef("gather", None, _gather)  # the Axes of its source, which the indices follow
SCATTER = OpDef(
    "scatter", None, _scatter
)  # a Scatter. The operands are the base, the values and the indices.
# Nothing. The value is the first operand, and a GPU asserts the second, which says that it is in range.
CHECK = OpDef("check", 2, lambda g, y, x, valid: [g])
# Nothing: the float32 sums of `x @ w.mT`, for matrices or batches of them. x has few rows.
PRODUCT = OpDef("product", 2, _matrix_product)
# Nothing: the same with any number of rows, in the operands' dtype. Only gradients have it; torch runs it.
BLAS_PRODUCT = OpDef("blas_product", 2, _matrix_product)
# A `packing.Encoding`: the matrix that its arrays stand for. It is only ever the weights of a product.
UNPACK = OpDef("unpack", None)
# How capture will run this large product, which it does before any kernel is planned.
DEFERRED = OpDef("deferred", None)
# (scale or None, is_causal, Scoring or None, *the Scoring's numbers). The operands have four dims: q, k, v,
# and perhaps a mask and sinks.
ATTENTION = OpDef("attention", None)
# (k, largest): the positions of the best k along the last dim, the best first. NaN is the largest value, and
# a lower position wins a tie.
ARGTOPK = OpDef("argtopk", 1)
CAT = OpDef("cat", None, _cat)  # the dim
RESHAPE = OpDef("reshape", 1, lambda g, y, x: [g.reshape(x.shape)], is_view=True)
EXPAND = OpDef("expand", 1, COPY.derivative, is_view=True)
# The order of the source's dims.
PERMUTE = OpDef("permute", 1, lambda g, y, x: [g.permute(map(y.attr.index, range(y.ndim)))], is_view=True)
# (dim, start, step); the step may be negative. `autodiff` differentiates all slices of a source together.
SLICE = OpDef("slice", 1, is_view=True)

# Made by the scheduler, and never differentiated: see `nest.Step`.

PARTIALS = OpDef("partials", 1)
INDEX = OpDef("index", 0)
LOAD = OpDef("load", 0, reads_memory=True)
LOAD_IF = OpDef("load_if", 1, reads_memory=True)
LOAD_AT = OpDef("load_at", 2, reads_memory=True)
UPDATES = OpDef("updates", 2)  # a Scatter. The operands are the keys and the values: see `schedule.scatters`.

# In a product's operands: see `product.Expression`.

LANES = OpDef("lanes", 0)
READ = OpDef("read", 1, reads_memory=True)
SHUFFLE = OpDef("shuffle", None)
LOOKUP = OpDef("lookup", 2)
# In an epilogue: a value, and the address to store it at, or 0.
STORE_AT = OpDef("store_at", 2)

ELEMENTWISE = {name: op for name, op in OPS.items() if op.is_elementwise}
