"""Loop variables, and the index arithmetic of views.

Variables are shared: the second loop of extent n is one symbol wherever it occurs. So two outputs over the
same domain, or a row's reduction and its epilogue, arrive at the same terms without any search.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence

from fuselet.ir import sizes
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Atom, Monomial, Shape, Size, Symbol
from fuselet.records import NamedTuple

Index = tuple[Size, ...]


class Affine(NamedTuple):
    """`base + sum(variable * stride)`. `jumps` are the strides of the indirect indices that go with it."""

    base: Size
    strides: frozenset[tuple[Symbol, Size]]
    jumps: tuple[Size, ...] = ()


class Loops:
    """A dim of one of the `whole` extents always gets a single loop, as a scan needs."""

    def __init__(self, shapes: Shapes, whole: Container[Size] = ()) -> None:
        self.shapes, self._whole = shapes, whole
        self.extents: dict[Symbol, Size] = {}
        self._by_extent: dict[Size, list[Symbol]] = {}
        self._factors: dict[Size, Shape] = {}
        self.indirect: dict[Symbol, Size] = {}
        """The indices that are computed from data, each with the size of its dim."""

    def variables(self, *indices: Size) -> frozenset[Symbol]:
        return frozenset(s for index in indices for s in sizes.symbols(index) if s in self.extents)

    def moves(self, atom: Atom) -> bool:
        return any(symbol in self.extents or symbol in self.indirect for symbol in atom.symbols)

    def indirect_index(self, extent: Size, at: Index) -> Symbol:
        """A new symbol for a value at the index `at`. It counts as having that index's variables."""
        symbol = Symbol(f"j{len(self.indirect)}", lowest=0)
        symbol.symbols |= self.variables(*at)
        self.indirect[symbol] = extent
        return symbol

    def is_indirect(self, index: Index) -> bool:
        return any(symbol in self.indirect for position in index for symbol in sizes.symbols(position))

    def jumps(self, non_affine: Size) -> tuple[Size, ...]:
        """The strides of the indirect indices, if `non_affine` has nothing else."""
        found = []
        for monomial, factor in sizes.sorted_terms(non_affine):
            fixed = [atom for atom in monomial if atom not in self.indirect]
            if any(map(self.moves, fixed)):
                return ()
            found.append(sizes.term(fixed, factor))
        return tuple(found)

    def over(self, shape: Iterable[Size], taken: Iterable[Symbol] = ()) -> tuple[Index, tuple[Symbol, ...]]:
        """The index of every element of `shape`, and its variables, none of which is among `taken`."""
        used = list(taken)
        first = len(used)
        index = []
        for extent in shape:
            position: Size = 0
            for factor in self._prime_factors(extent):
                used.append(self._unused(factor, used))
                position = position * factor + used[-1].size
            index.append(position)
        return tuple(index), tuple(used[first:])

    def over_rows(self, shape: Shape) -> tuple[Index, tuple[Symbol, ...]]:
        """As `over`, with exactly one variable for the last dim."""
        index, variables = self.over(shape[:-1])
        last = self._unused(shape[-1], list(variables))
        return (*index, 0 if shape[-1] == 1 else last.size), (*variables, last)

    def _prime_factors(self, extent: Size) -> Iterator[Size]:
        if extent in self._factors and extent not in self._whole:
            for factor in self._factors[extent]:
                yield from self._prime_factors(factor)
        elif extent != 1:
            yield extent

    def _unused(self, extent: Size, used: list[Symbol]) -> Symbol:
        known = self._by_extent.setdefault(extent, [])
        for variable in known:
            if variable not in used:
                return variable
        known.append(Symbol(f"i{len(self.extents)}", lowest=0))
        self.extents[known[-1]] = extent
        return known[-1]

    # Reshapes

    def expect_reshape(self, source: Shape, target: Shape) -> None:
        """Has loops over the dims that the reshape merges or splits run over their factors instead.

        Then its index needs no division. Factors that turn out not to matter are coalesced again later.
        """
        ends = [_running_products(source), _running_products(target)]
        cuts = sorted(dict.fromkeys(ends[0] + ends[1]), key=self._magnitude)
        for shape_ends in ends:
            for low, high in itertools.pairwise(shape_ends):
                within = cuts[cuts.index(low) : cuts.index(high) + 1]
                parts = [sizes.divide_out(b, a) for a, b in itertools.pairwise(within)]
                if len(parts) > 1 and all(rest == 0 and part != 1 for part, rest in parts):
                    factors = tuple(part for part, _ in reversed(parts))
                    self._factors.setdefault(sizes.product(factors), factors)

    def _magnitude(self, size: Size) -> tuple[int, int]:
        return self.shapes.hint(size), max(map(len, sizes.terms_of(size)), default=0)

    def reshape(self, index: Index, shape: Shape, source: Shape) -> Index:
        """The index in `source` of the element at `index` in `shape`."""
        ends = set(_running_products(source))
        result: list[Size] = []
        pending = list(source)
        flat: Size = 0
        covered: Size = 1
        stride: Size = 1
        # From the last dim, each run of dims that has the same product on both sides maps on its own.
        for dim in reversed(range(len(shape))):
            if shape[dim] != 1:
                flat, stride = flat + index[dim] * stride, stride * shape[dim]
                if (reached := covered * stride) in ends:
                    run: list[Size] = []
                    while covered != reached:
                        run.insert(0, pending.pop())
                        covered = covered * run[0]
                    result[:0] = self._unflatten(flat, run)
                    flat, stride = 0, 1
        return (*self._unflatten(flat, pending), *result)

    def _unflatten(self, flat: Size, shape: Sequence[Size]) -> list[Size]:
        index: list[Size] = []
        for dim, extent in enumerate(shape):
            stride = sizes.product(shape[dim + 1 :])
            index.append(0 if extent == 1 else self._divide(flat, stride))
            flat = flat - index[-1] * stride
        return index

    def _divide(self, index: Size, divisor: Size) -> Size:
        if divisor == 1:
            return index
        whole, rest = sizes.divide_out(index, divisor)
        bounds = self.bounds(rest)
        if bounds and _never_negative(bounds[0]) and _never_negative(divisor - 1 - bounds[1]):
            return whole
        return index // divisor

    # Affine forms

    def split_affine(self, index: Size) -> tuple[Affine, Size]:
        """The affine part of `index`, and the rest: terms with a quotient or an indirect index."""
        parts: dict[Symbol | None, Size] = {}
        non_affine: Size = 0
        for monomial, factor in sizes.terms_of(index).items():
            moving = [atom for atom in monomial if self.moves(atom)]
            if not moving:
                parts[None] = parts.get(None, 0) + sizes.term(monomial, factor)
            elif isinstance(variable := moving[0], Symbol) and variable in self.extents:
                fixed: Monomial = tuple(atom for atom in monomial if atom is not variable)
                parts[variable] = parts.get(variable, 0) + sizes.term(fixed, factor)
            else:
                non_affine = non_affine + sizes.term(monomial, factor)
        strides = frozenset((variable, stride) for variable, stride in parts.items() if variable)
        return Affine(parts.get(None, 0), strides), non_affine

    def bounds(self, index: Size) -> tuple[Size, Size] | None:
        """The least and the greatest value of an affine index."""
        affine, non_affine = self.split_affine(index)
        if non_affine != 0:
            return None
        low = high = affine.base
        for variable, stride in affine.strides:
            reach = stride * (self.extents[variable] - 1)
            if self.shapes.at_least(stride, 0):
                high = high + reach
            else:
                low = low + reach
        return low, high

    def division_depth(self, index: Size) -> int:
        moving = [q for q in sizes.quotients(index) if self.moves(q)]
        return max((1 + self.division_depth(quotient.numerator) for quotient in moving), default=0)

    def crossings(self, index: Size, limits: Sequence[Size]) -> tuple[Symbol, list[Size]] | None:
        """A variable that alone decides on which side of each limit `index` is, and where it crosses them."""
        affine, non_affine = self.split_affine(index)
        if non_affine != 0 or not affine.strides:
            return None
        variable, stride = max(
            affine.strides, key=lambda each: (abs(self.shapes.hint(each[1])), each[0].order)
        )
        rest = self.bounds(index - variable.size * stride)
        assert rest is not None
        low, high = rest
        rising = self.shapes.at_least(stride, 0)
        points = []
        for limit in limits:
            gap = limit - low if rising else high - limit + 1
            step = stride if rising else -stride
            whole, left = sizes.divide_out(gap, step)
            if low == high:
                points.append(whole if left == 0 else sizes.ceil_div(gap, step))
            elif left == 0 and _never_negative(step - 1 - high + low):
                points.append(whole)
            else:
                return None
        return variable, list(dict.fromkeys(points if rising else points[::-1]))


def dense_strides(shape: Shape, spacing: Sequence[float]) -> Shape:
    """Strides for new memory whose dims lie in the order of `spacing`, the smallest innermost."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for dim in sorted(range(len(shape)), key=lambda dim: (spacing[dim] or math.inf, -dim)):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _running_products(shape: Shape) -> list[Size]:
    products: list[Size] = [1]
    for extent in reversed(shape):
        if extent != 1:
            products.append(products[-1] * extent)
    return products


def _never_negative(size: Size) -> bool:
    lowest = sizes.lower_bound(size)
    return lowest is not None and lowest >= 0
