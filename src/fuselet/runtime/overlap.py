"""Finds whether anything written overlaps anything else, among many spans of memory."""

from __future__ import annotations

import math
from collections.abc import Iterable


def clash(spans: Iterable[tuple[int, int, int]]) -> bool:
    """Whether a written span shares a byte with another. Each is a start, a stop and 1 if it is written."""
    any_end = written_end = -math.inf
    for start, stop, written in sorted(spans):
        if start < stop:
            if start < (any_end if written else written_end):
                return True
            any_end, written_end = max(any_end, stop), stop if written else written_end
    return False
