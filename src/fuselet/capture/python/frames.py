"""Questions about the code that a trace is running: where it is, and whether it could catch an error."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterator
from types import CodeType, FrameType

from fuselet.capture.python import sources
from fuselet.capture.python.recorder import Recorder

_LIBRARIES = ("torch", "fuselet", *sys.stdlib_module_names - {"__main__", "test"})
_GENERATOR_EXIT = type(contextlib.contextmanager(lambda: iter(()))()).__exit__


def _followed(r: Recorder) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if id(frame.f_code) in r.originals:
            yield frame
        frame = frame.f_back


def location(r: Recorder) -> str | None:
    """The innermost line of the user's own code."""
    for frame in _followed(r):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{frame.f_lineno or frame.f_code.co_firstlineno}"
    return None


def is_inside(r: Recorder, package: str) -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(package) for frame in _followed(r))


def may_catch(r: Recorder) -> bool:
    """Whether the function's own code could catch an error from the call that it is making."""
    frames = list(_followed(r))
    for manager in r.managers:
        leave = sources.class_attribute(type(manager), "__exit__")
        if leave is _GENERATOR_EXIT and id(manager.gen.gi_code) in r.originals:  # type: ignore[attr-defined]
            frames.append(manager.gen.gi_frame)  # type: ignore[attr-defined]
        elif type(leave) is types.FunctionType and not _passes_errors_on(leave.__code__):
            return True
    places = (
        (frame.f_lineno, _catching_lines(r.originals[id(frame.f_code)][1])) for frame in frames if frame
    )
    # In Python 3.10 some instructions have no line.
    return any(line in catching if line else bool(catching) for line, catching in places)


@functools.lru_cache(maxsize=1024)
def _passes_errors_on(leave: CodeType) -> bool:
    """Whether an `__exit__` returns nothing but None and False."""
    for before, each in itertools.pairwise([None, *dis.get_instructions(leave)]):
        given = each if each and each.opname == "RETURN_CONST" else before
        if (
            each
            and each.opname.startswith("RETURN")
            and not (given and "CONST" in given.opname and not given.argval)
        ):
            return False
    return True


@functools.lru_cache(maxsize=1024)
def _catching_lines(code: CodeType) -> frozenset[int]:
    """Those inside a `try` with an `except`. `with` and `finally` pass the error on."""
    listing = list(dis.get_instructions(code))
    if sys.version_info < (3, 11):
        blocks = [
            (each.offset, each.argval, each.argval) for each in listing if each.opname == "SETUP_FINALLY"
        ]
    else:
        blocks = [entry[:3] for entry in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]

    def catches(handler: int, seen: frozenset[int]) -> bool:
        names = [each.opname for each in listing if each.offset >= handler]
        clause = list(itertools.takewhile(lambda name: name != "RERAISE", names))
        if "POP_TOP" in names[: 1 + (names[0] == "PUSH_EXC_INFO")] or any("EXC_MATCH" in n for n in clause):
            return True
        # From Python 3.11 on only the innermost handler is listed, and its own code has the next one out.
        outer = (target for start, end, target in blocks if start <= handler < end and target not in seen)
        return any(catches(target, seen | {target}) for target in outer)

    spans = [(start, end) for start, end, handler in blocks if catches(handler, frozenset())]
    return frozenset(
        line
        for first, last, line in code.co_lines()
        if line and any(a < last and first < b for a, b in spans)
    )
