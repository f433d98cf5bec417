"""Executables: all the launches of one call, fixed to its addresses, so that they run as one.

A program is recorded by running it with its launches put on a list and its allocations in an arena. Its
guards become a program of their own, which also holds each size, address and number to the recorded one.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fuselet import collector
from fuselet.runtime import interpreter, kernels, launching, private
from fuselet.runtime.arena import Arena
from fuselet.runtime.instructions import MISSING, Instruction, Op, Program, assemble
from fuselet.runtime.launcher import Launcher
from fuselet.runtime.program_cache import ProgramCache

Call = tuple[tuple[Any, ...], dict[str, Any]]

_FIRST_ARENA = 1 << 20
_ALL_READS = 3
_RETURN: Instruction = Op.RETURN, ()


class Routine:
    """One program that can be called, from Python or by another program. It gives MISSING if it misses."""

    def __init__(self, program: Program, *, only_launches: bool = False) -> None:
        self.program, self.only_launches = program, only_launches
        self._launcher = Launcher(missed)
        self._launcher.add(program)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._launcher.call(args, kwargs)


def missed(*_: object) -> Any:
    return MISSING


class Executable:
    """Each run writes over `result`, whose tensors lie in the arena. One thread runs it at a time."""

    def __init__(self, recording: _Recording, guards: Routine, result: Any) -> None:
        self._guards, self.result, self.kernels = guards, result, recording.kernels
        self.arena, self._plans = recording.arena.memory, recording.plans
        self.needed = recording.arena.needed
        self._failed, self._launch = recording.failed, recording.join()

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """MISSING unless this call would make the same launches. Otherwise its tensors, in nested tuples."""
        return self._guards(args, kwargs)

    def run(self) -> bool:
        """False if it stopped at an index that is out of range."""
        self._failed.value = 0
        self._launch()
        return not self._failed.value


def record(routine: Routine, call: Call, device: torch.device, nbytes: int = 0) -> Executable | None:
    """None if the call misses. No kernel runs. `nbytes` is a guess at the arena's size."""
    assert routine.only_launches
    recording = _Recording(Arena(nbytes or _FIRST_ARENA, device))
    try:
        with private.without_function_modes(), collector.paused():
            guards, result = recording.follow(routine.program, call)
    except _Missed:
        return None
    if recording.arena.needed > recording.arena.nbytes:
        return record(routine, call, device, recording.arena.needed)
    return Executable(recording, guards, result)


class _Missed(Exception):
    pass


class _Recording:
    def __init__(self, arena: Arena) -> None:
        self.arena, self.failed, self.kernels = arena, ctypes.c_int64(), 0
        self.plans: list[Program] = []
        """They keep their kernels loaded."""
        self._launches: list[Sequence[int]] = []
        self._calls: list[tuple[Routine, Call]] = []
        self._steps = list(interpreter.STEPS)
        for op in (Op.CALL, Op.REGION, Op.CHECK_REGION, Op.ALLOCATE, Op.LAUNCH_CPU, Op.LAUNCH_CUDA):
            self._steps[op] = getattr(self, f"_{op.name.lower()}")

    def follow(self, program: Program, call: Call) -> tuple[Routine, Any]:
        """Gives the guards of the call, with those of the calls inside it, and its result."""
        guards, frame = _FixedGuards(program), [*call, *program.frame[2:]]
        if interpreter.run([*guards.code, _RETURN], frame) is None:
            raise _Missed
        guards.fix_numbers(frame)
        fetched = frame.copy()  # No other object may take the `id` of one of these.
        outside = {id(fetched[register]): register for register in guards.owners}
        outer, self._calls = self._calls, []
        (result,) = self._run(program.code[program.guards :], frame)
        for routine, inner in self._calls:
            for value in _within(inner, outside):
                guards.fix_object(outside[id(value)], value)
            guards.ask(routine, inner)
        self._calls = outer
        return Routine(guards.finish()), result

    def _run(self, code: Sequence[Instruction], frame: list[Any]) -> list[Any]:
        uncommitted = (each for each in code if each[0] is not Op.COMMIT)
        if (results := interpreter.run(uncommitted, frame, self._steps)) is None:
            raise _Missed
        return results

    def _call(self, frame: list[Any], result: int, callee: int, keywords: int, *operands: int) -> None:
        function, args = frame[callee], [frame[operand] for operand in operands]
        if type(function) is Routine:
            guards, frame[result] = self.follow(function.program, (args[0], args[1]))
            self._calls.append((guards, _replaced(tuple(args), self.arena.untracked)))
        else:
            frame[result] = function(*args, **(frame[keywords] or {}))

    def _region(self, frame: list[Any], table: int, count: int, *registers: int) -> None:
        inputs = tuple(frame[register] for register in registers[:count])
        if (found := _fitting(frame[table], inputs)) is None:
            frame[table].plan(inputs)
            if (found := _fitting(frame[table], inputs)) is None:
                raise _Missed
        plan, own = found
        self.plans.append(plan)
        results = self._run(plan.code[plan.guards :], own)
        for register, value in zip(registers[count:], results):
            frame[register] = value

    def _check_region(self, frame: list[Any], *operands: int) -> None:
        from fuselet.targets.cpu.kernels.sequence import check_words

        flag = self.arena.take([1], [1], torch.bool)
        frame[operands[-1]] = flag.data_ptr()
        self._region(frame, *operands[:-1])
        self._launches.append(check_words(flag.data_ptr(), ctypes.addressof(self.failed)))

    def _allocate(self, frame: list[Any], result: int, address: int, *operands: int) -> None:
        _, dtype, _, *dims = operands
        values, ndim = [frame[dim] for dim in dims], len(dims) // 2
        frame[result] = self.arena.take(values[:ndim], values[ndim:], frame[dtype])
        frame[address] = frame[result].data_ptr()

    def _launch_cpu(self, frame: list[Any], _: int, name: int, blocks: int, entry: int, *params: int) -> None:
        from fuselet.targets.cpu.kernels.sequence import launch_words

        self._add(frame, blocks, launch_words(frame[blocks], frame[entry], [frame[each] for each in params]))

    def _launch_cuda(self, frame: list[Any], _: int, name: int, *operands: int) -> None:
        self._add(frame, operands[0], [frame[operand] for operand in operands])

    def _add(self, frame: list[Any], blocks: int, words: Sequence[int]) -> None:
        if frame[blocks] > 0:
            self.kernels += 1
            self._launches.append(words)

    def join(self) -> Callable[[], None]:
        if self.arena.memory.device.type == "cuda":
            from fuselet.targets.cuda.graphs import CudaGraph

            return CudaGraph(self._launches).launch
        from fuselet.targets.cpu.kernels.sequence import END, SEQUENCE

        words = array("q", [0, *(word for launch in self._launches for word in launch), END])
        entry = kernels.entry_point(SEQUENCE, kernels.target_for("cpu"))
        return lambda: launching.run_on_team(entry, words)


class _FixedGuards:
    """A program's guards, made to read all of each tensor's layout."""

    def __init__(self, program: Program) -> None:
        self._frame, self._bits = list(program.frame), program.bits()
        self.code: list[Instruction] = [
            (op, (*operands[:-1], _ALL_READS) if op is Op.TENSOR else operands)
            for op, operands in program.code[: program.guards]
        ]
        self._found = [operands[1] for op, operands in self.code if op is Op.TENSOR]
        self.owners = sorted(set(program.owners()) & {operands[0] for _, operands in self.code if operands})

    def fix_numbers(self, frame: list[Any]) -> None:
        for op, operands in list(self.code):
            count = 2 * operands[6] + 1 if op is Op.TENSOR else op in (Op.UNBOX_INT, Op.UNBOX_FLOAT)
            for register in range(operands[0], operands[0] + count):
                self.code.append((Op.CHECK_RANGE, (register, frame[register], frame[register], 1)))

    def fix_object(self, register: int, value: object) -> None:
        self.code.append((Op.CHECK_IS, (register, self._constant(value), 1)))

    def ask(self, guards: Routine, call: Call) -> None:
        answer = self._produce(Op.CALL, *map(self._constant, (guards, None, *call)))
        self.code.append((Op.CHECK_IS, (answer, self._constant(MISSING), 0)))
        self._found.append(answer)

    def finish(self) -> Program:
        self.code.append((Op.RETURN, (self._produce(Op.TUPLE, *self._found),)))
        return assemble(self._frame, self._bits, self.owners, self.code, len(self.code) - 1)

    def _produce(self, op: Op, *operands: int) -> int:
        self.owners.append(result := self._constant(None))
        self._bits[result] = 0
        self.code.append((op, (result, *operands)))
        return result

    def _constant(self, value: object) -> int:
        self._frame.append(value)
        self._bits.append(id(value))
        return len(self._frame) - 1


def _fitting(table: ProgramCache, inputs: Sequence[int]) -> tuple[Program, list[Any]] | None:
    """A region's program, and its frame after its guards. Like a profiler, a recording sees each launch."""
    steps = list(interpreter.STEPS)
    steps[Op.LOOKUP] = lambda frame, profiling, *_: frame.__setitem__(profiling, True)
    for program in table.programs:
        frame = [*inputs, *program.frame[len(inputs) :]]
        if interpreter.run([*program.code[: program.guards], _RETURN], frame, steps) is not None:
            return program, frame
    return None


def _parts(value: Any) -> Sequence[Any]:
    return list(value.values()) if type(value) is dict else value if type(value) in (tuple, list) else ()


def _within(value: Any, outside: dict[int, int]) -> Iterator[Any]:
    """The objects in a call's arguments that the guards have fetched."""
    if id(value) in outside:
        yield value
    else:
        for part in _parts(value):
            yield from _within(part, outside)


def _replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container whose parts all stay is not copied, since it may be one that the guards must read anew."""
    old = _parts(value)
    new = [_replaced(part, change) for part in old]
    if all(a is b for a, b in zip(old, new)):
        return change(value)
    return dict(zip(value, new)) if type(value) is dict else type(value)(new)
