"""Nests with no reduction. Their work is counted in elements."""

from __future__ import annotations

from fuselet.targets.cpu.scope import Scope
from fuselet.targets.cpu.walks import Span, runs


def emit_map(scope: Scope, span: Span) -> None:
    nest = scope.nest
    last = len(nest.kept) - 1
    with runs(scope.fn, scope.extents(nest.kept), span) as run:
        line = scope.moved(run.along(0))
        line.hoist((store.value for store in nest.stores), 1 << last)
        with line.vectors(last, run.count, only_stores=True) as (vector, _):
            vector.store(nest.stores)
