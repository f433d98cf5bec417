"""Reductions of rows too short to fill a vector. Each lane takes a row, with the same bits as `row.py`."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.builder import Pointer, Value, Variable
from fuselet.codegen.steps import decode, storage
from fuselet.ir import ops
from fuselet.ir.ops import identity
from fuselet.loops.nest import Access, Nest
from fuselet.loops.summation import LONGEST_SHORT_ROW, order_matters
from fuselet.targets.cpu.emit.accumulators import combine, fold
from fuselet.targets.cpu.emit.iteration import Span, runs
from fuselet.targets.cpu.emit.reduction_loop import Pass, Sum, passes_of, scratches
from fuselet.targets.cpu.emit.scope import Scope, Scratch
from fuselet.targets.cpu.emit.vectors import Strided, vector_width
from fuselet.targets.cpu.kernels.transpose import copy_transposed

LENGTH_CLASSES = (4, 8, 16, 32)


def longest_that_pays(nest: Nest, features: frozenset[str]) -> int:
    """A row that fills a vector costs an access an element here, and only a fold a pass in `row.py`."""
    longest = min(4 * vector_width(features), LONGEST_SHORT_ROW)
    spread = [access for access in nest.accesses if 0 not in access.strides[-2:]]
    if len(spread) <= len(nest.passes) or any(step.op is ops.SQUARE for step in nest.steps):
        return longest  # `row.py` sums a short row's squares twice
    return min(longest, 2 * vector_width(features) - 1)


def emit_short_rows(
    scope: Scope, span: Span, kept_values: Sequence[int], longest: int, staged: Sequence[Access]
) -> None:
    """The work is counted in rows. The nest has one reduced axis, and no partials.

    The `staged` accesses are transposed on the stack in blocks, which is quicker than a lane at a time.
    """
    nest = scope.nest
    passes = list(passes_of(nest, scratches(scope, kept_values, longest * scope.width)))
    terms = {
        each: _terms(scope, each, longest) for one in passes for each in one.sums if _is_ordered(scope, each)
    }
    stages = {access: scope.fn.stack_array(storage(access.dtype), longest * scope.width) for access in staged}
    with runs(scope.fn, scope.extents(nest.kept), span) as run:
        with scope.moved(run.along(0)).vectors(len(nest.kept) - 1, run.count) as (rows, _):
            length, count = rows.param(nest.reduced[0]), rows.lanes.count
            places = {
                access: (
                    Strided(rows.pointer(access), rows.stride(access.strides[-2])),
                    Strided(stage, rows.width),
                )
                for access, stage in stages.items()
            }
            for memory, stage in (places[access] for access in places if access in nest.loads):
                copy_transposed(memory, stage, count, length)
            for each in passes:
                results = _emit_pass(rows, each, terms, longest, stages)
                rows.values.update(zip(each.reduces, results, strict=True))
            for memory, stage in (places[x.access] for x in passes[-1].stores if x.access in places):
                copy_transposed(stage, memory, length, count)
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


def _emit_pass(
    rows: Scope, each: Pass, terms: dict[Sum, Scratch], longest: int, stages: dict[Access, Pointer]
) -> list[Value]:
    fn, nest = rows.fn, rows.nest
    running = {one: Variable(_start(rows, one)) for one in each.sums if one not in terms}
    each.hoist(rows, nest.reduced_axes)
    with fn.loop(0, rows.param(nest.reduced[0]), carry=list(running.values())) as index:
        point, position = rows.moved({len(nest.kept): index}), index * rows.width
        for number, step in enumerate(nest.steps):
            if step.op is ops.LOAD and step.attr in stages:
                point.values[number] = decode((stages[step.attr] + position).load(rows.width), step.dtype)
        for one, value in zip(each.sums, each.evaluate(point, position), strict=True):
            if one in terms:
                terms[one][position] = combine(one.kind, _start(rows, one), value)
            else:
                running[one].value = combine(one.kind, running[one].value, value)
        writes = point.encode(each.stores)
        point.write(write for write in writes if write.access not in stages)
        for access, raw, _ in writes:
            if access in stages:
                (stages[access] + position).store(raw.splat(rows.width))
    positions = [fn.constant(index * rows.width) for index in range(longest)]
    return [
        fold(one.kind, [terms[one][at] for at in positions]) if one in terms else running[one].value
        for one in each.sums
    ]
