"""CUDA's intrinsics: thread indices, warp shuffles, shared memory and barriers."""

from __future__ import annotations

from collections.abc import Callable

from fuselet.codegen.builder import Function, Module, Pointer, Value
from fuselet.codegen.syntax import type_name
from fuselet.ir.dtypes import DType, uint32, uint64
from fuselet.targets.cuda.emit.ptx import ptx

WARP = 32

# Threads in a block: the usual number, the most that leaves each thread 128 registers, and the most of all.
BLOCK, ROOMY_BLOCK, LARGEST_BLOCK = 256, 512, 1024

# LLVM's numbers for the address spaces.
GLOBAL, SHARED = 1, 3

# The one name of all large shared arrays. A block runs one nest, so the nests of a kernel can share it.
SCRATCH = "scratch"


def entry_point(name: str, features: frozenset[str], most_threads: int, **directives: int) -> Function:
    """A kernel in a module of its own. The driver fits its registers to blocks of `most_threads`.

    `directives` are further attributes of NVVM's, such as `minctasm` and `cluster_dim`.
    """
    fn = _kernel(name, features, most_threads, directives)
    wait_for_last_kernel(fn)
    return fn


def early_entry_point(
    name: str, features: frozenset[str], most_threads: int, *, releases: bool = True, **directives: int
) -> Function:
    """The same, for a kernel of a decoding step, which calls `wait_for_last_kernel` itself.

    If it `releases` the next kernel, its blocks start at once, to prefetch and wait where there is room.
    """
    fn = _kernel(name, features, most_threads, directives)
    if releases and "early_start" in features:
        ptx(fn, "griddepcontrol.launch_dependents;")
    return fn


def _kernel(name: str, features: frozenset[str], most_threads: int, directives: dict[str, int]) -> Function:
    settings = {"maxntid": most_threads, **directives}
    attributes = " ".join(f'"nvvm.{key}"="{value}"' for key, value in settings.items())
    return Module(features, table_space=GLOBAL).function(name, prefix="ptx_kernel", attributes=attributes)


def wait_for_last_kernel(fn: Function) -> None:
    """Every thread of a kernel that starts early must do this, and before it only prefetch or `peek`.

    What the last kernel may have written is not `invariant`: compilers move such loads ahead of the wait.
    """
    if "early_start" in fn.module.features:
        ptx(fn, "griddepcontrol.wait;")


def peek(pointer: Pointer) -> Value:
    """A load before the wait, good only as a hint. It leaves nothing stale in the L1 cache."""
    text = f"load volatile {type_name(pointer.dtype)}, {pointer}, align {pointer.dtype.itemsize}"
    return pointer.fn.value(text, pointer.dtype)


def thread_index(fn: Function) -> Value:
    return fn.call("llvm.nvvm.read.ptx.sreg.tid.x", [], uint32)


def block_size(fn: Function) -> Value:
    return fn.call("llvm.nvvm.read.ptx.sreg.ntid.x", [], uint32)


def block_index(fn: Function) -> Value:
    return fn.call("llvm.nvvm.read.ptx.sreg.ctaid.x", [], uint32)


def block_count(fn: Function) -> Value:
    return fn.call("llvm.nvvm.read.ptx.sreg.nctaid.x", [], uint32)


def barrier(fn: Function) -> None:
    """Waits for the whole block. Every thread must get here."""
    fn.call_void("llvm.nvvm.barrier0", [])


def warp_barrier(fn: Function) -> None:
    """Waits for the whole warp, whose threads then see each other's writes."""
    fn.call_void("llvm.nvvm.bar.warp.sync", [fn.constant(-1, uint32)])


def keep_loads_ahead(fn: Function) -> None:
    """To save registers, the assembler moves a load down to its first use, but not past this.

    The whole warp must get here.
    """
    warp_barrier(fn)


def has_clusters(features: frozenset[str]) -> bool:
    return "clusters" in features


def arrive_in_cluster(fn: Function, *, with_writes: bool = False) -> None:
    fn.call_void(f"llvm.nvvm.barrier.cluster.arrive{'' if with_writes else '.relaxed'}.aligned", [])


def wait_for_cluster(fn: Function) -> None:
    """Waits until every thread of the cluster has arrived."""
    fn.call_void("llvm.nvvm.barrier.cluster.wait.aligned", [])


def prefetch(pointer: Pointer) -> None:
    """Brings a line into the L2 cache. Every card can, but LLVM has its intrinsic only from sm_90 on."""
    pointer.fn.emit(f'call void asm sideeffect "prefetch.global.L2 [$0];", "l"({pointer.address()})')


def shared_array(fn: Function, name: str, dtype: DType, count: int) -> Pointer:
    """Shared memory, aligned for vectors. All who ask for `name` get the same, as large as any needs."""
    start = f"@{name} = internal addrspace({SHARED}) global ["
    earlier = fn.module.globals.get(name, f"{start}0").removeprefix(start).split()[0]
    fn.module.globals[name] = f"{start}{max(int(earlier), count * dtype.itemsize)} x i8] undef, align 16"
    return Pointer(fn, f"@{name}", dtype, SHARED)


def exchange(value: Value, distance: int) -> Value:
    """The `value` of the thread whose place in the warp is this one's xor `distance`.

    Every thread of the warp must get here.
    """
    fn, dtype = value.fn, value.dtype
    if value.lanes > 1:
        return fn.pack([exchange(value.lane(lane), distance) for lane in range(value.lanes)])
    if dtype.bits == 64:
        return exchange(value.bitcast(uint32), distance).bitcast(uint64).bitcast(dtype)
    if dtype.bits < 32:
        return exchange(value.cast(uint32), distance).cast(dtype)
    everyone, step, last = (fn.constant(number, uint32) for number in (-1, distance, WARP - 1))
    moved = fn.call("llvm.nvvm.shfl.sync.bfly.i32", [everyone, value.bitcast(uint32), step, last], uint32)
    return moved.bitcast(dtype)


def value_of(value: Value, lane: Value) -> Value:
    """The 32-bit `value` of the thread at that place in the warp, modulo 32. The whole warp must get here."""
    everyone, last = (value.fn.constant(number, uint32) for number in (-1, WARP - 1))
    operands = [everyone, value.bitcast(uint32), lane.bitcast(uint32), last]
    return value.fn.call("llvm.nvvm.shfl.sync.idx.i32", operands, uint32).bitcast(value.dtype)


def ballot(condition: Value) -> Value:
    """A bit for each thread of the warp, all of which must get here."""
    fn = condition.fn
    return fn.call("llvm.nvvm.vote.ballot.sync", [fn.constant(-1, uint32), condition], uint32)


def across(value: Value, combine: Callable[[Value, Value], Value], apart: int = 1) -> Value:
    """Combines over the threads of the warp that are a multiple of `apart` from this one."""
    while apart < WARP:
        value, apart = combine(value, exchange(value, apart)), 2 * apart
    return value
