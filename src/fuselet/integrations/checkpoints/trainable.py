"""PEFT trains a copy of each of its `modules_to_save`. A packed one cannot learn, so it is expanded."""

from __future__ import annotations

import functools
import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fuselet.nn.packed import PackedModule, unpack_module

_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@functools.cache
def expand_modules_to_save() -> None:
    """From now on. PEFT has no hook of its own for this, but torch has one for each new submodule."""
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if name == "modules_to_save" and type(module) is nn.ModuleDict:
        _copies.add(module)
    elif module is not None and type(parent) is nn.ModuleDict and parent in _copies:
        for part in module.modules():
            if isinstance(part, PackedModule):
                unpack_module(part)
