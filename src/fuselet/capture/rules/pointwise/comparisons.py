"""Ops that give booleans: comparisons, logic and tests of a value's class."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fuselet.capture.rules.call import Call
from fuselet.capture.rules.registry import rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir.dtypes import bool_
from fuselet.ir.graph import Node, const


def _compare(op: str, call: Call, x: Any, other: Any) -> Traced:
    common = call.common_dtype(x, other)
    a, b = call.load_all(x, other, dtype=common)
    return call.pointwise(a.apply(op, b), x, other, common=common)


for _op, _alias in {
    "eq": "",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}.items():
    rule(f"{_op} __{_op}__ {_alias}")(partial(_compare, _op))


def _logical(op: str, call: Call, x: Traced, other: Traced) -> Traced:
    common = call.common_dtype(x, other)
    a, b = (node.cast(bool_) for node in call.load_all(x, other, dtype=common))
    return call.pointwise(a.apply(op, b), x, other, common=common)


for _op in ("and", "or", "xor"):
    rule(f"logical_{_op}")(partial(_logical, _op))


def is_finite(x: Node) -> Node:
    return abs(x) < math.inf


def is_infinite(x: Node) -> Node:
    return abs(x).eq(math.inf)


def _never(x: Node) -> Node:
    return const(False, bool_)


def _always(x: Node) -> Node:
    return const(True, bool_)


def _test(
    of_float: Callable[[Node], Node], of_integer: Callable[[Node], Node], call: Call, x: Traced
) -> Traced:
    return call.pointwise((of_float if x.dtype.is_float else of_integer)(x.node.widen()), x, common=x.dtype)


for _name, _tests in {
    "logical_not": (lambda x: ~x.cast(bool_),) * 2,
    "isnan": (Node.is_nan, _never),
    "isinf": (is_infinite, _never),
    "isposinf": (lambda x: x.eq(math.inf), _never),
    "isneginf": (lambda x: x.eq(-math.inf), _never),
    "isfinite": (is_finite, _always),
    "isreal": (_always, _always),
    "signbit": (lambda x: x.apply("signbit"), lambda x: x < 0),
}.items():
    rule(_name)(partial(_test, *_tests))


@rule("isclose")
def isclose(
    call: Call, x: Traced, other: Traced, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Traced:
    require(call.compare("le", 0, rtol) and call.compare("le", 0, atol), "a negative tolerance")
    a, b = call.load_all(x, other, dtype=x.dtype)
    close = a.eq(b) | (a.is_nan() & b.is_nan()) if equal_nan else a.eq(b)
    dtype = x.dtype if x.dtype.is_float else call.common_dtype(x, 1.0)
    a, b = (node.cast(dtype).widen() for node in (a, b))

    def rounded(node: Node) -> Node:
        return node.cast(dtype).widen()

    allowed = rounded(call.load(atol, dtype) + abs(rounded(b * call.load(rtol, dtype.compute))))
    error = abs(rounded(a - b))
    return call.pointwise(close | (is_finite(error) & (error <= allowed)), x, other, common=x.dtype)
