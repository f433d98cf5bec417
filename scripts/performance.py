"""Takes `fuselet bench --json` files into docs/results.json, and rewrites docs/performance.md's tables.

A suite that was run replaces its earlier figures on that machine. Where several runs have a case, the run
with the median gain over the fastest peer is kept.
"""

import argparse
import json
import math
import re
from pathlib import Path

from fuselet.bench import report
from fuselet.bench.suite import FLOOR, FUSELET
from fuselet.bench.targets import Goal, geometric_mean, ratio

DOCS = Path(__file__).parents[1] / "docs"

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


def rounded(value):
    return float(f"{value:.3g}")


def published(suite):
    cases, targets = {}, []
    for case, row in suite["values"].items():
        if ours := row.get(FUSELET):
            floor = {"of the floor": rounded(ours / row[FLOOR])} if row.get(FLOOR) else {}
            gains = {peer: rounded(row[peer] / ours) for peer in suite["peers"] if peer in row}
            cases[case] = {FUSELET: rounded(ours), **floor, "gain over": gains}
    for stated in suite["targets"]:
        target = Goal(stated["kind"], stated["bound"], stated["peer"], tuple(stated["cases"]), stated["mean"])
        if score := target.judge(suite["values"], FUSELET):
            goal, measured = report.goal(target, suite["unit"]), report.outcome(target, score, suite["unit"])
            targets.append({"goal": goal, "measured": measured, "met": score.met})
    return {"unit": suite["unit"], "cases": cases, "targets": targets}


def summary(suite):
    """The mean gain over each peer, and then in bold the losses and each missed target."""
    gains = {}
    for case, figures in suite["cases"].items():
        for peer, gain in figures["gain over"].items():
            gains.setdefault(peer, {})[case] = gain
    if suite["unit"] != "seconds":
        gains = {}
    parts = [f"{report.times(geometric_mean(each.values()))} {peer}" for peer, each in gains.items()]
    floors = [figures["of the floor"] for figures in suite["cases"].values() if "of the floor" in figures]
    if floors and not gains:
        parts.append(f"{report.times(max(floors))} floor at most")
    for peer, each in gains.items():
        if losses := sorted((gain, case) for case, gain in each.items() if gain < LOSS):
            parts.append(
                f"**{len(losses)} lost, worst {report.times(losses[0][0])} {peer}** ({losses[0][1]})"
            )
    for target in suite["targets"]:
        if not target["met"] and not (target["goal"].startswith("no slower") and "lost" in " ".join(parts)):
            goal, measured = target["goal"].partition(" [")[0], target["measured"].split()[0].rstrip(",")
            parts.append(f"**missed {goal}: {measured}**")
    figures = sorted(each[FUSELET] for each in suite["cases"].values())
    if figures and (not parts or (len(figures) <= 3 and suite["unit"] == "seconds")):
        ends = dict.fromkeys(report.quantity(value, suite["unit"]) for value in (figures[0], figures[-1]))
        parts.insert(0, " to ".join(ends))
    return "; ".join(parts)


def tables(machines):
    names = sorted({name for suites in machines.values() for name in suites})
    header = ["", *(machine.partition(",")[0].partition(";")[0] for machine in machines)]
    for family in dict.fromkeys(name.partition("/")[0] for name in names):
        rows = [
            [
                name.rpartition("/")[2],
                *(summary(suites[name]) if name in suites else "" for suites in machines.values()),
            ]
            for name in names
            if name.partition("/")[0] == family
        ]
        lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows] if any(row[1:])]
        yield f"### {family}\n\n" + "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    results, page = DOCS / "results.json", DOCS / "performance.md"
    machines = json.loads(results.read_text())
    for machine, suites in merged(parser.parse_args().files).items():
        known = next((old for old in machines if old.partition(";")[0] == machine.partition(";")[0]), machine)
        machines.setdefault(known, {}).update({name: published(suite) for name, suite in suites.items()})
    # One case to a line, so that a diff shows which have changed.
    text = json.dumps(machines, indent=1, ensure_ascii=False)
    results.write_text(re.sub(r"\n {5,}|\n {4}(?=\})", " ", text) + "\n")
    written = "<!-- tables -->\n" + "\n\n".join(tables(machines)) + "\n"
    page.write_text(re.sub(r"<!-- tables -->.*", lambda _: written, page.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()
