"""What a fused function calls: it finds the program whose guards hold, and runs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from fuselet.runtime import interpreter, native
from fuselet.runtime.instructions import Program
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.program_cache import ProgramCache

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Launcher:
    """`call(args, kwargs)` runs the first program that matches, or else `miss(args, kwargs)`.

    Read `call` anew each time: it is Python until the process has a program, and then a native builtin.
    """

    __slots__ = ("__weakref__", "_table", "call")

    def __init__(self, miss: Call, limit: int = 64) -> None:
        self._table = ProgramCache(miss, limit)
        self.call: Call = native.binder(self._table) if native.binder else self._interpret

    @property
    def programs(self) -> tuple[Program, ...]:
        return self._table.programs

    def add(self, program: Program) -> None:
        """Past the limit, this drops the program that has gone unused for longest."""
        self._table.add(program)
        # Now, so that no later call waits for it. Its self-test must not end up in someone's trace.
        if not (native.binder or native.refusal or ThreadModes.current().intercepted):
            native.load()
        if native.binder:
            self.call = native.binder(self._table)

    def remove(self, program: Program) -> None:
        self._table.discard(program)

    def clear(self) -> None:
        self._table.discard()

    def _interpret(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if native.binder:
            self.call = native.binder(self._table)
            return self.call(args, kwargs)
        if (results := interpreter.dispatch(self._table, (args, kwargs))) is None:
            return self._table.miss(args, kwargs)
        return results[0]


class NativeCallable:
    """Calls go to its launcher, but Dynamo traces `__wrapped__`. Native code skips even this `__call__`."""

    __slots__ = ("_fuselet_launcher",)

    _fuselet_launcher: Launcher
    __wrapped__: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        if cls.__call__ is NativeCallable.__call__:
            native.take_calls_of(cls)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._fuselet_launcher.call(args, kwargs)
