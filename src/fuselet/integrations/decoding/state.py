"""What a patched language model keeps for decoding, and what it reports."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from fuselet.integrations.report import located

_LIBRARIES = ("fuselet", "torch", "transformers", "peft", "accelerate", "kernels")

is_left_alone = contextvars.ContextVar("is_left_alone", default=False)


class Decoding:
    """`note` says how the latest token was made, or why not as a whole step."""

    def __init__(self) -> None:
        self.is_engaged, self.note = False, ""
        self.decoder: Any = None

    def engage(self, note: str) -> None:
        self.is_engaged, self.note = True, note

    def decline(self, reason: str) -> None:
        self.is_engaged, self.note = False, located(reason, _callers_line)


def _callers_line() -> str:
    """Of the call that the user made."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return "?"


@contextlib.contextmanager
def left_alone() -> Iterator[None]:
    """Calls of the model run its own forward."""
    token = is_left_alone.set(True)
    try:
        yield
    finally:
        is_left_alone.reset(token)
