"""Schedules a flattened graph over all the items of some lists at once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Literal

from fuselet.ir import ops, reals
from fuselet.ir.dtypes import DType, float32, float64
from fuselet.ir.graph import Buffer, Graph, Node, in_order
from fuselet.ir.reals import Number
from fuselet.ir.sizes import Symbol
from fuselet.loops.lists import Argument, ListPlan, ListStage
from fuselet.loops.nest import Access, Kind, Nest, Param, Partial, Step, Store
from fuselet.loops.summation import total_dtype
from fuselet.records import NamedTuple
from fuselet.schedule.flattening import LENGTH


class Bindings(NamedTuple):
    """What goes in the table. A column is a number or an address, or that of the graph's nth output."""

    shared: list[Number]
    columns: list[Number | Output]


class Output(NamedTuple):
    position: int


def schedule_lists(graph: Graph, varying: Set[Symbol], piece: int) -> tuple[ListPlan, Bindings]:
    scheduler = _Scheduler(graph, varying, piece)
    stages = tuple(scheduler.stages())
    bindings = scheduler.bindings
    counts = len(bindings.shared), len(bindings.columns), len(scheduler.saved), len(scheduler.reductions)
    return ListPlan(stages, piece, *counts), bindings


class _Scheduler:
    """A node's depth is the most reductions on any path to it."""

    def __init__(self, graph: Graph, varying: Set[Symbol], piece: int) -> None:
        self._varying, self.piece = varying, piece
        self.bindings = Bindings([], [])
        self._places: dict[object, Argument] = {}
        self._writes = [
            (node, buffer, Output(position) if buffer.address is None else buffer.address)
            for position, (node, buffer) in enumerate(graph.outputs)
            if buffer.shape != (0,)
        ]
        nodes = in_order(node for node, _, _ in self._writes)
        self._depths: dict[Node, int] = {}
        for node in nodes:
            deepest = max((self._depths[arg] for arg in node.args), default=0)
            self._depths[node] = deepest + (node.op is ops.REDUCE)
        self._last = max(self._depths.values(), default=0)
        self.reductions = _numbered(node for node in nodes if node.op is ops.REDUCE)
        early = (node for node in self.reductions if self._depths[node] < self._last)
        self.saved = _numbered([*early, *self._wanted_by_elements(nodes)])

    def _wanted_by_elements(self, nodes: Sequence[Node]) -> list[Node]:
        """An item's own single values are computed once, and before any is overwritten."""
        own: set[Node] = set()
        wanted = [node for node, buffer, _ in self._writes if buffer.shape]
        for node in nodes:
            if node.shape or node.op is ops.REDUCE:
                wanted += node.args
            is_own_input = node.op is ops.INPUT and self._varies(node.attr.address)
            if not node.shape and (is_own_input or node.op is ops.REDUCE or not own.isdisjoint(node.args)):
                own.add(node)
        written = {place for _, _, place in self._writes}
        streamed = {node.attr.address for node in nodes if node.op is ops.INPUT and node.shape}
        streamed |= {place for _, buffer, place in self._writes if buffer.shape}
        firsts = [n for n in nodes if n in own and n.op is ops.INPUT and n.attr.address in streamed]
        return firsts + [
            n for n in wanted if n in own and (n.op is not ops.INPUT or n.attr.address in written)
        ]

    def stages(self) -> Iterable[ListStage]:
        singles = [write for write in self._writes if not write[1].shape]
        elements = [write for write in self._writes if write[1].shape]
        # Elements are overwritten in the last stage that reads them.
        last_pass = max([0, self._last - 1, *(self._depths[node] for node, _, _ in elements)])
        for depth in range(self._last + 1):
            writes = [(node, Argument("saved", n)) for node, n in self.saved.items() if self._at(depth, node)]
            if depth == self._last:
                writes += [(node, self.place(place)) for node, _, place in singles]
            if writes:
                yield self._over_items(depth, writes)
            writes = [(node, self.place(place)) for node, _, place in elements if depth == last_pass]
            started = [node for node in self.reductions if self._at(depth + 1, node)]
            if writes or started:
                yield self._over_pieces(writes, started)

    def _at(self, depth: int, node: Node) -> bool:
        return self._depths[node] == depth

    def _over_items(self, depth: int, writes: list[tuple[Node, Argument]]) -> ListStage:
        reduces = any(self._at(depth, node) for node in self.reductions)
        earlier = {node: n for node, n in self.saved.items() if self._depths[node] < depth}
        nest = _NestBuilder(self, "row" if reduces else "map", earlier)
        stores = [Store(nest.access(node.dtype, place, False), nest.step(node)) for node, place in writes]
        return nest.finish("items", [Argument("number", 1), Argument("pieces")][: 1 + reduces], stores, [])

    def _over_pieces(self, writes: list[tuple[Node, Argument]], reductions: list[Node]) -> ListStage:
        nest = _NestBuilder(self, "row_pieces" if reductions else "map", self.saved)
        stores = [Store(nest.access(node.dtype, place, True), nest.step(node)) for node, place in writes]
        partials = []
        for node in reductions:
            access = nest.access(node.dtype, Argument("partials", self.reductions[node]), False)
            partials.append(Partial(access, nest.step(node.args[0]), node.attr, 1))
        extents = [Argument("number", 1), Argument("length")][not reductions :]
        return nest.finish("pieces", extents, stores, partials)

    def place(self, word: Number | Output) -> Argument:
        """Equal expressions share a word. Equal numbers do not, or the code would depend on their values."""
        if word == LENGTH:
            return Argument("length")
        key = object() if isinstance(word, int | float) else word
        if key not in self._places:
            shared, columns = self.bindings
            if isinstance(word, Output) or self._varies(word):
                self._places[key] = Argument("column", len(columns))
                columns.append(word)
            else:
                self._places[key] = Argument("shared", len(shared))
                shared.append(word)
        return self._places[key]

    def _varies(self, number: Number) -> bool:
        return not self._varying.isdisjoint(reals.symbols(number))


def _numbered(nodes: Iterable[Node]) -> dict[Node, int]:
    return {node: number for number, node in enumerate(dict.fromkeys(nodes))}


class _NestBuilder:
    """Only a nest's last axis is longer than 1. `saved` nodes are loaded rather than computed."""

    def __init__(self, scheduler: _Scheduler, kind: Kind, saved: Mapping[Node, int]) -> None:
        self._scheduler, self._kind, self._saved = scheduler, kind, saved
        self._params: dict[Argument, Param] = {}
        self._steps: list[Step] = []
        self._numbers: dict[Node, int] = {}

    def access(self, dtype: DType, base: Argument, moves: bool) -> Access:
        return Access(dtype, self._param(base), (0, int(moves))[self._kind == "map" :])

    def step(self, root: Node) -> int:
        for node in in_order([root], lambda n: n in self._numbers or n in self._saved or n.op is ops.REDUCE):
            if node not in self._numbers:
                self._numbers[node] = self._compute(node)
        return self._numbers[root]

    def finish(
        self,
        over: Literal["pieces", "items"],
        extents: list[Argument],
        stores: list[Store],
        partials: list[Partial],
    ) -> ListStage:
        kept, *reduced = map(self._param, extents)
        piece = self._param(Argument("number", self._scheduler.piece)) if partials else None
        body = tuple(self._steps), tuple(stores), tuple(partials)
        nest = Nest(self._kind, (kept,), tuple(reduced), *body, piece, len(self._params))
        return ListStage(over, nest, tuple(self._params))

    def _param(self, argument: Argument) -> Param:
        return self._params.setdefault(argument, Param(len(self._params)))

    def _compute(self, node: Node) -> int:
        if node in self._saved:
            return self._load(node.dtype, Argument("saved", self._saved[node]), False)
        match node.op:
            case ops.INPUT:
                buffer: Buffer = node.attr
                assert buffer.address is not None
                return self._load(node.dtype, self._scheduler.place(buffer.address), bool(node.shape))
            case ops.CONST:
                return self._add(ops.CONST, node.dtype, attr=repr(node.attr))
            case ops.SCALAR:
                return self._add(ops.SCALAR, node.dtype, attr=self._param(self._scheduler.place(node.attr)))
            case ops.REDUCE:
                return self._combine(node)
        return self._add(node.op, node.dtype, *(self._numbers[arg] for arg in node.args))

    def _combine(self, node: Node) -> int:
        partials = self._load(node.dtype, Argument("partials", self._scheduler.reductions[node]), True)
        if total_dtype(node.attr, node.dtype) is node.dtype:
            return self._add(ops.REDUCE, node.dtype, partials, attr=node.attr)
        total = self._add(ops.REDUCE, float64, self._add(ops.CAST, float64, partials), attr=node.attr)
        return self._add(ops.CAST, float32, total)

    def _load(self, dtype: DType, base: Argument, moves: bool) -> int:
        return self._add(ops.LOAD, dtype, attr=self.access(dtype, base, moves))

    def _add(self, op: ops.OpDef, dtype: DType, *args: int, attr: object = None) -> int:
        self._steps.append(Step.after(self._steps, op, dtype, args, attr, kept=1))
        return len(self._steps) - 1
