"""Atomic additions, and the fence that goes with them."""

from __future__ import annotations

from fuselet.codegen.builder import Function
from fuselet.codegen.values import Pointer, Value
from fuselet.targets.cuda.threads import SHARED


def add(target: Pointer, value: Value, order: str = "monotonic") -> Value:
    """Gives what was there before."""
    scope = "block" if target.space == SHARED else "device"
    operation = "fadd" if value.dtype.is_float else "add"
    return value.fn.value(
        f'atomicrmw {operation} {target}, {value} syncscope("{scope}") {order}', value.dtype
    )


def arrive(counter: Pointer) -> Value:
    """Counts this thread in, after its stores. Gives the number of those that have arrived."""
    return add(counter, counter.fn.constant(1, counter.dtype), "release") + 1


def see_arrivals(fn: Function) -> None:
    """Lets this thread read what those who arrived before it have stored."""
    fn.emit('fence syncscope("device") acquire')
