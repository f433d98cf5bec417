"""The instructions of newer cards that products use: hinted loads, tensor cores and clusters of blocks."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Function
from fuselet.codegen.values import Pointer, Value, type_name
from fuselet.ir.dtypes import DType, float16, float32, uint16, uint32

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f"}

STREAMING = ".L1::no_allocate.L2::128B"
"""For a load of what is read only once, and whose neighbours in the line are wanted soon."""


def _ptx(
    fn: Function, text: str, args: Sequence[Value] = (), dtype: DType = uint32, count: int = 0
) -> list[Value]:
    """In `text`, `$0` onwards are `count` results of `dtype`, and then `args`."""
    kind = type_name(dtype)
    result = "void" if count == 0 else kind if count == 1 else f"{{{', '.join([kind] * count)}}}"
    rules = [f"={_CONSTRAINTS[kind]}"] * count + [_CONSTRAINTS[arg.type] for arg in args] + ["~{memory}"]
    call = f'call {result} asm sideeffect "{text}", "{",".join(rules)}"({", ".join(map(str, args))}) convergent'
    if count == 0:
        fn.emit(call)
        return []
    if count == 1:
        return [fn.value(call, dtype)]
    ref = fn.assign(call)
    return [fn.value(f"extractvalue {result} {ref}, {index}", dtype) for index in range(count)]


def _operands(start: int, count: int) -> str:
    return "{" + ", ".join(f"${index}" for index in range(start, start + count)) + "}"


def load_if(condition: Value, pointer: Pointer, lanes: int, hints: str = "") -> Value:
    """An aligned vector of up to 16 bytes that no thread writes, or else zeros. Nothing waits for it yet."""
    fn, nbytes = pointer.fn, lanes * pointer.dtype.itemsize
    if "sm_80" not in fn.module.features:
        loaded = fn.variable(fn.constant(0, pointer.dtype, lanes))
        with fn.when(condition):
            loaded.value = pointer.load(lanes, align=nbytes, invariant=True)
        return loaded.value
    word, count = (uint16, 1) if nbytes == 2 else (uint32, nbytes // 4)
    clear = " ".join(f"mov.b{word.bits} ${index}, 0;" for index in range(count))
    shape = f".v{count}.b32 {_operands(0, count)}" if count > 1 else f".b{word.bits} $0"
    text = f"{clear} @${count} ld.global.nc{hints}{shape}, [${count + 1}];"
    return fn.pack(_ptx(fn, text, [condition, pointer.address()], word, count)).bitcast(pointer.dtype)


def prefetch(pointer: Pointer) -> None:
    if "sm_80" in pointer.fn.module.features:
        _ptx(pointer.fn, "prefetch.global.L2 [$0];", [pointer.address()])


def multiply_fragments(dtype: DType, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]) -> list[Value]:
    """A warp's `a @ b + c`, for a of 16 by 16 halves, b of 16 by 8, and c in float32."""
    half = "f16" if dtype is float16 else "bf16"
    operands = ", ".join(_operands(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 {operands};"
    return _ptx(a[0].fn, text, [*a, *b, *c], float32, 4)


def has_clusters(features: frozenset[str]) -> bool:
    """The relaxed barrier came with the same PTX as large parameters."""
    return {"sm_90", "large_parameters"} <= features


def cluster_barrier(fn: Function) -> None:
    """After this, each block of the cluster sees what the others wrote to their shared memory before it."""
    _ptx(fn, "barrier.cluster.arrive; barrier.cluster.wait;")


def leave_cluster(fn: Function) -> None:
    """Says that this thread reads no other block's memory any more. `outlive_cluster` must follow."""
    _ptx(fn, "barrier.cluster.arrive.relaxed;")


def outlive_cluster(fn: Function) -> None:
    """A block's shared memory goes when the block ends, so it waits until all have left."""
    _ptx(fn, "barrier.cluster.wait;")


def load_from_block(pointer: Pointer, rank: int) -> Value:
    """The float32 at this place in the shared memory of the cluster's block number `rank`."""
    text = f"{{ .reg .b32 far; mapa.shared::cluster.u32 far, $1, {rank}; ld.shared::cluster.f32 $0, [far]; }}"
    return _ptx(pointer.fn, text, [pointer.address().cast(uint32)], float32, 1)[0]
