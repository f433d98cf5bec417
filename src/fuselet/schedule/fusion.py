"""Producer-consumer fusion: decides which nodes are computed in their consumers' loops, and which are stored.

It walks from the outputs to the inputs, finding the indices at which each node is used. A node is fused
unless it is a reduction that does not fit its consumers' loops, or is used at so many places that computing
it at each would not scale. Then it becomes a *root* of its own, stored in a temporary. A `cat` along a root's
loop splits that loop, so that each piece runs without a test; where it cannot, its loads are conditional.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from fuselet.ir import ops, sizes
from fuselet.ir.graph import Node, resized
from fuselet.ir.sizes import Size, Symbol
from fuselet.records import NamedTuple
from fuselet.schedule.indexing import Index, Loops
from fuselet.schedule.reductions import AnnotatedGraph, Order

_MOST_PLACES = 16
_MOST_DEPTHS = 8
_MOST_NESTED_DIVISIONS = 2
_MOST_SPLIT_ROUNDS = 4
_MOST_CELLS_TO_SPLIT = 16
_CHEAP_STEPS = 6


class Place:
    """An index, valid where no condition is negative. `depth` counts the temporaries up to an output."""

    def __init__(self, index: Index, conditions: tuple[Size, ...], depth: int) -> None:
        self.index, self.conditions, self.depth = index, conditions, depth


class Reduction(NamedTuple):
    """The loops of a nest that reduces; or that scans, if it has a `direction` of 1 or -1."""

    order: Order
    kept: frozenset[Symbol]
    reduced: frozenset[Symbol]
    piece: Size | None
    in_rows: bool = False
    direction: int = 0

    def can_compute(self, partials: Reduction) -> bool:
        """Whether a nest of these rows can add up the columns of `partials` as it goes."""
        across = self.kept == partials.reduced and self.reduced == partials.kept
        return across and self.order == "row" and partials.in_rows and not self.direction


class Cell:
    """A box of a node's elements: their index, and the variables that it runs over."""

    def __init__(self, index: Index, loops: tuple[Symbol, ...]) -> None:
        self.index, self.loops = index, loops


class Root:
    """A cell of a node that goes to memory: to that output, or with None to a temporary."""

    def __init__(self, node: Node, output: int | None, cell: Cell, place: Place) -> None:
        self.node, self.output, self.cell, self.place = node, output, cell, place
        self.partials: Reduction | None = None
        self.reduction: Reduction | None = None
        self.reduced: tuple[Symbol, ...] = ()
        self.split: tuple[Symbol, list[Size]] | None = None


class OperandPlaces(NamedTuple):
    """Where a node's operands are wanted. A `cat` takes the first whose `end` its index is below."""

    operands: Sequence[tuple[Node, Place]]
    ends: Sequence[Size] = ()
    reduced: frozenset[Symbol] = frozenset()


class Fusion:
    """`routes[node][place]` is None where the node is loaded from its temporary.

    A root of `large` elements or more that reads across rows is not computed in their reduction's nest.
    """

    def __init__(self, annotated: AnnotatedGraph, loops: Loops, large: int) -> None:
        self._annotated, self._loops, self._large = annotated, loops, large
        self._cells: dict[tuple[Node, int | None], list[Cell]] = {}
        self._places: dict[tuple[Index, tuple[Size, ...], int], Place] = {}
        self._edges: dict[Node, list[Size]] = {}
        self.indirect: dict[tuple[Node, Place, Size], Symbol] = {}
        """The symbol for an index operand's value at a place, as an index into a dim of that size."""
        self._steps: dict[Node, int] = {}
        for node in annotated.nodes:
            steps = sum(self._steps[arg] for arg in node.args) + bool(node.args)
            self._steps[node] = _CHEAP_STEPS + 1 if node.op is ops.CAT else min(steps, _CHEAP_STEPS + 1)
        for attempt in itertools.count():
            self._may_split = attempt < _MOST_SPLIT_ROUNDS
            self._walk()
            if not self._split_roots():
                break

    def _walk(self) -> None:
        self.roots: list[Root] = []
        self.routes: dict[Node, dict[Place, OperandPlaces | None]] = {}
        # The roots that want each node at each place, as a mask of their positions in `self.roots`.
        self._wanted: dict[Node, dict[Place, int]] = {}
        for output, node in enumerate(self._annotated.outputs):
            if 0 not in node.shape:
                self._add_roots(node, output, 0)
        for node in reversed(self._annotated.nodes):
            if wanted := self._wanted.get(node):
                self._visit(node, wanted)

    def _visit(self, node: Node, wanted: dict[Place, int]) -> None:
        routes = self.routes[node] = {}
        if node in self._annotated.stored or self._is_wanted_too_often(node, wanted):
            routes.update(dict.fromkeys(wanted))
        elif node.op in (ops.REDUCE, ops.SCAN):
            routes.update(
                (place, None) for place, mask in wanted.items() if not self._fuse(node, place, mask)
            )
        elif node.op is ops.RESHAPE:
            depths = {place: max(map(self._loops.division_depth, place.index), default=0) for place in wanted}
            routes.update((place, None) for place in wanted if depths[place] > _MOST_NESTED_DIVISIONS)
        if routes:
            self._add_roots(node, None, max(place.depth for place in routes) + 1)
        for place, mask in wanted.items():
            if place not in routes:
                route = routes[place] = self._route(node, place, mask)
                for operand, operand_place in route.operands:
                    self._want(operand, operand_place, mask)

    def _is_wanted_too_often(self, node: Node, wanted: dict[Place, int]) -> bool:
        if len(wanted) <= _MOST_DEPTHS or self._steps[node] <= _CHEAP_STEPS:
            return False
        everyone = 0
        for mask in wanted.values():
            everyone |= mask
        depths = len({place.depth for place in wanted})
        return depths > _MOST_DEPTHS or len(wanted) > _MOST_PLACES + 2 * everyone.bit_count()

    def _place(self, index: Sequence[Size], conditions: tuple[Size, ...], depth: int) -> Place:
        always_valid = all(position == 0 for position in index)
        key = tuple(index), () if always_valid else conditions, depth
        if key not in self._places:
            self._places[key] = Place(*key)
        return self._places[key]

    def _want(self, node: Node, place: Place, mask: int) -> None:
        wanted = self._wanted.setdefault(node, {})
        wanted[place] = wanted.get(place, 0) | mask

    def _roots_in(self, mask: int) -> Iterator[Root]:
        while mask:
            yield self.roots[(mask & -mask).bit_length() - 1]
            mask &= mask - 1

    # Roots

    def _add_roots(self, node: Node, output: int | None, depth: int) -> None:
        covered = node.args[0] if node.op is ops.PARTIALS else node
        if node.op is ops.SCATTER and output is None:
            # Its own root only copies the base, and the updates come after that.
            updates = node.args[1]
            self._cells[updates, None] = [Cell(*self._loops.over_rows(updates.shape))]
            self._add_roots(updates, None, depth)
            depth += 1
        if (node, output) not in self._cells:
            self._cells[node, output] = [Cell(*self._loops.over(covered.shape))]
        for cell in self._cells[node, output]:
            root = Root(node, output, cell, self._place(cell.index, (), depth))
            if node.op is ops.PARTIALS:
                reduced = self._loops.variables(*(cell.index[dim] for dim in node.attr.dims))
                kept = frozenset(cell.loops) - reduced
                root.partials = Reduction(node.attr.order, kept, reduced, node.attr.piece, node.attr.in_rows)
            elif node.op in (ops.REDUCE, ops.SCAN) and output is None:
                self._fuse_into([root], node, root.place)
            self._want(node, root.place, 1 << len(self.roots))
            self.roots.append(root)

    def _split_roots(self) -> bool:
        if not any(root.split for root in self.roots):
            return False
        for root in self.roots:
            self._cells[root.node, root.output] = []
        for root in self.roots:
            cells = self._split(root.cell, *root.split) if root.split else [root.cell]
            self._cells[root.node, root.output] += cells
        return True

    def _split(self, cell: Cell, variable: Symbol, points: list[Size]) -> Iterator[Cell]:
        extents = self._loops.extents
        for start, end in itertools.pairwise([0, *points, extents[variable]]):
            if self._loops.shapes.less(start, end):
                index, loops = self._loops.over(
                    end - start if v is variable else extents[v] for v in cell.loops
                )
                moved = dict(zip(cell.loops, index, strict=True))
                moved[variable] = moved[variable] + start
                yield Cell(tuple(sizes.substitute(position, moved) for position in cell.index), loops)

    # Reductions

    def _reduced_index(self, node: Node, place: Place) -> tuple[Index, tuple[Symbol, ...]]:
        extents = (node.args[0].shape[dim] for dim in node.attr.dims)
        return self._loops.over(extents, self._loops.variables(*place.index))

    def _fuse(self, node: Node, place: Place, mask: int) -> bool:
        is_direct = not place.conditions and not self._loops.is_indirect(place.index)
        return is_direct and self._fuse_into(list(self._roots_in(mask)), node, place)

    def _fuse_into(self, roots: list[Root], node: Node, place: Place) -> bool:
        """Makes the reduction part of these roots' nests, if it fits them all."""
        kept = self._loops.variables(*place.index)
        if node.op is ops.REDUCE:
            _, reduced = self._reduced_index(node, place)
            reduction = Reduction(node.attr.order, kept, frozenset(reduced), node.attr.piece)
        elif reduced := self._scanned(node, place):
            order: Order = "row" if self._annotated.spacings[node][node.attr.dim] <= 1 else "column"
            direction = -1 if node.attr.reverse else 1
            reduction = Reduction(
                order, kept.difference(reduced), frozenset(reduced), None, direction=direction
            )
        if not reduced or not all(self._fits(root, reduction) for root in roots):
            return False
        for root in roots:
            root.reduction, root.reduced = reduction, root.reduced or reduced
        return True

    def _scanned(self, node: Node, place: Place) -> tuple[Symbol, ...]:
        """The loop that runs over the whole of a scan's dim and over no other, if there is one."""
        position, others = place.index[node.attr.dim], resized(place.index, node.attr.dim, 0)
        variable = sizes.as_symbol(position)
        is_whole = variable is not None and self._loops.extents.get(variable) == node.shape[node.attr.dim]
        return (variable,) if variable and is_whole and variable not in self._loops.variables(*others) else ()

    def _fits(self, root: Root, reduction: Reduction) -> bool:
        if root.node.op is ops.UPDATES:
            return False
        if root.reduction:
            return root.reduction == reduction
        if root.partials:
            return reduction.can_compute(root.partials)
        loops = frozenset(root.cell.loops)
        if loops == reduction.kept | reduction.reduced:
            return root.node.op is ops.SCAN or not self._reads_across(root, reduction)
        return loops == reduction.kept

    def _reads_across(self, root: Root, reduction: Reduction) -> bool:
        """Whether `root` would take a cache line for each element of a row. As a map it can be tiled."""
        dims = zip(self._annotated.spacings[root.node], root.cell.index, strict=True)
        along = [spacing for spacing, at in dims if spacing and self._loops.variables(at) & reduction.reduced]
        is_across = reduction.order == "row" and min(along, default=1) > 1
        return is_across and self._loops.shapes.at_least(sizes.product(root.node.shape), self._large)

    # Operands

    def _route(self, node: Node, place: Place, mask: int) -> OperandPlaces:
        if node.op is ops.CAT:
            return self._route_cat(node, place, mask)
        if node.op is ops.SCATTER:
            return OperandPlaces([(node.args[0], place)])
        if node.op is ops.GATHER:
            return self._route_gather(node, place)
        if node.op not in (ops.RESHAPE, ops.PERMUTE, ops.SLICE, ops.REDUCE, ops.PARTIALS):
            return OperandPlaces([(arg, self._broadcast(arg, node, place)) for arg in node.args])
        (source,) = node.args
        index, reduced = list(place.index), frozenset[Symbol]()
        if node.op is ops.RESHAPE:
            index[:] = self._loops.reshape(place.index, node.shape, source.shape)
        elif node.op is ops.PERMUTE:
            for dim, position in zip(node.attr, place.index, strict=True):
                index[dim] = position
        elif node.op is ops.SLICE:
            dim, start, step = node.attr
            index[dim] = index[dim] * step + start
        elif node.op is ops.REDUCE:
            positions, variables = self._reduced_index(node, place)
            reduced = frozenset(variables)
            for dim, position in zip(node.attr.dims, positions, strict=True):
                index[dim] = position
        return OperandPlaces([(source, self._place(index, place.conditions, place.depth))], reduced=reduced)

    def _broadcast(self, arg: Node, node: Node, place: Place) -> Place:
        if arg.shape == node.shape:
            return place
        trailing = zip(arg.shape, place.index[node.ndim - arg.ndim :], strict=True)
        index = [0 if size == 1 else position for size, position in trailing]
        return self._place(index, place.conditions, place.depth)

    def _route_gather(self, node: Node, place: Place) -> OperandPlaces:
        """The source is wanted at an indirect index, so that what computes it is fused too."""
        source, *indices = node.args
        operands = [(index, self._broadcast(index, node, place)) for index in indices]
        picks, at = iter(operands), list[Size]()
        for size, axis in zip(source.shape, node.attr, strict=True):
            if axis is None and (key := (*next(picks), size)) not in self.indirect:
                self.indirect[key] = self._loops.indirect_index(size, key[1].index)
            at.append(0 if size == 1 else self.indirect[key].size if axis is None else place.index[axis])
        return OperandPlaces([(source, self._place(at, place.conditions, place.depth)), *operands])

    def _route_cat(self, node: Node, place: Place, mask: int) -> OperandPlaces:
        dim, shapes = node.attr, self._loops.shapes
        position = place.index[dim]
        if node not in self._edges:
            self._edges[node] = list(
                itertools.accumulate((piece.shape[dim] for piece in node.args), initial=0)
            )
        edges = self._edges[node]
        first, last = 0, len(node.args) - 1
        if bounds := self._loops.bounds(position):
            first = self._piece_at(bounds[0], edges)
            last = first if shapes.less(bounds[1], edges[first + 1]) else self._piece_at(bounds[1], edges)
        ends = edges[first + 1 : last + 1]
        if ends and self._request_split(position, ends, mask):
            return OperandPlaces([])
        operands = []
        for number in range(first, last + 1):
            piece, start = node.args[number], edges[number]
            conditions = place.conditions
            conditions += (position - start,) if number > first else ()
            conditions += (edges[number + 1] - 1 - position,) if number < last else ()
            within = 0 if piece.shape[dim] == 1 else position - start
            index = (*place.index[:dim], within, *place.index[dim + 1 :])
            operands.append((piece, self._place(index, conditions, place.depth)))
        return OperandPlaces(operands, ends)

    def _piece_at(self, position: Size, edges: list[Size]) -> int:
        """Found by bisection, so that a `cat` of many pieces takes few comparisons."""
        low, high = 0, len(edges) - 2
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (
                (middle, high) if self._loops.shapes.at_least(position, edges[middle]) else (low, middle - 1)
            )
        return low

    def _request_split(self, position: Size, ends: list[Size], mask: int) -> bool:
        crossings = self._loops.crossings(position, ends) if self._may_split else None
        roots = list(self._roots_in(mask))
        if crossings is None or not all(self._can_split(root, crossings[0]) for root in roots):
            return False
        for root in roots:
            root.split = root.split or crossings
        return True

    def _can_split(self, root: Root, variable: Symbol) -> bool:
        reduced = any(variable in loops.reduced for loops in (root.reduction, root.partials) if loops)
        few_cells = len(self._cells[root.node, root.output]) <= _MOST_CELLS_TO_SPLIT
        return variable in root.cell.loops and not reduced and few_cells and root.node.op is not ops.UPDATES
