"""The methods of Python's builtin containers: what each reads, and which of them are side effects."""

from __future__ import annotations

import collections
import operator
import types
from typing import Any

from fuselet.capture.python import purity
from fuselet.capture.python.models import arguments, attributes, containers, operators
from fuselet.capture.python.recorder import Opaque, Recorder, type_of
from fuselet.capture.symbolic import SymbolicInt
from fuselet.runtime.instructions import MISSING

CONSTRUCTORS: dict[type, str] = {
    **{list: "l", collections.deque: "lv", set: "H", collections.defaultdict: "km="},
    **dict.fromkeys((dict, collections.OrderedDict, types.SimpleNamespace), "m="),
}
"""How each uses the arguments of `__init__`, in the letters of `arguments.prepare`."""

_SET_ALGEBRA = "union intersection difference symmetric_difference issubset issuperset isdisjoint"
_READERS = {
    **dict.fromkeys("copy __copy__ __reversed__ numel __add__ __radd__ __or__ __ror__".split(), "k"),
    **dict.fromkeys("__and__ __rand__ __sub__ __rsub__ __xor__ __rxor__".split(), "k"),
    **dict.fromkeys(("__mul__", "__rmul__", "__getitem__"), "v"),
    **dict.fromkeys(_SET_ALGEBRA.split(), "H"),
    **{"index": "ev", "count": "e"},
}
_WRITERS = {
    **dict.fromkeys("append appendleft clear reverse popleft".split(), "k"),
    **dict.fromkeys("extend extendleft __iadd__".split(), "l"),
    **dict.fromkeys("pop popitem rotate __imul__ __delitem__".split(), "v"),
    **dict.fromkeys("intersection_update difference_update symmetric_difference_update".split(), "H"),
    **dict.fromkeys("update __ior__".split(), "H"),
    **dict.fromkeys("__iand__ __isub__ __ixor__".split(), "k"),
    **{"insert": "vk", "__setitem__": "vk", "add": "h", "discard": "h", "remove": "e", "move_to_end": "hv"},
}
_FEW_KEYS = 8
_COMPARERS = ("index", "count", "remove")
# For a subclass, an OrderedDict's C code goes through these.
_ITEM_METHODS = ("__getitem__", "__setitem__", "__delitem__", "__contains__", "__iter__")
_DIRECT = ("__setitem__", "__delitem__", "__iter__", "keys", "values", "items", "move_to_end", "__init__")


def call(r: Recorder, method: Any, holder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, base = method.__name__, containers.base_of(type(holder))
    if base is types.MappingProxyType:
        return r.call(attributes.get(r, containers.viewed(r, holder), name), *args, **kwargs)
    is_indirect = name not in _DIRECT or (name == "__init__" and args)
    if method.__objclass__ is collections.OrderedDict and is_indirect:
        for each in _ITEM_METHODS:
            if purity.runs_python(r.guards.member(type(holder), each)):
                raise Opaque(f"calls {type(holder).__name__}.{each}")
    if name in ("__len__", "__iter__"):
        return (containers.length if name == "__len__" else containers.iterate)(r, holder, *args)
    if name == "__bool__":
        return containers.is_filled(r, holder)
    if name == "__contains__":
        return _contains(r, holder, base, *args)
    if issubclass(base, dict):
        result = _of_dict(r, method, holder, args) if not kwargs else MISSING
    else:
        result = _of_sequence(r, method, holder, args) if base in (list, tuple) else MISSING
    return _in_c(r, method, holder, args, kwargs) if result is MISSING else result[0]


def _contains(r: Recorder, holder: Any, base: type, item: Any) -> bool:
    if base is containers.KEYS:
        holder, base = containers.viewed(r, holder), dict
    is_own = r.guards.source_of(holder) is None
    if issubclass(base, dict):
        return containers.lookup(r, holder, _sought(r, holder, item) if is_own else item) is not MISSING
    if base in (set, frozenset):
        return containers.is_member(r, holder, arguments.key(r, item))
    return any(
        operators.identical(r, each, item) or r.call(bool, r.call(operator.eq, each, item))
        for each in containers.iterate(r, holder)
    )


def _sought(r: Recorder, holder: Any, key: Any) -> Any:
    """A number that is only looked for, such as an `id`, need only stay unlike the dict's other keys."""
    keys = (
        list(dict.keys(holder)) if type(key) is SymbolicInt and dict.__len__(holder) <= _FEW_KEYS else [None]
    )
    if any(type(each) is not int for each in keys):
        return arguments.key(r, key)
    return next((each for each in keys if key == each), key.example())


def _of_dict(r: Recorder, method: Any, holder: Any, args: tuple[Any, ...]) -> Any:
    """The result in a tuple, for the methods that touch one entry or none. Otherwise MISSING."""
    name = method.__name__
    if name in ("keys", "values", "items"):
        return (method(holder, *args),)
    if not args or name not in ("get", "setdefault", "pop", "__getitem__", "__setitem__", "__delitem__"):
        return MISSING
    key, *rest = args
    if r.guards.source_of(holder) is None:
        key = _sought(r, holder, key) if name == "get" else arguments.key(r, key)
    base = containers.base_of(type(holder))

    def store(value: Any) -> None:
        write = base.__setitem__ if value is not MISSING else lambda *args: base.__delitem__(*args[:2])
        containers.store(r, holder, key, value, lambda *args: write(holder, *args))

    if name == "__setitem__":
        return (store(*rest),)  # type: ignore[func-returns-value]
    if (value := containers.lookup(r, holder, key)) is not MISSING:
        if name in ("pop", "__delitem__"):
            store(MISSING)
        return (None if name == "__delitem__" else value,)
    if name == "__getitem__" and (fill := attributes.special(r, holder, "__missing__")) is not MISSING:
        return (r.call(fill, key),)
    if name == "setdefault":
        store(*rest or [None])
    elif not rest and name != "get":
        raise KeyError(r.plain(key))
    return (rest[0] if rest else None,)


def _of_sequence(r: Recorder, method: Any, holder: Any, args: tuple[Any, ...]) -> Any:
    """As `_of_dict`, for a list or a tuple."""
    name, index = method.__name__, args[0] if args else None
    if name == "__getitem__" and type_of(index) is int:
        return (containers.item(r, holder, int(index)),)  # type: ignore[arg-type]
    if name == "__setitem__" and type_of(index) is int and 0 <= index < list.__len__(holder):  # type: ignore[operator]
        containers.store(r, holder, int(index), args[1], lambda *args: method(holder, *args))  # type: ignore[arg-type]
        return (None,)
    return MISSING


def _in_c(r: Recorder, method: Any, holder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, base, source = method.__name__, containers.base_of(type(holder)), r.guards.source_of(holder)
    if name in operators.COMPARISONS and args and containers.base_of(type(args[0])) is None:
        return NotImplemented
    if name in operators.COMPARISONS or name in ("__hash__", "__repr__"):
        protocol = {"__hash__": arguments.HASH, "__repr__": arguments.TEXT}.get(name, arguments.ORDER)
        holder, *others = (containers.spread(r, each) for each in (holder, *args))
        arguments.guard_contents(r, [containers.parts(r, holder), others], protocol)
        return method(holder, *others)
    if name == "__missing__" and (factory := attributes.get(r, holder, "default_factory")) is not None:
        r.call(operator.setitem, holder, *args, value := r.call(factory))
        return value
    if name in ("add", "discard") and source and containers.is_member(r, holder, *args) == (name == "add"):
        return None
    if name in _COMPARERS:
        arguments.guard_contents(r, containers.parts(r, holder), arguments.EQUAL)
    if name in _READERS or name == "__missing__":
        operands, kwargs = arguments.prepare(r, _READERS.get(name, "k"), args, kwargs)
        others = [containers.spread(r, each) for each in operands]
        return method(containers.spread(r, holder), *others, **kwargs)
    if source:
        r.guards.refuse(f"it changes {source}")
        r.has_leaked = True
    if name == "sort":
        return method(holder, *args, **operators.with_ordering(kwargs))
    usage = CONSTRUCTORS.get(method.__objclass__) if name == "__init__" else _WRITERS.get(name)
    if usage is None:
        raise Opaque(f"calls {base.__name__}.{name}")
    if usage == "H" and issubclass(base, dict):
        usage = "m="
    elif name == "__setitem__" and args and type(args[0]) is slice:
        usage = "vl"
    operands, kwargs = arguments.prepare(r, usage, args, kwargs)
    if name.startswith("__i") and usage == "k":
        operands = [containers.spread(r, each) for each in operands]
    return method(holder, *(r.published(operands) if source else operands), **kwargs)
