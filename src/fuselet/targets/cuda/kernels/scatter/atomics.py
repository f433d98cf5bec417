"""Atomic additions, and the fence that orders other accesses around them."""

from __future__ import annotations

from fuselet.codegen.builder import Function, Pointer, Value


def add(target: Pointer, value: Value) -> Value:
    """Gives what was there before. It orders nothing: LLVM drops an ordering that is asked for here."""
    operation = "fadd" if value.dtype.is_float else "add"
    return value.fn.value(f"atomicrmw {operation} {target}, {value} monotonic", value.dtype)


def fence(fn: Function) -> None:
    """Before an atomic it publishes this thread's stores; after one, it shows those that others published."""
    fn.emit('fence syncscope("device") acq_rel')
