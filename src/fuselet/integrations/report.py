"""What `patch` did to a model."""

from __future__ import annotations

import enum
import inspect
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple


class Status(enum.Enum):
    FUSED = "fused"
    ROUTED = "routed"
    LEFT = "left"
    WAITING = "waiting"


class Entry(NamedTuple):
    name: str
    """The module's name in the model. A function that it calls follows after a colon."""
    kind: str
    status: Status
    note: str


def line_of(function: Any) -> str:
    """Where a function, or else its class, is defined."""
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(inner).__name__


def located(reason: str, line: Callable[[], str]) -> str:
    """With the `line` in front, unless it already names one."""
    return reason if re.match(r".+?:\d+: ", reason) else f"{line()}: {reason}"


class PatchReport:
    """It follows the model: what is `waiting` moves to `replaced` or `left` on its first call."""

    def __init__(self, model: str, entries: Callable[[], list[Entry]]) -> None:
        self._model, self._entries = model, entries

    @property
    def replaced(self) -> dict[str, str]:
        """The name of each module or function that runs on fuselet's kernels, and how."""
        return self._with(Status.FUSED, Status.ROUTED)

    @property
    def left(self) -> dict[str, str]:
        """The name of each that stays as it was, and why."""
        return self._with(Status.LEFT)

    @property
    def waiting(self) -> list[str]:
        return list(self._with(Status.WAITING))

    def _with(self, *wanted: Status) -> dict[str, str]:
        entries = (entry for entry in self._entries() if entry.status in wanted)
        return {entry.name: f"{entry.kind}: {entry.note}" for entry in entries}

    def __repr__(self) -> str:
        counts = Counter(entry[1:] for entry in self._entries())
        lines = [f"fuselet.patch({self._model})"]
        for status in Status:
            for (kind, its_status, note), count in counts.items():
                if its_status is status:
                    lines.append(f"  {status.value:8}{count:4} × {kind}: {note}")
        return "\n".join(lines)
