"""Symbolic Python floats: the arithmetic that the launcher repeats on each call's numbers."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any

from fuselet.ir import sizes
from fuselet.ir.sizes import Polynomial, Size, Symbol

OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
}


class Real:
    """One of `OPERATORS` on reals and floats, `"int"` on a size, or `"bits"` on a float's 64 bits."""

    def __init__(self, op: str, args: tuple[Any, ...], symbols: frozenset[Symbol], depth: int) -> None:
        self.op, self.args, self.symbols, self.depth = op, args, symbols, depth

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})"


Number = Size | Real | float


def real(op: str, *args: Number) -> Real:
    depth = max((arg.depth for arg in args if isinstance(arg, Real)), default=0)
    return Real(op, args, frozenset().union(*map(symbols, args)), depth + 1)


def as_real(number: Number) -> Real | float:
    """Python's `float(number)`."""
    if isinstance(number, Polynomial):
        return real("int", number)
    return number if isinstance(number, Real) else float(number)


def symbols(number: Number) -> frozenset[Symbol]:
    if isinstance(number, Real):
        return number.symbols
    return sizes.symbols(number) if isinstance(number, Polynomial) else frozenset()


def evaluate(number: Number, values: Mapping[Symbol, int]) -> Any:
    if isinstance(number, Polynomial):
        return sizes.evaluate(number, values)
    if not isinstance(number, Real):
        return number
    args = [evaluate(arg, values) for arg in number.args]
    if number.op in OPERATORS:
        return OPERATORS[number.op](*args)
    return from_bits(args[0]) if number.op == "bits" else float(args[0])


def to_bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def from_bits(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])
