"""Writes the tables of docs/performance.md from `fuselet bench --json` files, of any machines.

Where several runs on one machine have a case, the run with the median gain over the fastest peer is shown.
"""

import argparse
import json
import math
import re
from pathlib import Path

from fuselet.bench import report
from fuselet.bench.suite import FLOOR, FUSELET
from fuselet.bench.targets import Target, ratio

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

# A difference within this is noise.
LOSS = 0.97


def merged(paths):
    """By machine, then by suite."""
    machines = {}
    for run in (json.loads(path.read_text()) for path in paths):
        for suite in run["suites"]:
            kept = machines.setdefault(run["machine"], {}).setdefault(suite["name"], {**suite, "values": {}})
            for row in suite["rows"]:
                kept["values"].setdefault(row["case"], []).append(row["values"])
    for suite in (suite for suites in machines.values() for suite in suites.values()):
        suite["values"] = {case: median_run(runs, suite["peers"]) for case, runs in suite["values"].items()}
    return machines


def median_run(runs, peers):
    """A whole run, since only figures that were measured by turns compare well. Of two, the worse."""

    def gain(values):
        fastest = min((values[peer] for peer in peers if peer in values), default=1)
        return ratio(fastest, values.get(FUSELET, math.inf))

    return sorted(runs, key=gain)[(len(runs) - 1) // 2]


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def target_rows(suites):
    for name, suite in suites.items():
        for stated in suite["targets"]:
            target = Target(
                stated["kind"], stated["bound"], stated["peer"], tuple(stated["cases"]), stated["mean"]
            )
            if verdict := target.judge(suite["values"], FUSELET):
                measured = report.outcome(target, verdict, suite["unit"])
                by_a_hair = measured.startswith(report.times(target.bound))
                label = "missed by under 1%" if by_a_hair else "missed"
                measured = measured if verdict.met else f"**{label}: {measured}**"
            else:
                measured = "not run"
            yield [name, report.goal(target, suite["unit"]).replace("*", "\\*"), measured]


def cells(suite, case):
    values = suite["values"].get(case, {}) if suite else {}
    if FUSELET not in values:
        return ["", "", ""]
    ours, peers = values[FUSELET], [peer for peer in suite["peers"] if peer in values]
    against = [(values[peer] / ours, peer) for peer in peers if ours]
    gains = (
        f"{report.times(x)} {peer}" if x >= LOSS else f"**{report.times(x)} {peer}**" for x, peer in against
    )
    floor = report.times(ours / values[FLOOR]) if values.get(FLOOR) else ""
    return [report.quantity(ours, suite["unit"]), floor, ", ".join(gains)]


def case_rows(machines):
    names = dict.fromkeys(
        (name, case)
        for suites in machines.values()
        for name, suite in suites.items()
        for case in suite["values"]
    )
    for name, case in sorted(names, key=lambda pair: pair[0]):
        yield [
            f"{name}/{case}",
            *(cell for suites in machines.values() for cell in cells(suites.get(name), case)),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    machines = merged(parser.parse_args().files)
    parts = ["## Targets"]
    for machine, suites in machines.items():
        parts += [f"### {machine}", table(["Suite", "Target", "Measured"], target_rows(suites))]
    columns = [
        column for machine in machines for column in (machine.partition(";")[0], "of the floor", "gain over")
    ]
    parts += ["## Every case", table(["Case", *columns], case_rows(machines))]
    tables = "<!-- tables -->\n" + "\n\n".join(parts) + "\n"
    PAGE.write_text(re.sub(r"<!-- tables -->.*", lambda _: tables, PAGE.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()
