"""What this process has done so far."""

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


# No lock, which a fork could leave held. CPython does not switch threads inside the `+=` below.
_totals = dict(vars(Stats()))


def count(name: str, amount: float = 1) -> None:
    _totals[name] += amount


def stats() -> Stats:
    """A snapshot of this process's counts."""
    return Stats(**_totals)
