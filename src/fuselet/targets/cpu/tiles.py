"""Maps whose memory does not suit long vectors. What is out of line goes through the stack, in tiles."""

from __future__ import annotations

from collections.abc import Collection

from fuselet.codegen.terms import decode, storage
from fuselet.codegen.values import Pointer, Value
from fuselet.schedule.nest import Access, Nest
from fuselet.targets.cpu.scope import Scope, Scratch, Write
from fuselet.targets.cpu.walks import Span, divide, piece_count, runs

# Each takes a tile of the stack.
MOST_STAGED = 8

_FLAT_TILE = 1024
_TILE_ROWS, _TILE_COLUMNS = 64, 64
_SHUFFLED_BYTES = 16


def emit_flat_map(scope: Scope, span: Span, staged: Collection[Access]) -> None:
    """For a short last axis: vectors run on through its ends. The work is counted in its lines.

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
        # Each vector spills into the place of the next line, which then overwrites it.
        with fn.loop(0, lines) as line, tile.moved({last - 1: line}).vectors(last, length) as (vector, start):
            vector.evaluate(numbers)
            for number in numbers:
                reads[number][line * length + start] = vector.values[number]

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
                    vector.write(Write(access, writes[access][line * length + start]) for access in writes)


def crossing_axis(nest: Nest) -> int | None:
    """An axis along which some load is dense that jumps far along the last one."""
    jumping = [
        s.attr.strides for s in nest.steps if s.op == "load" and not isinstance(s.attr.strides[-1], int)
    ]
    return next((strides.index(1) for strides in jumping if 1 in strides), None)


def transposed_loads(nest: Nest) -> list[int]:
    across = crossing_axis(nest)
    loads = [(number, step.attr.strides) for number, step in enumerate(nest.steps) if step.op == "load"]
    found = [
        n
        for n, strides in loads
        if across is not None and strides[across] == 1 and not isinstance(strides[-1], int)
    ]
    return found[:MOST_STAGED]


def tile_counts(scope: Scope) -> list[Value]:
    """How many tiles of a transposing map lie along each axis."""
    counts = scope.extents(scope.nest.kept)
    for axis, size in ((crossing_axis(scope.nest), _TILE_ROWS), (-1, _TILE_COLUMNS)):
        assert axis is not None
        counts[axis] = piece_count([counts[axis]], counts[axis].like(size))
    return counts


def emit_transposing_map(scope: Scope, span: Span) -> None:
    """The work is counted in tiles, which read and write whole cache lines of both layouts."""
    fn, nest = scope.fn, scope.nest
    across, last, extents = crossing_axis(nest), len(nest.kept) - 1, scope.extents(nest.kept)
    assert across is not None
    steps = {number: nest.steps[number] for number in transposed_loads(nest)}
    room = _TILE_ROWS * _TILE_COLUMNS
    stages = {number: fn.stack_array(storage(step.dtype), room) for number, step in steps.items()}
    with runs(fn, tile_counts(scope), span, 1) as run:
        corner = run.along(0)
        corner[across], corner[last] = corner[across] * _TILE_ROWS, corner[last] * _TILE_COLUMNS
        rows = (extents[across] - corner[across]).min(_TILE_ROWS)
        columns = (extents[last] - corner[last]).min(_TILE_COLUMNS)
        tile = scope.moved(corner)
        for number, step in steps.items():
            stride = tile.param(step.attr.strides[last])
            _transpose(tile.pointer(step.attr), stride, rows, columns, stages[number])
        with fn.loop(0, rows) as row:
            line = tile.moved({across: row})
            line.hoist((store.value for store in nest.stores), 1 << last)
            with line.vectors(last, columns) as (vector, start):
                for number, step in steps.items():
                    raw = (stages[number] + (row * _TILE_COLUMNS + start)).load(scope.width)
                    vector.values[number] = decode(raw, step.dtype)
                vector.store(nest.stores)


def _transpose(source: Pointer, stride: Value, rows: Value, columns: Value, stage: Pointer) -> None:
    """In square blocks, of which the last in each direction overlaps the one before."""
    fn, side = source.fn, min(_SHUFFLED_BYTES // source.dtype.itemsize, 8)

    def copy(side: int) -> None:
        with fn.loop(0, columns, side) as column:
            column = column.min(columns - side)
            starts = [source + (column + offset) * stride for offset in range(side)]
            with fn.loop(0, rows, side) as row:
                row = row.min(rows - side)
                block = _transposed([(start + row).load(side) for start in starts])
                corner = stage + (row * _TILE_COLUMNS + column)
                for offset, vector in enumerate(block):
                    (corner + offset * _TILE_COLUMNS).store(vector)

    fn.either(rows.min(columns) < side, lambda: copy(1), lambda: copy(side), rarely=True)


def _transposed(vectors: list[Value]) -> list[Value]:
    side, half = len(vectors), len(vectors) // 2
    zipped = [lane // 2 + lane % 2 * side for lane in range(side)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle([lane + start for lane in zipped], b) for a, b in pairs for start in (0, half)]
    return vectors
