"""The functions that instrumented code calls in place of its own loads, stores, operators and calls.

Each comes down to `apply(function, *operands)`, where `function` is what the instruction means: `getattr`,
`operator.add`. The thread's recorder follows that call. With no recorder, as for a generator that outlives
its trace, it is a plain call.
"""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import CellType, ModuleType
from typing import Any, Protocol

from fuselet.runtime.instructions import MISSING

Thunk = Callable[[], Any]

NULL = object()
"""Stands for the empty slot that CPython pushes beside a callee."""

# `case int(n)` binds the subject itself.
_MATCH_SELF = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


class Follower(Protocol):
    managers: list[object]
    """The context managers that have been entered and not yet left."""

    def prepare(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Thunk: ...


class _Current(threading.local):
    follower: Follower | None = None


current = _Current()


def _prepare(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Thunk:
    follower = current.follower
    if not callable(function):
        function()  # For Python's own error.
    return follower.prepare(function, args, kwargs) if follower else partial(function, *args, **kwargs)


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _prepare(function, args, kwargs)()


# Calls. The instrumented frame runs the thunk itself, so `super()` and `warnings.warn` find their caller.


def prepare_call(names: tuple[str, ...], stack: tuple[Any, ...]) -> Thunk:
    """`stack` is the callee and the arguments, of which the last have these `names`."""
    function, *args = [value for value in stack if value is not NULL]
    split = len(args) - len(names)
    return _prepare(function, tuple(args[:split]), dict(zip(names, args[split:])))


def prepare_named_call(stack: tuple[Any, ...]) -> Thunk:
    return prepare_call(stack[-1], stack[:-1])


def prepare_unpacked_call(stack: tuple[Any, ...]) -> Thunk:
    function, args, *kwargs = (value for value in stack if value is not NULL)
    return _prepare(function, tuple(iterable(args)), mapping(*kwargs) if kwargs else {})


# Variables and attributes


def load_global(name: str) -> Any:
    frame = sys._getframe(1)
    for namespace in (frame.f_globals, frame.f_builtins):
        if (value := apply(variable, namespace, name)) is not MISSING:
            return value
    raise NameError(f"name {name!r} is not defined", name=name)


def store_global(name: str, value: Any = MISSING) -> None:
    apply(assign, sys._getframe(1).f_globals, name, value)


def variable(namespace: dict[str, Any], name: str) -> Any:
    try:
        return namespace[name]
    except KeyError:
        return MISSING


def assign(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is not MISSING:
        dict.__setitem__(namespace, name, value)
    elif dict.pop(namespace, name, MISSING) is MISSING:
        raise NameError(f"name {name!r} is not defined", name=name)


def load_cell(name: str, cell: CellType) -> Any:
    try:
        return apply(getattr, cell, "cell_contents")
    except ValueError:
        raise NameError(f"cannot access free variable {name!r}, which has no value", name=name) from None


def load_attribute(name: str, owner: object) -> Any:
    return apply(getattr, owner, name)


def store_attribute(name: str, value: Any, owner: object) -> None:
    apply(setattr, owner, name, value)


def delete_attribute(name: str, owner: object) -> None:
    apply(delattr, owner, name)


def load_from_super(name: str, make_super: Any, kind: type, instance: object) -> Any:
    return apply(getattr, apply(make_super, kind, instance), name)


def import_module(name: str, level: int, names: tuple[str, ...] | None) -> Any:
    return apply(__import__, name, sys._getframe(1).f_globals, None, names, level)


def import_from(name: str, module: ModuleType) -> Any:
    if (value := apply(getattr, module, name, MISSING)) is MISSING:
        value = apply(variable, sys.modules, f"{module.__name__}.{name}")
    if value is MISSING:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}", name=module.__name__)
    return value


# Items and containers


def store_item(value: Any, container: Any, key: Any) -> None:
    apply(operator.setitem, container, key, value)


def load_slice(container: Any, start: Any, stop: Any) -> Any:
    return apply(operator.getitem, container, slice(start, stop))


def store_slice(value: Any, container: Any, start: Any, stop: Any) -> None:
    apply(operator.setitem, container, slice(start, stop), value)


def contains(negated: int, item: Any, container: Any) -> bool:
    return bool(apply(operator.contains, container, item) != negated)


def iterable(value: Any) -> Any:
    """`value` in a form that C code may iterate over."""
    return apply(itself_as_iterable, value)


def mapping(value: Any) -> Any:
    """`value` in a form that C code may merge into a dict."""
    return apply(itself_as_mapping, value)


def key(value: Any) -> Any:
    """`value`, which C code is about to hash."""
    return apply(itself_as_key, value)


def itself_as_iterable(value: Any) -> Any:
    return value


def itself_as_mapping(value: Any) -> Any:
    return value


def itself_as_key(value: Any) -> Any:
    return value


def build_dict(stack: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(map(key, stack[::2]), stack[1::2]))


class Stepper:
    """An iterator whose steps the recorder must follow, for C code to call."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Stepper:
        return self

    def __next__(self) -> Any:
        return apply(next, self._iterator)


# Statements


def format_value(convert: Callable[[Any], str] | None, value: Any, spec: str = "") -> Any:
    return apply(format, apply(convert, value) if convert else value, spec)


def exception(raised: Any) -> Any:
    is_class = issubclass(type(raised), type) and issubclass(raised, BaseException)
    return apply(raised) if is_class else raised


def special_method(owner: object, name: str) -> Any:
    """The bound method that Python's syntax would call, or MISSING."""
    found = next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), MISSING)
    return found.__get__(owner, type(owner)) if hasattr(type(found), "__get__") else found


class Managed:
    """Takes a context manager's place in a `with` statement."""

    def __init__(self, manager: object) -> None:
        self._manager, self._entered = manager, current.follower.managers if current.follower else []
        self._enter, self._exit = (apply(special_method, manager, name) for name in ("__enter__", "__exit__"))
        if self._enter is MISSING or self._exit is MISSING:
            kind = type(manager).__name__
            raise TypeError(f"{kind!r} object does not support the context manager protocol")

    def __enter__(self) -> Any:
        result = apply(self._enter)
        self._entered.append(self._manager)
        return result

    def __exit__(self, *error: Any) -> Any:
        self._entered[:] = [other for other in self._entered if other is not self._manager]
        return apply(bool, apply(self._exit, *error))


def match_class(count: int, subject: Any, kind: Any, names: tuple[str, ...]) -> tuple[Any, ...] | None:
    """The attributes for `count` positional patterns and the named ones, or None if there is no match."""
    if not issubclass(type(kind), type):
        raise TypeError("called match pattern must be a type")
    if not apply(isinstance, subject, kind):
        return None
    positional = apply(getattr, kind, "__match_args__", None) if count else ()
    binds_itself = positional is None and issubclass(kind, _MATCH_SELF)
    if count > (allowed := len(positional or ()) + binds_itself):
        raise TypeError(f"{kind.__name__}() accepts {allowed} positional sub-patterns ({count} given)")
    values = [subject] * binds_itself
    for name in (*(positional or ())[:count], *names):
        values.append(apply(getattr, subject, name, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)


def match_keys(subject: Mapping[Any, Any], keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for each in keys:
        values.append(apply(apply(getattr, subject, "get"), each, MISSING))
        if values[-1] is MISSING:
            return None
    return tuple(values)


def match_kind(kind: type[Mapping[Any, Any] | Sequence[Any]], subject: Any) -> Any:
    """A pattern reads flags of the subject's type, which `register` can set."""
    apply(isinstance, subject, kind)
    return subject
