"""The instructions of newer cards, as inline PTX: hinted loads and tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Pointer, Value
from fuselet.ir.dtypes import UNSIGNED, DType, float16, float32, uint32
from fuselet.targets.cuda.emit.ptx import ptx

# For tensor cores, a warp is 8 quads of 4 threads.
QUAD, QUADS = 4, 8

STREAMING = ".L1::no_allocate.L2::128B"
"""For a load of what is read only once, and whose neighbours in the line are wanted soon."""


def _operands(start: int, count: int) -> str:
    return "{" + ", ".join(f"${index}" for index in range(start, start + count)) + "}"


def load_if(condition: Value, pointer: Pointer, lanes: int, hints: str = "") -> Value:
    """An aligned vector of up to 16 bytes that no other thread writes, or else zeros, in whole registers."""
    fn, nbytes = pointer.fn, lanes * pointer.dtype.itemsize
    word, count = UNSIGNED[min(8 * nbytes, 32)], max(nbytes // 4, 1)
    if "sm_80" not in fn.module.features or nbytes == 1:
        loaded = fn.variable(fn.constant(0, word, count))
        with fn.when(condition):
            loaded.value = pointer.to(word).load(count, align=nbytes)
        return loaded.value
    hints = hints if "load_hints" in fn.module.features else ""
    clear = " ".join(f"mov.b{word.bits} ${index}, 0;" for index in range(count))
    shape = f".v{count}.b32 {_operands(0, count)}" if count > 1 else f".b{word.bits} $0"
    text = f"{clear} @${count} ld.global{hints}{shape}, [${count + 1}];"
    return fn.pack(ptx(fn, text, [condition, pointer.address()], word, count))


def prefetch_if(condition: Value, pointer: Pointer) -> None:
    if "sm_80" in pointer.fn.module.features:
        ptx(pointer.fn, "@$0 prefetch.global.L2 [$1];", [condition, pointer.address()])


def and_or(value: Value, mask: int, others: Value) -> Value:
    """`value & mask | others`. With two constants, the assembler would take two instructions."""
    if "sm_80" not in value.fn.module.features:
        return value & mask | others
    return ptx(value.fn, "lop3.b32 $0, $1, $2, $3, 0xEA;", [value, value.like(mask), others], uint32, 1)[0]


def multiply_fragments(
    dtype: DType, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]
) -> list[Value]:
    """A warp's `a @ b + c`, for a of 16 by 16 halves, b of 16 by 8, and c in float32."""
    half = "f16" if dtype is float16 else "bf16"
    operands = ", ".join(_operands(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 {operands};"
    return ptx(a[0].fn, text, [*a, *b, *c], float32, 4)
