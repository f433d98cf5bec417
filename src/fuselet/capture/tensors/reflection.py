"""Undoes Python's preference for a subclass in comparisons.

For `tensor < proxy`, Python calls `proxy > tensor`. The values are the same, but the first operand decides
the result's strides. Only the caller's bytecode tells the two apart.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from fuselet.runtime.private import without_function_modes

OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def comparison(name: str) -> Callable[[Any, Any], Any]:
    """A proxy's method for one of `OPERATORS`, which leaves a reflected call to the other operand."""
    plain = getattr(torch.Tensor, f"__{name}__")

    def method(self: torch.Tensor, other: Any) -> Any:
        with without_function_modes():
            order_matters = type(other) is torch.Tensor and not (
                self.is_contiguous() and other.is_contiguous()
            )
        if order_matters and _is_reflected(sys._getframe(1), OPERATORS[name], self):
            return NotImplemented
        return plain(self, other)

    return method


def _is_reflected(frame: FrameType, operator: str, proxy: torch.Tensor) -> bool:
    *_, operand, current = (
        each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti
    )
    if current.opname != "COMPARE_OP":
        return False
    if operator not in ("==", "!="):
        return bool(current.argval != operator)
    if operand.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        name = operand.argval[-1] if isinstance(operand.argval, tuple) else operand.argval
        return frame.f_locals.get(name) is proxy
    # What was just computed is likelier to be the proxy, and what was just fetched to be the real tensor.
    return not operand.opname.startswith("LOAD")
