"""Chooses how the CPU runs each nest. Small inputs all take the general code, so they compile nothing new."""

from __future__ import annotations

from fuselet.ir import sizes
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.schedule.nest import Param, Part
from fuselet.targets.cpu import columns, short_lines, short_rows, tiles
from fuselet.targets.cpu.kernels import Body
from fuselet.targets.cpu.lanes import vector_width
from fuselet.targets.cpu.passes import values_to_keep
from fuselet.targets.cpu.scope import vector_lanes

# With fewer elements, a special kernel would not repay its compilation.
LARGE = 1 << 14

_MOST_KEPT_BYTES = 1 << 19
_FEWEST_LINES = 8


def choose(part: Part, shapes: Shapes, features: frozenset[str], large: int) -> Body:
    nest = part.nest

    def is_large_with(short: Param, longest: int, *lines: Param) -> bool:
        """Asks in the order that leaves the fewest guards on leading sizes."""
        return (
            shapes.at_least(longest, part.size(short))
            and shapes.at_least(_count(part, nest.kept + nest.reduced), large)
            and shapes.at_least(_count(part, lines), _FEWEST_LINES)
        )

    if nest.kind == "map":
        longest = vector_lanes(nest, features) - 1
        if (
            len(nest.kept) > 1
            and is_large_with(nest.kept[-1], longest, nest.kept[-2])
            and (flat := _flat(part))
        ):
            return flat
        return Body(nest, "transposing" if tiles.transposed_accesses(nest) else None)
    if nest.kind.startswith("column"):
        kept = _kept(part, shapes, columns.TILE_READ_AGAIN)
        is_narrow = is_large_with(nest.kept[-1], vector_width(features), *nest.reduced)
        return Body(nest, kept_values=kept, longest=vector_width(features) if is_narrow else None)
    length, classes = nest.reduced[0], short_rows.length_classes(features)
    if (
        len(nest.reduced) == 1
        and not nest.partials
        and is_large_with(length, min(classes[-1], short_rows.LONGEST), nest.kept[-1])
    ):
        longest = next(bound for bound in classes if shapes.at_least(bound, part.size(length)))
        return Body(nest, "short_rows", tuple(values_to_keep(nest, len(nest.kept) - 1)), longest=longest)
    return Body(nest, kept_values=_kept(part, shapes, 1))


def _count(part: Part, extents: tuple[Param, ...]) -> Size:
    return sizes.product(map(part.size, extents))


def _kept(part: Part, shapes: Shapes, rows_at_once: int) -> tuple[int, ...]:
    kept = values_to_keep(part.nest, part.nest.lane_axis)
    nbytes = rows_at_once * sum(part.nest.steps[number].dtype.compute.itemsize for number in kept)
    fits = kept and shapes.at_least(_MOST_KEPT_BYTES // nbytes, _count(part, part.nest.reduced))
    return tuple(kept) if fits else ()


def _flat(part: Part) -> Body | None:
    nest, length = part.nest, part.size(part.nest.kept[-1])
    staged = tuple(a for a in nest.accesses if part.size(a.strides[-2]) != part.size(a.strides[-1]) * length)
    reads = [step for step in nest.steps if step.attr in staged]
    if len(staged) > short_lines.MOST_STAGED or any(step.args for step in reads):
        return None
    return Body(nest, "flat", staged=staged)
