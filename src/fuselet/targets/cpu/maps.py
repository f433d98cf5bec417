"""Nests with no reduction. Their work is counted in elements."""

from __future__ import annotations

from fuselet.codegen.values import Value
from fuselet.targets.cpu.scope import Scope
from fuselet.targets.cpu.strips import Strips
from fuselet.targets.cpu.walks import Span, runs


def emit_map(scope: Scope, span: Span) -> None:
    extents = scope.extents(scope.nest.kept)
    with runs(scope.fn, extents, span, several_lines=len(extents) > 2) as run:
        first = scope.moved(run.along(0))
        if len(extents) <= 2:
            _emit_line(first, scope.nest.lane_axis, run.count)
            return
        # Stepping through many axes costs as much as a short line does.
        with scope.fn.loop(0, run.lines) as line:
            _emit_line(first.moved({len(extents) - 2: line}), scope.nest.lane_axis, run.count)


def emit_map_in_strips(scope: Scope, span: Span, strips: Strips) -> None:
    with strips.walk(scope, span) as strip:
        _emit_line(strip.scope, strips.axis, strip.count)


def _emit_line(line: Scope, axis: int, count: Value) -> None:
    stores = line.nest.stores
    line.hoist((store.value for store in stores), 1 << axis)
    with line.vectors(axis, count, only_stores=True) as (vector, _):
        vector.store(stores)
