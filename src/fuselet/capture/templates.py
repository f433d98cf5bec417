"""Descriptions of Python values, from which a replay builds their like."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any

import torch

from fuselet.capture.python.objects import is_described, is_immutable
from fuselet.capture.tape import Construct

DEEPEST = 50


def describe(value: Any, slot: Callable[[Any], Any], refuse: Callable[[str], None]) -> Any:
    """A tree of tuples, lists, dicts, slices and `Construct`s, whose leaves are constants or from `slot`.

    `slot` gives None for a value that it does not know. An object that occurs twice is described once.
    """
    described: dict[int, Any] = {}
    unfinished: set[int] = set()

    def visit(value: Any) -> Any:
        if (found := slot(value)) is not None:
            return found
        if is_immutable(value) or _is_global_function(value):
            return value
        if id(value) in unfinished:
            return refuse(f"it builds a {type(value).__name__} that contains itself")
        if len(unfinished) >= DEEPEST:
            return refuse(f"it builds containers nested more than {DEEPEST} deep")
        if id(value) not in described:
            unfinished.add(id(value))
            described[id(value)] = rebuild(value, type(value))
            unfinished.remove(id(value))
        return described[id(value)]

    def rebuild(value: Any, kind: Any) -> Any:
        if kind in (tuple, list):
            return kind(map(visit, value))
        if kind is slice:
            return slice(visit(value.start), visit(value.stop), visit(value.step))
        if kind is dict and all(map(is_immutable, value)):
            return {key: visit(item) for key, item in value.items()}
        if issubclass(kind, tuple) and (kind is torch.Size or hasattr(kind, "n_fields")):
            return Construct(kind, (tuple(map(visit, value)),))
        if issubclass(kind, tuple) and hasattr(kind, "_make") and not getattr(value, "__dict__", None):
            return Construct(kind._make, (tuple(map(visit, value)),))
        if _is_plain_instance(value):
            items = visit(dict(value.items())) if isinstance(value, dict) else None
            return Construct(_instance, (kind, rebuild(vars(value), dict), items))
        return refuse(f"it builds a {kind.__name__}, which a later call could not build again")

    return visit(value)


def _is_global_function(value: Any) -> bool:
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | type | None)
    return isinstance(value, type | types.FunctionType) and "<" not in value.__qualname__


def _is_plain_instance(value: Any) -> bool:
    kind = type(value)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_known = isinstance(value, collections.OrderedDict) or (
        is_described(value) and not isinstance(value, tuple | list | dict)
    )
    return is_known and hasattr(value, "__dict__") and not has_slots and not hasattr(kind, "__del__")


def _instance(kind: Any, attributes: dict[str, Any], items: dict[Any, Any] | None) -> Any:
    """Runs none of the class's own code: what that did is in `attributes` and `items`."""
    bases = collections.OrderedDict, types.SimpleNamespace, object
    base: Any = next(base for base in bases if issubclass(kind, base))
    instance = base.__new__(kind)
    vars(instance).update(attributes)
    for key, item in (items or {}).items():
        base.__setitem__(instance, key, item)
    return instance
