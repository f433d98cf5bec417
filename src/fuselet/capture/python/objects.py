"""Kinds of Python objects, by where they keep their state."""

from __future__ import annotations

import collections
import enum
import re
import threading
import types
from typing import Any

import torch

from fuselet.runtime.program import MISSING

_TUPLE_FIELD = type(vars(collections.namedtuple("Record", "field"))["field"])
_VALUES = (int, float, str, bytes, complex, range, torch.device)
_SINGLETONS = (
    *(type(None), type(...), type(NotImplemented), type(MISSING), re.Pattern),
    *(torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.CodeType, types.GenericAlias),
    *(types.UnionType, type(threading.Lock()), type(threading.RLock()), _TUPLE_FIELD),
)
_TRANSPARENT_BASES = (object, tuple, list, dict, types.SimpleNamespace)
_STATELESS_MODULES = ("torch._ops", "typing", "operator")
_NUMPY_FUNCTIONS = ("ufunc", "_ArrayFunctionDispatcher")
_HEAP_TYPE = 1 << 9


def is_value(kind: type) -> bool:
    """Whether equal instances are as good as each other."""
    is_numpy = kind.__module__ == "numpy" and kind.__hash__ is not None and hasattr(kind, "item")
    return kind in _VALUES or is_numpy


def as_python_number(value: Any) -> Any:
    """Torch takes numpy's ints and floats as it does Python's. Anything else stays as it is."""
    is_numpy = type(value).__module__ == "numpy" and is_value(type(value))
    return value.item() if is_numpy and value.dtype.kind in "fiu" else value


def is_immutable(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, (*_VALUES, *_SINGLETONS, enum.Enum)) or is_value(kind)


def is_stateless(value: object) -> bool:
    """Whether an object that is not immutable in name has nothing that changes, such as an operator."""
    kind = type(value)
    if kind.__module__.startswith("numpy"):
        return kind.__name__ in _NUMPY_FUNCTIONS or kind.__module__ == "numpy.dtypes"
    is_iterator = hasattr(kind, "__next__")
    return kind is object or (kind.__module__ in _STATELESS_MODULES and not is_iterator)


def is_key(value: object) -> bool:
    """Whether a program may hold it as a constant, to look it up or to compare with it."""
    if type(value) is tuple:
        return all(map(is_key, value))
    return is_immutable(value) or isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)


def is_described(value: object) -> bool:
    """Whether all of an object's state is in its items, its `__dict__` and its slots."""
    bases = type(value).__mro__
    return not is_stateless(value) and all(b in _TRANSPARENT_BASES or is_python_class(b) for b in bases)


def is_changeable_class(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE)


def is_python_class(kind: type) -> bool:
    if not is_changeable_class(kind) or "pybind11" in type(kind).__name__:
        return False
    return not any(
        type(member) in (types.WrapperDescriptorType, types.MethodDescriptorType)
        and member.__objclass__ is kind
        for member in vars(kind).values()
    )


def is_data(value: object) -> bool:
    """Whether it is the kind of thing that a setting is: a value, a tensor or a plain container."""
    return is_value(type(value)) or isinstance(value, bool | torch.Tensor | tuple | list | dict | None)


def is_torchs(value: types.FunctionType | type | types.ModuleType) -> bool:
    """Whether it is one of torch's own, which nobody edits in place."""
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__")
    else:
        module = value.__module__ if isinstance(value, type) else value.__name__
    return str(module).partition(".")[0] == "torch"
