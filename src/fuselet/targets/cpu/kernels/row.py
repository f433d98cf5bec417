"""Row reductions, along contiguous memory. One thread takes a row, or a piece of one, through all passes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fuselet.codegen.builder import Value
from fuselet.codegen.squares import is_in_range
from fuselet.codegen.steps import storage
from fuselet.ir.dtypes import float64
from fuselet.ir.ops import identity
from fuselet.loops.nest import Access, Nest
from fuselet.loops.summation import LONGEST_SHORT_ROW, RUN
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit import squares
from fuselet.targets.cpu.emit.accumulators import RowAccumulator, combine
from fuselet.targets.cpu.emit.iteration import Span, piece_count, piece_span, product, runs, whole
from fuselet.targets.cpu.emit.reduction_loop import Pass, passes_of, scratches
from fuselet.targets.cpu.emit.scope import Scope, Scratch, VectorWrite


class _PartialsPlace(NamedTuple):
    """Where a row's contribution to the column partials goes."""

    number: Value
    is_first_row: Value


def emit_rows(scope: Scope, span: Span, kept_values: Sequence[int]) -> None:
    """The work is counted in rows, or in pieces of rows if the nest has partials."""
    fn, nest = scope.fn, scope.nest
    extents = scope.extents(nest.kept)
    kept = scratches(scope, kept_values, product(scope.extents(nest.reduced)))
    if not nest.partials:
        with runs(fn, extents, span, 1) as row:
            _emit_row(scope.moved(row.along(0)), kept, None)
        return
    with fn.loop(*span) as number:
        rows = piece_span(extents, scope.param(nest.piece), number)
        with runs(fn, extents, rows, 1) as row:
            _emit_row(scope.moved(row.along(0)), kept, _PartialsPlace(number, row.flat.eq(rows.begin)))


def emit_row_pieces(scope: Scope, span: Span) -> None:
    """The work is counted in pieces, those of one row together."""
    nest = scope.nest
    reduced, piece = scope.extents(nest.reduced), scope.param(nest.piece)
    (only,) = passes_of(nest)
    with runs(scope.fn, [*scope.extents(nest.kept), piece_count(reduced, piece)], span, 1) as run:
        *index, number = run.index
        row = scope.moved(dict(enumerate(index)))
        results = _emit_pass(row, piece_span(reduced, piece, number), only, None)
        row.write(
            VectorWrite(
                partial.access, result.cast(storage(result.dtype)), number * row.stride(partial.piece_stride)
            )
            for partial, result in zip(nest.partials, results, strict=True)
        )


def _emit_row(row: Scope, kept: Mapping[int, Scratch], piece: _PartialsPlace | None) -> None:
    span = whole(row.extents(row.nest.reduced))
    passes = list(passes_of(row.nest, kept))
    for each, ahead in zip(passes, _prefetches(row.nest, passes), strict=True):
        results = _emit_pass(row, span, each, piece if each.is_last else None, ahead)
        row.values.update(zip(each.reduces, results, strict=True))
    row.store(row.nest.stores_of(along_reduced=False))


def _prefetches(nest: Nest, passes: Sequence[Pass]) -> list[dict[Access, int]]:
    """For each pass, what it asks for and how many rows ahead, so that memory never lies idle.

    The first, which only reads, asks for the place of the result. The longest of the rest gets the next row.
    """
    longest = max(passes[1:], key=lambda each: each.cost(nest), default=None)
    wanted = [dict.fromkeys(nest.loads if each is longest else (), 1) for each in passes]
    if longest:
        wanted[0] = {store.access: 0 for store in passes[-1].stores}
    across = len(nest.kept) - 1
    return [
        {a: rows for a, rows in each.items() if a.strides[-1] == 1 and a.strides[across] != 0}
        for each in wanted
    ]


def _emit_pass(
    row: Scope, span: Span, each: Pass, piece: _PartialsPlace | None, ahead: Mapping[Access, int] = {}
) -> list[Value]:
    """Loops over `span` of a row. Gives the result of each of the pass's sums."""
    quick, repeats = squares.narrowed(row.nest, each)
    results = _emit_loops(row, span, quick, piece, ahead)
    for at, exact in repeats.items():
        total = row.fn.variable(results[at].cast(float64))
        # Short rows must get the bits that their own schedule gives them.
        is_long = span.end - span.begin > LONGEST_SHORT_ROW
        with row.fn.when(~(is_long & is_in_range(total.value)), rarely=True):
            (total.value,) = _emit_loops(row.moved({}), span, exact, None, {})
        results[at] = total.value
    return results


def _emit_loops(
    row: Scope, span: Span, each: Pass, piece: _PartialsPlace | None, ahead: Mapping[Access, int]
) -> list[Value]:
    nest = row.nest
    last = len(nest.kept) + len(nest.reduced) - 1
    accumulators = [RowAccumulator(row, one.kind, nest.steps[one.value].dtype.compute) for one in each.sums]
    totals = [accumulator.total for accumulator in accumulators]
    each.hoist(row, nest.reduced_axes)
    with runs(row.fn, row.extents(nest.reduced), span, RUN if accumulators else None, totals) as run:
        line = row.moved(run.along(len(nest.kept)))
        each.hoist(line, 1 << last)
        rotating = [variable for accumulator in accumulators for variable in accumulator.begin_run()]
        with line.vectors(last, run.count, rotating, only_stores=not each.sums and not piece) as (
            vector,
            start,
        ):
            for access, rows in ahead.items():
                vector.prefetch([access], len(nest.kept) - 1, rows)
            values = each.evaluate(vector, run.flat + start)
            for accumulator, value in zip(accumulators, values, strict=True):
                accumulator.add(value)
            vector.write(vector.encode(each.stores) + (_add_to_partials(vector, piece) if piece else []))
        for accumulator in accumulators:
            accumulator.end_run(vector.lanes)
    return [accumulator.result() for accumulator in accumulators]


def _add_to_partials(vector: Scope, piece: _PartialsPlace) -> list[VectorWrite]:
    """The piece's partials start out undefined."""
    partials = vector.nest.partials
    places = [(each.access, piece.number * vector.stride(each.piece_stride)) for each in partials]
    writes = []
    for partial, (access, offset), raw in zip(partials, places, vector.load(places), strict=True):
        before = piece.is_first_row.select(identity(partial.kind, access.dtype), raw.cast(access.dtype))
        after = combine(partial.kind, before, vector.values[partial.value])
        writes.append(VectorWrite(access, after.cast(raw.dtype), offset))
    return writes
