"""Reads and writes Python's builtin containers, with guards on just what is touched of the outside ones."""

from __future__ import annotations

import collections
import gc
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from fuselet.capture.python import hooks, objects, purity, sources
from fuselet.capture.python.recorder import Recorder, type_of
from fuselet.capture.symbolic import concrete
from fuselet.runtime.instructions import MISSING

_EMPTY: dict[Any, Any] = {}
KEYS, VALUES, ITEMS = type(_EMPTY.keys()), type(_EMPTY.values()), type(_EMPTY.items())
VIEWS = (KEYS, VALUES, ITEMS, types.MappingProxyType)
_BASES = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque, *VIEWS)

_DEEPEST = 16


def base_of(kind: type) -> Any:
    """The builtin container that it derives from, or None."""
    return next(base for base in _BASES if issubclass(kind, base)) if issubclass(kind, _BASES) else None


def viewed(r: Recorder, view: Any) -> Any:
    """The mapping behind a dict's view or a read-only proxy."""
    if source := r.guards.source_of(view):
        return r.guards.load(r.guards.child(source, "view", gc.get_referents), "item", 0)
    return gc.get_referents(view)[0]


def length(r: Recorder, container: Any) -> Any:
    base = base_of(type(container))
    if base in VIEWS:
        return length(r, viewed(r, container))
    if source := r.guards.source_of(container):
        if purity.runs_python(sources.class_attribute(type(container), "__len__")):
            return concrete(r.guards.result(base.__len__, source))
        r.guards.check("length", source, len(container))
    return base.__len__(container)


def is_filled(r: Recorder, container: Any) -> bool:
    """Unlike `length`, it lets an outside container grow."""
    source = r.guards.source_of(container)
    if source and type(container) in _BASES and container:
        return bool(r.guards.result(bool, source))
    return bool(length(r, container))


def item(r: Recorder, sequence: Any, index: int) -> Any:
    """Of a list or a tuple."""
    base = base_of(type(sequence))
    if source := r.guards.source_of(sequence):
        size = base.__len__(sequence)
        if not 0 <= index < size:
            length(r, sequence)
        if -size <= index < size:
            return r.guards.load(source, "item", index % size)
    return base.__getitem__(sequence, index)


def lookup(r: Recorder, mapping: Any, key: Any, name: str | None = None) -> Any:
    """`dict.get(mapping, key, MISSING)`. A replay looks an outside key up afresh."""
    if source := r.guards.source_of(mapping):
        key = concrete(key) if type(key) is not str else key
        if (template := r.guards.template(key)) is not MISSING:
            return r.guards.load(source, "lookup", template, name=name)
        r.guards.refuse(f"it looks for a {type_of(key).__name__} of its own making in {source}")
    return dict.get(mapping, key, MISSING)


def is_member(r: Recorder, members: Any, key: Any) -> bool:
    """Of a set."""
    base = base_of(type(members))
    if source := r.guards.source_of(members):
        if (template := r.guards.template(concrete(key))) is not MISSING:
            return bool(r.guards.result(base.__contains__, source, template))
        spread(r, members)
    return bool(base.__contains__(members, key))


def store(r: Recorder, holder: Any, key: Any, value: Any, write: Callable[[Any, Any], Any]) -> None:
    """`write(key, value)` into a dict, or into a list within its length. MISSING deletes."""
    if (source := r.guards.source_of(holder)) is None:
        write(r.kept(key), r.kept(value))
        return
    kind, key = "lookup" if issubclass(type(holder), dict) else "item", concrete(key)
    if (template := r.guards.template(key)) is MISSING:
        r.guards.refuse(f"it changes {source}")
    elif r.guards.is_stored(source, kind, template, value) and value is not MISSING:
        return
    elif value is MISSING and (old := r.guards.child(source, kind, template)).value is not MISSING:
        r.guards.refuse(f"it deletes {old}")
    write(key, r.published(value))


def keys(r: Recorder, mapping: Any) -> list[Any]:
    base = base_of(type(mapping))
    found = list(base.__iter__(mapping))
    if (source := r.guards.source_of(mapping)) is None:
        return found
    if type(mapping) is base and all(objects.is_stateless(type(key)) for key in found):
        r.guards.check("keys", source, tuple(found))
        return found
    return _listed(r, source, base.__iter__)


def _listed(r: Recorder, source: sources.Source, function: Callable[[Any], Any]) -> list[Any]:
    view = r.guards.child(source, "view", function)
    r.guards.check("length", view, len(view.value))
    found = [r.guards.load(view, "item", index) for index in range(len(view.value))]
    for each in found:
        r.guards.identify(each)
    return list(map(concrete, found))


def spread(r: Recorder, container: Any) -> Any:
    """Loads all that a container holds directly, so that C code may take it out.

    The result is a copy if some of that has come as symbols, and otherwise the container itself.
    """
    kind, base = type(container), base_of(type(container))
    if base in VIEWS:
        mapping = viewed(r, container)
        keys(r, mapping) if base is KEYS else _pin(spread(r, mapping))
    if base in (None, *VIEWS) or (source := r.guards.source_of(container)) is None:
        return container
    if base in (set, frozenset, collections.deque):
        _listed(r, source, base.__iter__)
    elif issubclass(base, dict):
        entries = {key: lookup(r, container, key) for key in keys(r, container)}
        if any(map(operator.is_not, entries.values(), base.values(container))):
            if kind is dict:
                return entries
            _pin(entries)
    else:
        items = [item(r, container, index) for index in range(length(r, container))]
        if any(map(operator.is_not, items, base.__iter__(container))):
            if kind is base:
                return base(items)
            _pin(items)
    for name in ("maxlen", "default_factory"):
        if type(sources.class_attribute(kind, name)) in objects.C_FIELDS:
            concrete(r.guards.load(source, "own_attribute", name))
    return container


def _pin(copy: Any) -> None:
    for value in copy.values() if issubclass(type(copy), dict) else copy:
        if not issubclass(type(value), list | dict):
            concrete(value)


def parts(r: Recorder, container: Any) -> list[Any]:
    """What C code finds in a container, where it is given no copy."""
    base, copy = base_of(type(container)), spread(r, container)
    if copy is not container:
        _pin(copy)
    if base is types.MappingProxyType:
        return [viewed(r, container)]
    return (
        [*dict.keys(container), *dict.values(container)]
        if issubclass(base, dict)
        else [*base.__iter__(container)]
    )


def loaded(r: Recorder, value: Any, depth: int = 0) -> Any:
    """`spread`, at every depth of the nests that torch's functions take."""
    kind: Any = type(value)
    if not issubclass(kind, (tuple, list, dict)):
        return value
    if depth > _DEEPEST:
        r.guards.refuse(f"it gives torch containers nested more than {_DEEPEST} deep")
        return value
    value = spread(r, value)
    old = list(dict.values(value) if issubclass(kind, dict) else base_of(kind).__iter__(value))
    new = [loaded(r, each, depth + 1) for each in old]
    if all(map(operator.is_, old, new)):
        return value
    if kind not in (tuple, list, dict):
        concrete(new)
        return value
    return dict(zip(value, new)) if isinstance(value, dict) else kind(new)


def iterate(r: Recorder, container: Any) -> Iterator[Any]:
    """Loads a list's items and a dict's values one by one, so a loop that ends early guards no more."""
    base = base_of(type(container))
    if base in (VALUES, ITEMS) and r.guards.source_of(mapping := viewed(r, container)):
        keys(r, mapping)
        return _entries(mapping, base is ITEMS)
    if base in (list, tuple) and r.guards.source_of(container):
        return _items(container, base)
    keys(r, container) if issubclass(base, dict) else spread(r, container)
    return base.__iter__(container) if base not in VIEWS else iter(container)  # type: ignore[no-any-return]


def _items(sequence: Any, base: Any) -> Iterator[Any]:
    index = 0
    while index < base.__len__(sequence):
        yield hooks.apply(base.__getitem__, sequence, index)
        index += 1
    hooks.apply(base.__len__, sequence)


def _entries(mapping: Any, with_keys: bool) -> Iterator[Any]:
    for key in base_of(type(mapping)).__iter__(mapping):
        value = hooks.apply(dict.get, mapping, key)
        yield (key, value) if with_keys else value
