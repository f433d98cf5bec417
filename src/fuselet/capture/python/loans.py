"""Lends a traced function symbolic numbers in place of the ints and floats that it is given."""

from __future__ import annotations

import types
from typing import Any

from fuselet.capture import trees
from fuselet.capture.python.sources import Source
from fuselet.capture.symbolic import Numbers
from fuselet.ir import reals
from fuselet.ir.sizes import Symbol
from fuselet.runtime.private import custom_functions

_MOST_REMEMBERED = 10_000
_DEEPEST = 100


class History:
    """What earlier traces of one function have shown, such as which of the numbers that it reads vary."""

    def __init__(self) -> None:
        self._last: dict[tuple[Any, ...], float | None] = {}
        self.forbids_symbols = False
        """Set once the function has been seen to store its numbers somewhere."""
        self.forbids_guesses = False
        """Set once a result has not had the shape that it was expected to have."""
        self.exposes_gradients = False
        """Set once the function has asked autograd about its own intermediate values."""
        self.copied: set[tuple[int, int]] = set()
        """The saved inputs that have turned out to need copies, each by its region and its place there."""

    def varies(self, source: Source) -> bool:
        path = source.path
        if path not in self._last and len(self._last) >= _MOST_REMEMBERED:
            return False
        if self._last.setdefault(path, source.value) != source.value:
            self._last[path] = None
        return self._last[path] is None


class Loans:
    """Arguments are symbolic at once. Other threads can see the rest, so those wait until they vary."""

    def __init__(self, numbers: Numbers, history: History) -> None:
        self._numbers, self._history = numbers, history
        self.symbols: dict[Source, Symbol] = {}
        self._lent: dict[Source, Any] = {}

    def lend(self, source: Source) -> bool:
        value = source.value
        if alias := custom_functions.shown_alias(value):
            if is_lent := not source.is_fixed and _is_replaceable(source):
                self._put(source, alias)
            return is_lent
        if (
            not self._numbers.open
            or source.is_fixed
            or not (isinstance(value, float) or abs(value) < 1 << 53)
        ):
            return False
        if not _is_replaceable(source) or not (_is_argument(source) or self._history.varies(source)):
            return False
        is_float = isinstance(value, float)
        symbol = self._numbers.shapes.symbol("n", reals.to_bits(value) if is_float else value)
        self.symbols[source] = symbol
        if type(value) not in (int, float):
            self._numbers.kinds[symbol] = type(value)
        self._put(source, self._numbers.wrap(reals.real("bits", symbol.size) if is_float else symbol.size))
        return True

    def current(self, source: Source) -> Any:
        return self._lent.get(source, source.value)

    def expected(self, source: Source) -> Any:
        """What `source` fetches now, unless the function has stored something there."""
        return self.current(source) if _is_stored(source) else source.value

    def pin_all(self) -> None:
        for symbol in self.symbols.values():
            self._numbers.pin(symbol.size)
        self.take_back()

    def take_back(self) -> None:
        for source, lent in self._lent.items():
            if _is_stored(source) and source.read_again() is lent:
                _store(source, source.value)
        self._lent.clear()

    def _put(self, source: Source, value: Any) -> None:
        self._lent[source] = value
        parent = source.parent
        if parent and isinstance(parent.value, tuple):
            items = list(self.current(parent))
            items[source.key] = value
            self._put(parent, trees.like(parent.value, items))
        elif parent:
            _store(source, value)


def _is_stored(source: Source) -> bool:
    """Whether a loan goes into its holder. A tuple is replaced whole instead."""
    return source.parent is not None and not isinstance(source.parent.value, tuple)


def _store(source: Source, value: Any) -> None:
    assert source.parent is not None
    holder = source.parent.value
    if isinstance(holder, types.CellType):
        holder.cell_contents = value
    else:
        (dict if isinstance(holder, dict) else list).__setitem__(holder, source.key, value)


def _is_replaceable(source: Source) -> bool:
    if source.parent is None:
        return source.kind == "args"
    if source.depth > _DEEPEST:
        return False
    holder = source.parent.value
    if isinstance(holder, tuple):
        is_plain = type(holder) is tuple or hasattr(holder, "_make")
        return is_plain and _is_replaceable(source.parent)
    return source.kind in ("item", "lookup") or isinstance(holder, types.CellType)


def _is_argument(source: Source) -> bool:
    while source.parent and source.kind in ("item", "lookup"):
        source = source.parent
    return source.kind in ("args", "kwargs")
