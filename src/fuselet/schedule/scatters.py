"""Brings each scatter into the form that kernels take, or turns it into a map.

From here on a `scatter` node has two operands: its base, and an `updates` node. That has the shape of the
positions, with one more dim for the columns, which are the last dim of the base if no index varies along it.
It is a root of its own, so whatever computes the values and the keys is fused into the scatter's kernels.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Container, Mapping, Sequence

from fuselet.ir import graph, ops, sizes
from fuselet.ir.dtypes import int64
from fuselet.ir.graph import Buffer, Graph, Node
from fuselet.ir.sizes import Size
from fuselet.records import NamedTuple
from fuselet.schedule.fusion import Place, Root
from fuselet.schedule.grouping import RootWrite
from fuselet.schedule.lowering import Term, Terms

# With this many positions in a line, comparing each element's index with them all beats storing through them.
_MOST_TO_COMPARE = 8


class Updates(NamedTuple):
    """The `attr` of an `updates` node. See `ScatterPart`."""

    kind: str
    line: Size
    has_columns: bool
    accumulate: bool
    ordered: bool


def lower_scatters(whole: Graph) -> Graph:
    nodes = whole.nodes()
    users = Counter([*(arg for node in nodes for arg in node.args), *(node for node, _ in whole.outputs)])
    in_place = {node for node, buffer in whole.outputs if buffer.address is not None}
    copies: dict[Node, Node] = {}
    for node in nodes:
        args = tuple(copies[arg] for arg in node.args)
        copy = node if args == node.args else Node(node.op, args, node.dtype, node.shape, node.attr)
        if node.op is ops.SCATTER:
            copy = _lower(copy, node in in_place)
        elif node.op is ops.CAST and users[node.args[0]] == 1 and _rounds_a_sum(copy):
            copy = Node(ops.SCATTER, [copy.like(0, node.shape), args[0].args[1]], node.dtype, node.shape)
        copies[node] = copy
    return Graph([(copies[node], buffer) for node, buffer in whole.outputs])


def in_own_memory(outputs: list[Node], buffers: list[Buffer]) -> dict[Node, int]:
    """The scatters that can be made in an output's memory, with its number.

    In existing memory that is done last, so nothing else may need the result.
    """
    operands = {arg for node in graph.in_order(outputs) for arg in node.args}
    return {
        node: number
        for number, (node, buffer) in enumerate(zip(outputs, buffers, strict=True))
        if node.op is ops.SCATTER
        and (buffer.address is None or (node not in operands and outputs.count(node) == 1))
    }


def scatter_writes(
    roots: Sequence[Root],
    lowered: Mapping[tuple[Node, Place], Term],
    memory: Mapping[Node, Buffer],
    overwritten: Container[Node],
    terms: Terms,
) -> tuple[list[RootWrite], set[Node]]:
    """Each scatter's copy of its base, if it needs one, and its updates.

    Also those among the scatters that are `overwritten` in place whose base is not what their memory holds.
    """
    writes, copied = [], set()
    updates = {root.node: root for root in roots if root.node.op is ops.UPDATES}
    for root in roots:
        if root.node.op is not ops.SCATTER or root.output is not None:
            continue
        node, buffer = root.node, memory[root.node]
        base, old = lowered[node, root.place], terms.load(buffer, root.place)
        if node.args[1].attr.accumulate and node in overwritten:
            copied.update([node] * (base is not old))
        elif node.args[1].attr.accumulate:
            writes.append(RootWrite(root, base, old.attr, False))
        if own := updates.pop(node.args[1], None):
            term = lowered[own.node, own.place]
            if node not in overwritten:  # It waits for the copy, as a reader would.
                term = Term(term.op, term.dtype, term.args, term.attr, term.sources | old.sources)
            table = buffer if own.node.attr.has_columns else _with_one_column(buffer)
            writes.append(RootWrite(own, term, old.attr, node in overwritten, table=table))
    return writes, copied


def _with_one_column(buffer: Buffer) -> Buffer:
    return Buffer(buffer.dtype, (*buffer.shape, 1), (*buffer.strides, 1), buffer.address)


def _rounds_a_sum(cast: Node) -> bool:
    """Such as the gradient of a half-precision table, which the scatter can round as it writes."""
    (source,) = cast.args
    return (
        source.op is ops.SCATTER and source.dtype is cast.dtype.compute and not source.args[1].attr.accumulate
    )


def _is_zero(node: Node) -> bool:
    while node.op.is_view or node.op is ops.CAST:
        (node,) = node.args
    return node.op is ops.CONST and repr(node.attr) in ("0", "0.0")


def _lower(node: Node, in_place: bool) -> Node:
    base, values, *indices = node.args
    kind, _, ordered = node.attr
    if 0 in values.shape or 0 in base.shape:
        return base
    picks = iter(indices)
    # For each dim of the base: its index, the dim of the positions that it follows, or None for size 1.
    places = [
        next(picks) if axis is None else None if size == 1 else axis
        for size, axis in zip(base.shape, node.attr.axes)
    ]
    if places and (last := node.attr.axes[-1]) is not None and values.shape[last] == 1:
        places[-1] = last
    followed = [place for place in places if isinstance(place, int)]
    repeated = [dim for dim in range(values.ndim) if dim not in followed]
    line = sizes.product(values.shape[dim] for dim in repeated)
    if not in_place and isinstance(line, int) and line <= _MOST_TO_COMPARE:
        return _compared(kind, base, values, places, repeated, line)

    has_columns = any(
        isinstance(at, int) and all(index.shape[at] == 1 for index in indices) for at in places[-1:]
    )
    order = [*followed[:-1], *repeated, followed[-1]] if has_columns else [*followed, *repeated]
    rows = list(zip(base.shape, places))[: base.ndim - has_columns]
    operands = [operand.permute(order) for operand in (_keys(rows, values), values)]
    if not has_columns:
        operands = [operand.reshape((*operand.shape, 1)) for operand in operands]
    accumulate = not (has_columns and kind == "add" and base.dtype.is_float and _is_zero(base))
    attr = Updates(kind, line, has_columns, accumulate, ordered)
    updates = Node(ops.UPDATES, operands, values.dtype, operands[1].shape, attr)
    return Node(ops.SCATTER, [base, updates], node.dtype, node.shape)


def _keys(rows: list[tuple[Size, Node | int | None]], values: Node) -> Node:
    """Each position's row, counted through the dims of the base. It is outside them if an index is."""
    terms = [
        (size, graph.iota(values.shape, place) if isinstance(place, int) else place)
        for size, place in rows
        if place is not None
    ]
    key = terms[0][1] if terms else graph.const(0, int64, (1,) * values.ndim)
    for size, index in terms[1:]:
        key = key * graph.scalar(size) + index
    for size, place in rows if len(terms) > 1 else ():
        key = place.is_below(size).select(key, -1) if isinstance(place, Node) else key
    return key


def _compared(
    kind: str, base: Node, values: Node, places: list[Node | int | None], repeated: list[int], line: int
) -> Node:
    """A map, which is fused into its consumers. That is how a loss's gradient finds its label."""
    followed = [place for place in places if isinstance(place, int)]

    def beside_base(operand: Node, number: int) -> Node:
        """The operand at one position of each line."""
        for dim in reversed(repeated):
            length = values.shape[dim]
            assert isinstance(length, int)
            number, at = divmod(number, length)
            operand = operand if operand.shape[dim] == 1 else operand.slice(dim, at, 1)
        shape = [operand.shape[place] if isinstance(place, int) else 1 for place in places]
        return operand.permute([*followed, *repeated]).reshape(shape)

    is_sum = kind == "add" and base.dtype.is_float
    result = values.like(0) if is_sum else base.widen()
    for number in range(line):
        hits = [
            graph.iota(base.shape, dim).eq(beside_base(place, number))
            for dim, place in enumerate(places)
            if isinstance(place, Node)
        ]
        value = beside_base(values, number)
        combined = value if kind == "set" else result.apply(kind, value)
        result = functools.reduce(operator.and_, hits).select(combined, result) if hits else combined
    if is_sum and not _is_zero(base):
        # Adding -0.0 changes no element.
        result = base.widen() + result.eq(0).select(-0.0, result)
    return result.cast(base.dtype).expand(base.shape)
