"""Elementwise kernels. Their work is counted in elements."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Value
from fuselet.loops.nest import Access
from fuselet.targets.cpu.emit.iteration import Span, runs
from fuselet.targets.cpu.emit.scope import Scope
from fuselet.targets.cpu.emit.strips import Strips

_ELEMENTS_AHEAD = 512


def emit_map(scope: Scope, span: Span, streams: Sequence[Access]) -> None:
    """`streams` are prefetched."""
    extents = scope.extents(scope.nest.kept)
    with runs(scope.fn, extents, span, several_lines=len(extents) > 2) as run:
        first = scope.moved(run.along(0))
        if len(extents) <= 2:
            _emit_line(first, scope.nest.lane_axis, run.count, streams)
            return
        # Stepping through many axes costs as much as a short line does.
        with scope.fn.loop(0, run.lines) as line:
            _emit_line(first.moved({len(extents) - 2: line}), scope.nest.lane_axis, run.count, streams)


def emit_map_in_strips(scope: Scope, span: Span, strips: Strips) -> None:
    with strips.walk(scope, span) as strip:
        _emit_line(strip.scope, strips.axis, strip.lanes)


def _emit_line(line: Scope, axis: int, count: Value, streams: Sequence[Access] = ()) -> None:
    stores = line.nest.stores
    line.hoist((store.value for store in stores), 1 << axis)
    with line.vectors(axis, count, only_stores=True) as (vector, _):
        vector.prefetch(streams, axis, _ELEMENTS_AHEAD)
        vector.store(stores)
