"""Sources: the ways in which a replay fetches a Python object again."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fuselet.capture.python import objects
from fuselet.capture.tape import Slot
from fuselet.runtime.instructions import MISSING

_READ_ONLY: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__closure__", "__globals__"),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    types.ModuleType: ("__dict__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_DEFINITIONS = (types.FunctionType, types.ModuleType, type, type(torch.Tensor), tuple)
_UNNAMED = ("__dict__", "__self__", "_parameters", "_buffers", "_modules")
_LONGEST_NAME = 12


class Source(Slot):
    """`kind` is a root ("args", "kwargs", "constant"), or the `ProgramBuilder` method that reads `key`.

    Or it is "call", of the parent on the arguments `key`; or "view", the tuple that `key(parent)` iterates
    over. The key of a lookup and the arguments of a call may hold other sources.
    """

    def __init__(self, kind: str, parent: Source | None, key: Any, value: Any) -> None:
        self.kind, self.parent, self.key, self.value = kind, parent, key, value
        self.children: dict[Any, Source] = {}
        self.name: str | None = None
        self.loaded: Any = MISSING
        """What the code is given for `value`, with symbols for its numbers. MISSING until it has guards."""
        self.is_guarded = False
        self.is_fixed: bool = (
            (parent.is_fixed and self._is_read_only(parent)) if parent else kind == "constant"
        )
        """Whether it is the same object on every call."""
        self.is_argument: bool = (
            parent.is_argument and kind in ("item", "lookup") if parent else kind != "constant"
        )
        root = id(value) if kind == "constant" else kind
        self.path: int = hash((parent.path, *(getattr(x, "path", x) for x in _flat(key))) if parent else root)
        """The same for the same read in another trace."""

    def _is_read_only(self, parent: Source) -> bool:
        if self.kind == "item":
            return type(parent.value) is tuple
        if self.kind == "lookup":
            return is_of_ops(parent.value) and (self.value is MISSING or type(self.value) in _DEFINITIONS)
        return self.kind == "own_attribute" and self.key in _READ_ONLY.get(type(parent.value), ())

    @property
    def label(self) -> Any:
        """The variable, attribute or key that holds it."""
        return self.name or self.key

    @property
    def inputs(self) -> list[Source]:
        """The sources that must be fetched before it."""
        return [x for x in (self.parent, *_flat(self.key)) if type(x) is Source]

    def __str__(self) -> str:
        lineage = [self]
        while (parent := lineage[-1].parent) and len(lineage) < _LONGEST_NAME:
            lineage.append(parent)
        text = ""
        for source in reversed(lineage):
            parent, key = source.parent, source.key
            if source.name or parent is None:
                text = source.name or ("" if source.kind == "constant" else source.kind)
            elif source.kind in ("view", "call") or key in _UNNAMED:
                text = text or ("" if isinstance(parent.value, types.ModuleType) else "self")
            elif source.kind == "item" or (source.kind == "lookup" and text and parent.key not in _UNNAMED):
                text = f"{text}[{key if type(key) is Source else repr(key)}]"
            else:
                text = f"{text}.{key}".lstrip(".")
        return text or f"a {type(self.value).__name__}"


def is_of_ops(namespace: Any) -> bool:
    """The library's own definitions never change, and guards on them would be much of a small call's time."""
    name = namespace.get("__name__") if type(namespace) is dict else None
    return type(name) is str and name.startswith("fuselet.ops.")


def _flat(key: Any) -> Iterator[Any]:
    if type(key) is tuple:
        for part in key:
            yield from _flat(part)
    else:
        yield key


def _value_of(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_value_of, key))
    return key.value if type(key) is Source else key


def cache_key(kind: str, key: Any) -> Any:
    """A call tells 1 from 1.0 and True."""
    return (kind, key, *map(type, _flat(key))) if kind == "call" else (kind, key)


def class_attribute(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return MISSING


def read(kind: str, owner: Any, key: Any) -> Any:
    """What a replay would fetch now."""
    match kind:
        case "lookup":
            return dict.get(owner, _value_of(key), MISSING)
        case "class_attribute":
            return class_attribute(owner, key)
        case "item":
            sequence: Any = tuple if issubclass(type(owner), tuple) else list
            return sequence.__getitem__(owner, key)
        case "call":
            return owner(*_value_of(key))
        case "view":
            return tuple(key(owner))
    get: Callable[[Any, str], Any] = object.__getattribute__ if kind == "own_attribute" else getattr
    try:
        return get(owner, key)
    except (AttributeError, ValueError):
        return MISSING


def is_unchanged(old: Any, new: Any) -> bool:
    """Whether two reads gave the same thing. Some make a new number or tuple each time."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(is_unchanged, old, new)))
    return objects.is_value(type(old)) and repr(old) == repr(new)
