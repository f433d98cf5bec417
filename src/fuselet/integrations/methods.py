"""The functions that `patch` binds to modules as their `forward`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from fuselet.api.fuse import is_tracing
from fuselet.runtime.private import modules


class Patch:
    """Calls `target` for as long as the module's class has the `forward` that `target` stands for.

    After that, `on_change(module)` patches the module anew.
    """

    def __init__(
        self,
        target: Callable[..., Any],
        original: Callable[..., Any],
        on_change: Callable[[nn.Module], Any],
        attributes: Callable[[nn.Module], dict[str, Any]],
    ) -> None:
        # A true function, which is what Dynamo and `inspect` expect behind a method.
        def forward(*args: Any, **kwargs: Any) -> Any:
            if args[0].__class__.forward is original:
                return target(*args, **kwargs)
            if not is_tracing():
                on_change(args[0])
            return modules.call_class_forward(*args, **kwargs)

        functools.update_wrapper(forward, original, updated=())
        forward.__name__ = "forward"  # A bound method is pickled by this name.
        self.target, self.function, self.attributes = target, forward, attributes

    def __call__(self, module: nn.Module) -> Callable[..., Any]:
        return types.MethodType(self.function, module)

    def __deepcopy__(self, memo: object) -> Patch:
        return self


def patch_of(module: nn.Module) -> Patch | None:
    override = modules.override_of(module)
    return override.bind if override is not None and isinstance(override.bind, Patch) else None


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the instance has a `forward` that may mean something other than its class's."""
    forward = module.__dict__.get("forward")
    if forward is None or modules.override_of(module) is not None:
        return False
    is_method = isinstance(forward, types.MethodType) and forward.__self__ is module
    return not (is_method and forward.__func__ is modules.class_forward(module))


def only_runs_class_forward(module: nn.Module) -> bool:
    """Whether calling it comes to calling its class's `forward`."""
    is_usual = module.__class__.__call__ is nn.Module.__call__
    return is_usual and not has_foreign_forward(module) and not modules.has_hooks(module)


def is_defined_as(function: Any, home: str, name: str) -> bool:
    """Whether it is that function itself, and no wrapper. Going by name imports no optional library."""
    is_bare = isinstance(function, types.FunctionType) and not hasattr(function, "__wrapped__")
    return is_bare and function.__module__ == home and function.__qualname__ == name


def is_class(module: nn.Module, home: str, name: str) -> bool:
    """Whether its class has the `forward` that the class `name` was defined with."""
    return is_defined_as(module.__class__.forward, home, name + ".forward")
