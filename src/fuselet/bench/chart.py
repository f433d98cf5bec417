"""Draws fuselet's speed-up over each peer as an SVG bar chart on a log scale."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping, Sequence

import matplotlib
from matplotlib.figure import Figure

from fuselet.bench.report import times
from fuselet.bench.suite import FUSELET, Results
from fuselet.bench.targets import geometric_mean, ratio


def as_svg(tables: Sequence[Results], machine: str) -> str:
    """A group of bars for each timed suite or, when there is only one, for each of its cases."""
    timed = [table for table in tables if table.suite.meter.unit == "seconds"]
    if len(timed) == 1:
        groups = {case: _speedups([row], timed[0].suite.peers) for case, row in timed[0].values.items()}
    else:
        groups = {t.suite.title: _speedups(t.values.values(), t.suite.peers) for t in timed}
    subject = timed[0].suite.title if len(timed) == 1 else "geometric mean over the cases"
    peers = list(dict.fromkeys(peer for bars in groups.values() for peer in bars))
    figure = Figure(figsize=(9, 1.5 + 0.2 * len(groups) * max(len(peers), 1)), layout="constrained")
    axes = figure.add_subplot(xscale="log", title=f"fuselet's speed-up: {subject}", xlabel=machine)
    for offset, peer in enumerate(peers):
        bars = {
            row + offset / (len(peers) + 1): g[peer] for row, g in enumerate(groups.values()) if peer in g
        }
        widths = [value - 1 for value in bars.values()]
        drawn = axes.barh([*bars], widths, 1 / (len(peers) + 1), left=1, label=f"over {peer}")
        axes.bar_label(drawn, [*map(times, bars.values())], padding=3, fontsize=8)
    axes.set_yticks(range(len(groups)), [*groups])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}×")
    if peers:
        figure.legend(loc="outside lower center", ncols=len(peers))
    with matplotlib.rc_context({"svg.fonttype": "none"}), io.StringIO() as file:
        figure.savefig(file, format="svg", metadata={"Date": None})
        return file.getvalue()


def _speedups(rows: Iterable[Mapping[str, float]], peers: Sequence[str]) -> dict[str, float]:
    rows = [row for row in rows if FUSELET in row]
    ratios = {peer: [ratio(row[peer], row[FUSELET]) for row in rows if peer in row] for peer in peers}
    return {peer: geometric_mean(values) for peer, values in ratios.items() if values}
