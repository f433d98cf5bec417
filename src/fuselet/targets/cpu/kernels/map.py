"""Elementwise kernels. Their work is counted in elements."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Value
from fuselet.ir import ops
from fuselet.ir.dtypes import uint8
from fuselet.loops.nest import Access
from fuselet.targets.cpu.emit.iteration import Span, runs
from fuselet.targets.cpu.emit.scope import Scope
from fuselet.targets.cpu.emit.strips import Strips
from fuselet.targets.cpu.emit.vectors import LINE_BYTES

_ELEMENTS_AHEAD = 512

# The start of the row that is this many indices away is fetched ahead. The hardware follows a row on its own.
_ROWS_AHEAD, _LINES_AHEAD = 8, 2


def emit_map(scope: Scope, span: Span, streams: Sequence[Access]) -> None:
    """`streams` are prefetched."""
    extents = scope.extents(scope.nest.kept)
    with runs(scope.fn, extents, span, several_lines=len(extents) > 2) as run:
        first = scope.moved(run.along(0))
        if len(extents) <= 2:
            _prefetch_rows(first, run.index[0], extents[0])
            _emit_line(first, scope.nest.lane_axis, run.count, streams)
            return
        # Stepping through many axes costs as much as a short line does.
        with scope.fn.loop(0, run.lines) as line:
            own = first.moved({len(extents) - 2: line})
            _prefetch_rows(own, run.index[-2] + line, extents[-2])
            _emit_line(own, scope.nest.lane_axis, run.count, streams)


def _prefetch_rows(line: Scope, index: Value, extent: Value) -> None:
    """Those that a later line's indices pick. This line is at `index` along the axis before the last."""
    steps, last = line.nest.steps, line.nest.lane_axis
    picked = [
        step
        for step in steps
        if step.op is ops.LOAD_AT
        and step.attr.jumps
        and step.attr.strides[-1] == 1
        and not steps[step.args[1]].axes >> last
    ]
    if last and picked:
        later = line.moved({last - 1: (extent - 1 - index).min(_ROWS_AHEAD)})
        later.evaluate(step.args[1] for step in picked)
        for step in picked:
            start = later.pointer(step.attr, later.values[step.args[1]]).to(uint8)
            for number in range(_LINES_AHEAD):
                (start + number * LINE_BYTES).prefetch(level=1)


def emit_map_in_strips(scope: Scope, span: Span, strips: Strips) -> None:
    with strips.walk(scope, span) as strip:
        _emit_line(strip.scope, strips.axis, strip.lanes)


def _emit_line(line: Scope, axis: int, count: Value, streams: Sequence[Access] = ()) -> None:
    stores = line.nest.stores
    line.hoist((store.value for store in stores), 1 << axis)
    with line.vectors(axis, count, only_stores=True) as (vector, _):
        vector.prefetch(streams, axis, _ELEMENTS_AHEAD)
        vector.store(stores)
