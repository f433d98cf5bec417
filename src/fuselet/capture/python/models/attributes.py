"""Python's attribute lookup, step by step, so that each class and dict on the way gets its guard."""

from __future__ import annotations

import ctypes
import functools
import gc
import threading
import types
from typing import Any

import torch

from fuselet.capture.python import objects, purity
from fuselet.capture.python.models import containers
from fuselet.capture.python.recorder import Opaque, Recorder, type_of
from fuselet.capture.symbolic import Symbolic
from fuselet.runtime.instructions import MISSING

# What these hold leads to variables that have no source.
_RUNNING = (types.FrameType, types.TracebackType, types.GeneratorType, types.CoroutineType)
_FILLED_ON_DEMAND = ("torch", "torch.ops", "fuselet")

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
_GETATTRO, _SETATTRO = 58, 69


@functools.cache
def _is_generic(kind: type, slot: int) -> bool:
    """Whether a class written in C finds or stores attributes as `object` does."""
    return bool(_get_slot(kind, slot) == _get_slot(object, slot))


def get(r: Recorder, owner: Any, name: str) -> Any:
    kind = type_of(owner)
    if issubclass(type(owner), Symbolic):
        return kind if name == "__class__" else getattr(owner.pin(), name)
    if kind is super:
        return _from_super(r, owner, name)
    if kind.__module__ == "torch._ops" or (kind is types.ModuleType and owner.__name__ in _FILLED_ON_DEMAND):
        with r.suspended():
            getattr(owner, name, None)  # Its first use stores it, which would fail the guard once.
    try:
        return invoke(r, r.guards.member(kind, "__getattribute__"), owner, name)
    except AttributeError:
        if (fallback := r.guards.member(kind, "__getattr__")) is MISSING:
            raise
    return invoke(r, fallback, owner, name)


def special(r: Recorder, owner: Any, name: str) -> Any:
    """The bound method that Python's syntax would call, or MISSING."""
    kind = type_of(owner)
    return bind(r, r.guards.member(kind, name), owner, kind)


def invoke(r: Recorder, method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a member of `owner`'s class as a method."""
    if type(method) is types.FunctionType or type(method) in objects.C_METHODS:
        return r.call(method, owner, *args, **kwargs)
    return r.call(bind(r, method, owner, type_of(owner)), *args, **kwargs)


def get_in_c(r: Recorder, method: Any, owner: Any, name: str) -> Any:
    """`method` is the `__getattribute__` of a class written in C."""
    base = method.__objclass__
    if issubclass(base, type):
        return _of_class(r, owner, name)
    if base is types.MethodType and r.guards.member(base, name) is MISSING:
        return get(r, owner.__func__, name)
    if base in (types.ModuleType, types.MethodType) or _is_generic(base, _GETATTRO):
        if (value := _of_instance(r, owner, name)) is not MISSING:
            return value
        if base is types.ModuleType and (lazy := _own(r, owner, "__getattr__")) is not MISSING:
            return r.call(lazy, name)
        subject = (
            f"module {owner.__name__!r}"
            if base is types.ModuleType
            else f"{type_of(owner).__name__!r} object"
        )
        raise AttributeError(f"{subject} has no attribute {name!r}", name=name, obj=owner)
    if base is threading.local and (source := r.guards.source_of(owner)):
        if _is_data(r, member := r.guards.member(type(owner), name)) or callable(member):
            return bind(r, member, owner, type(owner))
        if (value := r.guards.load(source, "attribute", name)) is not MISSING:
            return value
    elif not objects.is_stateless(base):
        raise Opaque(f"reads an attribute of a {base.__name__}")
    return method(owner, name)


def _of_instance(r: Recorder, owner: Any, name: str) -> Any:
    kind = type_of(owner)
    member = r.guards.member(kind, name)
    if kind.__dictoffset__ and not _is_data(r, member):
        # A guard on a tensor's `__dict__` would give every argument one.
        is_method = member is not MISSING and issubclass(kind, torch.Tensor) and name not in vars(owner)
        if not is_method and (value := _own(r, owner, name)) is not MISSING:
            return value
    return bind(r, member, owner, kind)


def _own(r: Recorder, owner: Any, name: str) -> Any:
    return containers.lookup(r, instance_dict(r, owner), name)


def instance_dict(r: Recorder, owner: Any) -> Any:
    source = r.guards.source_of(owner)
    found = r.guards.load(source, "own_attribute", "__dict__") if source else MISSING
    try:
        return object.__getattribute__(owner, "__dict__") if found is MISSING else found
    except AttributeError:
        raise Opaque(f"reads an attribute of a {type(owner).__name__}") from None


def _of_class(r: Recorder, kind: type, name: str) -> Any:
    of_metaclass = r.guards.member(type(kind), name)
    if not _is_data(r, of_metaclass) and (member := r.guards.member(kind, name)) is not MISSING:
        return bind(r, member, MISSING, kind)
    if of_metaclass is MISSING:
        raise AttributeError(f"type object {kind.__name__!r} has no attribute {name!r}", name=name, obj=kind)
    return bind(r, of_metaclass, kind, type(kind))


def bases(r: Recorder, kind: type) -> tuple[type, ...]:
    """Its method resolution order, which an assignment to `__bases__` changes."""
    if objects.is_changeable_class(kind) and not str(kind.__module__).startswith("torch"):
        r.guards.check("is", r.guards.child(r.guards.fixed(kind), "own_attribute", "__mro__"), kind.__mro__)
    return kind.__mro__


def _from_super(r: Recorder, proxy: Any, name: str) -> Any:
    owner, kind = proxy.__self__, proxy.__self_class__
    if name != "__class__" and kind is not None:
        order = bases(r, kind)
        for base in order[order.index(proxy.__thisclass__) + 1 :]:
            member = r.guards.member(base, name)
            if name in vars(base):
                return bind(r, member, MISSING if owner is kind else owner, kind)
    return getattr(proxy, name)


def _is_data(r: Recorder, member: Any) -> bool:
    """Whether it is a descriptor that takes precedence over an instance's `__dict__`."""
    kind = type_of(member)
    if member is MISSING or kind is types.FunctionType or r.guards.member(kind, "__get__") is MISSING:
        return False
    return any(r.guards.member(kind, name) is not MISSING for name in ("__set__", "__delete__"))


def bind(r: Recorder, member: Any, owner: Any, kind: type) -> Any:
    """The descriptor protocol. `owner` is MISSING where the attribute is read from the class `kind`."""
    if type(member) is types.FunctionType:
        return member if owner is MISSING else types.MethodType(member, owner)
    if member is MISSING or (getter := r.guards.member(type_of(member), "__get__")) is MISSING:
        return member
    if purity.runs_python(getter):
        return invoke(r, getter, member, None if owner is MISSING else owner, kind)
    return bind_in_c(r, getter, member, owner, kind)


def bind_in_c(r: Recorder, getter: Any, member: Any, owner: Any, kind: type) -> Any:
    base = getter.__objclass__
    if base in (staticmethod, classmethod):
        function = _part(r, member, "__func__")
        return function if base is staticmethod else types.MethodType(function, kind)
    if owner is MISSING:
        return getter(member, None, kind)
    if issubclass(base, property) and member.fget is not None:
        return r.call(_part(r, member, "fget"), owner)
    if base in objects.C_FIELDS:
        return _field(r, member, owner)
    # What is left only binds a method. `getter` would take None for no instance.
    return getattr(None, member.__name__) if owner is None else getter(member, owner, kind)


def _part(r: Recorder, holder: Any, name: str) -> Any:
    source = r.guards.source_of(holder)
    return r.guards.load(source, "own_attribute", name) if source else getattr(holder, name)


def _field(r: Recorder, field: Any, owner: Any) -> Any:
    """An attribute that C code keeps: a slot, a function's name, a deque's limit."""
    name, kind = getattr(field, "__name__", None), type_of(owner)
    if name == "__class__":
        return kind
    if name == "__dict__" and issubclass(kind, type):
        r.guards.fixed(gc.get_referents(vars(owner))[0]).name = f"the class {owner.__name__}"
        return vars(owner)
    if name == "__dict__" and not issubclass(kind, threading.local):
        return instance_dict(r, owner)
    if issubclass(kind, _RUNNING):
        raise Opaque(f"reads a {kind.__name__}")
    is_traced = issubclass(kind, torch.Tensor) and type(field) is types.GetSetDescriptorType
    if is_traced or (source := r.guards.source_of(owner)) is None:
        value = field.__get__(owner)
        return r.guards.fixed(value).loaded if name in ("__globals__", "__builtins__") else value
    if name is None or r.guards.member(kind, name) is not field:
        return r.guards.result(field.__get__, source)
    value = r.guards.load(source, "own_attribute", name)
    return field.__get__(owner) if value is MISSING else value


def put_in_c(r: Recorder, method: Any, owner: Any, name: str, value: Any = MISSING) -> None:
    """`method` is the `__setattr__` of a class written in C; or with no `value`, its `__delattr__`."""

    def write(name: str, value: Any) -> None:
        method(owner, name) if value is MISSING else method(owner, name, value)

    kind, given = type_of(owner), [value] * (value is not MISSING)
    member, source = r.guards.member(kind, name), r.guards.source_of(owner)
    setter = r.guards.member(type_of(member), "__set__" if given else "__delete__")
    is_generic = _is_generic(method.__objclass__, _SETATTRO)
    if purity.runs_python(setter):
        invoke(r, setter, member, owner, *given)
    elif issubclass(type(member), property) and (function := _part(r, member, "fset" if given else "fdel")):
        r.call(function, owner, *given)
    elif issubclass(kind, torch.Tensor) and type(member) is types.GetSetDescriptorType and name[:2] != "__":
        write(name, value)
    elif name in ("__dict__", "__class__") or not (is_generic or issubclass(kind, type | threading.local)):
        raise Opaque(f"changes {name} of a {kind.__name__}")
    elif setter is MISSING and is_generic and kind.__dictoffset__:
        containers.store(r, instance_dict(r, owner), name, value, write)
    elif source is None:
        write(name, r.kept(value))
    elif issubclass(kind, type):
        if name not in vars(owner) or r.guards.member(owner, name) is not value:
            r.guards.refuse(f"it changes {owner.__name__}.{name}")
            write(name, r.published(value))
    elif (
        not r.guards.is_stored(source, "own_attribute" if is_generic else "attribute", name, value)
        or not given
    ):
        write(name, r.published(value))
