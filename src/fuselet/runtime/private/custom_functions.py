"""Makes two kinds of call Python frames, in which a trace can see the arguments and the result.

Calls of TorchScript are C, and so is `autograd.Function.apply` after torch 2.13. Python stand-ins take their
places while any trace runs.
"""

from __future__ import annotations

import os
import threading
import types
from typing import Any

import torch
from torch.autograd import Function

_SCRIPTS = [getattr(torch._C, name, None) for name in ("ScriptFunction", "ScriptMethod")]
_OWN_CALLS = {kind: vars(kind)["__call__"] for kind in _SCRIPTS if kind}
_OWN_APPLY = vars(Function)["apply"]
_IS_C = isinstance(_OWN_APPLY, types.ClassMethodDescriptorType)


def _apply(cls: type, *args: Any, **kwargs: Any) -> Any:
    return _OWN_APPLY.__get__(None, cls)(*args, **kwargs)


def _call_script(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _OWN_CALLS[type(cls)](cls, *args, **kwargs)


_STAND_IN: Any = classmethod(_apply)
_SWAPS = [(kind, "__call__", own, _call_script) for kind, own in _OWN_CALLS.items()]
_SWAPS += [(Function, "apply", _OWN_APPLY, _STAND_IN)] * _IS_C
_watchers: set[int] = set()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

SHOWN_CODE = (_apply if _IS_C else _OWN_APPLY.__func__).__code__, _call_script.__code__
"""Each has the parameters `cls`, `args` and `kwargs`."""


def show_calls(watcher: object, wanted: bool) -> None:
    """The stand-ins stay for as long as any watcher wants them."""
    with _lock:
        (_watchers.add if wanted else _watchers.discard)(id(watcher))
        for owner, name, own, stand_in in _SWAPS:
            setattr(owner, name, stand_in if _watchers else own)


def is_script(value: object) -> bool:
    return type(value) in _OWN_CALLS


def as_usual(member: Any) -> Any:
    """What a class holds in place of `member` when no trace runs."""
    return _OWN_APPLY if member is _STAND_IN else member


def shown_alias(value: Any) -> types.MethodType | None:
    """What to call in place of a `SomeFunction.apply` in C that was stored before the trace began."""
    is_apply = type(value) is types.BuiltinFunctionType and value.__name__ == "apply"
    if is_apply and isinstance(value.__self__, type) and issubclass(value.__self__, Function):
        return types.MethodType(_apply, value.__self__)
    return None
