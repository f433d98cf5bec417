"""What this process has done so far."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    compiled: int = 0
    """Kernels compiled."""
    loaded: int = 0
    """Kernels loaded from the disk cache."""
    traces: int = 0
    """Times that a fused function's Python was captured."""
    fallbacks: int = 0
    """Calls that ran as plain torch."""
    compile_seconds: float = 0.0
    """Time spent scheduling, compiling and loading kernels."""


_totals = dict(vars(Stats()))
_lock = threading.Lock()


def count(name: str, amount: float = 1) -> None:
    with _lock:
        _totals[name] += amount


def stats() -> Stats:
    """A snapshot of this process's counts."""
    with _lock:
        return Stats(**_totals)
