"""Models of the builtins that read or write attributes, variables, modules and context variables."""

from __future__ import annotations

import builtins
import contextvars
import importlib.util
import inspect
import sys
import types
import weakref
from functools import partial
from typing import Any

from fuselet.capture.python import hooks
from fuselet.capture.python.models import attributes, containers
from fuselet.capture.python.models.registry import by_item_method, models
from fuselet.capture.python.recorder import Opaque, Recorder, type_of
from fuselet.capture.symbolic import concrete
from fuselet.runtime.instructions import MISSING

_function: Any


@models(getattr)
def _getattr(r: Recorder, owner: Any, name: str, *default: Any) -> Any:
    if not issubclass(type(name), str):
        raise TypeError(f"attribute name must be string, not {type_of(name).__name__!r}")
    try:
        return attributes.get(r, owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


models(hasattr)(lambda r, owner, name: _getattr(r, owner, name, MISSING) is not MISSING)
models(setattr)(partial(by_item_method, setattr, "__setattr__"))
models(delattr)(partial(by_item_method, delattr, "__delattr__"))
models(callable)(lambda r, value: r.guards.member(type_of(value), "__call__") is not MISSING)
models(hooks.special_method)(attributes.special)


@models(vars)
def _vars(r: Recorder, owner: Any) -> Any:
    found = _getattr(r, owner, "__dict__", MISSING)
    return vars(concrete(owner)) if found is MISSING else found


@models(hooks.variable)
def _variable(r: Recorder, namespace: dict[str, Any], name: str) -> Any:
    if type(namespace) is not dict:
        raise Opaque("reads globals that are not a plain dict")
    return r.guards.load(r.guards.fixed(namespace), "lookup", name)


@models(hooks.assign)
def _assign(r: Recorder, namespace: dict[str, Any], name: str, value: Any) -> None:
    r.guards.fixed(namespace)
    containers.store(r, namespace, name, value, partial(hooks.assign, namespace))


@models(builtins.__import__)
def _import(r: Recorder, name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
    """An import happens once, so it is no side effect. What it gives is guarded through `sys.modules`."""
    full = importlib.util.resolve_name("." * level + name, scope.get("__package__")) if level else name
    try:
        with r.suspended():
            module = __import__(name, scope, None, names, level)
    finally:
        for each in {full, full.partition(".")[0]}:
            _variable(r, sys.modules, each)
    return r.guards.fixed(module).loaded


@models(contextvars.ContextVar.get)
def _context_value(r: Recorder, variable: Any, *default: Any) -> Any:
    source = r.guards.fixed(variable)
    if (value := r.guards.result(contextvars.ContextVar.get, source, MISSING)) is not MISSING:
        return value
    return default[0] if default else r.guards.fixed(variable.get()).loaded


def _sets_context(method: Any, r: Recorder, variable: Any, value: Any) -> Any:
    key = r.guards.fixed(variable), MISSING
    r.guards.is_stored(r.guards.fixed(contextvars.ContextVar.get), "call", key, object())
    if method is contextvars.ContextVar.reset and r.guards.source_of(value):
        raise Opaque("uses up a token")
    return method(variable, r.published(value))


for _function in (contextvars.ContextVar.set, contextvars.ContextVar.reset):
    models(_function)(partial(_sets_context, _function))


@models(weakref.ref.__call__)
def _referent(r: Recorder, reference: Any) -> Any:
    source = r.guards.source_of(reference)
    return r.guards.result(weakref.ref.__call__, source) if source else weakref.ref.__call__(reference)


@models(inspect.signature)
def _signature(r: Recorder, function: Any, **options: Any) -> Any:
    plain = function.__func__ if type(function) is types.MethodType else function
    while plain is not MISSING:
        if type(plain) is not types.FunctionType or options:
            raise Opaque(f"reads a {type(plain).__name__}")
        for name in ("__code__", "__defaults__", "__kwdefaults__", "__annotations__", "__signature__"):
            concrete(containers.spread(r, _getattr(r, plain, name, None)))
        plain = _getattr(r, plain, "__wrapped__", MISSING)
    return inspect.signature(function)
