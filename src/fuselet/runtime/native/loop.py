"""The native launcher's functions: its two ways in, the search of a table, and the loop over a program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fuselet.codegen.builder import Module, Pointer, Value, Variable
from fuselet.ir.dtypes import int64
from fuselet.runtime.instructions import Op, Program, ProgramHeader
from fuselet.runtime.native import launches, steps
from fuselet.runtime.native.writer import ExitCode, InstructionWriter, Writer
from fuselet.runtime.private import abi
from fuselet.runtime.program_cache import MISS, PROGRAMS

_WORDS_ON_THE_STACK = 160

# These are rare, or their time goes in the calls that they make.
_OUTLINED_OPS = (Op.CHECK_APART, Op.REAL, Op.LIST, Op.DICT, Op.LAUNCH_CUDA)


def emit(name: str, layout: abi.Offsets) -> Module:
    """The function `name` fills an array with the addresses of the builtin and the call slot."""
    module = Module()
    execute, dispatch = (module.function(inner, prefix="internal") for inner in ("execute", "dispatch"))
    launches.define_tuple_of_ints(module, layout)
    _execute(Writer(execute, layout))
    _dispatch(Writer(dispatch, layout))
    entries = [module.function(inner, prefix="internal") for inner in ("builtin", "call_slot")]
    _builtin(Writer(entries[0], layout))
    _call_slot(Writer(entries[1], layout))
    directory = module.function(name)
    addresses = directory.pointer_parameter(int64)
    for index, entry in enumerate(entries):
        (addresses + index).store(Pointer(directory, f"@{entry.name}", int64).address())
    directory.finish()
    return module


def emit_outlined(name: str, layout: abi.Offsets) -> Module:
    """`name(instruction, frame, scratch)` runs one of `_OUTLINED_OPS`. The loop calls it as "outlined"."""
    module = Module()
    w = Writer(module.function(name), layout)
    instruction, frame, scratch = (w.fn.parameter(int64).as_pointer(int64) for _ in range(3))
    step = InstructionWriter(w, frame, scratch, instruction + 2, (instruction + 1).load())
    for op in _cases(w, instruction, _OUTLINED_OPS, "failed"):
        _write(op, step)
        w.fn.finish(w.word(ExitCode.DONE))
    for label, code in (("failed", ExitCode.MISSED), ("raised", ExitCode.RAISED)):
        w.fn.begin(label)
        w.fn.finish(w.word(code))
    return module


def _cases(w: Writer, instruction: Pointer, ops: Sequence[Op], otherwise: str) -> Iterator[Op]:
    """Switches on the opcode, and begins the block of each of `ops` in turn."""
    cases = " ".join(f"i64 {op.value}, label %op.{op.name}" for op in ops)
    w.fn.emit(f"switch {instruction.load()}, label %{otherwise} [{cases}]")
    for op in ops:
        w.fn.begin(f"op.{op.name}")
        yield op


def _write(op: Op, step: InstructionWriter) -> None:
    getattr(launches if op >= Op.REGION else steps, op.name.lower())(step)


def _call_slot(w: Writer) -> None:
    """`(callee, args, kwargs or null)`, as `tp_call` is called. It replaces `NativeCallable.__call__`."""
    callee, args, kwargs = (w.fn.parameter(int64) for _ in range(3))
    # Dynamo, or a debugger, is watching this interpreter's frames, and must see that of `__call__`.
    evaluator = w.call("_PyInterpreterState_GetEvalFrameFunc", w.call("PyInterpreterState_Get"))
    with w.fn.when(evaluator.ne(w.variable("_PyEval_EvalFrameDefault").address()), rarely=True):
        w.give(w.call("python_call", callee, args, kwargs))
    launcher = w.call("PyObject_GetAttr", callee, w.object("launcher_name"))
    w.leave_if(launcher.eq(0), "raised")
    call = w.call("PyObject_GetAttr", launcher, w.object("call_name"))
    w.release(launcher)
    w.leave_if(call.eq(0), "raised")
    result = w.call_python(call, args, kwargs.eq(0).select(w.object("NO_KEYWORDS"), kwargs))
    w.release(call)
    w.fn.finish(result)
    w.fn.begin("raised")
    w.fn.finish(w.word(0))


def _builtin(w: Writer) -> None:
    """`(table, arguments, count)`, as METH_FASTCALL calls it."""
    table, arguments, count = (w.fn.parameter(int64) for _ in range(3))
    with w.fn.when(count.ne(2), rarely=True):
        w.call("PyErr_BadArgument")
        w.give(0)
    result = w.local()
    result.store(0)
    with w.fn.when(w.call("dispatch", table, arguments, count, result).eq(ExitCode.MISSED), rarely=True):
        w.give(w.call("PyObject_VectorcallDict", (w.list_items(table) + MISS).load(), arguments, count, 0))
    w.fn.finish(result.load())


def _dispatch(w: Writer) -> None:
    """`(table, inputs, count, results)` gives the outcome of the first program that does not miss."""
    table, inputs, count, results = (w.fn.parameter(int64) for _ in range(4))
    programs = w.retain((w.list_items(table) + PROGRAMS).load())
    with w.each(w.length(programs)) as position:
        outcome = w.call("execute", (w.tuple_items(programs) + position).load(), inputs, count, results)
        with w.fn.when(outcome.ne(ExitCode.MISSED)):
            with w.fn.when((position > 0) & outcome.eq(ExitCode.DONE), rarely=True):
                _promote(w, table, programs, position)
            w.release(programs)
            w.give(outcome)
    w.release(programs)
    w.fn.finish(w.word(ExitCode.MISSED))


def _promote(w: Writer, table: Value, programs: Value, position: Value) -> None:
    reordered = w.call("PyTuple_New", w.length(programs))
    with w.fn.when(reordered.eq(0)):
        w.call("PyErr_Clear")
    with w.fn.when(reordered.ne(0)):
        with w.each(w.length(programs)) as index:
            source = index.eq(0).select(position, index - (index <= position).cast(int64))
            (w.tuple_items(reordered) + index).store(w.retain((w.tuple_items(programs) + source).load()))
        slot = w.list_items(table) + PROGRAMS
        unchanged = slot.load().eq(programs)
        with w.fn.when(unchanged):
            slot.store(reordered)
        w.release_by_call(unchanged.select(programs, reordered))


def _execute(w: Writer) -> None:
    """`(program, inputs, count, results)` gives an outcome, and new references in `results` if it is done."""
    program, inputs, count, results = (w.fn.parameter(int64) for _ in range(4))
    words = w.field((w.tuple_items(program) + Program._fields.index("words")).load(), w.layout.bytes_data)
    registers, owner_count, longest = ((words + int(field)).load() for field in ProgramHeader)
    first_frame = words + len(ProgramHeader)
    owners = first_frame + registers
    is_long = registers + longest > _WORDS_ON_THE_STACK
    place = w.fn.variable(w.local(count=_WORDS_ON_THE_STACK).address())
    with w.fn.when(is_long, rarely=True):
        place.value = w.call("PyMem_Malloc", (registers + longest) * 8)
        with w.fn.when(place.value.eq(0), rarely=True):
            w.call("PyErr_NoMemory")
            w.give(ExitCode.RAISED)
    memory = place.value
    w.call("memcpy", memory, first_frame, registers * 8)
    w.call("memcpy", memory, inputs, count * 8)
    frame, outcome, commit = memory.as_pointer(int64), w.local(), w.local()
    commit.store(0)

    def step_at(address: Value) -> InstructionWriter:
        instruction = address.as_pointer(int64)
        return InstructionWriter(w, frame, frame + registers, instruction + 2, (instruction + 1).load())

    position = Variable((owners + owner_count).address())
    with w.fn.repeat(lambda: w.word(1).ne(0), position):
        here = position.value
        step = step_at(here)
        position.value = (step.operands + step.count).address()
        for op in _cases(w, here.as_pointer(int64), [op for op in Op if op not in _OUTLINED_OPS], "other"):
            if op is Op.COMMIT:
                commit.store(here)
            elif op is Op.RETURN:
                _return(step, results.as_pointer(int64))
                outcome.store(ExitCode.DONE)
                w.leave("ended")
            else:
                _write(op, step)
            w.fn.jump("next")
        w.fn.begin("other")
        code = w.call("outlined", here, frame, step.scratch)
        step.raise_if(code.eq(ExitCode.RAISED))
        step.fail_if(code.eq(ExitCode.MISSED))
        w.fn.jump("next")
        w.fn.begin("next")
    w.fn.jump("failed")

    w.fn.begin("failed")
    outcome.store(ExitCode.MISSED)
    w.leave_if(commit.load().eq(0), "ended")
    _call_handler(step_at(commit.load()), results.as_pointer(int64))
    outcome.store(ExitCode.DONE)
    w.fn.jump("ended")

    w.fn.begin("raised")
    outcome.store(ExitCode.RAISED)
    w.fn.jump("ended")

    w.fn.begin("ended")
    with w.each(owner_count) as index:
        w.release((frame + (owners + index).load()).load())
    with w.fn.when(is_long, rarely=True):
        w.call("PyMem_Free", memory)
    w.fn.finish(outcome.load())


def _return(s: InstructionWriter, results: Pointer) -> None:
    with s.each(s.count) as index:
        (results + index).store(s.retain(s[index]))


def _call_handler(s: InstructionWriter, results: Pointer) -> None:
    arguments = s.gather(1, s.count - 1, s.scratch)
    results.store(s.checked(s.call("PyObject_VectorcallDict", s[0], arguments, s.count - 1, 0)))
