"""A bounded set of programs to try in turn, the most recently used first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuselet.runtime.instructions import Program

PROGRAMS, MISS = range(2)


class ProgramCache(list[Any]):
    """A list of two, so that native code can read it: a tuple of programs, and what to call if all miss.

    The tuple is replaced and never changed. A running call holds on to its own, whatever other threads do.
    There is no lock: a race can lose a program or bring one back, and each checks for itself that it applies.
    """

    __slots__ = ("limit", "plan")

    plan: Callable[[tuple[int, ...]], None]
    """Of a region's table: adds programs for these inputs, and runs nothing."""

    def __init__(self, miss: Callable[..., Any], limit: int) -> None:
        super().__init__([(), miss])
        self.limit = limit

    @property
    def programs(self) -> tuple[Program, ...]:
        return self[PROGRAMS]  # type: ignore[no-any-return]

    @property
    def miss(self) -> Callable[..., Any]:
        return self[MISS]  # type: ignore[no-any-return]

    def add(self, program: Program) -> None:
        self[PROGRAMS] = (program, *self.programs[: self.limit - 1])

    def discard(self, program: Program | None = None) -> None:
        """Removes one program, or all."""
        self[PROGRAMS] = tuple(p for p in self.programs if program is not None and p is not program)

    def promote(self, seen: tuple[Program, ...], position: int) -> None:
        reordered = (seen[position], *seen[:position], *seen[position + 1 :])
        if self[PROGRAMS] is seen:
            self[PROGRAMS] = reordered
