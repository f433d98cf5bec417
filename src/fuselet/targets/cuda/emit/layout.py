"""Analyses a nest's accesses for alignment and index width, and collects the kernel's parameters.

What is decided here is structure and goes into the kernel's key. Whatever merely depends on a size, such as
a team's size, stays a formula for the launcher, so it needs neither a guard nor a new kernel.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Protocol

from fuselet.codegen.builder import Function, Value
from fuselet.ir import ops, sizes
from fuselet.ir.reals import Number
from fuselet.ir.sizes import Size
from fuselet.loops.nest import Access, Nest, Param, Part, Stride
from fuselet.loops.plan import Plan
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit.division import reciprocal

VECTOR_BYTES = 16
_MOST_LANES = 8  # `row_short` counts on this dividing the number of short rows in a block

# With fewer elements, any schedule takes little longer than its launch. So all such sizes share the plainest.
MANY_ELEMENTS = 2**18

# Below this many elements, indices have 32 bits, with room for those that overshoot the end.
_NARROW_ELEMENTS = 2**30
_NARROW_STRIDE_BYTES = 2**31


class Divisor(NamedTuple):
    value: Param
    reciprocal: Param


class Space(NamedTuple):
    """Axes flattened into `length` indices. `inner` holds the extents of all but the outermost axis."""

    length: Param
    inner: tuple[Divisor, ...]


class Code(NamedTuple):
    """A nest as a thread sees it: `lanes` neighbours along its lane axis at a time.

    Indices and strides have 32 bits unless they are `wide`. The `aligned` accesses move the lanes in one
    instruction, or count them from an even number. A nest `rereads` if it reads memory that it also writes.
    """

    nest: Nest
    lanes: int
    wide: bool
    aligned: tuple[Access, ...]
    rereads: bool


class BlockSchedule(Protocol):
    """One way to share a nest among threads. It is a tuple of structure, and part of the kernel's key."""

    @property
    def code(self) -> Code: ...

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        """What the threads of this work's block number `block` do."""


class NestTask(NamedTuple):
    work: BlockSchedule
    params: list[Number]
    blocks: Size


class BlockSize(NamedTuple):
    """A nest needs blocks of at least `threads` threads, and its code allows for at most `most`.

    Blocks that work in a `cluster` have exactly `threads`. Unless `resident` is 0, registers are kept few
    enough for that many of the largest blocks to share a multiprocessor.
    """

    threads: Size
    most: int
    cluster: int = 1
    resident: int = 0


def loads(nest: Nest) -> list[Access]:
    return list(dict.fromkeys(step.attr for step in nest.steps if step.op.reads_memory))


def streams(nest: Nest) -> list[Access]:
    """The loads that vary along every axis: unlike a bias, they come from memory and not from a cache."""
    return [access for access in loads(nest) if 0 not in access.strides]


def natural_lanes(nest: Nest) -> int:
    """How many elements of the widest type fill a vector. Only dtypes decide it, never sizes or addresses.

    What is broadcast does not count, unless everything is: float64 statistics must not narrow the data.
    """
    accesses = loads(nest) + [store.access for store in nest.stores]
    moving = [access for access in accesses if access.strides[nest.lane_axis] != 0]
    axes = functools.reduce(operator.or_, (access.axes for access in accesses), 0)
    large = [access for access in moving if access.axes == axes] if not nest.kind.startswith("row") else ()
    return lanes_of(max((access.dtype.itemsize for access in large or moving), default=4))


def lanes_of(itemsize: int) -> int:
    return min(VECTOR_BYTES // itemsize, _MOST_LANES)


def alignment(access: Access, lanes: int) -> int:
    return min(lanes * access.dtype.itemsize, VECTOR_BYTES)


def exceeds(size: Size, bound: int) -> Size:
    """1 if `size > bound`, else 0."""
    return (size + (2**62 - 1 - bound)) // 2**62


def power_of_two(size: Size, most: int) -> Size:
    """The first power of two that is at least `size`, or the power of two `most` if that is smaller."""
    return 1 + sizes.total(exceeds(size, 1 << bit) * (1 << bit) for bit in range(most.bit_length() - 1))


class NestLayout:
    """Answers questions about one part under the plan's guards, and gathers the part's parameters."""

    def __init__(self, part: Part, plan: Plan, features: frozenset[str]) -> None:
        self.nest, self.size, self.shapes, self.features = part.nest, part.size, plan.shapes, features
        self.params = list(part.params)
        self._fresh_addresses: dict[sizes.Symbol, Size] = dict.fromkeys(plan.allocations.values(), 0)
        self._names: dict[Size, Size] = {}
        self._counters = [step.attr for step in part.nest.steps if step.op is ops.INDEX]

    def count(self, extents: Sequence[Param]) -> Size:
        return sizes.product(map(self.size, extents))

    def named(self, stem: str, size: Size) -> Size:
        """A positive `size` as one symbol, which keeps the formulas that use it short."""
        if isinstance(size, int):
            return size
        if size not in self._names:
            self._names[size] = self.shapes.symbol(stem, self.shapes.hint(size), 1, size).size
        return self._names[size]

    def param(self, size: Size) -> Param:
        self.params.append(size)
        return Param(len(self.params) - 1)

    def divisor(self, size: Size) -> Divisor:
        return Divisor(self.param(size), self.param(reciprocal(size)))

    def space(self, extents: Sequence[Size | Param]) -> Space:
        lengths = [self.size(extent) if isinstance(extent, Param) else extent for extent in extents]
        return Space(self.param(sizes.product(lengths)), tuple(map(self.divisor, lengths[1:])))

    def is_large(self) -> bool:
        return self.shapes.at_least(self.count(self.nest.kept + self.nest.reduced), MANY_ELEMENTS)

    def fills_vectors(self, lanes: int) -> bool:
        """Whether the lane axis is a whole number of vectors long."""
        extent = (self.nest.kept + self.nest.reduced)[self.nest.lane_axis]
        return self.shapes.divisible(self.size(extent), lanes)

    def is_aligned(self, access: Access, lanes: int, *, flat: bool = False, axis: int | None = None) -> bool:
        """Whether every vector of `access` is consecutive in memory and starts on its own boundary.

        Vectors lie along the lane axis or `axis`. `flat` ones are cut from all the axes flattened.
        """
        strides: list[Stride] = list(access.strides)
        if lanes == 1 or strides.pop(self.nest.lane_axis if axis is None else axis) != 1:
            return False
        extents = self.nest.kept + self.nest.reduced
        if flat and any(self.size(s) != self.count(extents[a + 1 :]) for a, s in enumerate(strides)):
            return False
        strides += [partial.piece_stride for partial in self.nest.partials if partial.access == access]
        unit = access.dtype.itemsize
        boundary, unit = (2, 1) if access in self._counters else (alignment(access, lanes), unit)
        address = sizes.substitute(self.size(access.base), self._fresh_addresses)
        return self.shapes.divisible(address, boundary) and all(
            self.shapes.divisible(self.size(stride), boundary // unit)
            for stride in (*access.jumps, *(() if flat else strides))
        )

    def stores_are_aligned(self, lanes: int, *, flat: bool = False) -> bool:
        return all(self.is_aligned(store.access, lanes, flat=flat) for store in self.nest.stores)

    def code(self, lanes: int, *, flat: bool = False) -> Code:
        nest = self.nest
        written = [store.access for store in nest.stores] + [partial.access for partial in nest.partials]
        draws = any(step.op is ops.RANDOM_UNIFORM for step in nest.steps)
        accesses = loads(nest) + written + self._counters * draws
        aligned = [access for access in accesses if self.is_aligned(access, lanes, flat=flat)]
        targets = {symbol for access in written for symbol in self._owners(access)}
        rereads = any(not targets.isdisjoint(self._owners(access)) for access in loads(nest))
        return Code(nest, lanes, self._is_wide(), tuple(aligned), rereads)

    def _is_wide(self) -> bool:
        if self.shapes.at_least(self.count(self.nest.kept + self.nest.reduced), _NARROW_ELEMENTS):
            return True
        strides = {(s, access.dtype.itemsize) for access in self.nest.accesses for s in access.strides}
        for stride, itemsize in sorted(each for each in strides if isinstance(each[0], Param)):
            size, bound = self.size(stride), _NARROW_STRIDE_BYTES // itemsize
            if self.shapes.at_least(size, bound) or self.shapes.less(size, -bound):
                return True
        return False

    def _owners(self, access: Access) -> Collection[sizes.Symbol | None]:
        """The symbols in an address that may name its buffer."""
        found = sizes.symbols(self.size(access.base))
        return found.intersection(self._fresh_addresses) or found or [None]
