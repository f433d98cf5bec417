"""Scans: one pass along the scanned axis, with float sums and products carried in float64."""

from __future__ import annotations

from fuselet.codegen import scans
from fuselet.codegen.builder import Value, Variable
from fuselet.ir.dtypes import DType
from fuselet.loops import summation
from fuselet.loops.nest import Step
from fuselet.targets.cpu.emit.iteration import Span, runs
from fuselet.targets.cpu.emit.scope import Scope, Scratch

_COLUMNS_AT_ONCE = 2048


def emit_row_scans(scope: Scope, span: Span) -> None:
    """Each vector is scanned in registers by a Sklansky network, and then takes the state of those before."""
    fn, nest, axis = scope.fn, scope.nest, len(scope.nest.kept)
    scope.width = width = summation.SCAN_LANES
    (length,) = scope.extents(nest.reduced)
    with runs(fn, scope.extents(nest.kept), span, 1) as run:
        row = scope.moved(run.along(0))
        row.hoist(range(len(nest.steps)), 1 << axis)
        states = {number: Variable(_start(scope, step)) for number, step in nest.scans.items()}
        carry = list(states.values())
        if not nest.runs_backwards:
            with row.vectors(axis, length, carry) as (vector, _):
                _scan_vector(vector, states)
            return
        with fn.loop(0, length, width, carry=carry) as done:
            start = ((length - 1) & -width) - done
            with row.moved({axis: start}).vectors(axis, (length - start).min(width), carry) as (vector, _):
                _scan_vector(vector, states)


def _scan_vector(vector: Scope, states: dict[int, Variable]) -> None:
    width = vector.width
    for number, step in vector.nest.scans.items():
        kind, state, element = step.attr.kind, states[number].value, _element(vector, step)
        nothing = scans.identity(kind, element[0])
        order = range(width)[:: -1 if step.attr.reverse else 1]
        if step.attr.reverse:  # The lanes past the row's end come first.
            element = scans.select(vector.lanes.mask, element, nothing)
        for bit in (1 << level for level in range(width.bit_length() - 1)):
            picks = [order[(place & -bit) - 1] if place & bit else width for place in order]
            earlier = [part.shuffle(picks, other) for part, other in zip(element, nothing, strict=True)]
            element = scans.combine(kind, earlier, element)
        result = scans.skip(kind, state, element)
        states[number].value = result.shuffle([order[-1]] * width)
        if step.attr.exclusive:
            result = result.shuffle([order[place - 1] if place else width for place in order], state)
        vector.values[number] = result.cast(step.dtype)
    vector.store(vector.nest.stores)


def emit_column_scans(scope: Scope, span: Span) -> None:
    """A tile of columns keeps its states on the stack, so that memory is read a line at a time."""
    fn, nest, axis = scope.fn, scope.nest, len(scope.nest.kept)
    (length,) = scope.extents(nest.reduced)
    states = {number: Scratch(scope, _carried(step), _COLUMNS_AT_ONCE) for number, step in nest.scans.items()}
    with runs(fn, scope.extents(nest.kept), span, _COLUMNS_AT_ONCE) as run:
        tile = scope.moved(run.along(0))
        with fn.loop(0, run.count, scope.width) as column:
            for number, step in nest.scans.items():
                states[number][column] = _start(scope, step)
        with fn.loop(0, length) as done:
            line = tile.moved({axis: length - 1 - done if nest.runs_backwards else done})
            line.hoist(range(len(nest.steps)), 1 << nest.lane_axis | nest.reduced_axes)
            with line.vectors(nest.lane_axis, run.count) as (vector, column):
                for number, step in nest.scans.items():
                    before = states[number][column]
                    states[number][column] = after = scans.advance(
                        step.attr.kind, before, _element(vector, step)
                    )
                    vector.values[number] = (before if step.attr.exclusive else after).cast(step.dtype)
                vector.store(nest.stores)


def _carried(step: Step) -> DType:
    return summation.total_dtype("add" if step.attr.kind == "linear" else step.attr.kind, step.dtype)


def _start(scope: Scope, step: Step) -> Value:
    return scans.identity(step.attr.kind, scope.fn.constant(0, _carried(step), scope.width))[-1]


def _element(vector: Scope, step: Step) -> scans.Element:
    vector.evaluate(step.args)
    return [vector.values[arg].splat(vector.width).cast(_carried(step)) for arg in step.args]
