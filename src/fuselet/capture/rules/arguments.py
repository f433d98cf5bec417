"""Checks of the arguments that are not tensors: dims, sizes and numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fuselet.errors import require
from fuselet.ir import reals
from fuselet.ir.dtypes import DType, bool_, int64, uint8
from fuselet.ir.reals import Number, Real
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Polynomial, Shape, Size


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Polynomial | Real)


def is_real(value: Any) -> bool:
    return isinstance(value, float | Real)


def number(value: Any) -> Number:
    require(is_number(value), f"a {type(value).__name__} where a real number is needed")
    if isinstance(value, int):
        require(int64.lowest <= value <= int64.highest, "an integer beyond 64 bits")
        return int(value)
    result: Number = float(value) if isinstance(value, float) else value
    return result


def as_real(value: Any) -> float | Real:
    return reals.as_real(number(value))


def integer(value: Any) -> Size:
    require(type(value) in (int, Polynomial), f"a {type(value).__name__} where an integer is needed")
    result: Size = value
    return result


def integers(values: Any) -> Shape:
    """From a number, a sequence, or the `*args` that hold one sequence."""
    while isinstance(values, list | tuple) and len(values) == 1:
        values = values[0]
    return tuple(map(integer, values if isinstance(values, list | tuple) else [values]))


def constant(shapes: Shapes, value: Any) -> float:
    """A number's value in the example, assumed from now on."""
    value = number(value)
    if not isinstance(value, Real):
        return value if isinstance(value, float) else shapes.pin(value)
    hint: float = reals.evaluate(value, shapes.hints)
    require(shapes.holds(reals.real("eq", value, hint)), "a NaN where a constant is needed")
    return hint


def compare(shapes: Shapes, op: str, a: Any, b: Any) -> bool:
    """`a < b`, `a <= b` or `a == b` for "lt", "le" or "eq", guarded."""
    if not is_real(a) and not is_real(b):
        ask = {"lt": shapes.less, "le": lambda a, b: shapes.at_least(b, a), "eq": shapes.equal}[op]
        return bool(ask(number(a), number(b)))
    a, b = as_real(a), as_real(b)
    if isinstance(a, float) and isinstance(b, float):
        return bool(reals.OPERATORS[op](a, b))
    return shapes.holds(reals.real(op, a, b))


def check_range(shapes: Shapes, value: Any, dtype: DType) -> None:
    """Refuses a number that torch cannot convert to `dtype` without overflow."""
    value = number(value)
    if dtype is bool_ or (dtype.bits >= (64 if is_real(value) else 32) and dtype.is_float):
        return
    if dtype is int64 and not is_real(value):
        return
    if dtype.is_float and isinstance(value, float) and not math.isfinite(value):
        return
    if dtype.is_float and isinstance(value, Real):
        hint = reals.evaluate(value, shapes.hints)
        if math.isinf(hint) and compare(shapes, "eq", value, hint):
            return
    lowest = -dtype.highest if dtype is uint8 and not is_real(value) else dtype.lowest
    highest = math.nextafter(2.0**63, 0) if dtype is int64 else dtype.highest
    fits = compare(shapes, "le", lowest, value) and compare(shapes, "le", value, highest)
    require(fits, f"a number that may overflow {dtype}")


def wrap_dim(shapes: Shapes, dim: Any, ndim: int) -> int:
    """As in torch, a tensor with no dims takes 0 and -1."""
    index, count = shapes.pin(integer(dim)), max(ndim, 1)
    require(-count <= index < count, f"dim {index} of {ndim} dims")
    return index % count


def wrap_dims(shapes: Shapes, dims: Any, ndim: int) -> list[int]:
    wrapped = [wrap_dim(shapes, dim, ndim) for dim in integers(dims)]
    require(len(set(wrapped)) == len(wrapped), "a dim appears twice")
    return wrapped


def dimension(shapes: Shapes, size: Any) -> Size:
    require(shapes.at_least(integer(size), 0), "a negative size")
    return shapes.dimension(size)


def new_shape(shapes: Shapes, sizes: Any) -> Shape:
    return tuple(dimension(shapes, size) for size in integers(sizes))


def same_shape(shapes: Shapes, a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(shapes.equal, a, b))


def broadcast(shapes: Shapes, all_shapes: Sequence[Shape]) -> Shape:
    longest = max(all_shapes, key=len, default=())
    result = list(longest)
    for shape in all_shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1:
                require(shapes.equal(size, result[dim]), "shapes that do not broadcast")
    return tuple(result)
