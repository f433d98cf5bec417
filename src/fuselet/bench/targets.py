"""The goals that a suite states, and how they are judged against what was measured."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Literal


@dataclass(frozen=True)
class Score:
    measured: float
    met: bool
    cases: int
    worst: str | None
    """The case that gave `measured`; None for a mean."""


@dataclass(frozen=True)
class Goal:
    kind: Literal["faster", "within", "at most"]
    bound: float
    peer: str | None
    cases: tuple[str, ...]
    """Glob patterns of the cases that it covers."""
    mean: bool = False
    """Whether it binds the geometric mean, rather than each case."""

    def judge(self, values: Mapping[str, Mapping[str, float]], subject: str) -> Score | None:
        """Takes values by case and contender. None when no case has both sides of the comparison."""
        figures = {
            case: self._figure(row, subject)
            for case, row in values.items()
            if any(fnmatchcase(case, pattern) for pattern in self.cases)
            and subject in row
            and (self.peer is None or self.peer in row)
        }
        if not figures:
            return None
        more_is_better = self.kind == "faster"
        worst = None if self.mean else (min if more_is_better else max)(figures, key=figures.__getitem__)
        measured = geometric_mean(figures.values()) if worst is None else figures[worst]
        met = measured >= self.bound if more_is_better else measured <= self.bound
        return Score(measured, met, len(figures), worst)

    def _figure(self, row: Mapping[str, float], subject: str) -> float:
        if self.peer is None:
            return row[subject]
        if self.kind == "faster":
            return ratio(row[self.peer], row[subject])
        return ratio(row[subject], row[self.peer])


def faster(times: float, peer: str, *cases: str, mean: bool = False) -> Goal:
    """At least `times` as fast as `peer`, on `cases` or else on all."""
    return Goal("faster", times, peer, cases or ("*",), mean)


def within(times: float, peer: str, *cases: str) -> Goal:
    """At most `times` the figure of `peer`, which may be the floor."""
    return Goal("within", times, peer, cases or ("*",))


def at_most(value: float, *cases: str) -> Goal:
    """At most `value`, in the unit of the suite's meter."""
    return Goal("at most", value, None, cases or ("*",))


def ratio(a: float, b: float) -> float:
    return a / b if b else math.inf if a else 1.0


def geometric_mean(ratios: Iterable[float]) -> float:
    return math.exp(fmean(math.log(r) if r else -math.inf for r in ratios))
