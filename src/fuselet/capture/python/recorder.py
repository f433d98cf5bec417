"""The state that is shared while a trace follows a function's Python, and what it does where it cannot."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType
from typing import Any, Protocol

import torch

from fuselet.capture import trees
from fuselet.capture.python import concretize, hooks, objects
from fuselet.capture.python.guards import Guards
from fuselet.capture.python.hooks import Thunk
from fuselet.capture.symbolic import Numbers, Symbolic
from fuselet.capture.values.proxy import Proxy

MOST_FRAMES = 400


class Observer(Protocol):
    """The part of a trace that follows tensors."""

    fallback: str | None
    mode_calls: int
    """How many calls the function mode has been given."""

    def give_up(self, reason: str) -> None: ...

    def materialize(self, tensors: Sequence[torch.Tensor]) -> None: ...

    def on_foreign_call(self) -> None: ...

    def on_array(self) -> None: ...

    def call_whole(self, function: Any, name: str, why: str, args: Any, kwargs: Any) -> Any: ...


class Opaque(Exception):
    """C code is about to read something that cannot be guarded. The message says what."""


Resolver = Callable[["Recorder", Any, tuple[Any, ...], dict[str, Any]], Thunk]


class Recorder:
    """`resolve` decides how each call is followed."""

    def __init__(self, guards: Guards, numbers: Numbers, observer: Observer, resolve: Resolver) -> None:
        self.guards, self.numbers, self.observer, self._resolve = guards, numbers, observer, resolve
        self.managers: list[object] = []
        self.originals: dict[int, tuple[CodeType, CodeType]] = {}
        """Each instrumented code object that has run and its original, by the `id` of the first."""
        self.is_suspended = False
        self.has_leaked = False
        """Whether other code may have come to hold one of the call's own containers."""
        self.has_met_array = False
        self.redirect: Callable[[Any], Any] | None = None
        """Gives what to call in place of each callable."""
        self._deepest = sum(1 for _ in traceback.walk_stack(None)) + MOST_FRAMES

    @property
    def is_active(self) -> bool:
        return not self.is_suspended and self.observer.fallback is None

    def is_too_deep(self) -> bool:
        """A followed call takes more of Python's stack than a plain one, and some of C's."""
        try:
            return bool(sys._getframe(self._deepest))
        except ValueError:
            return False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        outer, hooks.current.follower = hooks.current.follower, self
        try:
            yield
        finally:
            hooks.current.follower = outer

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Python and torch both run as they would with no trace."""
        was_suspended, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = was_suspended

    def prepare(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Thunk:
        if self.is_suspended or self.observer.fallback:
            return partial(function, *self.plain(args), **self.plain(kwargs))
        return self._resolve(self, self.redirect(function) if self.redirect else function, args, kwargs)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.prepare(function, args, kwargs)()

    def plain(self, value: Any) -> Any:
        """`value` for code that must not meet a symbolic number."""
        if not self.numbers.were_issued:
            return value
        return concretize.replace(value, Symbolic.pin, self.guards.objects, concretize.NEARBY)

    def kept(self, value: Any) -> Any:
        """`value` for one of the call's own objects to hold."""
        return self.plain(value) if self.has_leaked else value

    def published(self, value: Any) -> Any:
        """`value` for an outside object to hold, where other threads can see it."""
        is_own = not objects.is_key(value) and self.guards.source_of(value) is None
        self.has_leaked |= is_own and not issubclass(type(value), torch.Tensor | Symbolic)
        self.observer.materialize([x for x in trees.reachable(value) if type(x) is Proxy])
        return self.plain(value)

    def foreign(self, reason: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Makes a call that can be neither followed nor guarded, after which there is no replay."""
        self.guards.refuse(reason)
        self.has_leaked = True
        args, kwargs = self.plain((tuple(args), kwargs))
        owners = (
            (getattr(function, "__self__", None), *args)
            if type(function) in objects.BOUND_C_METHODS
            else args
        )
        if any(objects.is_array(type(x)) for x in trees.reachable(owners)):
            self.has_met_array = True
            self.observer.on_array()
        self.observer.on_foreign_call()
        with self.suspended():
            return function(*args, **kwargs)


def type_of(value: object) -> type:
    """The type that `value` would have with no trace."""
    kind = type(value)
    if kind is Proxy:
        return torch.Tensor
    return value.__class__ if issubclass(kind, Symbolic) else kind
