"""Runs programs in Python: a region's first run, and every call where native code cannot be used.

Each instruction is a function of the frame and its operands, which returns True if it fails.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import torch

from fuselet.ir import reals
from fuselet.runtime import launching, private
from fuselet.runtime.instructions import (
    INT_MAX,
    INT_MIN,
    MISSING,
    NO_KEYWORDS,
    REAL_OPERATORS,
    Holder,
    Instruction,
    Op,
    Program,
)
from fuselet.runtime.overlap import clash
from fuselet.runtime.program_cache import ProgramCache

Frame = list[Any]
Steps = list[Callable[..., bool | None] | None]


def execute(program: Program, inputs: Sequence[Any]) -> list[Any] | None:
    """The program's results, or None if it misses."""
    frame = program.frame.copy()
    frame[: len(inputs)] = inputs
    return run(program.code, frame)


def run(code: Iterable[Instruction], frame: Frame, steps: Steps | None = None) -> list[Any] | None:
    commit: tuple[int, ...] = ()
    steps = steps or STEPS
    for op, operands in code:
        if (step := steps[op]) is not None:
            if step(frame, *operands):
                break
        elif op is Op.COMMIT:
            commit = operands
        else:
            return [frame[register] for register in operands]
    if not commit:
        return None
    handler, *args = [frame[register] for register in commit]
    return [handler(*args)]


def call(program: Program, args: tuple[Any, ...]) -> Any:
    """The result of a function's program, or MISSING if a check before the commit fails."""
    results = execute(program, (args, NO_KEYWORDS))
    return MISSING if results is None else results[0]


def dispatch(table: ProgramCache, inputs: Sequence[Any]) -> list[Any] | None:
    """The results of the first program that does not miss."""
    programs = table.programs
    for position, program in enumerate(programs):
        if (results := execute(program, inputs)) is not None:
            if position:
                table.promote(programs, position)
            return results
    return None


# Reading Python's state


def _item(frame: Frame, result: int, sequence: int, index: int) -> bool:
    items = frame[sequence]
    for kind in (tuple, list):
        if issubclass(type(items), kind) and 0 <= index < kind.__len__(items):
            frame[result] = kind.__getitem__(items, index)
            return False
    return True


def _lookup(frame: Frame, result: int, mapping: int, key: int) -> bool:
    if not issubclass(type(frame[mapping]), dict):
        return True
    frame[result] = dict.get(frame[mapping], frame[key], MISSING)
    return False


def _attribute(frame: Frame, result: int, owner: int, name: int, get: Callable[..., Any] = getattr) -> None:
    try:
        frame[result] = get(frame[owner], frame[name])
    except (AttributeError, ValueError):
        frame[result] = MISSING


def _own_attribute(frame: Frame, result: int, owner: int, name: int) -> None:
    _attribute(frame, result, owner, name, object.__getattribute__)


def _class_attribute(frame: Frame, result: int, owner: int, name: int) -> bool:
    if not issubclass(type(frame[owner]), type):
        return True
    namespaces = map(vars, frame[owner].__mro__)
    frame[result] = next((names[frame[name]] for names in namespaces if frame[name] in names), MISSING)
    return False


def _unbox_int(frame: Frame, result: int, value: int) -> bool:
    return type(frame[value]) is not int or _store_integer(frame, result, frame[value])


def _unbox_float(frame: Frame, result: int, value: int) -> bool:
    return type(frame[value]) is not float or _store_integer(frame, result, reals.to_bits(frame[value]))


def _tensor(frame: Frame, first: int, value: int, kind: int, dtype: int, *expected: int) -> bool:
    keys, device, ndim, requires_grad, itemsize, reads = expected
    tensor = frame[value]
    if type(tensor) is not frame[kind] or private.dispatch_keys(tensor) != keys:
        return True
    with private.without_function_modes():
        found = tensor.dtype, tensor.get_device(), tensor.dim(), tensor.requires_grad
        if found != (frame[dtype], device, ndim, requires_grad):
            return True
        if reads > 0:
            frame[first : first + ndim] = sizes = tensor.shape
        if reads > 1:
            frame[first + ndim : first + 2 * ndim] = strides = tensor.stride()
        if reads > 2:
            if not launching.covers(tensor, sizes, strides):
                return True
            frame[first + 2 * ndim] = address = tensor.data_ptr()
            return bool(address % itemsize or (address == 0 and 0 not in sizes))
    return False


# Checks


def _check_type(frame: Frame, value: int, kind: int) -> bool:
    return type(frame[value]) is not frame[kind]


def _check_is(frame: Frame, a: int, b: int, wanted: int) -> bool:
    return (frame[a] is frame[b]) != wanted


def _check_holds(frame: Frame, *operands: int) -> bool:
    for holder, owner, key, expected in zip(*[iter(operands)] * 4):
        found = [None, frame[owner], frame[key]]
        if holder == Holder.FUNCTION:
            found[0] = frame[owner].__code__ if type(frame[owner]) is FunctionType else MISSING
        elif (_lookup if holder == Holder.DICT else _class_attribute)(found, 0, 1, 2):
            return True
        if found[0] is not frame[expected]:
            return True
    return False


def _check_equals(frame: Frame, value: int, expected: int) -> bool:
    a, b = frame[value], frame[expected]
    try:
        return not (a is b or (type(a) is type(b) and a == b))
    except Exception:
        return True


def _check_length(frame: Frame, value: int, length: int) -> bool:
    try:
        return len(frame[value]) != length
    except Exception:
        return True


def _check_range(frame: Frame, value: int, lowest: int, highest: int, wanted: int) -> bool:
    return bool((lowest <= frame[value] <= highest) != wanted)


def _check_same(frame: Frame, a: int, b: int) -> bool:
    return bool(frame[a] != frame[b])


def _check_apart(frame: Frame, *spans: int) -> bool:
    starts, stops = ([frame[register] for register in spans[first::3]] for first in range(2))
    return clash(zip(starts, stops, spans[2::3]))


def _check_modes(frame: Frame, included: int, excluded: int, grad: int, count: int, dtype: int) -> bool:
    found = *private.thread_dispatch_keys(), torch.is_grad_enabled(), private.function_mode_count()
    return found != (included, excluded, grad, count) or torch.get_default_dtype() is not frame[dtype]


# Arithmetic


def _store_integer(frame: Frame, result: int, value: int) -> bool:
    frame[result] = value
    return not INT_MIN <= value <= INT_MAX


def _multiply_add(frame: Frame, result: int, a: int, b: int, c: int) -> bool:
    return _store_integer(frame, result, frame[a] * frame[b] + frame[c])


def _floor_divide(frame: Frame, result: int, a: int, b: int) -> bool:
    return frame[b] == 0 or _store_integer(frame, result, frame[a] // frame[b])


def _to_float(frame: Frame, result: int, value: int) -> None:
    frame[result] = reals.to_bits(float(frame[value]))


def _real(frame: Frame, result: int, operator: int, a: int, b: int) -> bool:
    try:
        value = reals.OPERATORS[REAL_OPERATORS[operator]](
            reals.from_bits(frame[a]), reals.from_bits(frame[b])
        )
    except ArithmeticError:
        return True
    if type(value) is complex:
        return True
    frame[result] = int(value) if type(value) is bool else reals.to_bits(value)
    return False


# Making objects


def _box_int(frame: Frame, result: int, value: int) -> None:
    frame[result] = frame[value]


def _box_float(frame: Frame, result: int, value: int) -> None:
    frame[result] = reals.from_bits(frame[value])


def _tuple(frame: Frame, result: int, *items: int) -> None:
    frame[result] = tuple([frame[item] for item in items])


def _list(frame: Frame, result: int, *items: int) -> None:
    frame[result] = [frame[item] for item in items]


def _dict(frame: Frame, result: int, *pairs: int) -> None:
    frame[result] = {frame[key]: frame[value] for key, value in zip(pairs[::2], pairs[1::2])}


def _call(frame: Frame, result: int, callee: int, keywords: int, *arguments: int) -> None:
    frame[result] = frame[callee](*[frame[argument] for argument in arguments], **(frame[keywords] or {}))


def _release(frame: Frame, *registers: int) -> None:
    for register in registers:
        frame[register] = None


# Running kernels


def _region(frame: Frame, table: int, count: int, *registers: int) -> None:
    inputs = tuple([frame[register] for register in registers[:count]])
    if (results := dispatch(frame[table], inputs)) is None:
        results = frame[table].miss(inputs)
    for register, value in zip(registers[count:], results):
        frame[register] = value


def _check_region(frame: Frame, *operands: int) -> bool:
    frame[operands[-1]] = ctypes.addressof(flag := ctypes.c_bool())
    _region(frame, *operands[:-1])
    return flag.value


def _allocate(
    frame: Frame, result: int, address: int, allocator: int, dtype: int, huge: int, *dims: int
) -> None:
    values, ndim = tuple([frame[dim] for dim in dims]), len(dims) // 2
    frame[result] = tensor = frame[allocator](values[:ndim], values[ndim:], frame[dtype])
    with private.without_function_modes():
        frame[address] = tensor.data_ptr()
        if huge:
            launching.advise_huge_pages(frame[address], tensor.nbytes)


def _launcher(launch: Callable[..., None]) -> Callable[..., None]:
    def step(frame: Frame, profiling: int, name: int, *registers: int) -> None:
        values = [frame[register] for register in registers]
        if values[0] > 0 and frame[profiling] is True:
            with private.profiler_range(frame[name]):
                launch(*values)
        elif values[0] > 0:
            launch(*values)

    return step


_launch_cpu, _launch_cuda = _launcher(launching.launch_cpu), _launcher(launching.launch_cuda)

STEPS: Steps = [None if op in (Op.COMMIT, Op.RETURN) else globals()[f"_{op.name.lower()}"] for op in Op]
