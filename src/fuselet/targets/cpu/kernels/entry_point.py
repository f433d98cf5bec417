"""A kernel's entry point: reads the parameters, and gives each thread a fixed share of each nest's work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from fuselet.codegen.builder import Function, Module, Pointer, Value
from fuselet.ir.dtypes import int32, int64
from fuselet.loops.nest import Access, Nest
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit.iteration import Span, divide, piece_count, product
from fuselet.targets.cpu.emit.scope import Scope
from fuselet.targets.cpu.emit.strips import Strips
from fuselet.targets.cpu.kernels.map import emit_map, emit_map_in_strips

# Threads split elements at multiples of this, so that they seldom share a cache line.
_GRAIN = 32


class NestBody(NamedTuple):
    """A nest, with the planner's choices. They change the speed, and never the bits."""

    nest: Nest
    variant: Literal["flat", "transposing", "short_rows", "pieces_in_lanes"] | None = None
    kept_values: tuple[int, ...] = ()
    """The steps that stay on the stack from one pass to the next."""
    staged: tuple[Access, ...] = ()
    """What a flat map or short rows take through the stack."""
    longest: int | None = None
    """A bound on the length of short rows."""
    width: int | None = None
    """The lanes of a vector, if not the usual number."""
    strips: Strips | None = None
    """Where the vectors of a map or of columns run, if not along whole lines of the last kept axis."""
    streams: tuple[Access, ...] = ()
    """What a plain map prefetches."""

    def emit(self, fn: Function, params: Pointer, thread: Value, threads: Value) -> None:
        _emit_share(fn, self, params, thread, threads)


def thread_and_count(fn: Function, params: Pointer) -> tuple[Value, Value]:
    """This thread's number and the size of its team, which may be smaller than was asked for."""
    thread, threads = fn.variable(fn.constant(0)), fn.variable(params.load())
    with fn.when(threads.value > 1):
        thread.value = fn.call("omp_get_thread_num", [], int32).cast(int64)
        threads.value = fn.call("omp_get_num_threads", [], int32).cast(int64)
    return thread.value, threads.value


def emit_kernel(name: str, bodies: Sequence[NestBody], features: frozenset[str]) -> Module:
    """Runs `bodies` one after another. Their parameters follow the thread count, in the same order."""
    module = Module(features)
    fn = module.function(name)
    params = fn.pointer_parameter(int64, "noalias")
    thread, threads = thread_and_count(fn, params)
    if len(bodies) == 1:
        _emit_share(fn, bodies[0], params + 1, thread, threads)
    else:
        names = {body: f"nest{number}" for number, body in enumerate(dict.fromkeys(bodies))}
        for body, callee in names.items():
            part = module.function(callee, prefix="internal", attributes="noinline")
            _emit_share(
                part, body, part.pointer_parameter(int64), part.parameter(int64), part.parameter(int64)
            )
            part.finish()
        slot = 1
        for body in bodies:
            fn.call_void(names[body], [params + slot, thread, threads])
            slot += body.nest.param_count
    fn.finish()
    return module


def _emit_share(fn: Function, body: NestBody, params: Pointer, thread: Value, threads: Value) -> None:
    scope = Scope(
        fn, body.nest, [(params + slot).load(invariant=True) for slot in range(body.nest.param_count)]
    )
    scope.width = body.width or scope.width
    work, grain = _work_and_grain(scope, body)
    share = divide(work + threads * grain - 1, threads * grain) * grain
    begin = share * thread
    end = (begin + share).min(work)
    with fn.when(begin < end):
        emit_body(scope, body, Span(begin, end))


def _work_and_grain(scope: Scope, body: NestBody) -> tuple[Value, int]:
    """How many independent units of work the nest has, and how many of them should stay together."""
    nest = scope.nest
    kept = scope.extents(nest.kept)
    if body.variant == "transposing":
        from fuselet.targets.cpu.kernels.transpose import tile_counts

        return product(tile_counts(scope)), 1
    if body.variant == "pieces_in_lanes":
        from fuselet.targets.cpu.kernels.column import piece_groups

        return product(kept) * piece_groups(scope), 1
    if nest.kind == "row" and nest.partials:
        return piece_count(kept, scope.param(nest.piece)), 1
    work = (
        body.strips.number(scope) if body.strips else product(kept[:-1] if body.variant == "flat" else kept)
    )
    if nest.partials:
        work *= piece_count(scope.extents(nest.reduced), scope.param(nest.piece))
    is_coarse = body.strips or (nest.kind.startswith("row") and not body.variant)
    return work, 1 if is_coarse else _GRAIN


def emit_body(scope: Scope, body: NestBody, span: Span) -> None:
    """Does the units of work in `span`. Most processes need few kinds of kernel, and import only those."""
    scope.hoist(range(len(body.nest.steps)), -1)
    match body.variant or body.nest.kind:
        case "map" if body.strips:
            emit_map_in_strips(scope, span, body.strips)
        case "map":
            emit_map(scope, span, body.streams)
        case "flat":
            from fuselet.targets.cpu.kernels.map_short import emit_flat_map

            emit_flat_map(scope, span, body.staged)
        case "transposing":
            from fuselet.targets.cpu.kernels.transpose import emit_transposing_map

            emit_transposing_map(scope, span)
        case "row":
            from fuselet.targets.cpu.kernels.row import emit_rows

            emit_rows(scope, span, body.kept_values)
        case "short_rows":
            from fuselet.targets.cpu.kernels.row_short import emit_short_rows

            emit_short_rows(scope, span, body.kept_values, body.longest or 0, body.staged)
        case "row_pieces":
            from fuselet.targets.cpu.kernels.row import emit_row_pieces

            emit_row_pieces(scope, span)
        case "column":
            from fuselet.targets.cpu.kernels.column import emit_columns

            emit_columns(scope, span, body.strips, body.kept_values)
        case "column_pieces":
            from fuselet.targets.cpu.kernels.column import emit_column_pieces

            emit_column_pieces(scope, span, body.strips)
        case "row_scan":
            from fuselet.targets.cpu.kernels.scan import emit_row_scans

            emit_row_scans(scope, span)
        case "column_scan":
            from fuselet.targets.cpu.kernels.scan import emit_column_scans

            emit_column_scans(scope, span)
        case "pieces_in_lanes":
            from fuselet.targets.cpu.kernels.column import emit_pieces_in_lanes

            emit_pieces_in_lanes(scope, span)
