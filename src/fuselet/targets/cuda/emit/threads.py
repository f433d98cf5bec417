"""CUDA's intrinsics: thread indices, warp shuffles, shared memory and barriers."""

from __future__ import annotations

from fuselet.codegen.builder import Function, Module, Pointer, Value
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
    fn = early_entry_point(name, features, most_threads, **directives)
    wait_for_last_kernel(fn)
    return fn


def early_entry_point(name: str, features: frozenset[str], most_threads: int, **directives: int) -> Function:
    """The same, for a kernel that calls `wait_for_last_kernel` itself."""
    settings = {"maxntid": most_threads, **directives}
    attributes = " ".join(f'"nvvm.{key}"="{value}"' for key, value in settings.items())
    return Module(features, table_space=GLOBAL).function(name, prefix="ptx_kernel", attributes=attributes)


def wait_for_last_kernel(fn: Function) -> None:
    """Every thread of a kernel that starts early must do this, and before it only prefetch.

    What the last kernel may have written is not `invariant`: compilers move such loads ahead of the wait.
    """
    if "early_start" in fn.module.features:
        ptx(fn, "griddepcontrol.wait;")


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


def has_clusters(features: frozenset[str]) -> bool:
    """The relaxed barrier and `st.async` came with the same PTX as large parameters."""
    return {"sm_90", "large_parameters"} <= features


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
