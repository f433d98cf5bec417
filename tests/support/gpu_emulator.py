"""Runs CUDA plans on the CPU, so that a machine with no GPU still tests the GPU's schedules.

Inside `with emulated():`, whatever is compiled for CPU tensors is planned and emitted as for sm_70 or sm_80.
Each CUDA thread is a coroutine. A warp runs as far ahead of the others as barriers let it, and every other
block takes its warps in reverse, so a missing barrier gives a wrong value. It says nothing about speed.
"""

import ctypes
import functools
import mmap
import re
from contextlib import contextmanager
from unittest import mock

import gpu_instructions
from fuselet import compiler
from fuselet.codegen.builder import Module
from fuselet.ir.dtypes import bool_, int32, int64, uint32
from fuselet.loops.plan import Kernel, Launch
from fuselet.targets.cpu.loading import CpuLoader
from fuselet.targets.cuda.emit.threads import LARGEST_BLOCK, WARP
from fuselet.targets.cuda.target import CudaTarget

TARGET = CudaTarget(70)

_HOST = LARGEST_BLOCK
_STACK_BYTES, _JUMP_WORDS = 1 << 16, 64
_Words = ctypes.c_int64 * LARGEST_BLOCK


class _State(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("thread", "threads", "block", "blocks", "entry", "params")),
        *((name, ctypes.c_int64) for name in ("live", "waiting", "barriers", "moved", "stuck")),
        *((name, _Words) for name in ("done", "meetings", "arrivals")),
        ("offers", _Words * 2),
        ("jumps", ctypes.c_int64 * (_JUMP_WORDS * (_HOST + 1))),
    ]


_state = _State()

_SWITCHES = """
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32)
declare i32 @setcontext(ptr)
""" + "".join(
    f"""define void @{name}(ptr %from, ptr %to) noinline {{
  %again = call i32 @_setjmp(ptr %from) returns_twice
  switch i32 %again, label %back [i32 0, label %leave]
leave:
  {leave}
  unreachable
back:
  ret void
}}
"""
    for name, leave in [
        ("resume", "call void @_longjmp(ptr %to, i32 1)"),
        ("start", "call i32 @setcontext(ptr %to)"),
    ]
)


class _Fields:
    """The state's fields, as pointers in one function."""

    def __init__(self, fn):
        self.fn = fn

    def __getattr__(self, name):
        return self.fn.constant(ctypes.addressof(_state) + getattr(_State, name).offset).as_pointer(int64)

    def switch(self, source, target):
        self.fn.call_void("resume", [self.jumps + each * _JUMP_WORDS for each in (source, target)])

    def wait_until(self, condition):
        self.moved.store(1)
        with self.fn.repeat(lambda: ~condition()):
            self.switch(self.thread.load(), _HOST)
        self.moved.store(1)


def _add(pointer, amount):
    total = pointer.load() + amount
    pointer.store(total)
    return total


def _work(fn, s):
    with fn.repeat(lambda: s.threads.load() > 0):
        s.switch(s.thread.load(), _HOST)
        fn.call_void(s.entry.load().as_pointer(int64), [s.params.load()])
        (s.done + s.thread.load()).store(1)
        _add(s.live, -1)
        s.moved.store(1)


def _barrier(fn, s):
    passed = s.barriers.load()
    _add(s.waiting, 1)
    s.wait_until(lambda: s.barriers.load().ne(passed) | (s.waiting.load() >= s.live.load()))
    with fn.when(s.barriers.load().eq(passed)):
        s.waiting.store(0)
        _add(s.barriers, 1)


def _meet(fn, s):
    """Each thread of a warp offers a word. Gives the address of all 32."""
    thread = s.thread.load()
    number, arrivals = _add(s.meetings + thread, 1), s.arrivals + thread // WARP
    offers = s.offers + (number & 1) * LARGEST_BLOCK
    (offers + thread).store(fn.parameter(int64))
    _add(arrivals, 1)
    s.wait_until(lambda: arrivals.load() >= number * WARP)
    return (offers + (thread & -WARP)).address()


def _run_warp(fn, s, warp, progress):
    with fn.repeat(lambda: s.moved.load() > 0, progress):
        s.moved.store(0)
        with fn.loop(warp * WARP, warp * WARP + WARP) as thread, fn.when((s.done + thread).load().eq(0)):
            s.thread.store(thread)
            s.switch(_HOST, thread)
        progress.value |= s.moved.load()


def _launch(fn, s):
    for field in (s.entry, s.params, s.blocks, s.threads):
        field.store(fn.parameter(int64))
    threads = s.threads.load()
    warps = threads // WARP
    with fn.when(s.blocks.load() > 0), fn.loop(0, s.blocks.load()) as block:
        s.block.store(block)
        s.live.store(threads)
        with fn.loop(0, threads) as thread:
            for field in (s.done, s.meetings, s.arrivals):
                (field + thread).store(0)
        with fn.when(s.stuck.load().eq(0)):
            progress = fn.variable(fn.constant(0))
            with fn.repeat(lambda: progress.value > 0, progress):
                progress.value = fn.constant(0)
                with fn.loop(0, warps, carry=[progress]) as turn:
                    _run_warp(fn, s, (block & 1).eq(0).select(turn, warps - 1 - turn), progress)
            s.stuck.store(s.live.load())


@functools.cache
def _scheduler():
    module = Module()
    module.globals.update(resume=_SWITCHES)
    bodies = {"work": _work, "barrier": _barrier, "meet": _meet, "launch": _launch}
    for name, body in bodies.items():
        fn = module.function(name)
        fn.finish(body(fn, _Fields(fn)))
    machine = CpuLoader()
    code = machine.compile(module)
    return {name: machine.load(code, name) for name in ("start", *bodies)}


@functools.cache
def _start_threads():
    libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
    stacks = mmap.mmap(-1, _STACK_BYTES * LARGEST_BLOCK)
    first = ctypes.addressof(ctypes.c_char.from_buffer(stacks))
    start, context = ctypes.CFUNCTYPE(None, pointer, pointer)(_scheduler()["start"]), _Words()
    _state.stuck = _state.waiting = 0
    for thread in range(LARGEST_BLOCK):
        _state.thread = thread
        libc.getcontext(context)
        context[2], context[4] = first + thread * _STACK_BYTES, _STACK_BYTES  # ucontext_t's uc_stack
        libc.makecontext(context, pointer(_scheduler()["work"]), 0)
        start(ctypes.addressof(_state.jumps) + 8 * _JUMP_WORDS * _HOST, context)
    return stacks


def _call(fn, name, *args):
    return fn.call(fn.constant(_scheduler()[name]).as_pointer(int64), args, int64)


def _shuffle(source):
    def define(fn, s):
        _, value, operand, _ = (fn.parameter(int32) for _ in range(4))
        lane = s.thread.load() % WARP
        wanted = source(lane, operand.cast(int64))
        offers = _call(fn, "meet", value.cast(int64)).as_pointer(int64)
        return (offers + ((wanted >= 0) & (wanted < WARP)).select(wanted, lane)).load().cast(int32)

    return define


def _wait_for_block(fn, s):
    _call(fn, "barrier")


def _wait_for_warp(fn, s):
    _call(fn, "meet", fn.parameter(int32).cast(int64))


def _ballot(fn, s):
    _, value = fn.parameter(int32), fn.parameter(bool_).cast(int64)
    return _call(fn, "meet", value).as_pointer(int64).load(WARP).ne(0).bitcast(int32)


def _offer(fn, word):
    return _call(fn, "meet", word).as_pointer(int64), _Fields(fn).thread.load() % WARP


# NVVM's intrinsics, by what follows "llvm.nvvm.": a builder of the function, or its text.
INTRINSICS = {
    **gpu_instructions.INTRINSICS,
    "vote.ballot.sync": _ballot,
    "read.ptx.sreg.tid.x": lambda fn, s: s.thread.load().cast(int32),
    "read.ptx.sreg.ntid.x": lambda fn, s: s.threads.load().cast(int32),
    "read.ptx.sreg.ctaid.x": lambda fn, s: s.block.load().cast(int32),
    "read.ptx.sreg.nctaid.x": lambda fn, s: s.blocks.load().cast(int32),
    "assertfail": "void @NAME(ptr %a, ptr %b, i32 %c, ptr %d, i64 %e) { call void @llvm.trap()  ret void }",
    "barrier0": _wait_for_block,
    "bar.warp.sync": _wait_for_warp,
    "shfl.sync.bfly.i32": _shuffle(lambda lane, distance: lane ^ distance),
    "shfl.sync.idx.i32": _shuffle(lambda lane, source: source & WARP - 1),
    "shfl.sync.up.i32": _shuffle(lambda lane, distance: lane - distance),
    "shfl.sync.down.i32": _shuffle(lambda lane, distance: lane + distance),
    "rcp.approx.ftz.f": "float @NAME(float %x) { %y = fdiv float 1.0, %x  ret float %y }",
    "mulhi.ui": lambda fn, s: (
        fn.parameter(uint32).cast(int64) * fn.parameter(uint32).cast(int64) >> 32
    ).cast(uint32),
    "mulhi.ull": "i64 @NAME(i64 %a, i64 %b) { %c = zext i64 %a to i128  %d = zext i64 %b to i128 "
    "%e = mul i128 %c, %d  %f = lshr i128 %e, 64  %g = trunc i128 %f to i64  ret i64 %g }",
}


def _for_cpu(kernel):
    """A CPU kernel whose parameters are the numbers of blocks and of threads, and then the CUDA kernel's."""
    text = re.sub(
        r'ptx_kernel|"nvvm\.\w+"="\w+"| addrspace\(\d\)|, !invariant.load !{}', "", str(kernel.emit())
    )
    text = text.replace("addrspacecast", "bitcast").replace("@__assertfail", "@llvm.nvvm.assertfail")
    text = re.sub(r"declare .* @llvm\.nvvm\..*|call .*prefetch.*", "", text).replace("@llvm.nvvm.", "@nvvm.")
    text = text.replace(f"@{kernel.name}(", "@device(")
    module = Module()
    module.globals["device"] = gpu_instructions.without_ptx(text, module, _offer) + gpu_instructions.ROUNDING
    for name in set(re.findall(r"@nvvm\.([\w.]+)", text)):
        if isinstance(INTRINSICS[name], str):
            module.globals[name] = "define internal " + INTRINSICS[name].replace("NAME", f"nvvm.{name}")
        else:
            fn = module.function(f"nvvm.{name}", prefix="internal")
            fn.finish(INTRINSICS[name](fn, _Fields(fn)))
    fn = module.function("one_thread", prefix="internal")
    params = fn.parameter(int64).as_pointer(int64)
    count = re.search(r"define .*@device\((.*)\)", text)[1].count("%")
    fn.call_void("device", [(params + n).load() for n in range(count)])
    fn.finish()
    fn = module.function(kernel.name)
    params = fn.pointer_parameter(int64)
    entry = fn.value("ptrtoint ptr @one_thread to i64", int64)
    _call(fn, "launch", entry, (params + 3).address(), (params + 1).load(), (params + 2).load())
    fn.finish()
    return module


def on_cpu(kernel, card=TARGET.name):
    key = kernel.key, "emulated", card, ctypes.addressof(_state), *map(int, _scheduler().values())
    return Kernel(kernel.name, key, functools.partial(_for_cpu, kernel))


def _emulating(target, plan_for, hints, _):
    plan = plan_for(hints, target)
    for number, (kernel, params, blocks, threads, *_) in enumerate(plan.launches):
        assert plan.shapes.hint(threads) in range(WARP, LARGEST_BLOCK + 1, WARP)
        plan.launches[number] = Launch(on_cpu(kernel, target.name), [blocks, threads, *params], 1)
    return plan


@contextmanager
def emulated(capability=70):
    """A function that was fused outside the block keeps the plans that it has."""
    _start_threads()
    load, target = compiler._plan_and_load, CudaTarget(capability)

    def load_emulated(plan_for, *rest):
        return load(functools.partial(_emulating, target, plan_for), *rest)

    try:
        with mock.patch.object(compiler, "_plan_and_load", load_emulated):
            yield
    finally:
        if _state.stuck:
            _start_threads.cache_clear()
            raise AssertionError(f"{_state.stuck} threads wait at a barrier or a shuffle that others skip")
