"""Elementwise kernels with a short last axis, which is flattened; broadcast operands go through the stack."""

from __future__ import annotations

import functools
from collections.abc import Collection

from fuselet.codegen.builder import Value
from fuselet.codegen.steps import storage
from fuselet.loops.nest import Access
from fuselet.targets.cpu.emit.iteration import Span, divide, runs
from fuselet.targets.cpu.emit.scope import Scope, Scratch, VectorWrite

# Each takes a tile of the stack.
MOST_STAGED = 32

_FLAT_TILE = 1024
# Stores are what staging costs, and one of so few lanes seldom crosses a cache line.
_FEW_LANES = 4


def emit_flat_map(scope: Scope, span: Span, staged: Collection[Access]) -> None:
    """The work is counted in lines of the last axis.

    All but the `staged` accesses go straight from the end of one line to the start of the next.
    """
    fn, nest = scope.fn, scope.nest
    last = len(nest.kept) - 1
    *outer, length = scope.extents(nest.kept)
    most_lines = divide(length.like(_FLAT_TILE), length)
    reads = {
        n: Scratch(scope, step.dtype, _FLAT_TILE) for n, step in enumerate(nest.steps) if step.attr in staged
    }
    repeating = [number for number in reads if nest.steps[number].attr.strides[last - 1] == 0]
    writes = {
        s.access: Scratch(scope, storage(s.access.dtype), _FLAT_TILE)
        for s in nest.stores
        if s.access in staged
    }

    def stage(tile: Scope, numbers: list[int], lines: Value) -> None:
        """Each vector spills into the place of the next line, which then overwrites it."""
        if uniform := [number for number in numbers if not nest.steps[number].axes >> last & 1]:
            spread = functools.partial(spread_over_lines, tile.rebased(), uniform, lines)
            fn.either(length <= _FEW_LANES, lambda: spread(_FEW_LANES), lambda: spread(scope.width))
        if others := [number for number in numbers if number not in uniform]:
            with fn.loop(0, lines) as line:
                with tile.moved({last - 1: line}).vectors(last, length) as (vector, start):
                    vector.evaluate(others)
                    for number in others:
                        reads[number][line * length + start] = vector.values[number]

    def spread_over_lines(tile: Scope, numbers: list[int], lines: Value, lanes: int) -> None:
        with fn.loop(0, lines) as line:
            (one := tile.moved({last - 1: line})).evaluate(numbers)
            for number in numbers:
                reads[number].put(line * length, one.values[number], lanes)

    with runs(fn, outer, span, most_lines) as run:
        tile = scope.moved(run.along(0))
        if repeating:
            with fn.when(run.flat.eq(span.begin) | run.index[-1].eq(0)):
                stage(tile, repeating, most_lines.min(outer[-1]))
        if changing := [number for number in reads if number not in repeating]:
            stage(tile, changing, run.count)
        with tile.vectors(last, run.count * length) as (vector, start):
            vector.recall([store.value for store in nest.stores], reads, start)
            encoded = vector.encode(nest.stores)
            vector.write(write for write in encoded if write.access not in staged)
            for access, raw, _ in encoded:
                if access in staged:
                    writes[access][start] = raw
        if writes:
            with fn.loop(0, run.count) as line:
                with tile.moved({last - 1: line}).vectors(last, length) as (vector, start):
                    vector.write(
                        VectorWrite(access, writes[access][line * length + start]) for access in writes
                    )
