"""A progress bar on standard error."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_WIDTH = 24
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """Draws only on a terminal, so that logs hold just the tables."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
        self._start = time.monotonic()
        self._lock = threading.Lock()
        self._draw("")

    def during(self, label: str, step: Callable[[], T]) -> T:
        self._draw(label)
        result = step()
        self.advance(label)
        return result

    def advance(self, label: str) -> None:
        with self._lock:
            self._done += 1
            self._draw(label)

    def clear(self) -> None:
        self._show("")

    def _draw(self, label: str) -> None:
        bar = "#" * (_WIDTH * self._done // max(self._total, 1))
        minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
        self._show(f"[{bar:.<{_WIDTH}}] {self._done}/{self._total} {minutes}:{seconds:02} {label}")

    def _show(self, line: str) -> None:
        if sys.stderr.isatty():
            print(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr)
            sys.stderr.flush()
