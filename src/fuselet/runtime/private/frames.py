"""The variables of a frame that the profiling hook has been called for.

Before Python 3.13 `f_locals` is a copy, which is written back when the hook returns. That would undo what
the hook had stored in a closure's cells meanwhile.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

_IS_COPY, _IS_ALWAYS_COPIED = sys.version_info < (3, 13), sys.version_info < (3, 11)


def set_variables(frame: FrameType, values: Mapping[str, Any]) -> None:
    variables = frame.f_locals
    for name, value in values.items():
        variables[name] = value
    if _IS_COPY:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def keep_cells(frame: FrameType, event: str) -> None:
    """The hook's last act. From Python 3.11 on there is a copy only if it asked, as it may on a call."""
    if _IS_COPY and (_IS_ALWAYS_COPIED or event == "call") and frame.f_code.co_freevars:
        frame.f_locals  # noqa: B018 - reading it renews the copy
