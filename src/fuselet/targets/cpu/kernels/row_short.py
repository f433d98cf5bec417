"""Reductions of rows too short to fill a vector. Each lane takes a row, with the same bits as `row.py`."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Value, Variable
from fuselet.ir import ops
from fuselet.ir.ops import identity
from fuselet.loops.nest import Nest
from fuselet.loops.summation import LONGEST_SHORT_ROW, order_matters
from fuselet.targets.cpu.emit.accumulators import combine, fold
from fuselet.targets.cpu.emit.iteration import Span, runs
from fuselet.targets.cpu.emit.reduction_loop import Pass, Sum, passes_of, scratches
from fuselet.targets.cpu.emit.scope import Scope, Scratch
from fuselet.targets.cpu.emit.vectors import vector_width

LENGTH_CLASSES = (4, 8, 16, 32)


def longest_that_pays(nest: Nest, features: frozenset[str]) -> int:
    """A row that fills a vector costs an access an element here, and only a fold a pass in `row.py`."""
    longest = min(4 * vector_width(features), LONGEST_SHORT_ROW)
    spread = [access for access in nest.accesses if 0 not in access.strides[-2:]]
    if len(spread) <= len(nest.passes) or any(step.op is ops.SQUARE for step in nest.steps):
        return longest  # `row.py` sums a short row's squares twice
    return min(longest, 2 * vector_width(features) - 1)


def emit_short_rows(scope: Scope, span: Span, kept_values: Sequence[int], longest: int) -> None:
    """The work is counted in rows. The nest has one reduced axis, and no partials."""
    nest = scope.nest
    passes = list(passes_of(nest, scratches(scope, kept_values, longest * scope.width)))
    terms = {
        each: _terms(scope, each, longest) for one in passes for each in one.sums if _is_ordered(scope, each)
    }
    with runs(scope.fn, scope.extents(nest.kept), span) as run:
        with scope.moved(run.along(0)).vectors(len(nest.kept) - 1, run.count) as (rows, _):
            for each in passes:
                rows.values.update(zip(each.reduces, _emit_pass(rows, each, terms, longest), strict=True))
            rows.store(nest.stores_of(along_reduced=False))


def _is_ordered(scope: Scope, each: Sum) -> bool:
    return order_matters(each.kind, scope.nest.steps[each.value].dtype)


def _start(scope: Scope, each: Sum) -> Value:
    dtype = scope.nest.steps[each.value].dtype
    return scope.fn.constant(identity(each.kind, dtype), dtype, scope.width)


def _terms(scope: Scope, each: Sum, longest: int) -> Scratch:
    """Room for a row's terms. Those past its end never change."""
    start = _start(scope, each)
    terms = Scratch(scope, start.dtype, longest * scope.width)
    with scope.fn.loop(0, longest * scope.width, scope.width) as position:
        terms[position] = start
    return terms


def _emit_pass(rows: Scope, each: Pass, terms: dict[Sum, Scratch], longest: int) -> list[Value]:
    fn, nest = rows.fn, rows.nest
    running = {one: Variable(_start(rows, one)) for one in each.sums if one not in terms}
    each.hoist(rows, nest.reduced_axes)
    with fn.loop(0, rows.param(nest.reduced[0]), carry=list(running.values())) as index:
        point, position = rows.moved({len(nest.kept): index}), index * rows.width
        for one, value in zip(each.sums, each.evaluate(point, position), strict=True):
            if one in terms:
                terms[one][position] = combine(one.kind, _start(rows, one), value)
            else:
                running[one].value = combine(one.kind, running[one].value, value)
        point.store(each.stores)
    positions = [fn.constant(index * rows.width) for index in range(longest)]
    return [
        fold(one.kind, [terms[one][at] for at in positions]) if one in terms else running[one].value
        for one in each.sums
    ]
