"""Strip mining: vectorises an outer axis with strided accesses, when the innermost is too short.

Three channels fill a fifth of a vector. The pixels fill it all, and a strip of them stays in cache from one
channel to the next.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuselet.codegen.builder import Value
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit.iteration import Span, piece_count, product, runs
from fuselet.targets.cpu.emit.scope import Scope


class Strip(NamedTuple):
    """So many `lanes` from the place of `scope`, at this position in the caller's `innermost` loops."""

    scope: Scope
    lanes: Value
    innermost: list[Value]


class Strips(NamedTuple):
    """Up to `length` indices of the kept axis `axis`. The kept axes `inner` are walked within each strip."""

    axis: int
    length: int
    inner: tuple[int, ...] = ()

    def number(self, scope: Scope) -> Value:
        return product(list(self._extents(scope).values()))

    @contextmanager
    def walk(self, scope: Scope, span: Span, innermost: Sequence[Value] = ()) -> Iterator[Strip]:
        """The work is counted in strips, times the extents of the `innermost` loops."""
        extents = self._extents(scope)
        with runs(scope.fn, [*extents.values(), *innermost], span, 1) as run:
            start = dict(zip(extents, run.index, strict=False))
            start[self.axis] *= self.length
            left = scope.param(scope.nest.kept[self.axis]) - start[self.axis]
            yield Strip(scope.moved(start), left.min(self.length), run.index[len(extents) :])

    def _extents(self, scope: Scope) -> dict[int, Value]:
        """Of each kept axis, outermost first."""
        extents = dict(enumerate(scope.extents(scope.nest.kept)))
        lanes = extents.pop(self.axis)
        extents[self.axis] = piece_count([lanes], lanes.like(self.length))
        for axis in self.inner:
            extents[axis] = extents.pop(axis)
        return extents
