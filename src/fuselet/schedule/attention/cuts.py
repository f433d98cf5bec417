"""Cuts a graph at each attention, and at each `argtopk` for a target that has a kernel for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuselet.ir import graph, ops
from fuselet.ir.graph import Buffer, Graph, Node, resized
from fuselet.ir.shapes import Shapes, view_strides
from fuselet.ir.sizes import Symbol
from fuselet.loops.attention import Attention, Form, Heads
from fuselet.loops.plan import Plan
from fuselet.schedule.attention.written_out import join_attention
from fuselet.schedule.cuts import Cut, TopkCut, Write
from fuselet.schedule.scheduler import simplified


def plan_around(
    whole: Graph,
    hints: dict[Symbol, int],
    features: frozenset[str],
    add_graph: Callable[[Plan, Graph, frozenset[str]], None],
    add_attention: Callable[[Plan, Attention, Form, frozenset[str]], None],
    add_topk: Callable[[Plan, Buffer, Buffer, bool, frozenset[str]], None] | None = None,
) -> Plan:
    """A target's functions add the launches, in the order in which they must run."""
    plan = Plan(Shapes(dict(hints)))
    pending = join_attention(simplified(whole, plan.shapes, keeps_topk=bool(add_topk)), plan.shapes).outputs
    while found := [x for x in graph.in_order(node for node, _ in pending) if x.op in _CUTS]:
        cut = _CUTS[found[0].op](found[0], pending, plan)
        if cut.writes:
            add_graph(plan, Graph(cut.writes), features)
        if isinstance(cut, _AttentionCut):
            add_attention(plan, *cut.attention(), features)
        elif add_topk:
            add_topk(plan, *cut.buffers(), found[0].attr[1], features)
        pending = cut.rest()
    if pending:
        add_graph(plan, Graph(pending), features)
    return plan


class _AttentionCut(Cut):
    def __init__(self, node: Node, pending: Sequence[Write], plan: Plan) -> None:
        q, k, v, *mask = node.args
        fewer = _without_repeats(k, plan.shapes), _without_repeats(v, plan.shapes)
        k, v = fewer if plan.shapes.equal(fewer[0].shape[1], fewer[1].shape[1]) else (k, v)
        self._key_heads, operands = k.shape[1], [q, k, v, *mask]
        super().__init__(node, operands, pending, plan)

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


_CUTS: dict[ops.OpDef, type[_AttentionCut | TopkCut]] = {ops.ATTENTION: _AttentionCut, ops.ARGTOPK: TopkCut}


def _heads(buffer: Buffer) -> Heads:
    return Heads(
        buffer.dtype, buffer.address, *(0 if n == 1 else s for n, s in zip(buffer.shape[:3], buffer.strides))
    )


def _without_repeats(node: Node, shapes: Shapes) -> Node:
    """Undoes `repeat_interleave` along the heads, or an `expand` of a single one."""
    if node.op is ops.EXPAND and node.args[0].ndim == 4 and node.args[0].shape[1] == 1:
        return node.args[0].expand(resized(node.shape, 1, 1))
    if node.op is ops.RESHAPE and (wide := node.args[0]).op is ops.EXPAND and wide.ndim == 5:
        kept = zip((wide.shape[0], *wide.shape[3:]), (node.shape[0], *node.shape[2:]), strict=True)
        if wide.args[0].shape == resized(wide.shape, 2, 1) and all(shapes.equal(a, b) for a, b in kept):
            return wide.args[0].reshape(resized(node.shape, 1, wide.shape[1]))
    return node
