"""Results as text and as JSON."""

from __future__ import annotations

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from tabulate import tabulate

import fuselet
from fuselet.bench.meters import Unit
from fuselet.bench.suite import FLOOR, FUSELET, Results
from fuselet.bench.targets import Goal, Score, ratio

_SCALES: dict[Unit, Sequence[tuple[float, str]]] = {
    "seconds": ((1, " s"), (1e-3, " ms"), (1e-6, " µs")),
    "bytes": ((2**30, " GiB"), (2**20, " MiB"), (2**10, " KiB"), (1, " B")),
    "count": ((1, ""),),
}


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{_processor()}, {torch.get_num_threads()} threads"
    return f"{hardware}; torch {torch.__version__}, fuselet {fuselet.__version__}"


def as_text(table: Results) -> str:
    suite = table.suite
    cells = tabulate(
        _cells(table), tablefmt="plain", stralign="right", colalign=["left"], disable_numparse=True
    )
    lines = [f"{suite.name}: {suite.title} ({suite.meter.name})", *cells.splitlines()]
    lines += [_target_line(target, table) for target in suite.targets]
    cases_by_problem: dict[str, list[str]] = {}
    for row in table.rows:
        for name, problem in row.problems.items():
            cases_by_problem.setdefault(f"{name} {problem}", []).append(row.case)
    for problem, cases in cases_by_problem.items():
        lines.append(f"! {cases[0] if len(cases) == 1 else f'{len(cases)} cases'}: {problem}")
    return "\n  ".join(lines)


def summary(tables: Sequence[Results]) -> str:
    verdicts = [target.judge(table.values, FUSELET) for table in tables for target in table.suite.targets]
    judged = [verdict.met for verdict in verdicts if verdict]
    text = f"{sum(judged)} of {len(judged)} measured targets met"
    return f"{text}; fuselet failed or was wrong in {n} cases" if (n := failures(tables)) else text


def failures(tables: Sequence[Results]) -> int:
    return sum(FUSELET in row.problems for table in tables for row in table.rows)


def as_json(tables: Sequence[Results], machine: str) -> str:
    suites = [
        {
            "name": table.suite.name,
            "title": table.suite.title,
            "meter": table.suite.meter.name,
            "unit": table.suite.meter.unit,
            "peers": list(table.suite.peers),
            "rows": [asdict(row) for row in table.rows],
            "targets": [
                {**asdict(target), "verdict": (v := target.judge(table.values, FUSELET)) and asdict(v)}
                for target in table.suite.targets
            ],
        }
        for table in tables
    ]
    return json.dumps({"machine": machine, "suites": suites}, indent=1) + "\n"


def quantity(value: float, unit: Unit) -> str:
    scale, suffix = next((entry for entry in _SCALES[unit] if value >= entry[0]), _SCALES[unit][-1])
    return _three_digits(value / scale) + suffix


def times(factor: float) -> str:
    return _three_digits(factor) + "×"


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 or not value else f"{value:.{1 if value >= 9.995 else 2}f}"


def _cells(table: Results) -> list[list[str]]:
    unit = table.suite.meter.unit
    seen = dict.fromkeys(name for row in table.rows for name in row.values)
    failed = {name for row in table.rows for name in row.problems}
    peers = [peer for peer in table.suite.peers if peer in seen or peer in failed]
    names = [*(name for name in seen if name not in (*peers, FUSELET)), *peers, FUSELET]
    compared = peers if unit != "count" else []
    cells = [["", *names, *(["/ floor"] if FLOOR in seen else []), *(f"vs {peer}" for peer in compared)]]
    pairs = [*([(FUSELET, FLOOR)] if FLOOR in seen else []), *((peer, FUSELET) for peer in compared)]
    for case, row in table.values.items():
        figures = [quantity(row[name], unit) if name in row else "-" for name in names]
        ratios = [times(ratio(row[a], row[b])) if a in row and b in row else "-" for a, b in pairs]
        cells.append([case, *figures, *ratios])
    return cells


def goal(target: Goal, unit: Unit) -> str:
    if target.kind == "at most":
        text = f"at most {quantity(target.bound, unit)}"
    elif target.kind == "within":
        text = f"within {target.bound:g}× of {'the floor' if target.peer == FLOOR else target.peer}"
    else:
        text = f"{'no slower' if target.bound == 1 else f'{target.bound:g}× faster'} than {target.peer}"
    return text if target.cases == ("*",) else f"{text} [{', '.join(target.cases)}]"


def outcome(target: Goal, verdict: Score, unit: Unit) -> str:
    measured = quantity(verdict.measured, unit) if target.peer is None else times(verdict.measured)
    if verdict.cases == 1:
        return measured
    return (
        f"{measured} at worst, in {verdict.worst}"
        if verdict.worst
        else f"{measured}, geometric mean of {verdict.cases}"
    )


def _target_line(target: Goal, table: Results) -> str:
    unit, verdict = table.suite.meter.unit, target.judge(table.values, FUSELET)
    if verdict is None:
        return f"not run  {goal(target, unit)}"
    return f"{'met' if verdict.met else 'MISSED':7}  {goal(target, unit)}: {outcome(target, verdict, unit)}"


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
