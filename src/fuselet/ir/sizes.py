"""Symbolic integers: sizes, strides, addresses and loop indices.

A `Size` is an int or a polynomial in canonical form, so equal polynomials compare equal. Its atoms are
symbols, and quotients that do not divide out. `a % b` is written `a - b * (a // b)`, which lets the index
arithmetic of a reshape cancel wherever the memory is contiguous.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping

_serials = itertools.count()

# Expanding a product doubles its terms with each atom.
_MOST_EXPANDED = 6


class Symbol:
    """An unknown, at least `lowest` if that is given. `definition` computes it from older symbols."""

    __slots__ = ("definition", "lowest", "name", "order", "size", "symbols")

    def __init__(self, name: str, lowest: int | None = None, definition: Size | None = None) -> None:
        self.name, self.lowest, self.definition = name, lowest, definition
        self.order: tuple[object, ...] = (0, next(_serials))
        self.symbols = frozenset([self])
        self.size = Polynomial({(self,): 1})

    def __repr__(self) -> str:
        return self.name


class Quotient:
    """`numerator // denominator`, for a positive denominator."""

    __slots__ = ("_hash", "denominator", "numerator", "order", "symbols")

    def __init__(self, numerator: Size, denominator: Size) -> None:
        self.numerator, self.denominator = numerator, denominator
        self.symbols: frozenset[Symbol] = symbols(numerator) | symbols(denominator)
        self.order: tuple[object, ...] = (1, _order(numerator), _order(denominator))
        self._hash = hash(self.order)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quotient) and self.order == other.order

    def __repr__(self) -> str:
        return f"(({self.numerator}) // ({self.denominator}))"


Atom = Symbol | Quotient
Monomial = tuple[Atom, ...]


class Polynomial:
    __slots__ = ("_hash", "_symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._symbols: frozenset[Symbol] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Polynomial and self.terms == other.terms)

    def __bool__(self) -> bool:
        raise TypeError("a symbolic size has no truth: ask its Shapes")

    def __repr__(self) -> str:
        terms = (
            "*".join(map(repr, monomial if factor == 1 and monomial else (factor, *monomial)))
            for monomial, factor in sorted_terms(self)
        )
        return " + ".join(terms).replace("+ -", "- ")

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, factor in terms_of(other).items():
            if total := terms.get(monomial, 0) + factor:
                terms[monomial] = total
            else:
                del terms[monomial]
        return _from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            return Polynomial({monomial: factor * other for monomial, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=_atom_order))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _from_terms({monomial: factor for monomial, factor in terms.items() if factor})

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Size:
        return other - self * (other // self)


Size = int | Polynomial
Shape = tuple[Size, ...]


def _atom_order(atom: Atom) -> tuple[object, ...]:
    return atom.order


def _order(size: Size) -> tuple[object, ...]:
    return tuple(sorted((tuple(map(_atom_order, m)), factor) for m, factor in terms_of(size).items()))


def _from_terms(terms: dict[Monomial, int]) -> Size:
    if not terms or (len(terms) == 1 and () in terms):
        return terms.get((), 0)
    return Polynomial(terms)


def terms_of(size: Size) -> dict[Monomial, int]:
    if isinstance(size, int):
        return {(): size} if size else {}
    return size.terms


def sorted_terms(size: Size) -> list[tuple[Monomial, int]]:
    return sorted(terms_of(size).items(), key=lambda term: tuple(map(_atom_order, term[0])))


def term(monomial: Iterable[Atom], factor: int = 1) -> Size:
    """The product of `factor` and atoms that are already in order."""
    return _from_terms({tuple(monomial): factor})


def symbols(size: Size) -> frozenset[Symbol]:
    if isinstance(size, int):
        return frozenset()
    if size._symbols is None:
        size._symbols = frozenset().union(*(atom.symbols for monomial in size.terms for atom in monomial))
    return size._symbols


def quotients(size: Size) -> list[Quotient]:
    return [atom for monomial in terms_of(size) for atom in monomial if isinstance(atom, Quotient)]


def as_symbol(size: Size) -> Symbol | None:
    match list(terms_of(size).items()):
        case [((Symbol() as symbol,), 1)]:
            return symbol
    return None


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    result: Size = 0
    for size in sizes:
        result = result + size
    return result


def ceil_div(numerator: Size, denominator: Size) -> Size:
    return (numerator + denominator - 1) // denominator


def divide_out(numerator: Size, denominator: Size) -> tuple[Size, Size]:
    """`(whole, rest)` with `numerator == whole * denominator + rest`, taking the terms that divide."""
    divisor = terms_of(denominator)
    if len(divisor) != 1:
        return _long_division(numerator, denominator)
    ((atoms, scale),) = divisor.items()
    whole: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, factor in terms_of(numerator).items():
        left = _without(monomial, atoms)
        if left is None or factor % scale:
            rest[monomial] = factor
        else:
            whole[left] = factor // scale
    return _from_terms(whole), _from_terms(rest)


def _without(monomial: Monomial, atoms: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in atoms:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _long_division(numerator: Size, denominator: Size) -> tuple[Size, Size]:
    leading = term(*max(sorted_terms(denominator), key=lambda item: len(item[0])))
    whole, _ = divide_out(numerator, leading)
    rest = numerator - whole * denominator
    return (whole, rest) if len(terms_of(rest)) < len(terms_of(numerator)) else (0, numerator)


def _divide(numerator: Size, denominator: Size) -> Size:
    if denominator == 1:
        return numerator
    whole, rest = divide_out(numerator, denominator)
    if isinstance(rest, int) and (isinstance(denominator, int) or rest == 0):
        return whole + (rest // denominator if isinstance(denominator, int) else 0)
    common = math.gcd(*terms_of(rest).values(), *terms_of(denominator).values())
    if common > 1:
        return whole + (rest // common) // (denominator // common)
    return whole + term([Quotient(rest, denominator)])


def substitute(
    size: Size,
    values: Mapping[Symbol, Size],
    divide: Callable[[Size, Size], Size] = lambda a, b: a // b,
) -> Size:
    """`size` with symbols replaced, once; `divide` rebuilds the quotients that change."""
    if isinstance(size, int) or values.keys().isdisjoint(symbols(size)):
        return size
    result: Size = 0
    for monomial, factor in size.terms.items():
        part: Size = factor
        for atom in monomial:
            if isinstance(atom, Symbol):
                part = part * values.get(atom, atom.size)
            else:
                halves = (substitute(half, values, divide) for half in (atom.numerator, atom.denominator))
                part = part * divide(*halves)
        result = result + part
    return result


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    if isinstance(size, int):
        return size
    result = 0
    for monomial, factor in size.terms.items():
        for atom in monomial:
            if isinstance(atom, Symbol):
                factor *= values[atom]
            else:
                factor *= evaluate(atom.numerator, values) // evaluate(atom.denominator, values)
        result += factor
    return result


def lower_bound(size: Size) -> int | None:
    """A number that `size` is never below, or None if its symbols' ranges do not give one."""
    if isinstance(size, int):
        return size
    # Around the point where every atom is lowest, a polynomial without negative terms only grows.
    shifted: dict[Monomial, int] = {}
    for monomial, factor in size.terms.items():
        expansion = _around_lowest(monomial, factor)
        if expansion is None:
            return None
        for atoms, part in expansion:
            shifted[atoms] = shifted.get(atoms, 0) + part
    constant = shifted.pop((), 0)
    return constant if all(factor >= 0 for factor in shifted.values()) else None


def _around_lowest(monomial: Monomial, factor: int) -> list[tuple[Monomial, int]] | None:
    """Terms, in each atom's excess over its lowest value, whose sum the product is never below."""
    lows = [low for low in map(_atom_lower_bound, monomial) if low is not None]
    if len(lows) < len(monomial):
        return None
    if len(monomial) > _MOST_EXPANDED:
        return [((), factor * math.prod(lows))] if min(factor, *lows) >= 0 else None
    expansion: list[tuple[Monomial, int]] = [((), factor)]
    for atom, low in zip(monomial, lows, strict=True):
        expansion = [((*m, atom), f) for m, f in expansion] + [(m, f * low) for m, f in expansion]
    return expansion


def _atom_lower_bound(atom: Atom) -> int | None:
    if isinstance(atom, Symbol):
        return atom.lowest
    top = lower_bound(atom.numerator)
    if top is None or top < 0:
        return None
    return top // atom.denominator if isinstance(atom.denominator, int) else 0
