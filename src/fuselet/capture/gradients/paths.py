"""Where gradients flow in a graph, and which outputs' gradients have nothing to do with each other."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from fuselet.ir import graph, ops
from fuselet.ir.graph import Node

_MOVES = frozenset({ops.INPUT, ops.COPY, ops.CAST, *(op for op in ops.OPS.values() if op.is_view)})
# Eager's backward for these needs no saved tensor, so it can run any number of times.
_SAVES_NOTHING = _MOVES | {ops.ADD, ops.SUB, ops.NEG, ops.CAT}


def reached(roots: Iterable[Node], stops: Collection[Node] = ()) -> list[Node]:
    """The nodes that gradients of `roots` flow to, operands first. They go no further than `stops`."""
    found = graph.in_order(roots, lambda node: not node.needs_grad or node in stops)
    return [node for node in found if node.needs_grad]


def upstream(node: Node, stops: Collection[Node] = ()) -> list[Node]:
    """As `reached`, without `node` itself, which may be one of `stops`."""
    return reached(node.args, stops) if node.needs_grad else []


def for_separate_nodes(outputs: Sequence[Node]) -> list[list[int]]:
    """Groups of the outputs that need a gradient. Two groups share no work, and differ in their inputs.

    In one autograd node, backward through either would run, and free, the graph behind the other's inputs.
    """
    given, ties = set(outputs), {}
    for position, output in enumerate(outputs):
        if nodes := reached([output]):
            inputs = frozenset(node for node in nodes if node.op is ops.INPUT)
            ties[position] = [inputs, *(node for node in nodes if node in given or node.op not in _MOVES)]
    return connected(ties)


def for_separate_passes(outputs: Sequence[Node], stops: Collection[Node]) -> list[list[int]]:
    """Groups of the outputs that need a gradient, which eager can differentiate one after another."""
    given, ties = set(outputs), {}
    for position, output in enumerate(outputs):
        if output.needs_grad:
            nodes = (node for node in upstream(output, stops) if node not in stops)
            ties[position] = [output, *(n for n in nodes if n in given or n.op not in _SAVES_NOTHING)]
    return connected(ties)


def connected(ties: Mapping[int, Sequence[Hashable]]) -> list[list[int]]:
    """Joins the keys that have a tie in common."""
    groups = {key: [key] for key in ties}
    owners: dict[Hashable, int] = {}
    for key, shared in ties.items():
        for tie in shared:
            mine, other = groups[key], groups[owners.setdefault(tie, key)]
            if mine is not other:
                other += mine
                groups.update(dict.fromkeys(mine, other))
    return [sorted(group) for group in {id(group): group for group in groups.values()}.values()]
