"""Chooses the kernel variant of each nest. Small inputs all take the general one, and compile nothing new."""

from __future__ import annotations

from fuselet.ir import sizes
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.nest import Access, Param, Part, Stride
from fuselet.targets.cpu.emit.costs import element_cost
from fuselet.targets.cpu.emit.reduction_loop import values_to_keep
from fuselet.targets.cpu.emit.scope import vector_lanes
from fuselet.targets.cpu.emit.strips import Strips
from fuselet.targets.cpu.emit.vectors import vector_width
from fuselet.targets.cpu.kernels import map_short, transpose
from fuselet.targets.cpu.kernels.entry_point import NestBody

# With fewer elements, a special kernel would not repay its compilation.
LARGE = 1 << 14

_MOST_KEPT_BYTES = 1 << 19
_FEWEST_LINES = 8

# Up to this many neighbours, an access for each lane costs less than the lanes that they leave empty.
_FEW = 4
_MAP_STRIP = 512

# Rows that are a power of two apart all fall in one set of the cache, which holds only so many.
_CACHE_WAYS = 8

# In the units of `costs`.
_MOST_COST_TO_OVERLAP = 20
_LEAST_COST_TO_PREFETCH = 14
_MOST_STREAMS = 6


def choose(part: Part, shapes: Shapes, features: frozenset[str], large: int) -> NestBody:
    choice = _Choice(part, shapes, features, large)
    if part.nest.kind == "map":
        return choice.for_map()
    if part.nest.scans:
        return NestBody(part.nest)
    return choice.for_columns() if part.nest.kind.startswith("column") else choice.for_rows()


class _Choice:
    def __init__(self, part: Part, shapes: Shapes, features: frozenset[str], large: int) -> None:
        self._part, self._shapes, self._features, self._large = part, shapes, features, large
        self._nest, self._last = part.nest, len(part.nest.kept) - 1

    def for_map(self) -> NestBody:
        nest, last = self._nest, self._last
        across, longest = transpose.transposed_axis(nest), vector_lanes(nest, self._features) - 1
        flat = self._flat() if last and self._is_large_with(nest.kept[last], longest, nest.kept[-2]) else None
        if flat and all(0 in access.strides[-2:] for access in flat.staged):
            return flat  # only what is broadcast goes through the stack
        if strips := self._strips_over_short_axes(_FEW if across is None else longest, _MAP_STRIP):
            return NestBody(nest, strips=strips)
        if across is None:
            return (self._in_one_register() or flat) if flat else NestBody(nest, streams=self._streams())
        if self._is_large_with(nest.kept[across], transpose.LARGEST_BLOCK - 1, nest.kept[last]):
            return NestBody(nest, strips=Strips(last, _MAP_STRIP, (across,)))
        return NestBody(nest, "transposing")

    def for_columns(self) -> NestBody:
        from fuselet.targets.cpu.kernels import column as columns

        nest, last, width = self._nest, self._last, vector_width(self._features)
        if strips := self._strips_over_short_axes(_FEW, width):
            return NestBody(nest, kept_values=self._kept(strips.axis, width), width=width, strips=strips)
        if nest.partials and len(nest.reduced) == 1 and self._is_large_with(nest.kept[last], _FEW):
            return NestBody(nest, "pieces_in_lanes", width=width)
        if any(stepped := self._stepped_loads()) and self._is_large():
            # What is dense along the lanes wants a whole cache line of them.
            lanes = min(width, _CACHE_WAYS) if all(stepped) else vector_lanes(nest, self._features)
            return NestBody(
                nest, kept_values=self._kept(last, lanes), width=lanes, strips=Strips(last, lanes)
            )
        kept = self._kept(last, columns.TILE_READ_AGAIN)
        is_narrow = self._is_large_with(nest.kept[last], width, *nest.reduced)
        lanes = width if is_narrow else vector_lanes(nest, self._features, lanes_reduce=not nest.partials)
        return NestBody(nest, kept_values=kept, width=lanes)

    def for_rows(self) -> NestBody:
        from fuselet.targets.cpu.kernels import row_short

        nest, longest = self._nest, row_short.longest_that_pays(self._nest, self._features)
        is_plain = len(nest.reduced) == 1 and not nest.partials
        if not (is_plain and self._is_large_with(nest.reduced[0], longest, nest.kept[-1])):
            return NestBody(nest, kept_values=self._kept(nest.lane_axis, 1))
        length = self._part.size(nest.reduced[0])
        bound = next(each for each in row_short.LENGTH_CLASSES if self._shapes.at_least(each, length))
        lanes = vector_lanes(nest, self._features, lanes_reduce=True)
        dense = [a for a in nest.plain_accesses if a.strides[-1] == 1 and a.strides[-2] != 0 and bound > _FEW]
        staged = [a for a in dense if self._shapes.at_least(length, transpose.block_side(a.dtype))]
        del staged[map_short.MOST_STAGED :]
        kept = [n for n in values_to_keep(nest, self._last) if nest.steps[n].attr not in staged]
        return NestBody(nest, "short_rows", tuple(kept), tuple(staged), bound, lanes)

    def _strips_over_short_axes(self, longest: int, length: int) -> Strips | None:
        """Along the last kept axis that is long, if the very last has at most `longest` indices."""
        kept = self._nest.kept
        if self._last and self._is_large_with(kept[-1], longest):
            for axis in reversed(range(self._last)):
                if self._shapes.at_least(self._part.size(kept[axis]), _FEWEST_LINES):
                    return Strips(axis, length, tuple(range(axis + 1, len(kept))))
        return None

    def _is_large_with(self, short: Param, longest: int, *lines: Param) -> bool:
        """Asks in the order that leaves the fewest guards on leading sizes."""
        return (
            self._shapes.at_least(longest, self._part.size(short))
            and self._is_large()
            and (not lines or self._shapes.at_least(self._count(lines), _FEWEST_LINES))
        )

    def _is_large(self) -> bool:
        return self._shapes.at_least(self._count(self._nest.kept + self._nest.reduced), self._large)

    def _count(self, extents: tuple[Param, ...]) -> Size:
        return sizes.product(map(self._part.size, extents))

    def _stepped_loads(self) -> list[bool]:
        """Whether each load has its rows closer together than its columns, as `x[:, ::2].sum(1)` has."""

        def distance(stride: Stride) -> int:
            return abs(self._shapes.hint(self._part.size(stride)))

        loads = [step.attr.strides for step in self._nest.steps if step.op.reads_memory]
        pairs = [(distance(strides[-1]), distance(strides[self._last])) for strides in loads]
        return [down < along for down, along in pairs if down and along]

    def _kept(self, lane_axis: int, rows_at_once: int) -> tuple[int, ...]:
        kept = values_to_keep(self._nest, lane_axis)
        nbytes = rows_at_once * sum(self._nest.steps[number].dtype.compute.itemsize for number in kept)
        fits = kept and self._shapes.at_least(_MOST_KEPT_BYTES // nbytes, self._count(self._nest.reduced))
        return tuple(kept) if fits else ()

    def _in_one_register(self) -> NestBody | None:
        """A light map over lines that fill a register, which beats taking them through the stack."""
        nest, width = self._nest, vector_width(self._features)
        suits = not nest.overwrites and element_cost(nest) <= _MOST_COST_TO_OVERLAP
        fills = suits and self._shapes.at_least(self._part.size(nest.kept[-1]), width)
        return NestBody(nest, width=width) if fills else None

    def _streams(self) -> tuple[Access, ...]:
        """What a map should prefetch. A long body keeps too few loads in flight by itself."""
        nest, size = self._nest, self._part.size
        dense = [
            access for access in nest.plain_accesses if access.strides[-1] == 1 and 0 not in access.strides
        ]
        streams = [a for a in dense if not self._last or size(a.strides[-2]) == size(nest.kept[-1])]
        pays = element_cost(nest) >= _LEAST_COST_TO_PREFETCH and len(streams) <= _MOST_STREAMS
        return tuple(streams) if pays else ()

    def _flat(self) -> NestBody | None:
        nest, size = self._nest, self._part.size
        length = size(nest.kept[-1])
        staged = tuple(a for a in nest.accesses if size(a.strides[-2]) != size(a.strides[-1]) * length)
        reads = [step for step in nest.steps if step.attr in staged]
        if len(staged) > map_short.MOST_STAGED or any(step.args for step in reads):
            return None
        return NestBody(nest, "flat", staged=staged)
