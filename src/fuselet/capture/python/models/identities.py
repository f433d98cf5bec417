"""Models of the builtins that ask for an object's type, identity or hash."""

from __future__ import annotations

import abc
import types
import typing
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fuselet.capture.python import objects, purity
from fuselet.capture.python.models import arguments, attributes, containers, operators
from fuselet.capture.python.models.registry import models
from fuselet.capture.python.recorder import Opaque, Recorder, type_of
from fuselet.capture.symbolic import Symbolic, concrete
from fuselet.runtime.instructions import MISSING


@models(type)
def _type(r: Recorder, *args: Any, **kwargs: Any) -> type:
    if len(args) != 1 or kwargs:
        raise Opaque("makes a class")
    return type_of(*args)


def _test(name: str, r: Recorder, subject: Any, kinds: Any) -> bool:
    if issubclass(type(kinds), tuple | types.UnionType):
        members = kinds.__args__ if type(kinds) is types.UnionType else containers.iterate(r, kinds)
        return any(_test(name, r, subject, kind) for kind in members)
    if name == "__instancecheck__" and type_of(subject) is kinds:
        return True
    if (method := r.guards.member(type_of(kinds), name)) is MISSING:
        return (isinstance if name == "__instancecheck__" else issubclass)(subject, kinds)
    return operators.truth(r, attributes.invoke(r, method, kinds, subject))


models(isinstance)(partial(_test, "__instancecheck__"))
models(issubclass)(partial(_test, "__subclasscheck__"))
models(torch.is_tensor)(lambda r, value: _test("__instancecheck__", r, value, torch.Tensor))


def _claimed_types(r: Recorder, value: Any) -> Iterator[Any]:
    yield (kind := type_of(value))
    if not issubclass(type(value), Symbolic) and r.guards.member(kind, "__class__") is not _CLASS:
        yield r.call(getattr, value, "__class__", kind)


_CLASS = vars(object)["__class__"]


@models(type.__instancecheck__)
def _is_instance(r: Recorder, kind: type, value: Any) -> bool:
    return any(_is_subclass(r, kind, each) for each in _claimed_types(r, value))


@models(type.__subclasscheck__)
def _is_subclass(r: Recorder, kind: type, other: Any) -> bool:
    if issubclass(type(other), type):
        attributes.bases(r, other)
    return type.__subclasscheck__(kind, other)


@models(abc.ABCMeta.__instancecheck__)
def _is_abstract_instance(r: Recorder, kind: type, value: Any) -> bool:
    return any(_test("__subclasscheck__", r, each, kind) for each in _claimed_types(r, value))


@models(abc.ABCMeta.__subclasscheck__)
def _is_abstract_subclass(r: Recorder, kind: type, other: Any) -> bool:
    """`register` can make a no a yes, but nothing makes a yes a no."""
    check = abc.ABCMeta.__subclasscheck__
    return bool(check(kind, other) or r.guards.result(check, kind, other))  # type: ignore[arg-type]


@models(type(typing.Protocol).__instancecheck__)
def _follows_protocol(r: Recorder, kind: type, value: Any) -> bool:
    if (template := r.guards.template(concrete(value))) is not MISSING:
        return bool(r.guards.result(isinstance, template, kind))
    if objects.is_changeable_class(type_of(value)):
        raise Opaque(f"reads a {type_of(value).__name__}")
    return isinstance(value, kind)


@models(id)
def _identity(r: Recorder, value: Any, function: Callable[[Any], int] = id) -> Any:
    """An ordinary tensor is another object on each call."""
    if (source := r.guards.source_of(value)) and type(value) is not torch.Tensor:
        r.guards.identify(value)
        found = r.guards.result(function, source)
        return found if function is id else concrete(found)
    r.guards.refuse(f"it takes the id of a {type_of(value).__name__}, which a later call would not have")
    return function(value)


models(object.__hash__)(partial(_identity, function=object.__hash__))


@models(hash)
def _hash(r: Recorder, value: Any) -> Any:
    method = r.guards.member(type_of(value), "__hash__")
    if issubclass(type(value), torch.Tensor) or method is object.__hash__:
        return _identity(r, value, hash)
    if purity.runs_python(method):
        return hash(attributes.invoke(r, method, value))
    if not objects.is_key(value := arguments.values(r, value, arguments.HASH)):
        raise Opaque("takes the id of an object")
    return hash(value)
