"""For each kind of object that a function can reach: the checks that tell a change, and its parts."""

from __future__ import annotations

import collections
import contextvars
import functools
import logging
import operator
import types
import weakref
from collections.abc import Callable

import torch

from fuselet.capture.python import objects, purity
from fuselet.capture.python.attributes import Attributes
from fuselet.capture.python.loans import Loans
from fuselet.capture.python.sources import MOST_READS, Check, Source, Sources
from fuselet.runtime.private import custom_functions, memoised

# Every call checks each result that a cached function holds, since the trace cannot see which one it takes.
MOST_CACHED_RESULTS = 64

_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}
_DESCRIPTORS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_BARE_CONTAINERS = (tuple, list, dict, torch.Size, collections.OrderedDict)


class Guards:
    """`refuse` is told why the function cannot be replayed, when something has no guard."""

    def __init__(self, sources: Sources, loans: Loans, refuse: Callable[[str], None]) -> None:
        self._sources, self._loans, self._refuse = sources, loans, refuse
        self.checks: list[Check] = []
        self.attributes = Attributes(sources, self._check_keys, self._check_length)
        self.watched: list[Check] = []
        """Checks that only tell whether the function itself has changed something."""
        self.objects: dict[int, Source] = {}
        """The first way found to each tensor or other object with an identity."""
        self.hides_a_gradient = False
        """Whether the code can reach an `autograd.Function` by a way that the watcher would not see."""
        self.reaches_getattr = False
        """Whether the code can reach `getattr` or `hasattr` under another name."""
        self.reaches_an_array = False
        """Whether the code can reach a NumPy array, whose reads and writes nothing reports."""
        self.tests_identity = False
        """Whether the code may tell objects apart by identity: with `is` or `id`, or as keys."""
        self.callable_names: set[str] = set()
        """The names in the code of the functions that it can reach."""
        self._visited: set[Source] = set()
        self._keyed: set[Source] = set()
        self._alias_tables: set[str] = set()
        self._functions: dict[types.CodeType, list[Source]] = {}
        self._running: set[types.CodeType] = set()

    def add(self, *roots: Source) -> None:
        """Guards `roots`, the sources that are pending, and all that they lead to."""
        sources = self._sources
        sources.pending += roots
        while sources.pending:
            batch, sources.pending = sources.pending, []
            for source in batch:
                if sources.is_exhausted:
                    self._refuse(f"it can reach more than {MOST_READS} Python objects")
                elif source not in self._visited:
                    self._visited.add(source)
                    self._visit(source)

    def enter(self, code: types.CodeType) -> None:
        self._running.add(code)
        self.attributes.enter(code)
        for function in self._functions.get(code, ()):
            self._open(function)

    def has_found(self, code: types.CodeType) -> bool:
        return code in self._functions

    def add_aliases(self, tables: frozenset[str]) -> None:
        """An attribute hook reads `tables`, so each string in them may be an attribute's name."""
        self._alias_tables |= tables
        self.attributes.learn([source.value for source in self._sources.fetched if self._is_alias(source)])

    def pin(self, source: Source, test: str) -> None:
        if not source.is_pinned:
            self._check(test, source, source.value)
            source.is_pinned = True

    def pin_identity(self, value: object) -> None:
        """An ordinary tensor is another object on each call."""
        self.tests_identity = True
        if type(value) is not torch.Tensor and (source := self.objects.get(id(value))):
            self.pin(source, "identity")
        else:
            self._refuse(f"it takes the id of a {type(value).__name__}, which a later call would not have")

    def forget(self) -> None:
        for source in self._visited:
            source.value = None
        self.checks.clear()

    def _check(self, test: str, source: Source, expected: object) -> None:
        if not source.is_fixed or test in ("length", "keys", "contents"):
            self.checks.append(Check(test, source, expected))

    def _check_length(self, container: Source) -> None:
        self._check("length", container, len(container.value))

    def _check_keys(self, mapping: Source) -> None:
        if mapping not in self._keyed:
            self._keyed.add(mapping)
            is_ordered = isinstance(mapping.value, collections.OrderedDict)
            self._check("keys", mapping, tuple(mapping.value if is_ordered else dict.keys(mapping.value)))

    def _is_alias(self, source: Source) -> bool:
        table = source.parent
        return type(source.value) is str and table is not None and table.key in self._alias_tables

    def _visit(self, source: Source) -> None:
        value = source.value
        kind = type(value)
        if objects.is_value(kind):
            is_number = kind is int or issubclass(kind, float)
            if not (is_number and self._loans.lend(source)):
                self._check("equals", source, value)
            if kind is str and self.attributes.reads_everything:
                self.attributes.learn([value], [value])
            elif self._is_alias(source):
                self.attributes.learn([value])
        elif kind is operator.attrgetter:
            self._check("is", source, value)
            self.attributes.learn({part for path in value.__reduce__()[1] for part in path.split(".")})
        elif objects.is_immutable(value) or objects.is_stateless(value) or custom_functions.is_script(value):
            self._check("is", source, value)
            if objects.is_immutable(value) and objects.is_python_class(
                kind
            ):  # An enum, or such as a `str` subclass
                self.attributes.own(self._sources.constant(value))
        elif issubclass(kind, logging.Logger):
            self._check("is", source, value)
            for name in memoised.LOGGER_STATE:
                self._sources.reach(self._sources.constant(vars(value)), "lookup", name)
        elif kind in _DESCRIPTORS:
            self._check("is", source, value)
            self._reach_parts(self._sources.constant(value), _DESCRIPTORS[kind])
        elif kind is tuple or kind in _PARTS or self.objects.setdefault(id(value), source) is source:
            self._visit_object(source, kind)
        else:
            self.checks.append(Check("same", source, self.objects[id(value)]))

    def _visit_object(self, source: Source, kind: type) -> None:
        value, sources = source.value, self._sources
        if kind is types.FunctionType:
            self._visit_function(source)
        elif issubclass(kind, type | types.ModuleType):
            self._check("is", source, value)
            self.attributes.own(sources.constant(value))
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            self._visit_builtin(source)
        elif kind is memoised.Memoised:
            self._visit_memoised(source)
        elif kind in (contextvars.ContextVar, torch.Generator):
            self._check("is", source, value)
            if kind is contextvars.ContextVar:
                sources.reach(source, "context_value", None)
        elif kind in (set, frozenset) and all(map(objects.is_key, value)):
            self._check("contents", source, kind(value))
        elif kind in (set, frozenset, collections.deque, weakref.ref, *_PARTS):
            self._check("type", source, kind)
            self._visit_holder(source, kind)
        elif issubclass(kind, torch.Tensor | tuple | list | dict) or objects.is_described(value):
            # Most of a module's guards are on its tables of hooks, and an empty one runs nothing.
            if not (kind is collections.OrderedDict and not value and str(source.key).endswith("_hooks")):
                self._check("type", source, kind)
            self._visit_items(source)
            if kind not in _BARE_CONTAINERS:
                self.attributes.own(source)
        else:
            self.reaches_an_array |= hasattr(kind, "__array_interface__")
            self._refuse(f"it may read {source}, a {kind.__name__} whose state cannot be checked")

    def _reach_parts(self, source: Source, names: tuple[str, ...]) -> None:
        for name in names:
            self._sources.reach(source, "attribute", name)

    def _visit_holder(self, source: Source, kind: type) -> None:
        if kind in _PARTS:
            self._reach_parts(source, _PARTS[kind])
            if kind is functools.partial:
                self.attributes.own(source)
                if not purity.may_run_unwatched(source.value.func):
                    self._refuse(f"{source} calls {source.value.func.__name__} where the trace cannot see")
        elif kind is weakref.ref:
            self._sources.reach(source, "result", None)
        else:
            self.tests_identity = True
            self._sources.reach(source, "view", iter)

    def _visit_items(self, source: Source) -> None:
        value, sources = source.value, self._sources
        if isinstance(value, tuple | list):
            self._check_length(source)
            for index in range(min(len(value), MOST_READS)):
                sources.reach(source, "item", index)
        elif isinstance(value, dict) and all(map(objects.is_key, dict.keys(value))):
            self._check_keys(source)
            for key in list(dict.keys(value))[:MOST_READS]:
                sources.reach(source, "lookup", key)
        elif isinstance(value, dict):
            # Such as an optimizer's state. A program that held the keys would keep them alive.
            self.tests_identity = True
            mapping = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            sources.reach(source, "view", mapping.keys)
            sources.reach(source, "view", mapping.values)

    def _visit_builtin(self, source: Source) -> None:
        value = source.value
        self._check("is", source, value)
        self.reaches_getattr |= value is getattr or value is hasattr
        if custom_functions.shown_alias(value) and not self._loans.lend(source):
            self.hides_a_gradient = True
        # The watcher is told of a builtin's calls, but not of a wrapper's.
        is_state = objects.is_described(value.__self__) or type(value) is types.MethodWrapperType
        if is_state and not isinstance(value.__self__, type | types.ModuleType | None):
            self._sources.reach(source, "attribute", "__self__")

    def _visit_memoised(self, source: Source) -> None:
        """A hit runs no Python, and a miss is a side effect."""
        self._check("is", source, source.value)
        self._reach_parts(self._sources.constant(source.value), ("__wrapped__",))
        if (contents := memoised.contents(source.value)) is None:
            return self._refuse(f"it may call {source}, whose cache cannot be checked")
        table, results = self._sources.constant(contents[0]), contents[1]
        table.name = f"the cache of {source}"
        self.watched.append(Check("keys", table, tuple(table.value)))
        held = [x for x in (*table.value, *results) if not objects.is_key(x)]
        self.tests_identity |= not all(map(objects.is_key, table.value))
        if len(results) <= MOST_CACHED_RESULTS:
            for key in list(table.value):
                self.pin(self._sources.child(table, "lookup", key), "identity")
            self._sources.pending += map(self._sources.constant, held)
        elif held:
            self._refuse(f"it may call {source}, which has cached more than {MOST_CACHED_RESULTS} objects")

    def _visit_function(self, source: Source) -> None:
        function = source.value
        if "<" in function.__qualname__ and not objects.is_torchs(function):
            # One that is made anew for each call is as good as the last, if its parts are.
            self._check("type", source, types.FunctionType)
            self._check("is", self._sources.child(source, "attribute", "__globals__"), function.__globals__)
            self._sources.reach(source, "attribute", "__code__")
        else:
            self._check("is", source, function)
        self._functions.setdefault(function.__code__, []).append(source)
        self.callable_names.update(function.__code__.co_names)
        self.attributes.own(source)
        if function.__code__ in self._running:
            self._open(source)

    def _open(self, source: Source) -> None:
        function, sources = source.value, self._sources
        if not objects.is_torchs(function):
            sources.reach(source, "attribute", "__code__")
            self._reach_parts(
                source, tuple(n for n in ("__defaults__", "__kwdefaults__") if getattr(function, n))
            )
        for index, name in enumerate(function.__code__.co_freevars):
            cell = sources.child(sources.child(source, "attribute", "__closure__"), "item", index)
            holder = sources.constant(cell.value) if cell.is_fixed else cell
            sources.reach(holder, "attribute", "cell_contents").name = name
