"""Lowers each node, at each index where it is used, to a scalar term. Equal terms are one object."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from fuselet.ir import ops, sizes
from fuselet.ir.dtypes import DType, bool_, int64
from fuselet.ir.graph import Buffer, Node
from fuselet.ir.sizes import Quotient, Size, Symbol
from fuselet.schedule.fusion import Fusion, OperandPlaces, Place
from fuselet.schedule.indexing import Affine, Index, Loops


class Term:
    """A `Step` before its nest is known. `sources` has a bit for each load or index that it depends on."""

    __slots__ = ("args", "attr", "dtype", "op", "sources")

    def __init__(self, op: ops.OpDef, dtype: DType, args: tuple[Term, ...], attr: Any, sources: int) -> None:
        self.op, self.dtype, self.args, self.attr, self.sources = op, dtype, args, attr, sources


class Terms:
    """`sources[n]` is the term of bit `n`; `varying[loops]` masks those that vary along just these loops."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._interned: dict[Hashable, Term] = {}
        self._picked: dict[Symbol, Term] = {}
        self.sources: list[Term] = []
        self.varying: dict[frozenset[Symbol], int] = {}

    def lower(
        self, nodes: Sequence[Node], fusion: Fusion, temporaries: Mapping[Node, Buffer]
    ) -> dict[tuple[Node, Place], Term]:
        lowered: dict[tuple[Node, Place], Term] = {}
        picks = {symbol: (node, place) for (node, place, _), symbol in fusion.indirect.items()}
        pending = [(node, place) for node in nodes for place in fusion.routes.get(node, {})][::-1]
        while pending:
            node, place = pending[-1]
            route = fusion.routes[node][place]
            # An index that is computed from data must come before all that is read at it.
            sizes_used = (*place.index, *place.conditions) if picks else ()
            used = sorted(picks.keys() & set().union(*map(sizes.symbols, sizes_used)), key=lambda s: s.order)
            needed = [*map(picks.__getitem__, used), *(route.operands if route else ())]
            if missing := [each for each in needed if each not in lowered]:
                pending += missing
            elif pending.pop() not in lowered:
                self._picked.update((symbol, lowered[picks[symbol]]) for symbol in used)
                if route is None:
                    lowered[node, place] = self.load(temporaries[node], place)
                else:
                    operands = [lowered[operand] for operand in route.operands]
                    lowered[node, place] = self._compute(node, place, route, operands)
        return lowered

    def locate(self, buffer: Buffer, index: Index) -> tuple[Affine, Size]:
        """An element's address in bytes with strides in elements, and the offset that is not affine."""
        assert buffer.address is not None
        offset = sizes.total(
            position * stride for position, stride in zip(index, buffer.strides, strict=True)
        )
        affine, non_affine = self._loops.split_affine(offset)
        return Affine(buffer.address + affine.base * buffer.dtype.itemsize, affine.strides), non_affine

    @property
    def gathers(self) -> int:
        """A mask of the sources whose address is not affine."""
        return sum(1 << bit for bit, source in enumerate(self.sources) if source.op is ops.LOAD_AT)

    def load_at(self, location: Affine, dtype: DType) -> Term | None:
        """The plain load of these elements, if there is one."""
        return self._interned.get((ops.LOAD, dtype, (), location))

    def _term(
        self, op: ops.OpDef, dtype: DType, *args: Term, attr: Any = None, identity: Hashable = None
    ) -> Term:
        key = op, dtype, args, attr if identity is None else identity
        term = self._interned.get(key)
        if term is None:
            term = self._interned[key] = Term(op, dtype, args, attr, 0)
            for arg in args:
                term.sources |= arg.sources
            if isinstance(attr, Affine):
                bit, loops = 1 << len(self.sources), frozenset(variable for variable, _ in attr.strides)
                term.sources |= bit
                self.varying[loops] = self.varying.get(loops, 0) | bit
                self.sources.append(term)
        return term

    def _compute(self, node: Node, place: Place, route: OperandPlaces, operands: list[Term]) -> Term:
        match node.op:
            case ops.INPUT:
                return self.load(node.attr, place)
            case ops.CONST:
                return self._term(ops.CONST, node.dtype, attr=repr(node.attr))
            case ops.SCALAR:
                return self._term(ops.SCALAR, node.dtype, attr=node.attr, identity=node)
            case ops.IOTA:
                return self._integer(place.index[0])
            case ops.REDUCE:
                return self._term(
                    ops.REDUCE,
                    node.dtype,
                    *operands,
                    attr=node.attr.kind,
                    identity=(node.attr.kind, route.reduced),
                )
            case ops.SCAN:
                scan = node.attr._replace(dim=0)
                along = place.index[node.attr.dim]
                return self._term(ops.SCAN, node.dtype, *operands, attr=scan, identity=(scan, along))
            case ops.CHECK if place.conditions:
                unused = self._term(ops.NOT, bool_, self._is_valid(place))
                operands[1] = self._term(ops.ELEMENTWISE["or"], bool_, operands[1], unused)
            case ops.CAT:
                value = operands.pop()
                for end, piece in zip(reversed(route.ends), reversed(operands), strict=True):
                    before_end = self._holds(end - 1 - place.index[node.attr])
                    value = self._term(ops.WHERE, node.dtype, before_end, piece, value)
                return value
        if node.op.is_view or node.op in (ops.PARTIALS, ops.COPY, ops.GATHER, ops.SCATTER):
            return operands[0]
        return self._term(node.op, node.dtype, *operands)

    def load(self, buffer: Buffer, place: Place) -> Term:
        location, non_affine = self.locate(buffer, place.index)
        if non_affine == 0 and not place.conditions:
            return self._term(ops.LOAD, buffer.dtype, attr=location)
        valid = self._is_valid(place)
        if non_affine == 0:
            return self._term(ops.LOAD_IF, buffer.dtype, valid, attr=location)
        location = location._replace(jumps=self._loops.jumps(non_affine))
        return self._term(ops.LOAD_AT, buffer.dtype, valid, self._integer(non_affine), attr=location)

    def _is_valid(self, place: Place) -> Term:
        valid = (
            self._holds(place.conditions[0]) if place.conditions else self._term(ops.CONST, bool_, attr="1")
        )
        for condition in place.conditions[1:]:
            valid = self._term(ops.AND, bool_, valid, self._holds(condition))
        return valid

    def _holds(self, condition: Size) -> Term:
        return self._term(ops.GE, bool_, self._integer(condition), self._term(ops.CONST, int64, attr="0"))

    def _integer(self, index: Size) -> Term:
        affine, non_affine = self._loops.split_affine(index)
        value = self._term(ops.INDEX, int64, attr=affine)
        for monomial, factor in sizes.sorted_terms(non_affine):
            moving = next(atom for atom in monomial if self._loops.moves(atom))
            scale = sizes.term((atom for atom in monomial if atom is not moving), factor)
            part = self._term(ops.MUL, int64, self._atom(moving), self._integer(scale))
            value = self._term(ops.ADD, int64, value, part)
        return value

    def _atom(self, atom: Symbol | Quotient) -> Term:
        if isinstance(atom, Quotient):
            return self._term(ops.FLOOR_DIV, int64, *map(self._integer, (atom.numerator, atom.denominator)))
        # Whatever the data is, nothing is read outside the dim.
        last, zero = self._integer(self._loops.indirect[atom] - 1), self._term(ops.CONST, int64, attr="0")
        at_most = self._term(ops.ELEMENTWISE["minimum"], int64, self._picked[atom], last)
        return self._term(ops.ELEMENTWISE["maximum"], int64, at_most, zero)
