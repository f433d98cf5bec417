"""Runs cases in another process: to compile peers in parallel, or to measure under other settings."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Literal

import torch

from fuselet.bench import suites
from fuselet.bench.measuring import measure
from fuselet.bench.suite import COMPILE, CaseResult, Suite

Job = tuple[str, str]
"""The names of a suite and of one of its cases."""

_ROW_MARK = "row: "


class WorkerDied(RuntimeError):
    """A worker process ended before it had done all its jobs."""


def run_elsewhere(
    action: Literal["measure", "compile"],
    jobs: Sequence[Job],
    device: torch.device,
    peers: Collection[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Iterator[CaseResult]:
    """Yields a row as each job ends."""
    request = json.dumps([action, jobs, str(device), list(peers), torch.get_num_threads()])
    command = [sys.executable, "-m", "fuselet.bench.worker", request]
    settings = {**os.environ, **(environment or {})}
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(
            command, env=settings, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process:
            assert process.stdout is not None
            for line in process.stdout:
                if line.startswith(_ROW_MARK):
                    yield CaseResult(**json.loads(line.removeprefix(_ROW_MARK)))
        if process.returncode:
            log.seek(0)
            raise WorkerDied(" ".join([f"exit status {process.returncode}", *log.read().splitlines()[-1:]]))


def compile_peer(suite: Suite, case: str) -> CaseResult:
    """Fills Inductor's disk cache. A failure is reported when the case is measured."""
    with contextlib.suppress(Exception):
        suite.cases[case]().contenders[COMPILE]()()
    return CaseResult(case)


def _serve(action: str, jobs: Sequence[Job], device_name: str, peers: Sequence[str], threads: int) -> None:
    device = torch.device(device_name)
    torch.set_num_threads(threads)
    if device.index is not None and device.type == "cuda":
        torch.cuda.set_device(device)
    by_name = {suite.name: suite for suite in suites.discover(device)}
    for name, case in jobs:
        suite = by_name[name]
        row = measure(suite, case, device, peers) if action == "measure" else compile_peer(suite, case)
        print(f"\n{_ROW_MARK}{json.dumps(asdict(row))}", flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
