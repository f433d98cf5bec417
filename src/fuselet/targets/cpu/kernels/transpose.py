"""Elementwise kernels with transposed operands, which go through tiles on the stack."""

from __future__ import annotations

from fuselet.codegen.builder import Value
from fuselet.codegen.steps import decode, storage
from fuselet.ir import ops
from fuselet.ir.dtypes import DType
from fuselet.loops.nest import Access, Nest
from fuselet.targets.cpu.emit.iteration import Span, piece_count, runs
from fuselet.targets.cpu.emit.scope import Scope
from fuselet.targets.cpu.emit.vectors import Strided

_ROWS, _COLUMNS = 64, 160
# A tile's lines are too short for the hardware to see them coming.
_ROWS_AHEAD, _COLUMNS_AHEAD = 4, 16
_MOST_STAGED = 4
_SHUFFLED_BYTES = 16
LARGEST_BLOCK = 8


def transposed_axis(nest: Nest) -> int | None:
    """The axis along which the odd ones out are dense, if there are any."""
    accesses = _transposed_accesses(nest)
    return _dense_axis(accesses[0]) if accesses else None


def _transposed_accesses(nest: Nest) -> list[Access]:
    """Those that jump far along the last axis, and are dense along the same other one."""
    found = [access for access in nest.plain_accesses if access.is_transposed]
    alike = [access for access in found if _dense_axis(access) == _dense_axis(found[0])]
    return alike[:_MOST_STAGED]


def _dense_axis(access: Access) -> int:
    return access.strides.index(1)


def tile_counts(scope: Scope) -> list[Value]:
    """How many tiles lie along each axis."""
    counts = scope.extents(scope.nest.kept)
    for axis, size in ((_dense_axis(_transposed_accesses(scope.nest)[0]), _ROWS), (-1, _COLUMNS)):
        counts[axis] = piece_count([counts[axis]], counts[axis].like(size))
    return counts


def emit_transposing_map(scope: Scope, span: Span) -> None:
    """The work is counted in tiles, which read and write whole cache lines of both layouts."""
    fn, nest = scope.fn, scope.nest
    accesses, extents = _transposed_accesses(nest), scope.extents(nest.kept)
    across, last = _dense_axis(accesses[0]), len(nest.kept) - 1
    stages = {access: fn.stack_array(storage(access.dtype), _ROWS * _COLUMNS) for access in accesses}
    loads = {n: step.attr for n, step in enumerate(nest.steps) if step.op is ops.LOAD and step.attr in stages}
    direct = [a for a in nest.plain_accesses if a.strides[last] == 1 and a.strides[across] != 0]
    with runs(fn, tile_counts(scope), span, 1) as run:
        corner = run.along(0)
        corner[across], corner[last] = corner[across] * _ROWS, corner[last] * _COLUMNS
        rows, columns = (
            (extents[across] - corner[across]).min(_ROWS),
            (extents[last] - corner[last]).min(_COLUMNS),
        )
        tile = scope.moved(corner)
        memory = {
            access: Strided(tile.pointer(access), tile.stride(access.strides[last])) for access in stages
        }
        for access in loads.values():
            copy_transposed(memory[access], Strided(stages[access], _COLUMNS), columns, rows)
        with fn.loop(0, rows) as row:
            line = tile.moved({across: row})
            line.hoist((store.value for store in nest.stores), 1 << last)
            with line.vectors(last, columns, only_stores=True) as (vector, start):
                vector.prefetch(direct, across, _ROWS_AHEAD)
                position = row * _COLUMNS + start
                for number, access in loads.items():
                    vector.values[number] = decode(
                        (stages[access] + position).load(scope.width), access.dtype
                    )
                writes = vector.encode(nest.stores)
                vector.write(write for write in writes if write.access not in stages)
                for access, raw, _ in writes:
                    if access in stages:
                        (stages[access] + position).store(raw.splat(scope.width))
        for access, _ in nest.stores:
            if access in stages:
                copy_transposed(Strided(stages[access], _COLUMNS), memory[access], rows, columns)


def block_side(dtype: DType) -> int:
    return min(_SHUFFLED_BYTES // dtype.itemsize, LARGEST_BLOCK)


def copy_transposed(source: Strided, target: Strided, lines: Value, length: Value) -> None:
    """In square blocks, of which the last in each direction overlaps the one before."""
    fn = lines.fn

    def copy(side: int) -> None:
        with fn.loop(0, lines, side) as line:
            line = line.min(lines - side)
            starts = [source.pointer + (line + offset) * source.stride for offset in range(side)]
            with fn.loop(0, length, side) as position:
                position = position.min(length - side)
                for start in starts if side > 1 and isinstance(source.stride, Value) else ():
                    (start + source.stride * _COLUMNS_AHEAD + position).prefetch()
                destination = target.pointer + (position * target.stride + line)
                for vector in _transposed([(start + position).load(side) for start in starts]):
                    destination.store(vector)
                    destination = destination + target.stride

    side = block_side(source.pointer.dtype)
    fn.either(lines.min(length) < side, lambda: copy(1), lambda: copy(side), rarely=True)


def _transposed(vectors: list[Value]) -> list[Value]:
    side, half = len(vectors), len(vectors) // 2
    zipped = [lane // 2 + lane % 2 * side for lane in range(side)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle([lane + start for lane in zipped], b) for a, b in pairs for start in (0, half)]
    return vectors
