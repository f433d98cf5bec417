"""Index arithmetic on a vector of lanes, whose offsets are known when the kernel is compiled.

That is what turns the reshapes and joins of code that unpacks bytes into whole loads and shuffles.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from fuselet.ir import sizes
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Size
from fuselet.records import NamedTuple


class Irregular(Exception):
    """The operand cannot be computed in runs of this length."""


class Position(NamedTuple):
    """Each lane is at `base` plus its offset. With no `offsets`, all are at `base`."""

    base: Size
    offsets: tuple[int, ...] = ()

    @staticmethod
    def of(base: Size, offsets: Iterable[int]) -> Position:
        constant = sizes.terms_of(base).get((), 0)
        moved = tuple(offset + constant for offset in offsets)
        if len(set(moved)) > 1:
            return Position(base - constant, moved)
        return Position(base - constant + moved[0] if moved else base)

    def scaled(self, factor: int) -> Position:
        return Position.of(self.base * factor, (offset * factor for offset in self.offsets))

    def plus(self, other: Position) -> Position:
        pairs = itertools.zip_longest(self.offsets, other.offsets, fillvalue=0)
        return Position.of(self.base + other.base, map(sum, pairs))

    def only(self, lanes: Sequence[int]) -> Position:
        return Position.of(self.base, (self.offsets[lane] for lane in lanes)) if self.offsets else self

    def divided(self, divisor: Size) -> tuple[Position, Position]:
        """The quotient and the remainder. The base must carry into the quotient alike for all lanes."""
        whole = self.base // divisor
        rest = self.base - whole * divisor
        if not self.offsets:
            return Position(whole), Position(rest)
        assert isinstance(divisor, int)
        if max(offset % divisor for offset in self.offsets) >= math.gcd(
            divisor, *sizes.terms_of(self.base).values()
        ):
            raise Irregular
        quotients, remainders = zip(*(divmod(offset, divisor) for offset in self.offsets))
        return Position.of(whole, quotients), Position.of(rest, remainders)


Index = tuple[Position, ...]


def matching_dims(shape: Shape, source: Shape, shapes: Shapes) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest spans of dims that hold as many elements on both sides of a reshape. Ones are left out."""
    left, right = ([dim for dim, size in enumerate(each) if size != 1] for each in (shape, source))
    while left and right:
        ours, theirs = [left.pop()], [right.pop()]
        while left or right:
            a, b = sizes.product(shape[dim] for dim in ours), sizes.product(source[dim] for dim in theirs)
            gap = shapes.hint(a - b)
            if gap == 0 and left and right and shapes.equal(a, b):
                break
            if left and (gap < 0 or not right):
                ours.insert(0, left.pop())
            else:
                theirs.insert(0, right.pop())
        yield ours, theirs
