"""Horizontal fusion: sorts roots into levels by dependence, and merges those that read the same elements.

Writes to existing memory go in the last level, after everything else that reads it. A write of that level is
a *hazard* if it reads what the level overwrites, other than in the same nest at the same index.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Set

from fuselet.ir import ops, sizes
from fuselet.ir.graph import Buffer
from fuselet.ir.sizes import Size, Symbol
from fuselet.schedule.fusion import Reduction, Root
from fuselet.schedule.indexing import Affine
from fuselet.schedule.lowering import Term, Terms

_MOST_WRITES = 128
_LONGEST_DELAY = 4


class RootWrite:
    """A root's term and where it goes."""

    def __init__(
        self,
        root: Root,
        term: Term,
        location: Affine,
        in_place: bool,
        piece_stride: Size = 0,
        table: Buffer | None = None,
    ) -> None:
        self.root, self.term, self.location, self.in_place = root, term, location, in_place
        self.piece_stride = piece_stride
        self.table = table
        """What a scatter's updates go into."""


class NestGroup:
    """The writes of one nest. `shared` masks the sources that vary along all of its loops."""

    def __init__(
        self, writes: list[RootWrite], reduction: Reduction | None, partials: Reduction | None, shared: int
    ) -> None:
        self.writes, self.reduction, self.partials, self.shared = writes, reduction, partials, shared

    @property
    def sources(self) -> int:
        return _union(write.term.sources for write in self.writes)

    def absorb(self, other: NestGroup) -> bool:
        reduction, partials = self.reduction or other.reduction, self.partials or other.partials
        if not self.shared & other.shared or len(self.writes) + len(other.writes) > _MOST_WRITES:
            return False
        if other.reduction not in (None, reduction) or other.partials not in (None, partials):
            return False
        if reduction and partials and not reduction.can_compute(partials):
            return False
        self.writes += other.writes
        self.reduction, self.partials, self.shared = reduction, partials, self.shared | other.shared
        return True


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


class Grouping:
    def __init__(self, writes: list[RootWrite], terms: Terms, allocated: Set[Symbol]) -> None:
        self._terms, self._allocated = terms, allocated
        self._readers: dict[Symbol, int] = {}
        for bit, source in enumerate(terms.sources):
            for symbol in self._memory(source.attr) if source.op is not ops.INDEX else ():
                self._readers[symbol] = self._readers.get(symbol, 0) | 1 << bit

        earliest = self._levels([write for write in writes if not write.in_place])
        self.hazards: list[RootWrite] = []
        self.levels = self._delay_to_share([self._merge(level) for level in earliest])
        if in_place := [write for write in writes if write.in_place]:
            self._append_in_place(
                in_place, [write for level in self.levels[-1:] for group in level for write in group.writes]
            )

    def _memory(self, location: Affine) -> list[Symbol]:
        """The symbols of an address that may stand for its memory, rather than for an offset into it."""
        terms = sizes.terms_of(location.base).items()
        alone = [atoms[0] for atoms, factor in terms if len(atoms) == factor == 1]
        symbols = [atom for atom in alone if isinstance(atom, Symbol)]
        return [symbol for symbol in symbols if symbol in self._allocated] or symbols

    def _readers_of(self, write: RootWrite) -> int:
        return _union(self._readers.get(symbol, 0) for symbol in self._memory(write.location))

    def _levels(self, writes: list[RootWrite]) -> list[list[RootWrite]]:
        levels: list[list[RootWrite]] = []
        awaited: list[int] = []  # the sources that read what each level writes
        for write in sorted(writes, key=lambda write: -write.root.place.depth):
            level = len(levels)
            while level and not awaited[level - 1] & write.term.sources:
                level -= 1
            if level == len(levels):
                levels.append([])
                awaited.append(0)
            levels[level].append(write)
            awaited[level] |= self._readers_of(write)
        return levels

    def _delay_to_share(self, levels: list[list[NestGroup]]) -> list[list[NestGroup]]:
        """Moves a group to a later one that reads the same elements, if nothing needs it before then.

        What combines partials waits as long as it can, which leaves the partials free to move.
        """
        writes = (write for level in levels for group in level for write in group.writes)
        partials = _union(self._readers_of(write) for write in writes if write.root.partials)
        reads = [0] * len(levels)

        def delay(group: NestGroup, level: int) -> bool:
            readers = _union(map(self._readers_of, group.writes))
            nearby = range(level + 1, min(level + 1 + _LONGEST_DELAY, len(levels)))
            free = list(itertools.takewhile(lambda later: not reads[later] & readers, nearby))
            for later in free:
                joins = group.shared & reads[later] and any(other.absorb(group) for other in levels[later])
                if joins or (later == free[-1] and group.sources & partials):
                    levels[later] += [] if joins else [group]
                    reads[later] |= group.sources
                    return True
            return False

        for level in reversed(range(len(levels))):
            levels[level] = [group for group in levels[level] if not delay(group, level)]
            reads[level] = _union(group.sources for group in levels[level])
        return [level for level in levels if level]

    def _append_in_place(self, writes: list[RootWrite], last: list[RootWrite]) -> None:
        awaited = _union(map(self._readers_of, last))
        if last and not any(write.term.sources & awaited for write in writes):
            joined = self._merge(last + writes)
            if not self._hazards(joined):
                self.levels[-1] = joined
                return
        self.levels.append(self._merge(writes))
        self.hazards = self._hazards(self.levels[-1])

    def _same_elements(self, write: RootWrite) -> int:
        """The bit of the load that reads, at each index, what `write` replaces."""
        load = self._terms.load_at(write.location, write.term.dtype)
        return load.sources if load and write.table is None else 0

    def _merge(self, writes: list[RootWrite]) -> list[NestGroup]:
        by_loops: dict[frozenset[Symbol], list[NestGroup]] = {}
        seen = 0
        # Reductions come first, so that they decide the order of the nests that they are in.
        for write in sorted(writes, key=lambda write: (not write.root.reduction, not write.root.partials)):
            root = write.root
            loops = frozenset(root.cell.loops + root.reduced)
            touched = write.term.sources | (self._same_elements(write) if write.in_place else 0)
            shared = 0 if write.table else touched & self._terms.varying.get(loops, 0)
            joined = NestGroup([write], root.reduction, root.partials, shared)
            groups = by_loops.setdefault(loops, [])
            for group in list(groups) if joined.shared & seen else ():
                if group.absorb(joined):
                    groups.remove(joined := group)
            groups.append(joined)
            seen |= joined.shared
        return [group for groups in by_loops.values() for group in groups]

    def _hazards(self, groups: list[NestGroup]) -> list[RootWrite]:
        read_by_any = read_by_several = 0
        reads = [group.sources for group in groups]
        for own in reads:
            read_by_several |= read_by_any & own
            read_by_any |= own
        clobbered = 0
        for group, own in zip(groups, reads, strict=True):
            for write in group.writes:
                if write.in_place:
                    harmless = self._same_elements(write) & own & ~read_by_several
                    clobbered |= self._readers_of(write) & ~harmless
        return [write for group in groups for write in group.writes if write.term.sources & clobbered]
