"""Time to the first result, in fresh processes, with an empty disk cache and then with the one that left."""

from __future__ import annotations

import compileall
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median

import torch

from fuselet.bench.caches import empty_caches
from fuselet.bench.meters import SELF_TIMED, Call
from fuselet.bench.suite import COMPILE, FUSELET, Suite, Workload
from fuselet.bench.targets import at_most, faster

_BENCH = Path(__file__).parents[1]
_EMPTY = "empty cache"
_REPEATS = {FUSELET: 3, COMPILE: 1}  # a time of many seconds varies little

Times = Sequence[float]
"""The seconds that the first call of each function took, in the order of the calls."""

_CASES: dict[str, Callable[[Times], float]] = {
    "first_function": lambda times: times[0],
    "each_further_function": lambda times: fmean(times[1:]),
}


def suites(device: torch.device) -> Iterator[Suite]:
    def cases(warm: bool) -> dict[str, Callable[[], Workload]]:
        return {case: partial(_workload, case, device, warm) for case in _CASES}

    if device.type == "cuda":
        targets = [faster(40, COMPILE, "first_function"), at_most(0.040, "each_further_function")]
    else:
        targets = [faster(100, COMPILE, "first_function"), faster(30, COMPILE, "each_further_function")]
        targets.append(at_most(0.015, "each_further_function"))
    yield Suite(
        "startup/cold", "import and first call, empty cache", SELF_TIMED, cases(False), targets, [COMPILE]
    )
    targets = [faster(4, _EMPTY, "each_further_function")]
    yield Suite(
        "startup/warm", "import and first call, from disk", SELF_TIMED, cases(True), targets, [COMPILE]
    )


def _workload(case: str, device: torch.device, warm: bool) -> Workload:
    def timed(contender: str, warm: bool) -> Call:
        runs = _runs(contender, device)
        if isinstance(runs, str):
            raise RuntimeError(runs)
        return lambda: median(_CASES[case](run[warm]) for run in runs)

    contenders: dict[str, Callable[[], Call]] = {name: partial(timed, name, warm) for name in _REPEATS}
    has_cold_times = warm and not isinstance(_runs(FUSELET, device), str)
    yardsticks = {_EMPTY: timed(FUSELET, False)} if has_cold_times else {}
    return Workload(contenders, check=lambda seconds: None, yardsticks=yardsticks)  # the probe checks results


@cache
def _runs(contender: str, device: torch.device) -> list[tuple[Times, Times]] | str:
    """The cold and warm times of each repeat, or why there are none."""
    compileall.compile_dir(_BENCH.parent, quiet=2)  # as pip does when it installs
    try:
        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as pool:
            return list(pool.map(lambda _: _cold_then_warm(contender, device), range(_REPEATS[contender])))
    except subprocess.CalledProcessError as failure:
        errors = [line for line in failure.stderr.splitlines() if "Error: " in line or "Exception: " in line]
        return errors[-1] if errors else f"the probe ended with status {failure.returncode}"


def _cold_then_warm(contender: str, device: torch.device) -> tuple[Times, Times]:
    with empty_caches() as settings:
        command = [sys.executable, str(_BENCH / "probe.py"), contender, str(device)]

        def probe() -> Times:
            done = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
            return list(json.loads(done.stdout.splitlines()[-1]))

        return probe(), probe()
