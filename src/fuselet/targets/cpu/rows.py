"""Reductions along memory. One thread takes a whole row, or a whole piece of one, through all its passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuselet.codegen.terms import storage
from fuselet.codegen.values import Value
from fuselet.schedule.nest import Nest
from fuselet.targets.cpu.accumulators import RUN, RowAccumulator, add_to_partial
from fuselet.targets.cpu.costs import step_cost
from fuselet.targets.cpu.scope import Scope, Scratch
from fuselet.targets.cpu.walks import Span, piece_count, piece_span, runs, whole

# Costly values of rows up to this long stay on the stack from one pass to the next.
LONGEST_KEPT_ROW = 16384
_MOST_KEPT_VALUES = 4
_WORTH_KEEPING = 8


class Pass(NamedTuple):
    """One loop over a row. It `reduces` some steps and, if it is the last, does the writing."""

    reduces: list[int]
    wanted: list[int]
    writes: bool


class _Piece(NamedTuple):
    """Where a row's contribution to the column partials goes."""

    number: Value
    is_first_row: Value


def passes_of(nest: Nest) -> list[Pass]:
    written = [store.value for store in nest.stores if store.access.axes & nest.reduced_axes]
    written += [partial.value for partial in nest.partials]
    reductions = nest.passes
    if written and max(nest.steps[value].stage for value in written) == len(reductions):
        reductions.append([])
    passes = [Pass(reduces, [nest.steps[step].args[0] for step in reduces], False) for reduces in reductions]
    return [*passes[:-1], Pass(passes[-1].reduces, passes[-1].wanted + written, True)]


def values_to_keep(nest: Nest) -> list[int]:
    """The steps that a later pass should find on the stack rather than compute again."""
    kept: list[int] = []
    computed: set[int] = set()
    for each in passes_of(nest):
        wanted = set(each.wanted)
        for number in reversed(nest.needed(each.wanted, kept)):
            step = nest.steps[number]
            if number not in wanted or not step.axes & nest.reduced_axes:
                continue
            if number in computed and len(kept) < _MOST_KEPT_VALUES and _is_costly(nest, number, kept):
                kept.append(number)
            else:
                wanted.update(step.args)
        computed |= wanted
    return kept


def _is_costly(nest: Nest, number: int, kept: list[int]) -> bool:
    steps = (nest.steps[needed] for needed in nest.needed([number], kept))
    return sum(step_cost(step) for step in steps if step.axes & nest.reduced_axes) >= _WORTH_KEEPING


def emit_rows(scope: Scope, span: Span, kept_values: Sequence[int]) -> None:
    """The work is counted in rows, or in pieces of rows if the nest has partials."""
    fn, nest = scope.fn, scope.nest
    kept = scope.extents(nest.kept)
    scratch = {number: Scratch(scope, nest.steps[number].dtype, LONGEST_KEPT_ROW) for number in kept_values}
    if not nest.partials:
        with runs(fn, kept, span, 1) as row:
            _emit_row(scope.moved(row.along(0)), scratch, None)
        return
    with fn.loop(*span) as number:
        rows = piece_span(kept, scope.param(nest.piece), number)
        with runs(fn, kept, rows, 1) as row:
            _emit_row(scope.moved(row.along(0)), scratch, _Piece(number, row.flat.eq(rows.begin)))


def emit_row_pieces(scope: Scope, span: Span) -> None:
    """The work is counted in pieces, those of one row together."""
    nest = scope.nest
    reduced, piece = scope.extents(nest.reduced), scope.param(nest.piece)
    with runs(scope.fn, [*scope.extents(nest.kept), piece_count(reduced, piece)], span, 1) as run:
        *index, number = run.index
        row = scope.moved(dict(enumerate(index)))
        sums = [(partial.kind, partial.value) for partial in nest.partials]
        wanted = [value for _, value in sums] + [store.value for store in nest.stores]
        results = _emit_pass(row, piece_span(reduced, piece, number), sums, Pass([], wanted, True))
        for partial, result in zip(nest.partials, results, strict=True):
            offset = number * scope.stride(partial.piece_stride)
            row.write(partial.access, result.cast(storage(result.dtype)), offset)


def _emit_row(row: Scope, scratch: dict[int, Scratch], piece: _Piece | None) -> None:
    nest = row.nest
    span = whole(row.extents(nest.reduced))
    filled: dict[int, Scratch] = {}
    for each in passes_of(nest):
        fills = {number: scratch[number] for number in nest.needed(each.wanted, filled) if number in scratch}
        sums = [(nest.steps[step].attr, nest.steps[step].args[0]) for step in each.reduces]
        results = _emit_pass(row, span, sums, each, _Kept(filled, fills), piece)
        row.values.update(zip(each.reduces, results, strict=True))
        filled |= fills
    row.store([store for store in nest.stores if not store.access.axes & nest.reduced_axes])


class _Kept(NamedTuple):
    """The values that a pass finds on the stack, and those that it leaves there."""

    finds: dict[int, Scratch]
    leaves: dict[int, Scratch]


def _emit_pass(
    row: Scope,
    span: Span,
    sums: Sequence[tuple[str, int]],
    each: Pass,
    kept: _Kept | None = None,
    piece: _Piece | None = None,
) -> list[Value]:
    """Loops over `span` of a row. Gives the result of each (kind, step) of `sums`."""
    nest = row.nest
    finds, leaves = kept or ({}, {})
    last = len(nest.kept) + len(nest.reduced) - 1
    accumulators = [RowAccumulator(row, kind, nest.steps[value].dtype) for kind, value in sums]
    totals = [accumulator.total for accumulator in accumulators]
    needed = nest.needed(each.wanted, finds)
    inputs = {arg for number in needed for arg in nest.steps[number].args}.union(each.wanted)
    row.hoist(
        [number for number in needed if not nest.steps[number].axes & nest.reduced_axes], nest.reduced_axes
    )

    with runs(row.fn, row.extents(nest.reduced), span, RUN if sums else None, totals) as run:
        line = row.moved(run.along(len(nest.kept)))
        line.hoist([number for number in needed if not nest.steps[number].axes >> last], 1 << last)
        turns = [turn for accumulator in accumulators for turn in accumulator.turns]
        with line.vectors(last, run.count, turns) as (vector, start):
            position = run.flat + start
            vector.values.update({number: finds[number][position] for number in finds if number in inputs})
            vector.evaluate(each.wanted)
            for number, scratch in leaves.items():
                scratch[position] = vector.values[number]
            for accumulator, (_, value) in zip(accumulators, sums, strict=True):
                accumulator.add(vector, vector.values[value])
            if each.writes:
                vector.store([store for store in nest.stores if store.access.axes & nest.reduced_axes])
                for partial in nest.partials if piece else ():
                    assert piece
                    add_to_partial(
                        vector, partial, piece.number * row.stride(partial.piece_stride), piece.is_first_row
                    )
        for accumulator in accumulators:
            accumulator.end_run()
    return [accumulator.result() for accumulator in accumulators]
