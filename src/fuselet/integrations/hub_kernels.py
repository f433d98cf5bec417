"""The modules in which the `kernels` package wraps functions, so that `kernelize` can replace them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from fuselet.integrations.methods import only_runs_class_forward

# A context variable that sends the call on to the running model's own instance of the wrapper.
_ACTIVE = "_ACTIVE_KERNEL_FUNCS"
# A wrapper that uses other names is of an unknown version, which may choose its function in another way.
_KNOWN_NAMES = frozenset((_ACTIVE, "get", "id", "torch", "compiler", "is_compiling", "type", "forward"))


def function_behind(module: nn.Module) -> Any:
    """The function that it wraps, or None if it is no such wrapper."""
    forward: Any = type(module).forward
    if not getattr(forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        return None
    code = forward.__code__
    if "func" not in code.co_freevars or not _KNOWN_NAMES.issuperset(code.co_names):
        return None
    return forward.__closure__[code.co_freevars.index("func")].cell_contents


def only_calls(module: nn.Module, function: Callable[..., Any]) -> bool:
    """Whether calling the wrapper, here and now, comes to calling `function`."""
    if function_behind(module) is not function or not only_runs_class_forward(module):
        return False
    variable = type(module).forward.__globals__.get(_ACTIVE)
    active = variable and variable.get()
    if not active or id(module) not in active:
        return True
    own = active[id(module)][0]
    return type(own) is type(module) and only_runs_class_forward(own)
