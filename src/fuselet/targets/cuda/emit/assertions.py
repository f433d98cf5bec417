"""The device-side assertion that torch's own kernels raise."""

from __future__ import annotations

from fuselet.codegen.builder import Function, Pointer
from fuselet.ir.dtypes import uint8, uint32, uint64


def fail(fn: Function, op: str, condition: str) -> None:
    texts = {"condition": condition, "file": "fuselet", "function": op}
    message, file, function = (
        _generic(fn.table(f"assertion_{name}", [*text.encode(), 0], uint8)) for name, text in texts.items()
    )
    line, character_bytes = fn.constant(0, uint32), fn.constant(1, uint64)
    fn.call_void("__assertfail", [message, file, line, function, character_bytes])


def _generic(text: Pointer) -> Pointer:
    return Pointer(text.fn, text.fn.assign(f"addrspacecast {text} to ptr"), text.dtype)
