"""Measures one case: checks each contender, then samples them in turn."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from fuselet.bench.checking import Mismatch, close_to
from fuselet.bench.meters import Call, Sampler, capturable_stream
from fuselet.bench.suite import FLOOR, FUSELET, CaseResult, Suite, Workload


def measure(suite: Suite, case: str, device: torch.device, peers: Collection[str]) -> CaseResult:
    """A contender that fails is noted and left out, as is a wrong fuselet. A wrong peer is only noted."""
    torch.manual_seed(0)
    row = CaseResult(case)
    with capturable_stream(device):
        try:
            workload = suite.cases[case]()
        except (ImportError, torch.OutOfMemoryError) as error:
            row.problems["set-up"] = f"failed: {_first_line(error)}"
        else:
            row.values = suite.meter.medians(_samplers(suite, workload, device, peers, row.problems))
    return row


def _samplers(
    suite: Suite, workload: Workload, device: torch.device, peers: Collection[str], problems: dict[str, str]
) -> dict[str, Sampler]:
    check = workload.check or close_to(lambda: _second_result(workload.contenders[suite.peers[0]]()))
    samplers: dict[str, Sampler] = {}
    if workload.floor_bytes:
        samplers[FLOOR] = suite.meter.floor(workload.floor_bytes, device)
    for name, call in workload.yardsticks.items():
        samplers[name] = suite.meter.sampler(call, device)
    for name in [*(peer for peer in suite.peers if peer in peers and peer in workload.contenders), FUSELET]:
        try:
            call = workload.contenders[name]()
            try:
                check(_second_result(call))
            except Mismatch as mismatch:
                problems[name] = f"wrong: {mismatch}"
                if name == FUSELET:
                    continue
            samplers[name] = suite.meter.sampler(call, device)
        except Exception as error:
            problems[name] = f"failed: {_first_line(error)}"
    return samplers


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _second_result(call: Call) -> Any:
    """The first call compiles; the second takes the path that will be timed."""
    call()
    return call()
