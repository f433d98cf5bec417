"""Prepares values for C code, which reads them and calls their methods out of the trace's sight."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from fuselet.capture.python import hooks, objects, purity
from fuselet.capture.python.models import attributes, containers
from fuselet.capture.python.recorder import Opaque, Recorder, type_of
from fuselet.runtime.instructions import MISSING

Protocol = tuple[str, ...]
"""The special methods that some C code may call."""

HASH: Protocol = ("__eq__", "__hash__")
EQUAL: Protocol = ("__eq__", "__ne__")
ORDER: Protocol = (*EQUAL, "__lt__", "__le__", "__gt__", "__ge__")
VALUE: Protocol = ("__index__", "__int__", "__float__", "__bool__", "__len__", "__iter__", "__getitem__")
TEXT: Protocol = (*VALUE, "__repr__", "__str__", "__format__")


def guard_contents(r: Recorder, value: Any, protocol: Protocol) -> None:
    """Guards all that C code can see of `value` through `protocol`, or raises `Opaque`."""
    pending, seen = [value], {}
    while pending:
        value = pending.pop()
        kind = type_of(value)
        if objects.is_stateless(kind) or id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(kind, torch.Tensor):
            r.guards.identify(value)
            continue
        for name in protocol:
            if purity.runs_python(r.guards.member(kind, name)):
                raise Opaque(f"calls {kind.__name__}.{name}")
        pending += _parts(r, value, kind, protocol)


def _parts(r: Recorder, value: Any, kind: type, protocol: Protocol) -> Iterable[Any]:
    compares, is_outside = "__eq__" in protocol, r.guards.source_of(value) is not None
    if containers.base_of(kind):
        return containers.parts(r, value)
    if issubclass(kind, types.SimpleNamespace):
        return [attributes.instance_dict(r, value)]
    if kind is slice:
        return value.start, value.stop, value.step
    if kind is types.MethodType and compares:
        r.guards.identify(value.__self__)
        return [value.__func__]
    if issubclass(kind, BaseException) and not is_outside:
        return value.args  # type: ignore[no-any-return]
    if issubclass(kind, type) and protocol is TEXT:
        return [attributes.get(r, value, name) for name in ("__module__", "__qualname__")]
    if compares and (kind.__eq__ is object.__eq__ or kind in objects.BOUND_C_METHODS):
        r.guards.identify(value)
    elif issubclass(kind, type):
        if objects.is_changeable_class(value) and not compares:
            raise Opaque(f"may call {value.__name__}")
    elif not (issubclass(kind, str | bytes | int | float) or _is_own_number(r, kind, is_outside)):
        raise Opaque(f"reads a {kind.__name__}")
    return ()


def _is_own_number(r: Recorder, kind: type, is_outside: bool) -> bool:
    """An array of the call's own making may be a view of an outside one."""
    if is_outside:
        return False
    return kind.__name__ in ("Decimal", "Match") or (objects.is_array(kind) and not r.has_met_array)


def values(r: Recorder, value: Any, protocol: Protocol = VALUE) -> Any:
    guard_contents(r, value, protocol)
    return r.plain(value)


def key(r: Recorder, value: Any, protocol: Protocol = HASH) -> Any:
    """For a container of the call's own. It may be midway through its work, so this does not raise."""
    try:
        guard_contents(r, value, protocol)
    except Opaque as reason:
        r.guards.refuse(f"a builtin container {reason}")
    return r.kept(value)


def iterable(r: Recorder, value: Any) -> Any:
    kind = type(value)
    if kind in (tuple, list, str, range) and r.guards.source_of(value) is None:
        return value
    iterator = r.call(iter, value)
    is_safe = is_own_iterator(r, iterator) or type(iterator) is hooks.Stepper
    return iterator if is_safe else hooks.Stepper(iterator)


def is_own_iterator(r: Recorder, iterator: Any) -> bool:
    """Whether a step of it runs only C, and Python that is instrumented."""
    kind = type(iterator)
    if r.guards.source_of(iterator):
        return False
    if kind is types.GeneratorType:
        module = iterator.gi_frame.f_globals.get("__name__") if iterator.gi_frame else __package__
        return id(iterator.gi_code) in r.originals or str(module).startswith(__package__)
    return not objects.is_changeable_class(kind) or not purity.runs_python(r.guards.member(kind, "__next__"))


def mapping(r: Recorder, value: Any) -> Any:
    """A dict, unless `value` is no mapping."""
    kind = type_of(value)
    if issubclass(kind, dict) and r.guards.member(kind, "__iter__") is dict.__iter__:
        return containers.spread(r, value)
    if (names := r.call(getattr, value, "keys", MISSING)) is MISSING:
        return value
    get = attributes.special(r, value, "__getitem__")
    return {key(r, name): r.call(get, name) for name in iterable(r, r.call(names))}


def entries(r: Recorder, value: Any) -> Any:
    """What `dict` takes: a mapping, or pairs."""
    if issubclass(type(found := mapping(r, value)), dict):
        return r.kept(found)
    pairs = (list(iterable(r, pair)) for pair in iterable(r, value))
    return [[*(key(r, part) for part in pair[:1]), *r.kept(pair[1:])] for pair in pairs]


def callback(r: Recorder, function: Any) -> Any:
    return None if function is None else partial(hooks.apply, function)


def _predicate(r: Recorder, function: Any) -> Callable[[Any], Any]:
    return lambda value: hooks.apply(bool, value if function is None else hooks.apply(function, value))


_BY_LETTER: dict[str, Callable[[Recorder, Any], Any]] = {
    "k": Recorder.kept,
    "v": values,
    "i": iterable,
    "l": lambda r, value: r.kept(list(iterable(r, value))),
    "h": key,
    "H": lambda r, value: [key(r, each) for each in iterable(r, value)],
    "e": lambda r, value: guard_contents(r, value, EQUAL) or value,  # type: ignore[func-returns-value]
    "m": entries,
    "f": callback,
    "p": _predicate,
}


def prepare(
    r: Recorder, usage: str, args: Iterable[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """`usage` has a letter for what C code does with each argument. The last one repeats.

    It keeps it (k), reads its value (v), iterates over it lazily (i) or at once (l), hashes it (h) or its
    items (H), compares it (e), merges it into a dict (m), calls it (f) or tests what that gives (p).
    Keywords are values, or kept if `usage` ends in "=".
    """
    letters, named = usage.rstrip("="), _BY_LETTER["k" if usage.endswith("=") else "v"]
    kwargs = {name: named(r, value) for name, value in kwargs.items()}
    pairs = [(letters[min(position, len(letters) - 1)], value) for position, value in enumerate(args)]
    # What may raise `Opaque` goes first, before any iterator has been consumed.
    first = [_BY_LETTER[letter](r, value) if letter in "ve" else value for letter, value in pairs]
    return [x if letter in "ve" else _BY_LETTER[letter](r, x) for (letter, _), x in zip(pairs, first)], kwargs
