"""Finds the attributes that code may read, by looking for its names on the objects that it can reach."""

from __future__ import annotations

import enum
import sys
import types
from collections.abc import Callable, Iterable

import torch

from fuselet.capture.python import objects
from fuselet.capture.python.sources import Source, Sources
from fuselet.runtime.private.tensors import MODULE_MEMBERS
from fuselet.runtime.program import MISSING

Names = frozenset[str] | set[str]
Checker = Callable[[Source], None]

_NO_NAMES: Names = frozenset()
_NOT_MEMBERS = frozenset({"__dict__", "__class__", "__annotations__"})


class Attributes:
    """A name is `optional` if the code can notice its absence. Each `Checker` guards a mapping."""

    def __init__(self, sources: Sources, check_keys: Checker, check_length: Checker) -> None:
        self._sources, self._check_keys, self._check_length = sources, check_keys, check_length
        self.named = {"__call__"}
        """Every name in the code that has run."""
        self.reads_everything = False
        self._names, self._optional = set(self.named), set[str]()
        self._owners: dict[int, Source] = {}
        self._methods: dict[types.CodeType, list[tuple[type, str]]] = {}
        self._classes: set[type] = set()
        self._running: set[types.CodeType] = set()
        self._done: set[tuple[int, Names, Names]] = set()
        self._index(torch.Tensor)

    def own(self, source: Source) -> None:
        """From now on, each name that the code uses on some object or other is looked for on this one."""
        value = source.value
        self._owners[id(value)] = source
        if not isinstance(value, torch.Tensor | types.ModuleType | types.FunctionType):
            self._index(value if isinstance(value, type) else type(value))
        self._read(source, self._names, self._optional)

    def learn(self, names: Iterable[str], optional: Iterable[str] = ()) -> None:
        """Names that the code may use on any object."""
        new_optional = set(optional) - self._optional
        new = (set(names) - self._names) | new_optional
        self.named |= new
        self._names |= new
        self._optional |= new_optional
        for owner in list(self._owners.values()) if new else ():
            self._read(owner, new, new_optional)

    def learn_of(self, value: object, names: frozenset[str], optional: frozenset[str]) -> None:
        """Names that the code uses on `value` alone."""
        self.named |= names
        kind = type(value)
        if self.reads_everything:
            self.learn(names, optional)
        elif owner := self._owners.get(id(value)):
            if (id(value), names, optional) not in self._done:
                self._done.add((id(value), names, optional))
                self._read(owner, names, optional)
        elif issubclass(kind, torch.Tensor | torch.SymInt | torch.SymFloat) or objects.is_immutable(value):
            pass
        elif objects.is_described(value):
            self._read_class(kind, names, optional)  # The function has made the object itself.
        else:
            self.learn(names, optional)

    def learn_everything(self, strings: set[str]) -> None:
        """The code is about to ask for an attribute by a name that it computed, maybe one of `strings`."""
        self.reads_everything = True
        self.learn(self.named | strings, strings)
        for owner in list(self._owners.values()):
            self._read(owner, _NO_NAMES, _NO_NAMES)

    def enter(self, code: types.CodeType) -> None:
        """Some methods run without being named: operators, and those that `super()` finds."""
        self._running.add(code)
        for owner, name in self._methods.get(code, ()):
            self._member(owner, name)

    def call_of(self, function: object) -> None:
        """Those methods of `Tensor` that are written in Python hand their calls over in frames of torch's."""
        for owner, name in (
            self._methods.get(function.__code__, ()) if type(function) is types.FunctionType else ()
        ):
            if vars(owner).get(name) is function:
                self._member(owner, name)

    def _index(self, kind: type) -> None:
        for base in kind.__mro__:
            if objects.is_changeable_class(base) and base not in self._classes:
                self._classes.add(base)
                # A new member may be an operator, or hide a method that is written in C.
                members = self._sources.constant(vars(base))
                members.name = f"the class {base.__name__}"
                self._check_length(members)
                for name, member in list(vars(base).items()):
                    if type(member) is types.FunctionType:
                        self._methods.setdefault(member.__code__, []).append((base, name))
                        if member.__code__ in self._running:
                            self._member(base, name)

    def _member(self, kind: type, name: str) -> Source:
        return self._sources.reach(self._sources.constant(kind), "class_attribute", name)

    def _read(self, source: Source, names: Names, optional: Names) -> None:
        value = source.value
        if self._sources.is_exhausted:
            return
        if isinstance(value, types.ModuleType):
            found = self._data_in([value])
            self._read_entries(self._sources.constant(vars(value)), names | found, optional)
        elif isinstance(value, enum.Enum):
            found = {"_value_"} if "value" in names and not objects.is_key(value.value) else set()
            self._read_entries(self._sources.constant(vars(value)), names | found, optional)
        elif isinstance(value, torch.Tensor):
            if "__dict__" in names:
                self._check_keys(self._sources.child(source, "instance_dict", None))
                names = names | vars(value).keys()
            for name in sorted(names & vars(value).keys() | optional):
                if not hasattr(type(value), name):
                    self._sources.reach(source, "attribute", name)
        elif isinstance(value, types.FunctionType):
            for name in sorted(names & vars(value).keys()):
                self._sources.reach(source, "attribute", name)
            if optional and not objects.is_torchs(value):
                self._check_keys(self._sources.child(source, "instance_dict", None))
        elif isinstance(value, type):
            self._read_class(value, names, optional)
            self._read_class(type(value), names, _NO_NAMES)
        else:
            self._read_instance(source, names, optional)

    def _data_in(self, holders: Iterable[type | types.ModuleType]) -> set[str]:
        """The public data that a computed name may find in these. Code is guarded when it runs."""
        return {
            name
            for holder in (holders if self.reads_everything else ())
            if not (objects.is_torchs(holder) or holder is sys)
            for name, member in vars(holder).items()
            if objects.is_data(member) and not name.startswith("_")
        }

    def _read_entries(self, mapping: Source, names: Names, optional: Names) -> None:
        for name in sorted(names & mapping.value.keys() | optional):
            self._sources.reach(mapping, "lookup", name)

    def _read_class(self, kind: type, names: Names, optional: Names) -> list[Source]:
        if not objects.is_changeable_class(kind) or issubclass(kind, torch.Tensor):
            return []
        names = names | self._data_in(kind.__mro__[:-1])
        found: set[str] = set()
        for base in kind.__mro__[:-1]:
            defined = (names & vars(base).keys()) - _NOT_MEMBERS
            for name in sorted(defined & found):
                if not callable(vars(base)[name]):
                    self._member(base, name)  # Only `super()` finds it.
            found |= defined
        return [self._member(kind, name) for name in sorted(found | (optional - _NOT_MEMBERS))]

    def _read_instance(self, source: Source, names: Names, optional: Names) -> None:
        sources, shadows = self._sources, set()
        for member in self._read_class(type(source.value), names, optional):
            if isinstance(member.value, types.MemberDescriptorType):
                sources.reach(source, "attribute", member.key)
            elif not member.key.startswith("__") and not isinstance(member.value, property):
                shadows.add(member.key)
        own = sources.child(source, "instance_dict", None)
        if own.value is MISSING:
            return
        if self.reads_everything or "__dict__" in names:
            sources.pending.append(own)
        self._read_entries(own, names, optional | shadows)
        for name in MODULE_MEMBERS if isinstance(source.value, torch.nn.Module) else ():
            if isinstance(members := own.value.get(name), dict) and (optional or names & members.keys()):
                self._read_entries(sources.child(own, "lookup", name), names, optional)
