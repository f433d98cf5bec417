"""Decides how each call of the running code is made: followed, modelled, left to torch, or foreign."""

from __future__ import annotations

import contextvars
import itertools
import operator
import sys
import types
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuselet.capture.python import hooks, objects, purity
from fuselet.capture.python.hooks import Thunk
from fuselet.capture.python.instrument import instrumented
from fuselet.capture.python.models import (  # noqa: F401 (they register models)
    arguments,
    attributes,
    containers,
    identities,
    iteration,
    methods,
    namespaces,
    numbers,
    text,
)
from fuselet.capture.python.models.operators import ARITHMETIC, COMPARISONS
from fuselet.capture.python.models.registry import MODELS, USAGES
from fuselet.capture.python.purity import Purity
from fuselet.capture.python.recorder import MOST_FRAMES, Opaque, Recorder, type_of
from fuselet.capture.python.sources import Source, is_of_ops
from fuselet.capture.symbolic import concrete
from fuselet.runtime.instructions import MISSING
from fuselet.runtime.launcher import NativeCallable
from fuselet.runtime.private import custom_functions

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

SCRIPT = "it is TorchScript"

# These look at the frame that calls them.
_READ_THE_FRAME = tuple(map(id, (locals, vars, dir, globals, eval, exec, sys._getframe, warnings.warn)))
_MADE_BY_NEW = (tuple, frozenset, torch.Size, str, bytes, int, float, complex)
_GENERATOR_METHODS = ("__next__", "send", "throw", "close")
_OF_NUMBERS = frozenset(f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r"))
_PROTOCOLS = {
    **dict.fromkeys(COMPARISONS, arguments.ORDER),
    **dict.fromkeys(("__repr__", "__str__", "__format__", "__mod__", "dumps", "ascii"), arguments.TEXT),
}


def resolve(r: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Thunk:
    kind = type(function)
    if id(function) in _READ_THE_FRAME and not (args and (function is vars or function is dir)):
        return _in_frame(r, function, args, kwargs)
    if model := MODELS.get(id(function)):
        return partial(_or_foreign, r, function, args, kwargs, partial(model, r, *args, **kwargs))
    if function is super:
        return partial(super, *args)
    if kind is types.FunctionType:
        return _python(r, function, args, kwargs)
    if custom_functions.is_apply(function):
        return partial(_whole, r, function, f"{function.__self__.__name__}.apply", args, kwargs)
    if kind is types.MethodType:
        return resolve(r, function.__func__, (function.__self__, *args), kwargs)
    if issubclass(kind, NativeCallable):
        return partial(function, *args, **kwargs)
    method = r.guards.member(kind, "__call__")
    if type(method) not in objects.C_METHODS and kind not in custom_functions.SCRIPTS:
        return resolve(r, attributes.bind(r, method, function, kind), args, kwargs)
    return partial(_or_foreign, r, function, args, kwargs, partial(_in_c, r, function, args, kwargs))


def _or_foreign(r: Recorder, function: Any, args: Args, kwargs: Kwargs, follow: Thunk) -> Any:
    """`Opaque` comes before anything has been done, so the call can still be made as it stands."""
    try:
        return follow()
    except Opaque as error:
        reason = f"{_name_of(function)} {error}, which the trace cannot follow"
    return r.foreign(reason, function, args, kwargs)


def _name_of(function: Any) -> str:
    return str(
        getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__)
    )


def _in_frame(r: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Thunk:
    frame = sys._getframe()
    while frame.f_back and id(frame.f_code) not in r.originals:
        frame = frame.f_back
    if function is globals:
        r.guards.fixed(frame.f_globals)
    elif function is eval or function is exec:
        r.observer.give_up(f"it calls {function.__name__}, which the trace cannot follow")
    elif function not in (locals, vars, dir) or set(frame.f_code.co_freevars) - {"__class__"}:
        r.foreign(_why_foreign(function), int, (), {})
    return partial(function, *r.plain(args), **r.plain(kwargs))


def _why_foreign(function: Any) -> str:
    return f"it calls {_name_of(function)}, which may have an effect or give another value each time"


# Functions in Python


def _python(r: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Thunk:
    code, verdict, source = function.__code__, purity.of_python(function), r.guards.source_of(function)
    defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
    if source and verdict is not Purity.OWN and not is_of_ops(function.__globals__):
        r.guards.load(source, "own_attribute", "__code__")
        if len(args) < code.co_argcount:
            defaults = containers.spread(r, r.guards.load(source, "own_attribute", "__defaults__"))
        if code.co_kwonlyargcount:
            keyword_defaults = containers.spread(r, r.guards.load(source, "own_attribute", "__kwdefaults__"))
    if verdict is not Purity.FOLLOWED:
        concrete((defaults, keyword_defaults))
        return partial(
            _or_foreign, r, function, args, kwargs, partial(_by_purity, r, verdict, function, args, kwargs)
        )
    if r.is_too_deep():
        r.observer.give_up(f"its calls nest more than {MOST_FRAMES} frames deep")
        return r.prepare(function, args, kwargs)
    if (followed := instrumented(code)) is None:
        return partial(r.foreign, f"the trace cannot follow {function.__qualname__}", function, args, kwargs)
    if source:
        _register_scope(r, source)
    r.originals[id(followed)] = followed, code
    copy = types.FunctionType(
        followed, function.__globals__, function.__name__, defaults, function.__closure__
    )
    copy.__kwdefaults__, copy.__qualname__ = keyword_defaults, function.__qualname__
    return partial(copy, *args, **kwargs)


def _register_scope(r: Recorder, function: Source) -> None:
    """Its globals and cells become outside objects. What they hold is guarded when it is loaded."""
    guards = r.guards
    guards.check("is", guards.child(function, "own_attribute", "__globals__"), function.value.__globals__)
    for index, name in enumerate(function.value.__code__.co_freevars):
        cell = guards.child(guards.child(function, "own_attribute", "__closure__"), "item", index)
        cell.name = name
        guards.register(cell)


def _by_purity(r: Recorder, verdict: Purity, function: Any, args: Args, kwargs: Kwargs) -> Any:
    match verdict:
        case Purity.TENSOR_OP:
            return function(*containers.loaded(r, args), **containers.loaded(r, kwargs))
        case Purity.PURE:
            protocol = _PROTOCOLS.get(function.__name__, arguments.VALUE)
            args, kwargs = arguments.values(r, (args, kwargs), protocol)
            return function(*args, **kwargs)
        case Purity.SETTING if not kwargs and all(map(objects.is_key, args := concrete(args))):
            return r.guards.result(function, *args)
        case Purity.MODE:
            _guard_manager(r, *args[:1])
            return function(*r.plain(args), **r.plain(kwargs))
        case Purity.BOOKKEEPING:
            return function(*args, **kwargs)
        case Purity.OWN:
            # `foreach` takes its lists apart, and hands each item back to the trace.
            named = {name: _listed(r, value) for name, value in kwargs.items()}
            return function(*[_listed(r, value) for value in args], **named)
        case Purity.UNSEEN:
            r.observer.give_up(f"it calls torch's {function.__name__}, which the trace cannot see into")
            return function(*r.plain(args), **r.plain(kwargs))
    return r.foreign(_why_foreign(function), function, args, kwargs)


def _listed(r: Recorder, value: Any) -> Any:
    return containers.spread(r, value) if type(value) in (list, tuple) else value


def _guard_manager(r: Recorder, manager: Any) -> None:
    if issubclass(type(manager), torch.autocast):
        for device in ("cpu", "cuda"):  # The launcher checks these only where autocast is on.
            r.guards.result(torch.get_autocast_dtype, device)
    if r.guards.source_of(manager):
        for name in [name for name in vars(manager) if not name.startswith(("prev", "record", "_inf"))]:
            attributes.get(r, manager, name)


def _whole(r: Recorder, function: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    containers.loaded(r, (args, kwargs))
    why = SCRIPT if type(function) in custom_functions.SCRIPTS else "it has a gradient of its own"
    return r.observer.call_whole(function, name, why, args, kwargs)


# Callables in C


def _in_c(r: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Any:
    kind = type(function)
    if kind in objects.C_METHODS:
        is_its_own = bool(args) and issubclass(type_of(args[0]), function.__objclass__)
        return _method(r, function, args[0], args[1:], kwargs) if is_its_own else function(*args, **kwargs)
    if kind in objects.BOUND_C_METHODS:
        return _builtin(r, function, args, kwargs)
    if issubclass(kind, type):
        return _construct(r, function, args, kwargs)
    if issubclass(kind, partial):
        inner, first, named = (attributes.get(r, function, name) for name in ("func", "args", "keywords"))
        return r.call(inner, *containers.spread(r, first), *args, **containers.spread(r, named) | kwargs)
    if kind is staticmethod:
        return r.call(attributes.get(r, function, "__func__"), *args, **kwargs)
    if kind in objects.GETTERS:
        return _getter(r, function, *args, **kwargs)
    if kind is objects.Cached:
        return _cached(r, function, args, kwargs)
    if kind in custom_functions.SCRIPTS:
        return _whole(r, function, function.name, args, kwargs)
    if objects.is_numpy_function(kind):
        return _by_purity(
            r, Purity.FOREIGN if "out" in kwargs else purity.of_c(function, None), function, args, kwargs
        )
    if type(method := r.guards.member(kind, "__call__")) in objects.C_METHODS and id(method) in MODELS:
        return r.call(method, function, *args, **kwargs)
    is_torchs = str(kind.__module__).startswith("torch") or kind.__name__ == "instancemethod"
    return _by_purity(
        r,
        Purity.UNSEEN if is_torchs and hasattr(function, "__name__") else Purity.FOREIGN,
        function,
        args,
        kwargs,
    )


def _builtin(r: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name, receiver, owner = function.__name__, function.__self__, None
    if (
        not (receiver is None and type(function) is types.BuiltinFunctionType)
        and type(receiver) is not types.ModuleType
    ):
        for base in type(receiver).__mro__:
            method: Any = vars(base).get(name)
            if type(method) in objects.C_METHODS and (
                receiver is None or method.__get__(receiver) == function
            ):
                return r.call(method, receiver, *args, **kwargs)
    if issubclass(type(receiver), type) and not function.__qualname__.startswith("_VariableFunctions"):
        owner = next(base for base in receiver.__mro__ if not objects.is_python_class(base))
        if name == "__new__":
            return _new(r, function, owner, args, kwargs)
        if owner is itertools.chain:
            return function(map(hooks.iterable, arguments.iterable(r, *args)))
        if name in ("__class_getitem__", "fromkeys") and receiver is owner:
            return _prepared(r, function, "Hk" if name == "fromkeys" else "k", args, kwargs)
    if owner is None and (usage := USAGES.get(function)):
        return _prepared(r, function, usage, args, kwargs)
    return _watched(r, purity.of_c(function, owner), function, args, kwargs)


def _prepared(r: Recorder, function: Callable[..., Any], usage: str, args: Args, kwargs: Kwargs) -> Any:
    operands, kwargs = arguments.prepare(r, usage, args, kwargs)
    return function(*operands, **kwargs)


def _watched(r: Recorder, verdict: Purity, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Some of torch's functions never ask the function mode."""
    calls = r.observer.mode_calls
    result = _by_purity(r, verdict, function, args, kwargs)
    if verdict is Purity.TENSOR_OP and calls == r.observer.mode_calls and result is not NotImplemented:
        r.observer.give_up(f"it calls torch's {function.__name__}, which the trace cannot see into")
    return result


def _method(r: Recorder, method: Any, receiver: Any, args: Args, kwargs: Kwargs) -> Any:
    name, owner, everything = method.__name__, method.__objclass__, (receiver, *args)
    is_own = r.guards.source_of(receiver) is None
    if name == "__getattribute__":
        return attributes.get_in_c(r, method, receiver, *args)
    if name in ("__setattr__", "__delattr__"):
        return attributes.put_in_c(r, method, receiver, *args)
    if name == "__get__":
        instance, kind = (*args, type_of(args[0]))[:2]
        return attributes.bind_in_c(r, method, receiver, MISSING if instance is None else instance, kind)
    if name == "__call__":
        return (
            _construct(r, receiver, args, kwargs)
            if owner is type
            else _in_c_or_python(r, receiver, args, kwargs)
        )
    if owner is not object and containers.base_of(owner):
        return methods.call(r, method, receiver, args, kwargs)
    if usage := USAGES.get(method):
        return _prepared(r, method, usage, everything, kwargs)
    if owner in (int, float, complex, str, bytes) and (
        (name in _OF_NUMBERS and owner not in (str, bytes)) or name in COMPARISONS
    ):
        return method(*r.plain(everything))  # It declines any operand that is not of its kind.
    if name == "__init__" and is_own and (usage := _usage_of(owner)):
        return _prepared(r, partial(method, receiver), usage, args, kwargs)
    if name == "__iter__" and hasattr(owner, "__next__"):
        return receiver
    if name in _GENERATOR_METHODS and hasattr(owner, "__next__") and arguments.is_own_iterator(r, receiver):
        return method(*everything, **kwargs)
    if issubclass(owner, BaseException | contextvars.Token) and is_own and name not in _PROTOCOLS:
        return method(*r.plain(everything), **kwargs)
    return _watched(r, purity.of_c(method, owner), method, everything, kwargs)


def _in_c_or_python(r: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """For `function.__call__`, where that is written in C."""
    if type(function) in (types.FunctionType, types.MethodType) or id(function) in MODELS:
        return r.call(function, *args, **kwargs)
    return (
        r.call(function, *args, **kwargs)
        if issubclass(type(function), NativeCallable)
        else _in_c(r, function, args, kwargs)
    )


def _usage_of(base: type) -> str | None:
    return "k=" if issubclass(base, BaseException) else USAGES.get(base)


def _construct(r: Recorder, kind: Any, args: Args, kwargs: Kwargs) -> Any:
    if not objects.is_python_class(kind):
        if issubclass(kind, BaseException):
            return kind(*r.plain(args), **r.plain(kwargs))
        if usage := USAGES.get(kind):
            return _prepared(r, kind, usage, args, kwargs)
        return _by_purity(r, purity.of_c(kind, kind), kind, args, kwargs)
    if r.guards.member(kind, "__del__") is not MISSING or issubclass(kind, torch.Tensor):
        raise Opaque(
            "makes an object that acts when it dies" if hasattr(kind, "__del__") else "makes a tensor"
        )
    instance = r.call(attributes.get(r, kind, "__new__"), kind, *args, **kwargs)
    if issubclass(type(instance), kind):
        initialize = r.guards.member(type(instance), "__init__")
        if initialize is not object.__init__:
            attributes.invoke(r, initialize, instance, *args, **kwargs)
    return instance


def _new(r: Recorder, function: Any, base: type, args: Args, kwargs: Kwargs) -> Any:
    """`base.__new__`. Most mutable classes leave their arguments to `__init__`."""
    if base in _MADE_BY_NEW and base not in USAGES:
        return function(args[0], r.call(base, *args[1:], **kwargs))
    if base is object or base in methods.CONSTRUCTORS or issubclass(base, BaseException):
        return function(*r.plain(args) if issubclass(base, BaseException) else args, **kwargs)
    if (usage := USAGES.get(base)) is None:
        raise Opaque(f"makes a {base.__name__}")
    return _prepared(r, partial(function, args[0]), usage, args[1:], kwargs)


def _getter(r: Recorder, getter: Any, subject: Any) -> Any:
    make, parts = getter.__reduce__()
    if make is not type(getter):
        raise Opaque("passes keywords")
    parts = [r.guards.fixed(part).loaded for part in parts] if r.guards.source_of(getter) else parts
    if make is operator.methodcaller:
        return r.call(attributes.get(r, subject, parts[0]), *parts[1:])
    found = []
    for part in parts:
        value = subject
        for step in part.split(".") if make is operator.attrgetter else [part]:
            value = r.call(getattr if make is operator.attrgetter else operator.getitem, value, step)
        found.append(value)
    return found[0] if len(found) == 1 else tuple(found)


def _cached(r: Recorder, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A replay asks the cache again, as eager's call would, and guards the result."""
    given = concrete((args, tuple(kwargs.items())))
    template, source = r.guards.template(given), r.guards.source_of(function)
    has_tensor = any(issubclass(type(x), torch.Tensor) for x in (*args, *kwargs.values()))
    if template is MISSING or source is None or has_tensor or function.cache_info().maxsize == 0:
        raise Opaque("is cached by a value that a later call would not have")
    r.observer.materialize(())
    with r.suspended():
        function(*given[0], **dict(given[1]))  # Any error is raised here, where the function may catch it.
        return r.guards.result(_ask_cache, source, *template)


def _ask_cache(function: Any, args: Args, named: tuple[tuple[str, Any], ...]) -> Any:
    try:
        return function(*args, **dict(named))
    except Exception:
        return MISSING
