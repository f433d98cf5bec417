"""Makes `autograd.Function.apply` a Python frame, in which a trace can see the arguments and the result.

It is one up to torch 2.13. Later it is C, so a Python stand-in takes its place while any trace runs.
"""

from __future__ import annotations

import threading
import types
from typing import Any

from torch.autograd import Function

_OWN = vars(Function)["apply"]
_IS_C = isinstance(_OWN, types.ClassMethodDescriptorType)


def _apply(cls: type, *args: Any, **kwargs: Any) -> Any:
    return _OWN.__get__(None, cls)(*args, **kwargs)


_STAND_IN: Any = classmethod(_apply)
_watchers: set[int] = set()
_lock = threading.RLock()

APPLY_CODE = _apply.__code__ if _IS_C else getattr(Function.apply, "__code__", None)


def show_apply(watcher: object, wanted: bool) -> None:
    """The stand-in stays for as long as any watcher wants it."""
    if _IS_C:
        with _lock:
            (_watchers.add if wanted else _watchers.discard)(id(watcher))
            Function.apply = _STAND_IN if _watchers else _OWN  # type: ignore[method-assign]


def as_usual(member: Any) -> Any:
    """What a class holds in place of `member` when no trace runs."""
    return _OWN if member is _STAND_IN else member


def shown_alias(value: Any) -> types.MethodType | None:
    """What to call in place of a `SomeFunction.apply` in C that was stored before the trace began."""
    is_apply = type(value) is types.BuiltinFunctionType and value.__name__ == "apply"
    if is_apply and isinstance(value.__self__, type) and issubclass(value.__self__, Function):
        return types.MethodType(_apply, value.__self__)
    return None
