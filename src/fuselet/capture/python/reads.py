"""Everything that a traced function's Python may read, found before it is read.

Python offers no hook for reading a variable. So when a frame starts, its bytecode gives the names that it
uses, and every object that those names reach from the arguments, globals and closures is recorded with the
way to fetch it. That covers more than is read, never less. The same record shows side effects: something
that fetches differently once the function has run was changed by it.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from fuselet.capture.python import bytecode, purity
from fuselet.capture.python.guards import Guards
from fuselet.capture.python.loans import Loans
from fuselet.capture.python.sources import Source, Sources
from fuselet.capture.tape import Tape
from fuselet.runtime.program import MISSING

_ATTRIBUTE_HOOKS = ("__getattr__", "__getattribute__", "__setattr__", "__delattr__")


class Reads:
    def __init__(self, tape: Tape, loans: Loans) -> None:
        self._tape, self._loans, self._sources = tape, loans, Sources()
        self.guards = guards = Guards(self._sources, loans, tape.forbid_replay)
        self.sources, self.checks, self.objects = self._sources.fetched, guards.checks, guards.objects
        self._attributes = guards.attributes
        self._nested: set[types.CodeType] = set()
        self._entered: dict[tuple[types.CodeType, int], bytecode.Names] = {}

    def start(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Source:
        """Gives the source of `args`."""
        roots = Source("args", None, None, args), Source("kwargs", None, None, kwargs)
        self.guards.add(*roots, self._sources.constant(fn))
        return roots[0]

    def enter(self, frame: types.FrameType) -> bytecode.Names:
        """Records what a frame that is about to run may read."""
        code, variables = frame.f_code, frame.f_locals
        if (names := self._entered.get((code, id(frame.f_globals)))) is None:
            names = self._entered[code, id(frame.f_globals)] = self._enter_code(frame)
        if code.co_name in _ATTRIBUTE_HOOKS and code.co_argcount > 1:
            # It may pass the request on to another object.
            asked = [name for name in [variables.get(code.co_varnames[1])] if type(name) is str]
            self._attributes.learn(asked, asked if code.co_name in _ATTRIBUTE_HOOKS[2:] else ())
        for parameter, attributes, optional in names.direct:
            self._attributes.learn_of(variables.get(parameter), attributes, optional)
        self.guards.add()
        if names.passes_getattr or self.guards.reaches_getattr:
            self.read_everything()  # Nothing reports a call of it that C code makes.
        return names

    def read_everything(self) -> None:
        """The code is about to ask for an attribute by a name that it computed."""
        if not self._attributes.reads_everything and not self._tape.unrepeatable:
            values = [source.value for source in self.sources]
            values += [value for code, _ in self._entered for value in code.co_consts]
            self._attributes.learn_everything({value for value in values if type(value) is str})
            self.guards.add()

    def attribute(self, owner: Source, name: str) -> Any:
        source = self._sources.reach(owner, "attribute", name)
        self.guards.add()
        return source.value

    def tensor_method(self, function: Callable[..., Any]) -> None:
        """The function mode has been given a call of `function`, which may be one."""
        self._attributes.call_of(function)
        self.guards.add()

    def setting(self, getter: Callable[[], Any]) -> None:
        """The code is about to call `getter`, which has no effect."""
        self.guards.add(self._sources.child(self._sources.constant(getter), "result", None))

    def may_name(self, names: frozenset[str]) -> bool:
        """Whether one of `names` is in the code that has run, or in a function that it can call."""
        return not (names.isdisjoint(self._attributes.named) and names.isdisjoint(self.guards.callable_names))

    def changed(self) -> str | None:
        """Something recorded that now has another value."""
        for source in self.sources:
            if not source.holds(self._loans.expected(source)):
                return str(source)
        checks = (*self.checks, *self.guards.watched)
        return next((str(check.source) for check in checks if check.has_changed()), None)

    def forget(self) -> None:
        """Drops every reference to the user's objects, rather than leaving that to the cycle collector."""
        self._sources.forget()
        self.guards.forget()

    def _enter_code(self, frame: types.FrameType) -> bytecode.Names:
        code, names = frame.f_code, bytecode.names_in(frame.f_code)
        if type(frame.f_globals) is not dict:
            self._tape.forbid_replay(f"the globals of {code.co_name} are not a plain dict")
        self.guards.tests_identity |= names.tests_identity
        self._nested.update(part for part in code.co_consts if isinstance(part, types.CodeType))
        self._attributes.learn(names.attributes, names.optional)
        if code.co_name in _ATTRIBUTE_HOOKS:
            self.guards.add_aliases(names.attributes.union(*(each for _, each, _ in names.direct)))
        self.guards.enter(code)
        for chain, is_called in names.chains.items():
            found = self._follow(frame, chain)
            if is_called and purity.wants_plain_numbers(found):
                names = names._replace(typed=names.typed | {bytecode.ANY_NUMBER})
        for level, module in names.imports:
            package = frame.f_globals.get("__package__") or ""
            full = ".".join(filter(None, [package.rsplit(".", level - 1)[0] if level else "", module]))
            for name in {full, full.partition(".")[0]}:
                self._sources.reach(self._sources.constant(sys.modules), "lookup", name)
        self.guards.add()
        if set(code.co_freevars) - {"__class__"} and not (
            code in self._nested or self.guards.has_found(code)
        ):
            self._tape.forbid_replay(f"the variables that {code.co_name} closes over cannot be checked")
        return names

    def _follow(self, frame: types.FrameType, chain: tuple[str, ...]) -> Any:
        """Goes straight through modules, where matching every name would guard much of `torch`.

        Gives what the chain leads to, or None if it goes on through some other object.
        """
        sources, (first, *rest) = self._sources, chain
        source = sources.child(sources.constant(frame.f_globals), "lookup", first)
        if source.value is MISSING:
            sources.pending.append(source)
            source = sources.child(sources.constant(frame.f_builtins), "lookup", first)
            if purity.is_plain_builtin(first, source.value):
                self.guards.pin(source, "is")
                return None
        while rest and isinstance(source.value, types.ModuleType):
            self.guards.pin(source, "is")
            namespace = sources.constant(vars(source.value))
            source = sources.child(namespace, "lookup", rest.pop(0))
            if source.value is MISSING:
                sources.reach(namespace, "lookup", "__getattr__")
        sources.pending.append(source)
        return None if rest else source.value
