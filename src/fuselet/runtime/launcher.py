"""What a fused function calls: it finds the program whose guards hold, and runs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuselet.runtime import interpreter
from fuselet.runtime.instructions import Program
from fuselet.runtime.table import Table

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Launcher:
    """`call(args, kwargs)` runs the first program that matches, or else `miss(args, kwargs)`.

    Read `call` anew each time: it starts as Python, and becomes a native builtin.
    """

    __slots__ = ("__weakref__", "_table", "call")

    def __init__(self, miss: Call, limit: int = 64) -> None:
        self._table = Table(miss, limit)
        self.call: Call = self._interpret

    @property
    def programs(self) -> tuple[Program, ...]:
        return self._table.programs

    def add(self, program: Program) -> None:
        """Past the limit, this drops the program that has gone unused for longest."""
        self._table.add(program)

    def remove(self, program: Program) -> None:
        self._table.discard(program)

    def clear(self) -> None:
        self._table.discard()

    def _interpret(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results = interpreter.dispatch(self._table, (args, kwargs))
        return self._table.miss(args, kwargs) if results is None else results[0]
