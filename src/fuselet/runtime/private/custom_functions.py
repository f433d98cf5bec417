"""Tells the calls that bring a gradient of their own: `autograd.Function.apply`, and TorchScript."""

from __future__ import annotations

import types
from typing import Any

import torch

SCRIPTS = tuple(
    getattr(torch._C, name) for name in ("ScriptFunction", "ScriptMethod") if hasattr(torch._C, name)
)

# It is written in Python up to torch 2.13, and in C after.
_APPLY = getattr(torch.autograd.Function.apply, "__func__", None)


def is_apply(callee: Any) -> bool:
    """Whether it is the bound `apply` of some `autograd.Function`."""
    if type(callee) is types.MethodType:
        return callee.__func__ is _APPLY
    if type(callee) is not types.BuiltinFunctionType or callee.__name__ != "apply":
        return False
    return isinstance(callee.__self__, type) and issubclass(callee.__self__, torch._C._FunctionBase)
