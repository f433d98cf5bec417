"""Everything that a traced function's Python may read, found before it is read.

Python offers no hook for reading a variable. So when a frame starts, its bytecode gives the names that it
uses, and every object that those names reach from the arguments, globals and closures is recorded with the
way to fetch it. That covers more than is read, never less. The same record shows side effects: something
that fetches differently once the function has run was changed by it.
"""

from __future__ import annotations

import contextvars
import enum
import functools
import logging
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fuselet.capture import bytecode
from fuselet.capture.sources import Check, Source
from fuselet.capture.tape import Tape
from fuselet.runtime.private import custom_functions
from fuselet.runtime.private.tensors import MODULE_MEMBERS
from fuselet.runtime.program import MISSING

MOST_READS = 100_000

_VALUES = (int, float, str, bytes, complex, range, torch.device)
_SINGLETONS = (
    *(type(None), type(...), type(NotImplemented), type(MISSING), bool, enum.Enum, re.Pattern),
    *(torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, torch.Generator),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.CodeType, types.GenericAlias),
    *(types.UnionType, logging.Logger, type(functools.cache(id))),
)
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_TRANSPARENT_BASES = (object, tuple, list, dict, types.SimpleNamespace)
_STATELESS_MODULES = ("torch._ops", "typing", "_collections", "collections")
_HEAP_TYPE = 1 << 9


class Reads:
    """`lend` may put a symbolic number in place of an int or a float, and says whether it did."""

    def __init__(self, tape: Tape, lend: Callable[[Source], bool]) -> None:
        self._tape, self._lend = tape, lend
        self.sources: list[Source] = []
        self.checks: list[Check] = []
        self.objects: dict[int, Source] = {}
        """The first way found to each tensor or other object with an identity."""
        self.hides_a_gradient = False
        """Whether the code can reach an `autograd.Function` by a way that the watcher would not see."""
        self._constants: dict[int, Source] = {}
        self._visited: set[Source] = set()
        self._pending: list[Source] = []
        self._owners: list[Source] = []
        self._names = {"__call__"}
        self._optional: set[str] = set()
        self._alias_tables: set[str] = set()
        self._reads_everything = False
        self._functions: dict[types.CodeType, list[Source]] = {}
        self._methods: dict[types.CodeType, list[tuple[type, str]]] = {}
        self._classes: set[type] = set()
        self._running: set[types.CodeType] = set()
        self._nested: set[types.CodeType] = set()
        self._entered: set[tuple[types.CodeType, int]] = set()

    def constant(self, value: object) -> Source:
        if id(value) not in self._constants:
            self._constants[id(value)] = Source("constant", None, None, value)
        return self._constants[id(value)]

    def add(self, *roots: Source) -> None:
        self._pending += roots
        while self._pending:
            batch, self._pending = self._pending, []
            for source in batch:
                if source not in self._visited and not self._is_exhausted():
                    self._visited.add(source)
                    self._visit(source)

    def enter(self, frame: types.FrameType) -> bytecode.Names:
        """Records what a frame that is about to run may read."""
        code, names = frame.f_code, bytecode.names_in(frame.f_code)
        if names.identifies_self:
            self._pin_identity(frame.f_locals.get("self"))
        if (code, id(frame.f_globals)) in self._entered:
            return names
        self._entered.add((code, id(frame.f_globals)))
        if type(frame.f_globals) is not dict:
            self._tape.forbid_replay(f"the globals of {code.co_name} are not a plain dict")
        self._running.add(code)
        self._nested.update(part for part in code.co_consts if isinstance(part, types.CodeType))
        self._learn(names.attributes, names.optional)
        if code.co_name in ("__getattr__", "__getattribute__"):
            self._alias_tables |= names.attributes
            self._learn([source.value for source in self.sources if self._is_alias(source)], ())
        for owner, name in self._methods.get(code, ()):
            self._reach(self.constant(owner), "class_attribute", name)
        for function in self._functions.get(code, ()):
            self._open(function)
        for chain in names.chains:
            self._follow(frame, chain)
        for level, module in names.imports:
            package = frame.f_globals.get("__package__") or ""
            full = ".".join(filter(None, [package.rsplit(".", level - 1)[0] if level else "", module]))
            for name in {full, full.partition(".")[0]}:
                self._reach(self.constant(sys.modules), "lookup", name)
        self.add()
        if set(code.co_freevars) - {"__class__"} and code not in self._functions.keys() | self._nested:
            self._tape.forbid_replay(f"the variables that {code.co_name} closes over cannot be checked")
        return names

    def read_everything(self) -> None:
        """The code is about to ask for an attribute by a name that it computed."""
        if not self._reads_everything and not self._tape.unrepeatable:
            self._reads_everything = True
            strings = {each.value for each in self._visited if type(each.value) is str}
            strings.update(x for code in self._running for x in code.co_consts if type(x) is str)
            self._learn(strings, strings)
            for owner in list(self._owners):
                self._read_attributes(owner, (), ())
            self.add()

    def attribute(self, owner: Source, name: str) -> Any:
        source = self._reach(owner, "attribute", name)
        self.add()
        return source.value

    def may_name(self, names: frozenset[str]) -> bool:
        """Whether one of `names` is in the code that has run, or in a function that it can call."""
        return not names.isdisjoint(self._names) or any(
            not names.isdisjoint(code.co_names) for code in self._functions
        )

    def changed(self) -> str | None:
        """Something recorded that now has another value."""
        stale = next((source for source in self.sources if source.has_changed()), None)
        stale = stale or next((check.source for check in self.checks if check.has_changed()), None)
        return None if stale is None else str(stale)

    def forget(self) -> None:
        """Drops every reference to the user's objects, rather than leaving that to the cycle collector."""
        for source in (*self.sources, *self._visited, *self._constants.values()):
            source.value = None
        self.checks.clear()

    def _pin_identity(self, value: object) -> None:
        if (source := self.objects.get(id(value))) is None:
            self._tape.forbid_replay("it takes the id of an object that it made")
        elif not source.is_pinned:
            self._check("identity", source, value)
            source.is_pinned = True

    def _is_exhausted(self) -> bool:
        if len(self.sources) >= MOST_READS:
            self._tape.forbid_replay(f"it can reach more than {MOST_READS} Python objects")
        return len(self.sources) >= MOST_READS

    def _child(self, parent: Source, kind: str, key: object) -> Source:
        if (kind, key) not in parent.children:
            parent.children[kind, key] = Source.fetch(kind, parent, key)
            self.sources.append(parent.children[kind, key])
        return parent.children[kind, key]

    def _reach(self, parent: Source, kind: str, key: object) -> Source:
        self._pending.append(self._child(parent, kind, key))
        return self._pending[-1]

    def _check(self, test: str, source: Source, expected: object) -> None:
        if not source.is_fixed or test in ("length", "keys", "contents"):
            self.checks.append(Check(test, source, expected))

    def _follow(self, frame: types.FrameType, chain: tuple[str, ...]) -> None:
        """Goes straight through modules, where matching every name would guard much of `torch`."""
        source = self._child(self.constant(frame.f_globals), "lookup", chain[0])
        if source.value is MISSING:
            self._pending.append(source)
            source = self._child(self.constant(frame.f_builtins), "lookup", chain[0])
        for name in chain[1:]:
            if not isinstance(source.value, types.ModuleType):
                break
            if not source.is_pinned:
                self._check("is", source, source.value)
                source.is_pinned = True
            source = self._child(self.constant(vars(source.value)), "lookup", name)
        self._pending.append(source)

    def _learn(self, names: Iterable[str], optional: Iterable[str]) -> None:
        new_optional = set(optional) - self._optional
        new = (set(names) - self._names) | new_optional
        self._names |= new
        self._optional |= new_optional
        for owner in self._owners if new else ():
            self._read_attributes(owner, new, new_optional)

    def _is_alias(self, source: Source) -> bool:
        """Whether it is a string in a table that an attribute hook reads, so maybe an attribute's name."""
        return (
            type(source.value) is str
            and source.parent is not None
            and source.parent.key in self._alias_tables
        )

    def _visit(self, source: Source) -> None:
        value = source.value
        kind = type(value)
        if kind in (int, float) or (kind.__module__ == "numpy" and issubclass(kind, float)):
            if not self._lend(source):
                self._check("equals", source, value)
        elif kind in _VALUES or _is_numpy_scalar(kind):
            self._check("equals", source, value)
            if kind is str and self._reads_everything:
                self._learn([value], [value])
            elif self._is_alias(source):
                self._learn([value], ())
        elif issubclass(kind, _SINGLETONS) or kind is object:
            self._check("is", source, value)
            if kind is torch.Generator:
                self.objects.setdefault(id(value), source)
        elif (
            kind not in (tuple, *_PARTS)
            and (first := self.objects.setdefault(id(value), source)) is not source
        ):
            self.checks.append(Check("same", source, first))
        else:
            self._visit_object(source, kind)

    def _visit_object(self, source: Source, kind: type) -> None:
        value = source.value
        if kind is types.FunctionType:
            self._visit_function(source)
        elif issubclass(kind, type | types.ModuleType):
            self._check("is", source, value)
            self._own(self.constant(value))
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            self._check("is", source, value)
            if custom_functions.shown_alias(value) and not self._lend(source):
                self.hides_a_gradient = True
            # The watcher is told of a builtin's calls, but not of a wrapper's.
            is_state = is_described(value.__self__) or kind is types.MethodWrapperType
            if is_state and not isinstance(value.__self__, type | types.ModuleType | None):
                self._reach(source, "attribute", "__self__")
        elif kind is operator.attrgetter:
            self._check("is", source, value)
            self._learn({part for path in value.__reduce__()[1] for part in path.split(".")}, ())
        elif kind is contextvars.ContextVar:
            self._check("is", source, value)
            self._reach(source, "context_value", None)
        elif kind in (set, frozenset) and all(map(_is_key, value)):
            self._check("contents", source, kind(value))
        elif kind in _PARTS:
            self._check("type", source, kind)
            for name in _PARTS[kind]:
                self._reach(source, "attribute", name)
        elif issubclass(kind, torch.Tensor | tuple | list | dict) or is_described(value):
            self._check("type", source, kind)
            self._visit_items(source)
            if kind not in (tuple, list, dict, torch.Size) and kind.__module__ != "collections":
                self._own(source)
        elif kind is operator.itemgetter or (
            kind.__module__ in _STATELESS_MODULES and not isinstance(value, Iterable)
        ):
            self._check("is", source, value)
        else:
            self._tape.forbid_replay(f"it may read {source}, a {kind.__name__} whose state cannot be checked")

    def _visit_items(self, source: Source) -> None:
        value = source.value
        if isinstance(value, tuple | list):
            self._check("length", source, len(value))
            for index in range(len(value)):
                self._reach(source, "item", index)
        elif isinstance(value, dict):
            keys = tuple(dict.keys(value))
            if not all(map(_is_key, keys)):
                self._tape.forbid_replay(f"it may read {source}, whose keys cannot be checked")
                return
            self._check("keys", source, tuple(value) if hasattr(type(value), "move_to_end") else keys)
            for key in keys:
                self._reach(source, "lookup", key)

    def _visit_function(self, source: Source) -> None:
        function = source.value
        if "<" in function.__qualname__ and not (function.__module__ or "").startswith("torch."):
            # One that is made anew for each call is as good as the last, if its parts are.
            self._check("type", source, types.FunctionType)
            self._check("is", self._child(source, "attribute", "__globals__"), function.__globals__)
            self._reach(source, "attribute", "__code__")
        else:
            self._check("is", source, function)
        self._functions.setdefault(function.__code__, []).append(source)
        self._own(source)
        if function.__code__ in self._running:
            self._open(source)

    def _open(self, source: Source) -> None:
        function = source.value
        self._reach(source, "attribute", "__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._reach(source, "attribute", name)
        for index, name in enumerate(function.__code__.co_freevars):
            cell = self._child(self._child(source, "attribute", "__closure__"), "item", index)
            self._reach(
                self.constant(cell.value) if cell.is_fixed else cell, "attribute", "cell_contents"
            ).name = name

    def _own(self, source: Source) -> None:
        """From now on, each name that the code uses is looked for on this object."""
        self._owners.append(source)
        value = source.value
        if not isinstance(value, torch.Tensor | types.ModuleType | types.FunctionType):
            self._index(value if isinstance(value, type) else type(value))
        self._read_attributes(source, self._names, self._optional)

    def _index(self, kind: type) -> None:
        """Notes where methods live, for those that run without being named: operators, `super()` calls."""
        for base in kind.__mro__:
            if base.__flags__ & _HEAP_TYPE and base not in self._classes:
                self._classes.add(base)
                for name, member in vars(base).items():
                    if type(member) is types.FunctionType:
                        self._methods.setdefault(member.__code__, []).append((base, name))
                        if member.__code__ in self._running:
                            self._reach(self.constant(base), "class_attribute", name)

    def _read_attributes(self, source: Source, names: Iterable[str], optional: Iterable[str]) -> None:
        if self._is_exhausted():
            return
        value, names, optional = source.value, set(names), set(optional)
        if isinstance(value, types.ModuleType):
            self._read_entries(self.constant(vars(value)), names, optional)
        elif isinstance(value, torch.Tensor | types.FunctionType):
            for name in sorted(names & vars(value).keys() | optional):
                if not hasattr(type(value), name) and (
                    isinstance(value, torch.Tensor) or name in vars(value)
                ):
                    self._reach(source, "attribute", name)
        elif isinstance(value, type):
            self._read_class(value, names, optional)
        else:
            self._read_instance(source, names, optional)

    def _read_entries(self, mapping: Source, names: set[str], optional: set[str]) -> None:
        for name in sorted(names & mapping.value.keys() | optional):
            self._reach(mapping, "lookup", name)

    def _read_class(self, kind: type, names: set[str], optional: set[str]) -> Iterator[Source]:
        if not kind.__flags__ & _HEAP_TYPE or issubclass(kind, torch.Tensor):
            return iter(())
        found = {name for base in kind.__mro__[:-1] for name in names & vars(base).keys()}
        wanted = sorted((found | optional) - {"__dict__", "__class__", "__annotations__"})
        return iter([self._reach(self.constant(kind), "class_attribute", name) for name in wanted])

    def _read_instance(self, source: Source, names: set[str], optional: set[str]) -> None:
        shadows = set()
        for member in self._read_class(type(source.value), names, optional):
            if isinstance(member.value, types.MemberDescriptorType):
                self._reach(source, "attribute", member.key)
            elif not member.key.startswith("__"):
                shadows.add(member.key)
        own = self._child(source, "instance_dict", None)
        if own.value is MISSING:
            return
        if self._reads_everything or "__dict__" in names:
            self._pending.append(own)
        self._read_entries(own, names, optional | shadows)
        for name in MODULE_MEMBERS if isinstance(source.value, torch.nn.Module) else ():
            if isinstance(members := own.value.get(name), dict) and (optional or names & members.keys()):
                self._read_entries(self._child(own, "lookup", name), names, optional)


def is_immutable(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, (*_VALUES, *_SINGLETONS)) or _is_numpy_scalar(kind)


def _is_numpy_scalar(kind: type) -> bool:
    return kind.__module__ == "numpy" and kind.__hash__ is not None and hasattr(kind, "item")


def _is_key(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_key, value))
    return is_immutable(value) or isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)


def is_described(value: object) -> bool:
    """Whether all of an object's state is in its items, its `__dict__` and its slots."""
    if type(value).__module__ in _STATELESS_MODULES and not isinstance(value, tuple | dict):
        return False
    return all(base in _TRANSPARENT_BASES or _is_python_class(base) for base in type(value).__mro__)


def _is_python_class(kind: type) -> bool:
    members = vars(kind)
    has_c_methods = any(
        isinstance(member, types.WrapperDescriptorType | types.MethodDescriptorType)
        and member.__objclass__ is kind
        for member in members.values()
    )
    return bool(kind.__flags__ & _HEAP_TYPE) and not has_c_methods and "pybind11" not in type(kind).__name__
