"""The instructions that run regions, allocate tensors and launch kernels. `Op` gives the operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuselet.codegen.builder import Module, Value
from fuselet.ir.dtypes import int32, int64
from fuselet.runtime.instructions import HUGE_ALLOCATION, HUGE_PAGE
from fuselet.runtime.launching import CUDA_FUNCTIONS, MADV_HUGEPAGE
from fuselet.runtime.native.steps import tensor_field
from fuselet.runtime.native.writer import ExitCode, InstructionWriter, Word, Writer
from fuselet.runtime.private import abi
from fuselet.runtime.program_cache import MISS
from fuselet.targets.cuda import driver


def define_tuple_of_ints(module: Module, layout: abi.Offsets) -> None:
    """`tuple_of_ints(values, count)` gives a new tuple, or null."""
    w = Writer(module.function("tuple_of_ints", prefix="internal"), layout)
    values, count = w.fn.parameter(int64).as_pointer(int64), w.fn.parameter(int64)
    made = w.call("PyTuple_New", count)
    w.leave_if(made.eq(0), "raised")
    with w.each(count) as index:
        boxed = w.call("PyLong_FromLongLong", (values + index).load())
        (w.tuple_items(made) + index).store(boxed)
        w.leave_if(boxed.eq(0), "raised")
    w.fn.finish(made)
    w.fn.begin("raised")
    w.release_by_call(made)
    w.fn.finish(w.word(0))


def check_region(s: InstructionWriter) -> None:
    (flag := s.local()).store(0)
    s[s.count - 1] = flag.address()
    region(s, s.word(0))
    s.fail_if(flag.load().ne(0))


def region(s: InstructionWriter, outputs: Value | None = None) -> None:
    table, count = s[0], s.literal(1)
    inputs, first_output = s.gather(2, count, s.scratch), count + 2
    results, outputs = inputs + count, s.count - first_output if outputs is None else outputs
    outcome = s.call("dispatch", table, inputs, count, results)
    s.raise_if(outcome.eq(ExitCode.RAISED))
    with s.fn.when(outcome.eq(ExitCode.MISSED), rarely=True):
        boxed = s.checked(s.call("tuple_of_ints", inputs, count))
        answer = s.call_python((s.list_items(table) + MISS).load(), boxed)
        s.release_by_call(boxed)
        s.checked(answer)
        with s.each(outputs) as index:
            (results + index).store(s.retain((s.list_items(answer) + index).load()))
        s.release_by_call(answer)
    with s.each(outputs) as index:
        s[first_output + index] = (results + index).load()


def allocate(s: InstructionWriter) -> None:
    dims, ndim = s.gather(5, s.count - 5, s.scratch), (s.count - 5) >> 1
    sizes = s.checked(s.call("tuple_of_ints", dims, ndim))
    strides = s.call("tuple_of_ints", dims + ndim, ndim)
    with s.fn.when(strides.ne(0)):
        s[0] = s.call_python(s[2], sizes, strides, s[3])
    s.release_by_call(sizes)
    s.release_by_call(strides)
    tensor = s.checked(s[0])
    s[1] = address = tensor_field(s, tensor, "data_ptr")
    with s.fn.when(s.literal(4).ne(0)):
        nbytes = tensor_field(s, tensor, "storage_size")
        with s.fn.when(nbytes >= HUGE_ALLOCATION):
            start, stop = (address + (HUGE_PAGE - 1)) & -HUGE_PAGE, (address + nbytes) & -HUGE_PAGE
            s.call("madvise", start, stop - start, MADV_HUGEPAGE)


@contextmanager
def _launching(s: InstructionWriter) -> Iterator[None]:
    """Runs the block unless the launch has no blocks, inside a range of the profiler if that is on."""
    with s.fn.when(s[2] > 0):
        profiled = s.fn.variable(s.word(0))
        with s.fn.when(s[0].eq(s.object("True")), rarely=True):
            profiled.value = s.checked(s.call_python(s.object("begin_range"), s[1]))
        yield
        with s.fn.when(profiled.value.ne(0), rarely=True):
            ended = s.call_python(s.object("end_range"), profiled.value)
            s.release_by_call(profiled.value)
            s.release_by_call(s.checked(ended))


def launch_cpu(s: InstructionWriter) -> None:
    """Releases the GIL if the kernel is long enough to share among threads."""
    with _launching(s):
        s.gather(4, s.count - 4, s.scratch + 1)
        entry, params, parallel = s[3], s.scratch.address(), s.variable("parallel").load()
        team, thread = s.fn.variable(s.word(1)), s.fn.variable(s.word(0))
        with s.fn.when(s[2] > 1):
            thread.value = s.call("PyEval_SaveThread")
            with s.fn.when(parallel.ne(0)):
                team.value = s.call("get_num_threads").cast(int64)
        s.scratch.store(team.value)
        with s.fn.when(team.value > 1):
            s.fn.call_void(parallel.as_pointer(int64), [entry, params, team.value, s.word(0)])
        with s.fn.when(team.value <= 1):
            s.fn.call_void(entry.as_pointer(int64), [params])
        with s.fn.when(thread.value.ne(0)):
            s.call("PyEval_RestoreThread", thread.value)


def launch_cuda(s: InstructionWriter) -> None:
    def cuda(name: str, *args: Value) -> Value:
        function = (s.variable("cuda_functions") + CUDA_FUNCTIONS.index(name)).load()
        return s.fn.call(function.as_pointer(int64), args, int32)

    def struct(words: Sequence[Word]) -> Value:
        place = s.local(count=len(words))
        for index, word in enumerate(words):
            (place + index).store(s.word(word))
        return place.address()

    status = s.fn.variable(s.fn.constant(0, int32))
    with _launching(s):
        blocks, function, threads, early, context, stream = (s[operand] for operand in range(2, 8))
        count, current = s.count - 8, s.local()
        params, size = s.gather(8, count, s.scratch), struct([count * 8])
        buffer = struct([driver.LAUNCH_BUFFER, params, driver.LAUNCH_BUFFER_SIZE, size, driver.LAUNCH_END])
        extra = (count > 0).select(buffer, 0)
        # A launch blocks when the stream's queue is full.
        thread = s.call("PyEval_SaveThread")
        current.store(0)
        cuda("cuCtxGetCurrent", current.address())
        switch = current.load().ne(context)
        with s.fn.when(switch, rarely=True):
            status.value = cuda("cuCtxPushCurrent_v2", context)
        with s.fn.when(status.value.eq(0)):
            with s.fn.when(early.ne(0)):
                config = struct(driver.early_config(blocks, threads, stream, struct(driver.EARLY_ATTRIBUTE)))
                status.value = cuda("cuLaunchKernelEx", config, function, s.word(0), extra)
            with s.fn.when(early.eq(0)):
                shape = [s.word(extent).cast(int32) for extent in (blocks, 1, 1, threads, 1, 1, 0)]
                status.value = cuda("cuLaunchKernel", function, *shape, stream, s.word(0), extra)
            with s.fn.when(switch, rarely=True):
                cuda("cuCtxPopCurrent_v2", current.address())
        s.call("PyEval_RestoreThread", thread)
    with s.fn.when(status.value.ne(0), rarely=True):
        boxed = s.checked(s.call("PyLong_FromLongLong", status.value.cast(int64)))
        s.call_python(s.object("raise_launch_error"), boxed)
        s.release_by_call(boxed)
        s.leave("raised")
