"""The table of models: functions that do what a builtin does, in steps that the trace can follow.

A model takes the recorder and then the builtin's own arguments.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuselet.capture.python import objects, purity
from fuselet.capture.python.models import arguments, attributes, methods, operators
from fuselet.capture.python.recorder import Recorder, type_of
from fuselet.capture.symbolic import Symbolic, recomputed
from fuselet.runtime.instructions import MISSING

Model = Callable[..., Any]

MODELS: dict[int, Model] = {}
"""By the `id` of the builtin."""

USAGES: dict[Any, str] = {
    **methods.CONSTRUCTORS,
    **{tuple: "l", torch.Size: "l", frozenset: "H", enumerate: "iv", zip: "i", map: "fi"},
    **dict.fromkeys((object, slice, super, types.MethodType, property, staticmethod, classmethod), "k="),
    **dict.fromkeys((partial, types.MappingProxyType, *objects.GETTERS), "k="),
    **dict.fromkeys((filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile), "pi"),
    **dict.fromkeys((itertools.chain, itertools.product, itertools.pairwise, itertools.cycle), "i"),
    **dict.fromkeys((itertools.islice, itertools.combinations, itertools.permutations), "iv"),
    **{itertools.zip_longest: "i=", itertools.repeat: "kv", itertools.count: "v", itertools.tee: "iv"},
    **{functools.reduce: "fik", str.join: "vl", bytes.join: "vl"},
}
"""The builtins that need no model, but only arguments prepared as `arguments.prepare` says."""


def models(*functions: Any) -> Callable[[Model], Model]:
    def register(model: Model) -> Model:
        MODELS.update(dict.fromkeys(map(id, functions), model))
        return model

    return register


def in_c(r: Recorder, function: Any, protocol: arguments.Protocol, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = arguments.values(r, (args, kwargs), protocol)
    return function(*args, **kwargs)


def by_method(
    function: Any, name: str, protocol: arguments.Protocol, r: Recorder, *args: Any, **kw: Any
) -> Any:
    """A builtin that calls one special method of its first argument."""
    if args and type(args[0]) in operators.NUMBERS and protocol is not arguments.TEXT:
        keeps_symbol = function is type_of(args[0]) and len(args) == 1 and not kw
        if isinstance(args[0], Symbolic) and args[0].is_narrow and len(args) == 1 and not kw:
            return recomputed(function, args[0])
        return args[0] if keeps_symbol else function(args[0], *arguments.values(r, args[1:]), **kw)
    method = r.guards.member(type_of(args[0]), name) if args else MISSING
    is_tensor_op = args and issubclass(type(args[0]), torch.Tensor) and not isinstance(function, type)
    if purity.runs_python(method) or (is_tensor_op and method is not MISSING and protocol is arguments.VALUE):
        return attributes.invoke(r, method, *args, **kw)
    return in_c(r, function, protocol, *args, **kw)


def by_item_method(function: Any, name: str, r: Recorder, holder: Any, *args: Any) -> Any:
    kind = type_of(holder)
    if (method := r.guards.member(kind, name)) not in (MISSING, None):
        return attributes.invoke(r, method, holder, *args)
    is_of_class = name == "__getitem__" and issubclass(kind, type)
    if is_of_class and (method := r.call(getattr, holder, "__class_getitem__", None)):
        return r.call(method, *args)
    return function(holder, *args)  # For Python's own error.
