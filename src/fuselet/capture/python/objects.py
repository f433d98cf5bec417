"""Kinds of Python objects, by where they keep their state."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import operator
import re
import types
from typing import Any

import torch

from fuselet.runtime.instructions import MISSING
from fuselet.runtime.private import custom_functions

Cached: type = type(functools.cache(id))
"""What `functools.lru_cache` makes."""

C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
BOUND_C_METHODS = (types.BuiltinFunctionType, type(re.compile("").match), types.MethodWrapperType)
C_FIELDS = (
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
    type(vars(collections.namedtuple("Record", "field"))["field"]),
)
GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)

_VALUES = (int, float, str, bytes, complex, range, torch.device)
_SINGLETONS = (
    *(type(None), bool, type(...), type(NotImplemented), type(MISSING), re.Pattern),
    *(torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(*C_METHODS, *C_FIELDS, types.ClassMethodDescriptorType),
    *(types.CodeType, types.GenericAlias, types.UnionType),
)
# These have state, but are seldom replaced. A guard on identity makes them constants.
_LASTING = (
    *(type, types.ModuleType, enum.Enum, *_VALUES, *BOUND_C_METHODS, *GETTERS, *custom_functions.SCRIPTS),
    *(property, staticmethod, classmethod, Cached, contextvars.ContextVar, torch.Generator),
)
_TRANSPARENT_BASES = (object, tuple, list, dict, types.SimpleNamespace)
_NUMPY_FUNCTIONS = ("ufunc", "_ArrayFunctionDispatcher")
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def is_value(kind: type) -> bool:
    """Whether equal instances are as good as each other."""
    if kind in _VALUES:
        return True
    return kind.__module__ == "numpy" and kind.__hash__ is not None and hasattr(kind, "item")


def as_python_number(value: Any) -> Any:
    """Torch takes numpy's ints and floats as it does Python's. Anything else stays as it is."""
    is_numpy = type(value).__module__ == "numpy" and is_value(type(value))
    return value.item() if is_numpy and value.dtype.kind in "fiu" else value


def is_stateless(kind: type) -> bool:
    """Whether its instances hold nothing that can change."""
    if kind in _SINGLETONS or kind is object or is_value(kind):
        return True
    return kind.__module__ == "numpy.dtypes" or is_numpy_function(kind)


def is_numpy_function(kind: type) -> bool:
    return kind.__name__ in _NUMPY_FUNCTIONS and kind.__module__.startswith("numpy")


def is_array(kind: type) -> bool:
    return any((base.__module__, base.__name__) == ("numpy", "ndarray") for base in kind.__mro__)


def is_lasting(kind: type) -> bool:
    return issubclass(kind, _LASTING) or kind.__module__ == "torch._ops"


def is_immutable(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, (*_VALUES, *_SINGLETONS, enum.Enum)) or is_value(kind)


def is_key(value: Any) -> bool:
    """Whether a program may hold it as a constant, to look it up or to compare with it."""
    kind = type(value)
    if kind in (tuple, torch.Size, frozenset):
        return all(map(is_key, value))
    return is_stateless(kind) or issubclass(kind, type | enum.Enum)


def is_described(value: object) -> bool:
    """Whether all of an object's state is in its items, its `__dict__` and its slots."""
    bases = type(value).__mro__
    return len(bases) > 1 and all(base in _TRANSPARENT_BASES or is_python_class(base) for base in bases)


def is_changeable_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def is_python_class(kind: type) -> bool:
    if not is_changeable_class(kind) or "pybind11" in type(kind).__name__:
        return False
    return not any(
        type(member) in C_METHODS and member.__objclass__ is kind for member in vars(kind).values()
    )
