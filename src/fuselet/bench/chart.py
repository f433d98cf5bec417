"""Draws fuselet's speed-up over each peer as an SVG bar chart on a log scale."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from fuselet.bench.report import times
from fuselet.bench.suite import FUSELET, Table
from fuselet.bench.targets import geometric_mean, ratio

_WIDTH, _PLOT_LEFT, _PLOT_RIGHT, _MARGIN = 860, 380, 800, 20
_BAR, _GAP, _TOP = 14, 12, 96
_COLOURS = ("#9aa7b5", "#2463eb", "#e08a1e", "#1d9a6c", "#a04fd0", "#d1495b")
_INK, _FAINT, _GRID = "#1f2933", "#616e7c", "#e4e7eb"
_TICKS = [m * 10.0**e for e in range(-4, 6) for m in (1, 3)]


def as_svg(tables: Sequence[Table], machine: str) -> str:
    """A group of bars for each timed suite or, when there is only one, for each of its cases."""
    timed = [table for table in tables if table.suite.meter.unit == "seconds"]
    if len(timed) == 1:
        groups = {case: _speedups([row], timed[0].suite.peers) for case, row in timed[0].values.items()}
        heading = f"fuselet's speed-up: {timed[0].suite.title}"
    else:
        groups = {t.suite.title: _speedups(t.values.values(), t.suite.peers) for t in timed}
        heading = "fuselet's speed-up (geometric mean over the cases)"
    return _draw({label: bars for label, bars in groups.items() if bars}, heading, machine)


def _speedups(rows: Iterable[Mapping[str, float]], peers: Sequence[str]) -> dict[str, float]:
    rows = [row for row in rows if FUSELET in row]
    ratios = {peer: [ratio(row[peer], row[FUSELET]) for row in rows if peer in row] for peer in peers}
    return {peer: geometric_mean(values) for peer, values in ratios.items() if values}


def _draw(groups: Mapping[str, Mapping[str, float]], heading: str, machine: str) -> str:
    values = [value for bars in groups.values() for value in bars.values()]
    low, high = min([1.0, *values]), max([3.0, *values])
    peers = dict.fromkeys(peer for bars in groups.values() for peer in bars)
    colours = {peer: _COLOURS[k % len(_COLOURS)] for k, peer in enumerate(peers)}
    bottom = _TOP + len(values) * _BAR + len(groups) * _GAP

    def position(value: float) -> float:
        return _PLOT_LEFT + (_PLOT_RIGHT - _PLOT_LEFT) * math.log(value / low) / math.log(high / low)

    parts = [_text(_MARGIN, 28, heading, size=17), _text(_MARGIN, 48, machine, colour=_FAINT)]
    x = _MARGIN
    for peer, colour in colours.items():
        parts += [_box(x, 64, 12, 12, colour), _text(x + 18, 70, f"over {peer}")]
        x += 70 + 7 * len(peer)
    for tick in (tick for tick in _TICKS if low <= tick <= high):
        parts.append(_box(position(tick), _TOP - 6, 1, bottom - _TOP + 6, _INK if tick == 1 else _GRID))
        parts.append(_text(position(tick), bottom + 12, f"{tick:g}×", anchor="middle", colour=_FAINT))
    y = _TOP
    for label, bars in groups.items():
        parts.append(_text(_PLOT_LEFT - 12, y + len(bars) * _BAR / 2, label, anchor="end", size=13))
        for peer, value in bars.items():
            left, right = sorted((position(1), position(value)))
            parts.append(_box(left, y + 1, right - left, _BAR - 2, colours[peer]))
            parts.append(_text(right + 5, y + _BAR / 2, times(value), size=11))
            y += _BAR
        y += _GAP
    height = bottom + 34
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" role="img">'
    )
    title = f"<title>{escape(heading)}</title>"
    return "\n".join([opening, title, _box(0, 0, _WIDTH, height, "#fff"), *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def _text(
    x: float, middle: float, text: str, *, size: int = 12, anchor: str = "start", colour: str = _INK
) -> str:
    style = f'font-size="{size}" text-anchor="{anchor}" fill="{colour}"'
    return f'<text x="{x:.1f}" y="{middle + 0.35 * size:.1f}" {style}>{escape(text)}</text>'
