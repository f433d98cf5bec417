"""Makes each reduction a row or a column reduction, and splits long ones into two stages.

Both follow from the reduced length and the strides along the reduced dims alone. That is what makes a row's
bits independent of the number of rows and of threads.
"""

from __future__ import annotations

from typing import Literal

from fuselet.ir import ops, sizes
from fuselet.ir.graph import Graph, Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Size
from fuselet.loops.nest import Limits
from fuselet.loops.summation import total_dtype
from fuselet.records import NamedTuple
from fuselet.schedule.memory_order import Spacing, spacing_of

Order = Literal["row", "column"]

# Each pass of a nest computes again what the one before did, so a long chain of norms is cut.
_MOST_PASSES = 8

_LONGEST_SHORT_RUN = 64
_MANY_RUNS = 32


class Reduce(NamedTuple):
    """The `attr` of a `reduce` node from here on, and of a `partials` node, whose last dim counts pieces."""

    kind: str
    dims: tuple[int, ...]
    order: Order
    piece: Size | None
    in_rows: bool = False


class AnnotatedGraph:
    """The graph after this stage. `stored` nodes must be computed once, into memory."""

    def __init__(self) -> None:
        self.outputs: list[Node] = []
        self.nodes: list[Node] = []
        self.spacings: dict[Node, Spacing] = {}
        self.stored: set[Node] = set()


def order_reductions(graph: Graph, shapes: Shapes, limits: Limits) -> AnnotatedGraph:
    outputs, spacings, first_halves = _split_short_runs(graph, shapes)
    nodes = list(spacings)
    orders = {node: _order(node, spacings) for node in nodes if node.op is ops.REDUCE}
    candidates = {
        node for node in _column_sums_beside_rows(nodes, orders) if _fits_in_rows(node, shapes, limits)
    }

    rewriter = _Rewriter(shapes, limits)
    rewritten: dict[Node, Node] = {}
    for node in nodes:
        args = tuple(rewritten[arg] for arg in node.args)
        if node.op is ops.REDUCE:
            rewritten[node] = rewriter.reduce(node, args[0], orders[node], spacings[node], node in candidates)
            if node in first_halves:
                rewriter.mark_total(rewritten[node])
        else:
            same = args == node.args
            copy = node if same else Node(node.op, args, node.dtype, node.shape, node.attr)
            rewritten[node] = rewriter.add(copy, spacings[node])
    rewriter.annotated.outputs = [rewritten[node] for node in outputs]
    return rewriter.annotated


def _split_short_runs(graph: Graph, shapes: Shapes) -> tuple[list[Node], dict[Node, Spacing], set[Node]]:
    """Many short runs are first added up as columns. Gives the outputs, all spacings, and those sums."""
    first_halves = set()
    spacings: dict[Node, Spacing] = {}
    copies: dict[Node, Node] = {}
    for node in graph.nodes():
        args, attr = tuple(copies[arg] for arg in node.args), node.attr
        if node.op is ops.REDUCE and (run := _short_run(args[0], attr[1], spacings[args[0]], shapes)):
            columns = args[0].reduce(attr[0], set(attr[1]) - run)
            spacings[columns] = spacing_of(columns, spacings, shapes)
            first_halves.add(columns)
            args, attr = (columns,), (attr[0], tuple(sorted(run)))
        copy = copies[node] = node if args == node.args else Node(node.op, args, node.dtype, node.shape, attr)
        spacings[copy] = spacing_of(copy, spacings, shapes)
    return [copies[node] for node, _ in graph.outputs], spacings, first_halves


def _short_run(operand: Node, dims: tuple[int, ...], spacing: Spacing, shapes: Shapes) -> set[int]:
    """The reduced dims that lie together in memory, if they are short and the others are long."""
    run: set[int] = set()
    length: Size = 1
    for dim in sorted(dims, key=spacing.__getitem__):
        if spacing[dim] == shapes.hint(length):
            run.add(dim)
            length = length * operand.shape[dim]
    others = sizes.product(operand.shape[dim] for dim in dims if dim not in run)
    if not run or others == 1 or shapes.less(_LONGEST_SHORT_RUN, length):
        return set()
    return run if shapes.at_least(others, _MANY_RUNS) else set()


def _order(node: Node, spacings: dict[Node, Spacing]) -> Order:
    along = [spacings[node.args[0]][dim] for dim in node.attr[1]]
    return "row" if 1 in along or not any(along) else "column"


def _column_sums_beside_rows(nodes: list[Node], orders: dict[Node, Order]) -> set[Node]:
    """The column reductions that could share one pass over memory with a row reduction, as partials."""

    def dims_left(node: Node) -> tuple[int, ...]:
        return tuple(dim for dim, size in enumerate(node.shape) if size != 1)

    rows: set[tuple[Shape, tuple[int, ...]]]
    rows = {(node.args[0].shape, dims_left(node)) for node, order in orders.items() if order == "row"}
    # A target may sum squares in a way of its own, which a row's partials would not follow.
    columns = [
        node for node, order in orders.items() if order == "column" and node.args[0].op is not ops.SQUARE
    ]
    candidates = {node for node in columns if (node.args[0].shape, node.attr[1]) in rows}
    if candidates:
        spread_again: set[Node] = set()
        for node in reversed(nodes):
            spreads = node.op.is_elementwise or node.op is ops.EXPAND
            spread_again.update(
                a for a in node.args if node in spread_again or (spreads and a.shape != node.shape)
            )
        candidates -= spread_again
    return candidates


def _fits_in_rows(node: Node, shapes: Shapes, limits: Limits) -> bool:
    length, count = sizes.product(node.shape), sizes.product(node.args[0].shape)
    is_short = shapes.at_least(limits.short_row, length) and shapes.at_least(count, limits.elements_for_reuse)
    return not is_short and shapes.at_least(limits.partials_in_rows, length)


class _Rewriter:
    def __init__(self, shapes: Shapes, limits: Limits) -> None:
        self.shapes, self.limits = shapes, limits
        self.annotated = AnnotatedGraph()
        self._passes: dict[Node, int] = {}
        self._totals: dict[Node, Node] = {}
        self._counts: dict[Size, Size] = {}

    def add(self, node: Node, spacing: Spacing) -> Node:
        self.annotated.nodes.append(node)
        self.annotated.spacings[node] = spacing
        passes = max((self._passes[arg] for arg in node.args), default=0) + (node.op is ops.REDUCE)
        spreads = node.op.is_elementwise and any(self._passes[a] and a.shape != node.shape for a in node.args)
        if node.op is ops.PARTIALS or (passes >= _MOST_PASSES and spreads):
            self.annotated.stored.add(node)
            passes = 0
        self._passes[node] = passes
        self._follow_totals(node)
        return node

    def mark_total(self, node: Node) -> None:
        self._totals[node] = node

    def _follow_totals(self, node: Node) -> None:
        """Stores what is made of a cut reduction just before it is broadcast: a norm, not its square."""
        for arg in node.args:
            if arg.op is ops.PARTIALS:
                self.mark_total(node)
            elif arg not in self._totals or arg.op is ops.UPDATES:  # That is a root already.
                continue
            elif node.op is not ops.REDUCE and sizes.product(arg.shape) != sizes.product(node.shape):
                self.annotated.stored.add(self._totals[arg])
            else:
                self._totals[node] = self._totals[arg] if node.op.is_view else node

    def reduce(self, node: Node, operand: Node, order: Order, spacing: Spacing, in_rows: bool) -> Node:
        kind, dims = node.attr
        length = sizes.product(operand.shape[dim] for dim in dims)
        column_piece = self.limits.row_partial_piece if in_rows else self.limits.column_piece
        piece = self.limits.row_piece if order == "row" else column_piece(length, self.shapes)
        longest = self.limits.longest_row if order == "row" else self.limits.longest_column
        if not in_rows and self.shapes.at_least(longest, length):
            attr = Reduce(kind, dims, order, piece if order == "column" else None)
            return self.add(Node(ops.REDUCE, [operand], node.dtype, node.shape, attr), spacing)

        count = self._count(sizes.ceil_div(length, piece))
        shape = (*node.shape, count)
        partial_spacing = (*(2 * step for step in spacing), 1) if order == "row" else (*spacing, 0)
        value = Node(ops.PARTIALS, [operand], node.dtype, shape, Reduce(kind, dims, order, piece, in_rows))
        self.add(value, partial_spacing)
        if count != 1:
            if (wide := total_dtype(kind, node.dtype)) is not node.dtype:
                value = self.add(value.cast(wide), partial_spacing)
            combine = Reduce(kind, (node.ndim,), order, count if order == "column" else None)
            value = self.add(Node(ops.REDUCE, [value], value.dtype, (*node.shape, 1), combine), (*spacing, 0))
        value = self.add(value.reshape(node.shape), spacing)
        return value if value.dtype is node.dtype else self.add(value.cast(node.dtype), spacing)

    def _count(self, count: Size) -> Size:
        """A symbol for a number of pieces, which keeps quotients out of the indices."""
        if not isinstance(count, int) and count not in self._counts:
            self._counts[count] = self.shapes.symbol("pieces", self.shapes.hint(count), 1, count).size
        return self._counts.get(count, count)
