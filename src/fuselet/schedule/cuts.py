"""Cuts a graph at a node with kernels of its own, which read its operands from memory and write it there."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.ir import graph, ops, rewrite, sizes
from fuselet.ir.dtypes import DType
from fuselet.ir.graph import Buffer, Node, resized
from fuselet.ir.shapes import Shapes, view_strides
from fuselet.ir.sizes import Shape
from fuselet.loops.plan import Plan
from fuselet.schedule.indexing import dense_strides
from fuselet.schedule.products.stages import memory_symbols

Write = tuple[Node, Buffer]


class Cut:
    """`writes` run before the node's kernels, and `rest` after them. Each operand's last dim is dense."""

    def __init__(self, node: Node, operands: Sequence[Node], pending: Sequence[Write], plan: Plan) -> None:
        self._node, self._pending, self._plan, self._shapes = node, list(pending), plan, plan.shapes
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
        if view is None or not (node.shape[-1] == 1 or self._shapes.equal(view.strides[-1], 1)):
            self.writes.append((node, view := self._temporary(node.dtype, node.shape)))
        return view

    def _temporary(self, dtype: DType, shape: Shape) -> Buffer:
        return self._plan.placed(Buffer(dtype, shape, dense_strides(shape, [1] * len(shape))))

    def rest(self) -> list[Write]:
        reads = {
            node: graph.read(buffer) for node, buffer in self._stored.items() if node.op is not ops.INPUT
        }
        copies = rewrite.rebuild((node for node, _ in self._pending), reads)
        return [(copies[node], buffer) for node, buffer in self._pending]


class TopkCut(Cut):
    def __init__(self, node: Node, pending: Sequence[Write], plan: Plan) -> None:
        *rows, length = node.args[0].shape
        super().__init__(node, [node.args[0].reshape((sizes.product(rows), length))], pending, plan)

    def buffers(self) -> tuple[Buffer, Buffer]:
        """The values as a matrix, and contiguous memory for the positions."""
        self._stored[self._node] = positions = self._temporary(self._node.dtype, self._node.shape)
        return self._operands[0], positions


def _source(node: Node) -> Node:
    while node.op.is_view:
        node = node.args[0]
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
