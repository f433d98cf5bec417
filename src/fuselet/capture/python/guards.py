"""Builds the guards on Python's state: one source for each value that the running code loads.

An object is *outside* if it existed before the call. Every outside object that can change has a source by
the time that the code holds it, so one that has none was made by the call and needs no guard.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fuselet.capture.history import History
from fuselet.capture.python import objects, sources
from fuselet.capture.python.sources import Source
from fuselet.capture.symbolic import LARGEST_INT, Numbers, Origin, concrete
from fuselet.capture.tape import GuardStep
from fuselet.ir import reals
from fuselet.ir.sizes import Symbol
from fuselet.records import NamedTuple
from fuselet.runtime.instructions import MISSING

MOST_LOADS = 100_000

# A tuple is loaded whole and needs no identity, unless it is longer or deeper than this.
_LONGEST_TUPLE, _DEEPEST_TUPLE = 64, 8
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    slice: ("start", "stop", "step"),
}


class Check(NamedTuple):
    """`test` is "is", "equals", "type", "length", "keys", or "same" as another source."""

    test: str
    source: Source
    expected: Any


class Guards:
    """`refuse` is told why the function cannot be replayed."""

    def __init__(self, numbers: Numbers, history: History, refuse: Callable[[str], None]) -> None:
        self._numbers, self._history, self.refuse = numbers, history, refuse
        self.sources: list[Source] = []
        self.checks: list[Check] = []
        self.objects: dict[int, Source] = {}
        """The source of each outside object, by its `id`."""
        self.symbols: dict[Source, Symbol] = {}
        self.identified: dict[int, Source] = {}
        """The objects that the code has told apart by identity, which a replay must find distinct."""
        self.after_call: GuardStep | None = None
        """Collects what is read after the latest call of a user's code that the trace did not follow."""
        self._constants: dict[int, Source] = {}
        self._written: set[Source] = set()
        self._checked: set[tuple[str, Source]] = set()

    def arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        positional, named = Source("args", None, None, args), Source("kwargs", None, None, kwargs)
        self.check("length", positional, len(args))
        self.check("keys", named, tuple(kwargs))
        return (
            tuple(self.load(positional, "item", index) for index in range(len(args))),
            {name: self.load(named, "lookup", name) for name in kwargs},
        )

    def source_of(self, value: object) -> Source | None:
        """None for something that the call has made, or that cannot change."""
        source = self.objects.get(id(value))
        return self.fixed(value) if source is None and issubclass(type(value), type) else source

    def fixed(self, value: object) -> Source:
        """The source of an outside object that is the same on every call."""
        if (source := self._constants.get(id(value))) is None:
            source = self._constants[id(value)] = Source("constant", None, None, value)
            self._guard(source, 0)
        return source

    def load(self, parent: Source, kind: str, key: Any, *, name: str | None = None) -> Any:
        """Reads a part of an outside object, and guards it. A number that varies comes as a symbol."""
        return self._load(parent, kind, key, 0, name)

    def result(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, which a replay calls again. `args` are constants and sources."""
        return self.load(self.fixed(function), "call", args)

    def member(self, kind: type, name: str) -> Any:
        """What `kind` or its bases hold under `name`, or MISSING."""
        if objects.is_changeable_class(kind):
            return self.load(self.fixed(kind), "class_attribute", name)
        return sources.class_attribute(kind, name)

    def child(self, parent: Source, kind: str, key: Any) -> Source:
        """A source with no guard of its own, on the way to others."""
        value = sources.read(kind, parent.value, key)
        source = parent.children.get(sources.cache_key(kind, key)) or self._add(parent, kind, key, value)
        self._note_read(source, value)
        return source

    def check(self, test: str, source: Source, expected: object) -> None:
        is_of_contents = test in ("length", "keys") and type(source.value) is not tuple
        if is_of_contents and any(each.parent is source and each.value is MISSING for each in self._written):
            self.refuse(f"it changes {source}")
        if is_of_contents and self.after_call:
            self.after_call.checks.append(Check(test, source, expected))
            if source.label in self.after_call.containers:
                self._refuse_after_call(source)
        if (test, source) not in self._checked and (is_of_contents or test == "same" or not source.is_fixed):
            self._checked.add((test, source))
            self.checks.append(Check(test, source, expected))

    def register(self, source: Source) -> None:
        """Makes its object an outside one. Two ways to one object must go on leading to one."""
        first = self.objects.setdefault(id(source.value), source)
        if first is not source and not (first.is_fixed and source.is_fixed):
            self.check("same", source, first)

    def identify(self, value: object) -> None:
        """The code is about to compare `value` with others by identity."""
        if (source := self.objects.get(id(value))) and not objects.is_lasting(type(value)):
            self.identified[id(value)] = source

    def template(self, value: Any) -> Any:
        """How a replay comes by a key or an argument: MISSING if the call itself has made it."""
        if source := self.objects.get(id(value)):
            self.identify(value)
            return source
        if type(value) is not tuple:
            return value if objects.is_key(value) else MISSING
        parts = tuple(map(self.template, value))
        return MISSING if any(part is MISSING for part in parts) else parts

    def is_stored(self, parent: Source, kind: str, key: Any, value: Any) -> Source | None:
        """Before a store into an outside object. Gives the source if that already holds `value`.

        Any other store must be undone before the function returns.
        """
        current = self.load(parent, kind, key)
        if (source := parent.children.get(sources.cache_key(kind, key))) is None:
            return None
        if current is value and source not in self._written:
            return source
        concrete(source.loaded)  # Whether the store is undone depends on the number that was there.
        self._written.add(source)
        return None

    def changed(self) -> Source | None:
        """Something that the function has stored to, and not restored."""
        return next(self.changes(), None)

    def changes(self) -> Iterator[Source]:
        for source in self._written:
            assert source.parent is not None
            if not sources.is_unchanged(
                source.value, sources.read(source.kind, source.parent.value, source.key)
            ):
                yield source

    def drop_symbols(self) -> None:
        """The function has returned. A symbol that is still alive after this has been stored somewhere."""
        for source in self.sources:
            source.loaded = None

    def forget(self) -> None:
        """Drops every reference to the user's objects, rather than leaving that to the cycle collector."""
        for source in (*self.sources, *self._constants.values()):
            if source.parent:
                source.parent.value = None
            source.value = source.loaded = None
        self.checks.clear()

    def _add(self, parent: Source, kind: str, key: Any, value: Any) -> Source:
        source = parent.children[sources.cache_key(kind, key)] = Source(kind, parent, key, value)
        self.sources.append(source)
        return source

    def _load(self, parent: Source, kind: str, key: Any, depth: int, name: str | None = None) -> Any:
        value = sources.read(kind, parent.value, key)
        if (source := parent.children.get(sources.cache_key(kind, key))) is None:
            if len(self.sources) >= MOST_LOADS:
                self.refuse(f"it reads more than {MOST_LOADS} Python values")
                return value
            source = self._add(parent, kind, key, value)
            source.name = name
        if not self._note_read(source, value):
            return value
        if not source.is_guarded:
            self._guard(source, depth)
        return source.loaded

    def _note_read(self, source: Source, value: Any) -> bool:
        """Whether it still gives what it gave at first."""
        if (step := self.after_call) and not source.is_fixed:
            assert source.parent is not None
            step.sources[source] = None
            is_item = source.parent.key != "__dict__" and isinstance(source.parent.value, list | dict)
            is_named = source.label in step.names or (is_item and source.parent.label in step.containers)
            if is_named or self._history.calls_change_state:
                self._refuse_after_call(source)
        if value is source.value or sources.is_unchanged(source.value, value):
            return True
        if source not in self._written:
            self.refuse(f"{source} changed while it ran")
        return False

    def _refuse_after_call(self, source: Source) -> None:
        assert self.after_call is not None
        self.refuse(f"it reads {source} after {self.after_call.callee}, which may change it")

    def _guard(self, source: Source, depth: int) -> None:
        value, kind = source.value, type(source.value)
        source.loaded, source.is_guarded = value, True
        if objects.is_value(kind):
            if not self._symbolize(source):
                self.check("equals", source, value)
        elif objects.is_stateless(kind):
            self.check("is", source, value)
        elif kind in _PARTS or _is_small_tuple(value, depth):
            self.check("type", source, kind)
            source.loaded = self._load_parts(source, depth + 1)
        elif source.kind != "constant" and _is_guarded_by_identity(source):
            self.check("is", source, value)
            constant = self.fixed(value)
            constant.name = constant.name or (source.name or source.key if type(source.key) is str else None)
        else:
            # Most of a module's guards are on its tables of hooks, and an empty one runs nothing.
            is_hooks = kind is collections.OrderedDict and not value and str(source.key).endswith("_hooks")
            is_dict = source.key == "__dict__" and source.kind == "own_attribute"
            if not (is_hooks or is_dict or id(value) in self.objects):
                self.check("type", source, kind)
            self.register(source)
            if kind in objects.BOUND_C_METHODS and not isinstance(value.__self__, types.ModuleType | None):
                self.fixed(value.__self__)

    def _load_parts(self, source: Source, depth: int) -> Any:
        value, kind = source.value, type(source.value)
        if kind in _PARTS:
            old = [getattr(value, name) for name in _PARTS[kind]]
            new = [self._load(source, "own_attribute", name, depth) for name in _PARTS[kind]]
        else:
            self.check("length", source, len(old := list(tuple.__iter__(value))))
            new = [self._load(source, "item", index, depth) for index in range(len(old))]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if kind in _PARTS:
            return kind(*new)
        return tuple.__new__(kind, new) if objects.is_python_class(kind) else kind(new)

    def _symbolize(self, source: Source) -> bool:
        """Arguments are parameters at once. Other numbers are constants, which fold, until they change."""
        value, kind = objects.as_python_number(source.value), type(source.value)
        is_float = isinstance(value, float)
        if not (is_float or (type(value) is int and abs(value) < LARGEST_INT)) or not self._numbers.open:
            return False
        if source.is_fixed or (source.parent and self._may_be_a_literal(source.parent)):
            return False
        if not (source.is_argument or self._history.varies(source.path, value)):
            return False
        symbol = self.symbols[source] = self._numbers.shapes.symbol(
            "n", reals.to_bits(value) if is_float else value
        )
        if kind is not float and issubclass(kind, float):
            self._numbers.kinds[symbol] = kind
        source.loaded = self._numbers.wrap(reals.real("bits", symbol.size) if is_float else symbol.size)
        source.loaded.origin = Origin(source.value, source, self.result)
        return True

    def _may_be_a_literal(self, source: Source | None) -> bool:
        """A tuple with an identity may also be a constant of the code, which a later call does not change."""
        while source and issubclass(type(source.value), tuple):
            if id(source.value) in self.objects:
                return True
            source = source.parent
        return False


def _is_small_tuple(value: Any, depth: int) -> bool:
    kind = type(value)
    if not issubclass(kind, tuple) or tuple.__len__(value) > _LONGEST_TUPLE or depth > _DEEPEST_TUPLE:
        return False
    return kind in (tuple, torch.Size) or (not kind.__dictoffset__ and hasattr(kind, "_make"))


def _is_guarded_by_identity(source: Source) -> bool:
    """A nested function may be made anew for each call, and is as good as the last if its parts are."""
    value = source.value
    if type(value) is types.FunctionType:
        is_torchs = str(value.__globals__.get("__name__")).startswith("torch.")
        return "<" not in value.__qualname__ or source.kind == "class_attribute" or is_torchs
    return objects.is_lasting(type(value))
