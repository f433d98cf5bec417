"""Chooses cases and runs them, suite by suite."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import filter as matching

import torch
from tqdm import tqdm

from fuselet.bench.measuring import measure
from fuselet.bench.meters import SELF_TIMED
from fuselet.bench.suite import COMPILE, FUSELET, CaseResult, Results, Suite
from fuselet.bench.worker import Job, WorkerDied, compile_peer, run_elsewhere

_MOST_WORKERS = 12


class BadChoice(ValueError):
    """The benchmark has no such case, peer or device."""


def select(suites: Sequence[Suite], patterns: Sequence[str]) -> list[Suite]:
    """Keeps the cases that any pattern names, or all when there are no patterns.

    A case's full name is like `forward/large/rms_norm/bfloat16`. A pattern gives any of those parts,
    or globs of them, joined by slashes.
    """
    if not patterns:
        return list(suites)
    for pattern in patterns:
        if not any(_names(pattern, suite, case) for suite in suites for case in suite.cases):
            raise BadChoice(f"no case matches {pattern!r}; --list shows them all")
    narrowed = (
        replace(s, cases={c: s.cases[c] for c in s.cases if any(_names(p, s, c) for p in patterns)})
        for s in suites
    )
    return [suite for suite in narrowed if suite.cases]


def choose_peers(suites: Sequence[Suite], only: Sequence[str] | None, without: Sequence[str]) -> set[str]:
    known = {peer for suite in suites for peer in suite.peers}
    for peer in (*(only or ()), *without):
        if peer not in known:
            raise BadChoice(f"there is no peer {peer!r}; the peers are {', '.join(sorted(known))}")
    return set(known if only is None else only) - set(without)


def run(suites: Sequence[Suite], device: torch.device, peers: Collection[str]) -> Iterator[Results]:
    """Yields each suite's table as soon as it is complete."""
    if COMPILE in peers:
        _compile_ahead(suites, device)
    for suite in suites:
        rows = tqdm(_rows(suite, device, peers), suite.name, len(suite.cases), leave=False, disable=None)
        yield Results(suite, list(rows))


def _names(pattern: str, suite: Suite, case: str) -> bool:
    parts = f"{suite.name}/{case}".split("/")
    return all(matching(parts, wanted) for wanted in pattern.split("/"))


def _rows(suite: Suite, device: torch.device, peers: Collection[str]) -> Iterator[CaseResult]:
    if not suite.environment:
        for case in suite.cases:
            yield measure(suite, case, device, peers)
            if device.type == "cuda":
                torch.cuda.empty_cache()  # the pools of the case's CUDA graphs serve nothing else
        return
    jobs = [(suite.name, case) for case in suite.cases]
    done = 0
    try:
        for row in run_elsewhere("measure", jobs, device, peers, suite.environment):
            done += 1
            yield row
    except WorkerDied as error:
        yield from (CaseResult(case, problems={FUSELET: f"failed: {error}"}) for _, case in jobs[done:])


def _compile_ahead(suites: Sequence[Suite], device: torch.device) -> None:
    """`torch.compile` takes most of a run, so spare cores fill its disk cache before anything is timed."""
    suites = [s for s in suites if COMPILE in s.peers and s.meter is not SELF_TIMED and not s.environment]
    jobs = [(suite.name, case) for suite in suites for case in suite.cases]
    workers = min(_MOST_WORKERS, (os.cpu_count() or 1) * 3 // 4, len(jobs) // 2)
    if workers < 2:
        return
    progress = tqdm(desc=f"{COMPILE} in {workers} processes", total=len(jobs) - 1, leave=False, disable=None)

    def compile_share(share: Sequence[Job]) -> None:
        with contextlib.suppress(WorkerDied):  # what is left is compiled when it is measured
            for _ in run_elsewhere("compile", share, device):
                progress.update()

    with progress, ThreadPoolExecutor(workers) as pool:
        pool.map(compile_share, [jobs[1 + k :: workers] for k in range(workers)])
        compile_peer(suites[0], jobs[0][1])  # meanwhile, Inductor starts up in this process too
