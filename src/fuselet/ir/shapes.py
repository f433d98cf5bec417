"""The shape environment: compares symbolic sizes by their example values, and records the guards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from fuselet.ir import reals, sizes
from fuselet.ir.reals import Number
from fuselet.ir.sizes import Shape, Size, Symbol
from fuselet.records import NamedTuple


class Guard(NamedTuple):
    """`value == 0`, `value != 0` or `value >= 0`. A comparison of reals counts as 0 or 1."""

    test: Literal["zero", "nonzero", "nonnegative"]
    value: Number


class Shapes:
    """Symbols, their values in the example (`hints`), and the guards under which the answers hold."""

    def __init__(self, hints: dict[Symbol, int] | None = None) -> None:
        self.hints: dict[Symbol, int] = hints or {}
        self.guards: dict[Guard, None] = {}
        self.replacements: dict[Symbol, Size] = {}
        self._in_replacements: set[Symbol] = set()
        self._equal: dict[tuple[Size, Size], bool] = {}
        self._at_least: dict[tuple[Size, Size], bool] = {}
        """The answers given so far, whose guards stand."""
        self.on_guard: Callable[[Guard], None] | None = None

    def _assume(self, guard: Guard) -> None:
        self.guards[guard] = None
        if self.on_guard:
            self.on_guard(guard)

    def symbol(
        self, stem: str, hint: int, lowest: int | None = None, definition: Size | None = None
    ) -> Symbol:
        symbol = Symbol(f"{stem}{len(self.hints)}", lowest, definition)
        self.hints[symbol] = hint
        return symbol

    def hint(self, size: Size) -> int:
        return sizes.evaluate(size, self.hints)

    def hint_all(self, shape: Iterable[Size]) -> list[int]:
        return [sizes.evaluate(size, self.hints) for size in shape]

    def resolve(self, size: Size) -> Size:
        """`size` in the fewest symbols, given the equalities assumed so far."""
        return sizes.substitute(size, self.replacements)

    def equal(self, a: Size, b: Size) -> bool:
        if (answer := self._equal.get((a, b))) is None:
            answer = self._equal[a, b] = a == b or self._is_zero(self.resolve(a - b))
        return answer

    def at_least(self, a: Size, b: Size) -> bool:
        if (answer := self._at_least.get((a, b))) is None:
            answer = self._at_least[a, b] = self._is_nonnegative(self.resolve(a - b))
        return answer

    def _is_zero(self, difference: Size) -> bool:
        if isinstance(difference, int):
            return difference == 0
        hint = self.hint(difference)
        if hint == 0:
            self._assume(Guard("zero", difference))
            self._solve(difference)
        elif not _always_at_least(difference if hint > 0 else -difference, 1):
            self._assume(Guard("nonzero", difference))
        return hint == 0

    def _is_nonnegative(self, difference: Size) -> bool:
        holds = self.hint(difference) >= 0
        fact = difference if holds else -difference - 1
        if not _always_at_least(fact, 0):
            self._assume(Guard("nonnegative", fact))
        return holds

    def less(self, a: Size, b: Size) -> bool:
        return not self.at_least(a, b)

    def min(self, a: Size, b: Size) -> Size:
        return b if self.at_least(a, b) else a

    def max(self, a: Size, b: Size) -> Size:
        return a if self.at_least(a, b) else b

    def divisible(self, size: Size, divisor: Size) -> bool:
        rest = self.resolve(size) % self.resolve(divisor)
        holds = self.hint(rest) == 0
        if not isinstance(rest, int):
            self._assume(Guard("zero" if holds else "nonzero", rest))
        return holds

    def holds(self, comparison: reals.Real) -> bool:
        answer = bool(reals.evaluate(comparison, self.hints))
        self._assume(Guard("nonzero" if answer else "zero", comparison))
        return answer

    def pin(self, size: Size) -> int:
        """The example's value, assumed from now on. Sizes built from it stay symbolic."""
        hint = self.hint(size)
        if not isinstance(size, int):
            self._assume(Guard("zero", size - hint))
        return hint

    def dimension(self, size: Size) -> Size:
        """`size` as a tensor's dimension: 0 and 1 are literal, and anything symbolic is at least 2."""
        if isinstance(size, int):
            return size
        if self.hint(size) < 2:
            return self.pin(size)
        self.at_least(size, 2)
        return size

    def replace(self, symbol: Symbol, value: Size) -> None:
        if symbol in self._in_replacements:
            change = {symbol: value}
            self.replacements = {old: sizes.substitute(new, change) for old, new in self.replacements.items()}
        self.replacements[symbol] = value
        self._in_replacements |= sizes.symbols(value)

    def _solve(self, zero: Size) -> None:
        """Eliminates the newest symbol of `zero == 0`, if that symbol stands alone in it."""
        newest = max(sizes.symbols(zero), key=lambda symbol: symbol.order)
        sign = sizes.terms_of(zero).get((newest,))
        if sign in (1, -1):
            value = newest.size - zero * sign
            if newest not in sizes.symbols(value):
                self.replace(newest, value)

    def factor(self, size: Size) -> None:
        """Where a quotient in `size` is exact in the example, assumes so: `n // 2` makes n twice a symbol.

        Then the halves of a row have one length, and a split dim is the product of its parts.
        """
        for quotient in sizes.quotients(size):
            self.factor(quotient.numerator)
        for quotient in sizes.quotients(self.resolve(size)):
            divisor = self.resolve(quotient.denominator)
            step = self.hint(divisor)
            free = sizes.symbols(self.resolve(quotient.numerator)) - sizes.symbols(divisor)
            whole = [s for s in free if s.lowest and self.hints[s] % step == 0]
            if whole:
                symbol = min(whole, key=lambda s: (self.hints[s] != step, s.order))
                self.divisible(symbol.size, divisor)
                part = self.symbol("k", self.hints[symbol] // step, 1, symbol.size // divisor)
                self.replace(symbol, part.size * divisor)


def span(shape: Sequence[Size], steps: Sequence[Size]) -> Size:
    """The elements from a tensor's first to just past its last."""
    if 0 in shape:
        return 0
    return 1 + sizes.total((size - 1) * stride for size, stride in zip(shape, steps, strict=True))


def view_strides(shapes: Shapes, old: Shape, steps: Shape, shape: Shape) -> Shape | None:
    """For a reshape with no copy: each block of dims that is contiguous must become whole dims of `shape`."""
    if not old:
        return (1,) * len(shape)
    result: list[Size] = []
    pending = list(shape)
    base = steps[-1]
    block: Size = 1
    for dim in reversed(range(len(old))):
        block = block * old[dim]
        if dim and (old[dim - 1] == 1 or shapes.equal(steps[dim - 1], block * base)):
            continue
        taken: Size = 1
        while pending and (pending[-1] == 1 or shapes.less(taken, block)):
            result.append(taken * base)
            taken = taken * pending.pop()
        if not shapes.equal(taken, block):
            return None
        base, block = steps[dim - 1], 1
    return tuple(reversed(result))


def _always_at_least(size: Size, bound: int) -> bool:
    lowest = sizes.lower_bound(size)
    return lowest is not None and lowest >= bound
