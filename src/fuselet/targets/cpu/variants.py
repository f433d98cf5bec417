"""Chooses how the CPU runs each nest. Small inputs all take the general code, so they compile nothing new."""

from __future__ import annotations

from fuselet.ir import sizes
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.schedule.nest import Param, Part
from fuselet.targets.cpu import columns, tiles
from fuselet.targets.cpu.kernels import Body
from fuselet.targets.cpu.passes import values_to_keep

# With fewer elements, a special kernel would not repay its compilation.
LARGE = 1 << 14

_LONGEST_FLAT_LINE = 31
_LONGEST_SHORT_ROW = 16
_MOST_KEPT_BYTES = 1 << 19


def choose(part: Part, shapes: Shapes, large: int) -> Body:
    nest = part.nest

    def is_many_short(lines: Param, line: Param, longest: int) -> bool:
        """Asks in the order that leaves the fewest guards on leading sizes."""
        length, count = part.size(line), part.size(lines)
        elements = _count(part, nest.kept + nest.reduced)
        return (
            shapes.at_least(longest, length)
            and shapes.at_least(elements, large)
            and shapes.at_least(count, 8)
        )

    if nest.kind == "map":
        if (
            len(nest.kept) > 1
            and is_many_short(nest.kept[-2], nest.kept[-1], _LONGEST_FLAT_LINE)
            and (flat := _flat(part))
        ):
            return flat
        return Body(nest, "transposing" if tiles.transposed_loads(nest) else None)
    if nest.kind == "column":
        return Body(nest, kept_values=_kept(part, shapes, nest.lane_axis, columns.TILE_READ_AGAIN))
    if nest.kind != "row":
        return Body(nest)
    if (
        len(nest.reduced) == 1
        and not nest.partials
        and is_many_short(nest.kept[-1], nest.reduced[0], _LONGEST_SHORT_ROW)
    ):
        return Body(nest, "short_rows", tuple(values_to_keep(nest, len(nest.kept) - 1)))
    return Body(nest, kept_values=_kept(part, shapes, nest.lane_axis, 1))


def _count(part: Part, extents: tuple[Param, ...]) -> Size:
    return sizes.product(map(part.size, extents))


def _kept(part: Part, shapes: Shapes, lane_axis: int, rows_at_once: int) -> tuple[int, ...]:
    kept = values_to_keep(part.nest, lane_axis)
    nbytes = rows_at_once * sum(part.nest.steps[number].dtype.compute.itemsize for number in kept)
    fits = kept and shapes.at_least(_MOST_KEPT_BYTES // nbytes, _count(part, part.nest.reduced))
    return tuple(kept) if fits else ()


def _flat(part: Part) -> Body | None:
    nest, length = part.nest, part.size(part.nest.kept[-1])
    staged = tuple(a for a in nest.accesses if part.size(a.strides[-2]) != part.size(a.strides[-1]) * length)
    reads = [step for step in nest.steps if step.attr in staged]
    if len(staged) > 4 * tiles.MOST_STAGED or any(step.args for step in reads):
        return None
    return Body(nest, "flat", staged=staged)
