"""Writes the tables of docs/performance.md from `fuselet bench --json` files, of any machines.

A later file's cases replace an earlier one's of the same machine.
"""

import argparse
import json
import re
from pathlib import Path

from fuselet.bench import report
from fuselet.bench.suite import FLOOR, FUSELET
from fuselet.bench.targets import Target

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

# A difference within this is noise.
LOSS = 0.97


def merged(paths):
    """By machine, then by suite."""
    machines = {}
    for run in (json.loads(path.read_text()) for path in paths):
        for suite in run["suites"]:
            kept = machines.setdefault(run["machine"], {}).setdefault(suite["name"], {**suite, "values": {}})
            kept["values"].update({row["case"]: row["values"] for row in suite["rows"]})
    return machines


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
                measured = measured if verdict.met else f"**missed: {measured}**"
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
