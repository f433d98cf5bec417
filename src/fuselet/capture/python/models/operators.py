"""Python's operators, as calls of the special methods that they stand for."""

from __future__ import annotations

import collections
import operator
import types
from typing import Any

import torch

from fuselet.capture.python import hooks, objects, purity
from fuselet.capture.python.models import attributes, containers
from fuselet.capture.python.recorder import Recorder, type_of
from fuselet.capture.symbolic import Symbolic, SymbolicFloat, SymbolicInt, is_narrow, recomputed
from fuselet.runtime.instructions import MISSING

COMPARISONS = {
    f"__{name}__": f"__{mirror}__"
    for name, mirror in dict(eq="eq", ne="ne", lt="gt", le="ge", gt="lt", ge="le").items()  # noqa: C408
}
ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()

NUMBERS = frozenset({int, float, bool, SymbolicInt, SymbolicFloat})
_PLAIN = NUMBERS | {type(None), torch.dtype, torch.device}
_SEQUENCES = (list, tuple, str, bytes, collections.deque)
_SYMBOLS = dict(zip((*ARITHMETIC, "lt", "le", "gt", "ge"), "+ - * @ / // % ** << >> & | ^ < <= > >=".split()))


def binary(name: str, r: Recorder, left: Any, right: Any) -> Any:
    """`name` is that of a function in `operator`, such as "add", "iadd" or "lt"."""
    function = getattr(operator, f"__{name}__")
    if _is_plain(name, type(left)) and _is_plain(name, type(right)):
        return function(left, right)
    kinds = type_of(left), type_of(right)
    if any(map(is_narrow, kinds)) and any(issubclass(type(x), Symbolic) for x in (left, right)):
        if all(map(objects.is_value, kinds)):
            return recomputed(function, left, right)
        if not any(issubclass(kind, torch.Tensor) for kind in kinds):
            left, right = (x.pin() if issubclass(type(x), Symbolic) else x for x in (left, right))
    for method, first, second in _candidates(r, name, left, right):
        if issubclass(type(first), Symbolic) and not issubclass(type(second), int | float):
            continue  # Python's numbers leave any other type to its own method.
        if (result := attributes.invoke(r, method, first, second)) is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return identical(r, left, right) == (name == "eq")
    symbol = _SYMBOLS.get(name) or f"{_SYMBOLS[name[1:]]}="
    names = (kind.__name__ for kind in kinds)
    if f"__{name}__" in COMPARISONS:
        raise TypeError("{!r} not supported between instances of {!r} and {!r}".format(symbol, *names))
    raise TypeError("unsupported operand type(s) for {}: {!r} and {!r}".format(symbol, *names))


def _is_plain(name: str, kind: type) -> bool:
    return kind in _PLAIN or (kind is str and not name.endswith("mod"))


def _candidates(r: Recorder, name: str, left: Any, right: Any) -> Any:
    """The methods that Python tries, in its order. Each is guarded only once its turn comes."""
    a, b = type_of(left), type_of(right)
    is_in_place = name not in ARITHMETIC and name[1:] in ARITHMETIC
    stem = name[1:] if is_in_place else name
    mirror = COMPARISONS.get(f"__{name}__", f"__r{stem}__")
    forward = [(a, f"__{each}__", left, right) for each in dict.fromkeys([name, stem])]
    reflected = [(b, mirror, right, left)] * (a is not b or mirror in COMPARISONS)
    order = [*forward, *reflected]
    if a is not b and issubclass(b, a):
        if mirror in COMPARISONS or r.guards.member(b, mirror) is not r.guards.member(a, mirror):
            order = [*forward[:-1], *reflected, forward[-1]]
    elif stem in ("add", "mul") and issubclass(a, _SEQUENCES) and not issubclass(b, _SEQUENCES):
        # The builtin concatenation and repetition are a last resort.
        is_builtin = not any(purity.runs_python(r.guards.member(a, method)) for _, method, *_ in forward)
        order = [*reflected, *forward] if is_builtin else order
    for kind, method, first, second in order:
        if (member := r.guards.member(kind, method)) is not MISSING:
            yield member, first, second


def identical(r: Recorder, left: Any, right: Any) -> bool:
    if issubclass(type(left), Symbolic) or issubclass(type(right), Symbolic):
        return left is right or (type_of(left) is type_of(right) and bool(left == right))
    if left is not right and type(left) is type(right):
        r.guards.identify(left)
        r.guards.identify(right)
    return left is right


def truth(r: Recorder, value: Any = False) -> bool:
    kind = type_of(value)
    if type(value) in _PLAIN or kind is str:
        return bool(value)
    if (method := r.guards.member(kind, "__bool__")) is not MISSING:
        if type(result := attributes.invoke(r, method, value)) is not bool:
            raise TypeError(f"__bool__ should return bool, returned {type_of(result).__name__}")
        return result
    if (method := r.guards.member(kind, "__len__")) is MISSING:
        return True
    if type(method) in objects.C_METHODS and containers.base_of(kind) not in (None, types.MappingProxyType):
        return containers.is_filled(r, value)
    return bool(attributes.invoke(r, method, value))


class _Ordered:
    """A key for C code that sorts, whose comparisons the trace follows."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __lt__(self, other: _Ordered) -> Any:
        return hooks.apply(bool, hooks.apply(operator.lt, self._value, other._value))

    def __gt__(self, other: _Ordered) -> Any:
        return hooks.apply(bool, hooks.apply(operator.gt, self._value, other._value))


def with_ordering(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `sorted`, `min` or `max`, with such a key."""
    key = options.get("key")
    options = {**options, "key": lambda item: _Ordered(item if key is None else hooks.apply(key, item))}
    return {**options, "reverse": hooks.apply(bool, options["reverse"])} if "reverse" in options else options
