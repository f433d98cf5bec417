"""Inline PTX, for the instructions that LLVM has no intrinsic for."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Function, Value
from fuselet.codegen.syntax import type_name
from fuselet.ir.dtypes import DType, uint32

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f"}


def ptx(
    fn: Function, text: str, args: Sequence[Value] = (), dtype: DType = uint32, count: int = 0
) -> list[Value]:
    """In `text`, `$0` onwards are `count` results of `dtype`, and then `args`."""
    kind = type_name(dtype)
    result = "void" if count == 0 else kind if count == 1 else f"{{{', '.join([kind] * count)}}}"
    rules = [f"={_CONSTRAINTS[kind]}"] * count + [_CONSTRAINTS[arg.type] for arg in args] + ["~{memory}"]
    call = (
        f'call {result} asm sideeffect "{text}", "{",".join(rules)}"({", ".join(map(str, args))}) convergent'
    )
    if count == 0:
        fn.emit(call)
        return []
    if count == 1:
        return [fn.value(call, dtype)]
    ref = fn.assign(call)
    return [fn.value(f"extractvalue {result} {ref}, {index}", dtype) for index in range(count)]
