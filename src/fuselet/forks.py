"""Mends the child of a fork that came while another thread was importing the compiler or tracing."""

import importlib
import os
import sys

from fuselet import collector


def _abandon_imports() -> None:
    """The child lacks that thread, and would wait for it forever. It starts those modules again instead."""
    locks = getattr(getattr(importlib, "_bootstrap", None), "_module_locks", {})
    for name in [name for name in locks if name.startswith(("fuselet.", "llvmlite", "bytecode"))]:
        locks.pop(name, None)
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_imports)
    os.register_at_fork(after_in_child=collector.end_inherited_pause)
