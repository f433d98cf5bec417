"""Cuts a graph at each attention, which reads its operands from memory and writes its result there."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuselet.ir import graph, ops, rewrite
from fuselet.ir.dtypes import DType
from fuselet.ir.graph import Buffer, Graph, Node, resized
from fuselet.ir.shapes import Shapes, view_strides
from fuselet.ir.sizes import Shape, Symbol
from fuselet.loops.attention import Attention, Form, Heads
from fuselet.loops.plan import Plan
from fuselet.schedule.attention.written_out import join_attention
from fuselet.schedule.indexing import dense_strides
from fuselet.schedule.products.stages import memory_symbols
from fuselet.schedule.scheduler import simplified

Write = tuple[Node, Buffer]


def plan_around(
    whole: Graph,
    hints: dict[Symbol, int],
    features: frozenset[str],
    add_graph: Callable[[Plan, Graph, frozenset[str]], None],
    add_attention: Callable[[Plan, Attention, Form, frozenset[str]], None],
) -> Plan:
    """A target's two functions add the launches, in the order in which they must run."""
    plan = Plan(Shapes(dict(hints)))
    pending = join_attention(simplified(whole, plan.shapes), plan.shapes).outputs
    while found := [x for x in graph.in_order(node for node, _ in pending) if x.op is ops.ATTENTION]:
        cut = _Cut(found[0], pending, plan)
        if cut.writes:
            add_graph(plan, Graph(cut.writes), features)
        add_attention(plan, *cut.attention(), features)
        pending = cut.rest()
    if pending:
        add_graph(plan, Graph(pending), features)
    return plan


class _Cut:
    def __init__(self, node: Node, pending: Sequence[Write], plan: Plan) -> None:
        self._node, self._pending, self._plan, self._shapes = node, list(pending), plan, plan.shapes
        q, k, v, *mask = node.args
        fewer = _without_repeats(k, plan.shapes), _without_repeats(v, plan.shapes)
        k, v = fewer if plan.shapes.equal(fewer[0].shape[1], fewer[1].shape[1]) else (k, v)
        self._key_heads, operands = k.shape[1], [q, k, v, *mask]
        sources = [_source(x) for x in operands]
        self._stored = {x: x.attr for x in sources if x.op is ops.INPUT}
        self.writes: list[Write] = []
        early = dict.fromkeys([*(x for x in sources if x not in self._stored), *self._used_later(operands)])
        read = graph.in_order((x for x, _ in pending), lambda x: x in early or x is node)
        self._still_read = frozenset().union(
            *(memory_symbols(x.attr) for x in (*read, *sources) if x.op is ops.INPUT)
        )
        for x in early:
            self._store(x)
        self._operands = list(map(self._placed, operands))

    def _used_later(self, operands: Sequence[Node]) -> list[Node]:
        """The values on the way that others need too, and that are too dear to compute twice."""
        dear: set[Node] = set()
        for x in graph.in_order(operands):
            if x.op in (ops.PRODUCT, ops.SCATTER) or not dear.isdisjoint(x.args):
                dear.add(x)
        dear = {x for x in dear if not x.op.is_view}
        later = graph.in_order((x for x, _ in self._pending), lambda x: x in dear or x is self._node)
        return [x for x in later if x in dear]

    def _store(self, node: Node) -> Buffer:
        """In the output that is to hold it, such as a cache, unless the old contents are still needed."""
        for write in self._pending:
            if write[0] is node and self._still_read.isdisjoint(memory_symbols(write[1])):
                self._pending.remove(write)
                self._stored[node] = buffer = self._plan.placed(write[1])
                break
        else:
            self._stored[node] = buffer = self._temporary(node.dtype, node.shape)
        self.writes.append((node, buffer))
        return buffer

    def _placed(self, node: Node) -> Buffer:
        view = _viewed(node, self._stored, self._shapes)
        if view is None or not (node.shape[3] == 1 or self._shapes.equal(view.strides[3], 1)):
            self.writes.append((node, view := self._temporary(node.dtype, node.shape)))
        return view

    def _temporary(self, dtype: DType, shape: Shape) -> Buffer:
        return self._plan.placed(Buffer(dtype, shape, dense_strides(shape, [1] * len(shape))))

    def _result(self) -> Buffer:
        node = self._node
        for write in self._pending:
            value, buffer = write
            if buffer.address is None and (
                value is node or (value.op is ops.RESHAPE and value.args[0] is node)
            ):
                strides = view_strides(self._shapes, buffer.shape, buffer.strides, node.shape)
                if strides is not None and (node.shape[3] == 1 or strides[3] == 1):
                    self._pending.remove(write)
                    return Buffer(node.dtype, node.shape, strides, self._plan.placed(buffer).address)
        # With a row's heads side by side, as the next product wants them.
        batch, heads, rows, depth = node.shape
        joined = self._temporary(node.dtype, (batch, rows, heads, depth))
        return Buffer(node.dtype, node.shape, tuple(joined.strides[d] for d in (0, 2, 1, 3)), joined.address)

    def attention(self) -> tuple[Attention, Form]:
        shapes, (q, k, v, *mask) = self._shapes, self._operands
        scale, is_causal, scoring, *numbers = self._node.attr
        sinks = _heads(mask.pop()) if scoring and scoring.has_sinks else None
        depth, value_depth = shapes.pin(q.shape[3]), shapes.pin(v.shape[3])
        shapes.equal(v.shape[3], value_depth)  # The next product then sees joined heads as a plain matrix.
        out = self._stored[self._node] = self._result()
        batch, heads, rows, _ = q.shape
        group, keys = heads // self._key_heads, shapes.min(k.shape[2], rows) if is_causal else k.shape[2]
        scale = depth**-0.5 if scale is None else scale
        tensors = _heads(q), _heads(k), _heads(v), _heads(mask[0]) if mask else None, sinks, _heads(out)
        found = Attention(*tensors, batch, self._key_heads, group, rows, keys, scale, (*numbers,))
        return found, Form(depth, value_depth, is_causal, scoring)

    def rest(self) -> list[Write]:
        reads = {
            node: graph.read(buffer) for node, buffer in self._stored.items() if node.op is not ops.INPUT
        }
        copies = rewrite.rebuild((node for node, _ in self._pending), reads)
        return [(copies[node], buffer) for node, buffer in self._pending]


def _heads(buffer: Buffer) -> Heads:
    return Heads(
        buffer.dtype, buffer.address, *(0 if n == 1 else s for n, s in zip(buffer.shape[:3], buffer.strides))
    )


def _source(node: Node) -> Node:
    while node.op.is_view:
        node = node.args[0]
    return node


def _without_repeats(node: Node, shapes: Shapes) -> Node:
    """Undoes `repeat_interleave` along the heads, or an `expand` of a single one."""
    if node.op is ops.EXPAND and node.args[0].ndim == 4 and node.args[0].shape[1] == 1:
        return node.args[0].expand(resized(node.shape, 1, 1))
    if node.op is ops.RESHAPE and (wide := node.args[0]).op is ops.EXPAND and wide.ndim == 5:
        kept = zip((wide.shape[0], *wide.shape[3:]), (node.shape[0], *node.shape[2:]), strict=True)
        if wide.args[0].shape == resized(wide.shape, 2, 1) and all(shapes.equal(a, b) for a, b in kept):
            return wide.args[0].reshape(resized(node.shape, 1, wide.shape[1]))
    return node


def _viewed(node: Node, stored: dict[Node, Buffer], shapes: Shapes) -> Buffer | None:
    """Where a view of a stored value lies, if it has one stride for each dim."""
    if node in stored:
        return stored[node]
    if (base := _viewed(node.args[0], stored, shapes)) is None:
        return None
    assert base.address is not None
    address = base.address
    strides: Shape | None
    match node.op:
        case ops.PERMUTE:
            strides = tuple(base.strides[dim] for dim in node.attr)
        case ops.EXPAND:
            own = (0 if size == 1 else stride for size, stride in zip(base.shape, base.strides))
            strides = (*(0,) * (node.ndim - len(base.shape)), *own)
        case ops.SLICE:
            dim, start, step = node.attr
            address += start * base.strides[dim] * node.dtype.itemsize
            strides = resized(base.strides, dim, base.strides[dim] * step)
        case _:
            strides = view_strides(shapes, base.shape, base.strides, node.shape)
    return None if strides is None else Buffer(node.dtype, node.shape, strides, address)
