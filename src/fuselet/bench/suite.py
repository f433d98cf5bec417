"""What a benchmark is made of: a suite holds cases, and a case builds a workload for each contender."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuselet.bench.meters import Call, Meter
from fuselet.bench.targets import Goal

FUSELET = "fuselet"
FLOOR = "floor"
EAGER = "eager"
COMPILE = "torch.compile"


@dataclass(frozen=True)
class Workload:
    contenders: Mapping[str, Callable[[], Call]]
    """Makers of the call to measure, for fuselet and each peer. Only those that were chosen are made."""
    floor_bytes: int = 0
    """The bytes that must move or, under a memory meter, that must be held."""
    check: Callable[[Any], None] | None = None
    """Given the result of a contender's second call, raises `Mismatch` if it is wrong.
    By default the suite's first peer gives the right result."""
    yardsticks: Mapping[str, Call] = field(default_factory=dict)
    """Calls that do other work, and are measured alongside because a target refers to them."""


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    meter: Meter
    cases: Mapping[str, Callable[[], Workload]]
    targets: Sequence[Goal] = ()
    peers: Sequence[str] = (EAGER, COMPILE)
    environment: Mapping[str, str] = field(default_factory=dict)
    """Settings that torch reads only once. A suite that has any runs in a process of its own."""


@dataclass
class CaseResult:
    """What was measured for one case."""

    case: str
    values: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """Why a contender has no value or, for a peer that has one, how its result was off."""


@dataclass(frozen=True)
class Results:
    suite: Suite
    rows: Sequence[CaseResult]

    @property
    def values(self) -> dict[str, dict[str, float]]:
        """By case, then by contender."""
        return {row.case: row.values for row in self.rows}
