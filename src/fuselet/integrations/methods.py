"""The functions that `patch` binds to modules as their `forward`."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

_made: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def bindable(target: Callable[..., Any], like: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """`target` as a true function, which is what Dynamo and `inspect` expect behind a method."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    functools.update_wrapper(forward, like or target, updated=())
    # A bound method is pickled by this name, so a model that is saved whole loads as a plain one.
    forward.__name__ = "forward"
    _made.add(forward)
    return forward


def is_patched(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, types.MethodType) and forward.__func__ in _made


def has_foreign_forward(module: nn.Module) -> bool:
    plain = types.MethodType(type(module).forward, module)
    return vars(module).get("forward", plain) != plain and not is_patched(module)
