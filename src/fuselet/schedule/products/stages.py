"""From a graph with products to stages. The graphs between the products go to the usual scheduler."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fuselet.ir import graph, ops, rewrite, sizes
from fuselet.ir.dtypes import float32
from fuselet.ir.graph import Buffer, Graph, Node
from fuselet.ir.sizes import Symbol
from fuselet.loops.nest import Limits, Part
from fuselet.loops.plan import Plan
from fuselet.loops.product import Computed, Levels, Matrix, Operand, Product, Slots, Stage
from fuselet.schedule import scheduler
from fuselet.schedule.indexing import dense_strides
from fuselet.schedule.products import epilogues, operands
from fuselet.schedule.products.cuts import Cuts
from fuselet.schedule.products.stores import as_store

Write = tuple[Node, Buffer]

_VECTOR_BYTES, _MOST_LANES_OF_X = 16, 8


def schedule_stages(whole: Graph, plan: Plan, limits: Limits, slots: Slots) -> list[Stage]:
    """The last stage has no products."""
    return _Stages(scheduler.simplified(whole, plan.shapes), plan, limits, slots).all()


class _Stages:
    def __init__(self, whole: Graph, plan: Plan, limits: Limits, slots: Slots) -> None:
        self._plan, self._limits, self._slots = plan, limits, slots
        self._cuts = Cuts(whole, plan.shapes)
        self._pending = list(whole.outputs)
        self._stored: dict[Node, Node] = {}
        """For each value that is in memory by now, the node that reads it."""
        self._inputs: dict[Symbol, list[Node]] = defaultdict(list)
        for node in self._cuts.levels:
            for symbol in memory_symbols(node.attr) if node.op is ops.INPUT else ():
                self._inputs[symbol].append(node)
        self._running: set[Node] = set()
        """The products whose epilogues are being scheduled. They may still be reading their operands."""

    def all(self) -> list[Stage]:
        stages = [self._stage(level) for level in sorted(self._cuts.products)]
        return [*stages, Stage(self._nests(self._pending, self._stored), [], [], [])]

    def _stage(self, level: int) -> Stage:
        cuts, nodes = self._cuts, self._cuts.products[level]
        earlier = dict(self._stored)
        writes = [self._store(node) for node in cuts.shared[level - 1] if node not in self._stored]
        products = [self._product(node, writes) for node in nodes]
        before = self._nests(writes, earlier)

        earlier, results, self._running = dict(self._stored), cuts.results[level], set(nodes)
        writes = [self._store(node) for node in results if node not in self._stored]
        for node, buffer in list(self._pending):
            if node in cuts.epilogues and cuts.levels[node] == level:
                if node not in self._stored:
                    writes.append(self._store(node))
                if (node, buffer) in self._pending and self._may_write(node, buffer):
                    self._pending.remove((node, buffer))
                    writes.append((node, self._plan.placed(buffer)))
                    if node in self._running:
                        self._stored[node] = graph.read(writes[-1][1])
        self._running = set()
        waiting = {*results, *(node for node, _ in self._pending)}
        kept = [node in waiting and self._stored[node] is earlier[node] for node in nodes]
        feeds_next = not writes and all(self._only_feeds(node, level + 1) for node in nodes)
        stage = Stage(before, products, [], kept, feeds_next)
        return self._with_stores(stage, writes, earlier) or stage._replace(after=self._nests(writes, earlier))

    def _with_stores(self, stage: Stage, writes: Sequence[Write], stored: dict[Node, Node]) -> Stage | None:
        """Only an epilogue can make a `store_at`, so scatters become those only if all of them then join."""
        stores = [as_store(*write) if self._is_only_reader(*write) else write for write in writes]
        if not self._slots.joins_nests or stores == writes:
            return None
        stage = stage._replace(after=self._nests(stores, stored))
        before, _, after = epilogues.join(stage, self._plan.shapes)
        nests = (part.nest for level in before + after for part in level if isinstance(part, Part))
        return None if any(step.op is ops.STORE_AT for nest in nests for step in nest.steps) else stage

    def _only_feeds(self, node: Node, level: int) -> bool:
        return node not in self._cuts.outputs and all(
            self._only_feeds(user, level)
            if user.op is ops.RESHAPE
            else user.op is ops.PRODUCT and user.args[1] is not node and self._cuts.levels[user] == level
            for user in self._cuts.users[node]
        )

    def _nests(self, writes: Sequence[Write], stored: dict[Node, Node]) -> Levels:
        if not writes:
            return []
        copies = rewrite.rebuild((node for node, _ in writes), stored)
        part = Graph([(copies[node], buffer) for node, buffer in writes])
        plan, levels = scheduler.schedule_in(part, self._plan.shapes, self._limits)
        self._plan.allocations.update(plan.allocations)
        return levels

    # Memory

    def _store(self, node: Node) -> Write:
        """Gives `node` a place: that of an output which is to hold it anyway, or a temporary."""
        write = next((each for each in self._pending if each[0] is node and self._may_write(*each)), None)
        if write is None:
            return self._temporary(node)
        self._pending.remove(write)
        self._stored[node] = graph.read(buffer := self._plan.placed(write[1]))
        return node, buffer

    def _is_only_reader(self, node: Node, buffer: Buffer) -> bool:
        inputs = (each for symbol in memory_symbols(buffer) for each in self._inputs[symbol])
        return all(self._cuts.users[each] == [node] and each not in self._cuts.outputs for each in inputs)

    def _may_write(self, node: Node, buffer: Buffer) -> bool:
        """Whether nothing that runs later, or in a product beside it, reads what `buffer` holds now."""
        if node.op is not ops.PRODUCT and self._is_only_reader(node, buffer):
            return True
        roots = [value for value, _ in self._pending if value is not node]
        roots += [arg for product in self._running for arg in product.args]
        reached = set(graph.in_order(roots, lambda each: each is node or each in self._stored))
        return all(reached.isdisjoint(self._inputs[symbol]) for symbol in memory_symbols(buffer))

    # Products

    def _product(self, node: Node, writes: list[Write]) -> Product:
        shapes = self._plan.shapes
        batch, rows, columns = (1, *node.shape)[-3:]
        is_packed = node.args[1].op is ops.UNPACK
        w = operands.as_packed(node.args[1]) if is_packed else self._operand(node.args[1], writes, None)
        lanes = w.expression.lanes if isinstance(w, Computed) else _VECTOR_BYTES // w.dtype.itemsize
        x = self._operand(node.args[0], writes, min(lanes, _MOST_LANES_OF_X))
        # With strides of their own, the batch, the rows and the columns can be told apart in any nest.
        strides = [shapes.symbol("pitch", shapes.hint(n), 1, n).size for n in (rows * columns, columns)]
        sums = self._plan.placed(Buffer(float32, node.shape, (*strides[3 - node.ndim :], 1)))
        self._stored[node] = graph.read(sums)
        matrix = Matrix(float32, sums.address, strides[1], 1, strides[0])
        return Product(batch, rows, node.args[0].shape[-1], columns, x, w, matrix)

    def _operand(self, node: Node, writes: list[Write], lanes: int | None) -> Operand:
        """`lanes` is given for x. What is neither in memory nor fit for registers is added to `writes`."""
        source = _unwidened(rewrite.rebuild([node], self._stored)[node])
        found: Operand | None = operands.as_matrix(source, self._plan)
        if found is None and lanes is None:
            found = operands.computed_weights(source, self._slots.weight_runs, self._plan)
        elif found is None and lanes and self._slots.joins_nests:
            found = operands.computed_x(source, lanes, self._plan)
        if found is None:
            is_spread = node.op is ops.EXPAND and node.args[0] not in self._stored
            writes.append(self._temporary(node.args[0] if is_spread else node))
            return self._operand(node, writes, lanes)
        return found

    def _temporary(self, node: Node) -> Write:
        buffer = self._plan.placed(Buffer(node.dtype, node.shape, dense_strides(node.shape, [1] * node.ndim)))
        self._stored[node] = graph.read(buffer)
        return node, buffer


def _unwidened(node: Node) -> Node:
    """Kernels widen halves themselves, and tensor cores take them as they are."""
    if node.op.is_view or node.op is ops.GATHER:
        source = _unwidened(node.args[0])
        return Node(node.op, [source, *node.args[1:]], source.dtype, node.shape, node.attr)
    is_widened = node.op is ops.CAST and node.dtype is float32 and node.args[0].dtype.is_half
    return node.args[0] if is_widened else node


def memory_symbols(buffer: Buffer) -> frozenset[Symbol]:
    """The symbols that stand alone in its address, of which one is its tensor's."""
    terms = sizes.terms_of(0 if buffer.address is None else buffer.address).items()
    return frozenset().union(*(atoms[0].symbols for atoms, factor in terms if len(atoms) == factor == 1))
