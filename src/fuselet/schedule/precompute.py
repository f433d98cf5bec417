"""Materializes costly or short broadcast operands ahead of the large nests that would recompute them.

A nest hoists what does not vary along its innermost loop. That leaves the likes of `x * angles.cos()`, where
one row of cosines serves every row of `x`. And a value for each group of ten channels keeps the loops over
groups and channels apart, unless it is written out for every channel.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fuselet.ir import ops, sizes
from fuselet.ir.graph import Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape
from fuselet.schedule.memory_order import Spacing
from fuselet.schedule.reductions import AnnotatedGraph

# In simple float32 instructions, along the longest chain.
_WORTH_STORING = 16
_WORTH_STORING_IN_A_SHARED_LAUNCH = 3
_LEAST_REUSE = 8

# A gather by element is a chain of dependent loads, so repeating it soon takes longer than a launch.
_ELEMENTS_FOR_GATHERS, _REUSE_FOR_GATHERS = 2**15, 64

_LONGEST_RUN_TO_FILL = 31
_LEAST_REUSE_TO_FILL = 32


def fill_short_runs(annotated: AnnotatedGraph, shapes: Shapes, least_elements: int) -> None:
    """Expands and stores each operand that is constant only along a short innermost run."""
    filled: dict[tuple[Node, Shape], Node] = {}
    nodes, annotated.nodes = annotated.nodes, []

    def fill(arg: Node, node: Node) -> Node:
        shape = _filled_shape(arg, node, annotated.spacings[node], shapes, least_elements)
        if shape is None:
            return arg
        if (arg, shape) not in filled:
            wide = filled[arg, shape] = Node(ops.EXPAND, [arg], arg.dtype, shape)
            annotated.spacings[wide] = tuple(
                0 if size == 1 else spacing for size, spacing in zip(shape, annotated.spacings[node])
            )
            annotated.nodes.append(wide)
            annotated.stored.discard(arg)
            annotated.stored.add(wide)
        return filled[arg, shape]

    for node in nodes:
        if node.op.is_elementwise:
            node.args = tuple(arg if arg.shape in ((), node.shape) else fill(arg, node) for arg in node.args)
        annotated.nodes.append(node)


def _filled_shape(
    arg: Node, node: Node, spacing: Spacing, shapes: Shapes, least_elements: int
) -> Shape | None:
    shape = list((1,) * (node.ndim - arg.ndim) + arg.shape)
    dims = sorted((dim for dim in range(node.ndim) if spacing[dim]), key=spacing.__getitem__)
    run = list(itertools.takewhile(lambda dim: shape[dim] == 1, dims))
    for dim in run:
        shape[dim] = node.shape[dim]
    if not run or all(shape[dim] != 1 for dim in dims):
        return None
    count = sizes.product(node.shape)
    pays = (
        shapes.at_least(_LONGEST_RUN_TO_FILL, sizes.product(shape[dim] for dim in run))
        and shapes.at_least(count, least_elements)
        and shapes.at_least(count, _LEAST_REUSE_TO_FILL * sizes.product(shape))
    )
    return tuple(shape) if pays else None


def reused_values(annotated: AnnotatedGraph, shapes: Shapes, least_elements: int) -> Iterator[Node]:
    costs = _costs(annotated)
    gathers: dict[Node, Node] = {}
    for node in annotated.nodes:
        for arg in node.args:
            if costs[arg] < _WORTH_STORING or not _is_repeated(arg, node, annotated):
                continue
            if arg in gathers and _is_reused(arg, node, shapes, _REUSE_FOR_GATHERS, _ELEMENTS_FOR_GATHERS):
                yield gathers[arg]
            elif _is_reused(arg, node, shapes, _LEAST_REUSE, least_elements):
                yield arg
        if _gathers_by_element(node):
            gathers[node] = node
        elif node.op is ops.RESHAPE and node.args[0] in gathers:
            gathers[node] = gathers[node.args[0]]


def hoist_into_earlier_launches(annotated: AnnotatedGraph, shapes: Shapes, least_elements: int) -> None:
    """Stores even cheap operands of the nests that wait for partial sums, since that adds no launch.

    The stored value is a copy, so that the nests that make those sums need not wait for it.
    """
    if not (waiting := _waiting_for_partials(annotated)):
        return
    costs = _costs(annotated)
    copies: dict[Node, Node] = {}
    nodes, annotated.nodes = annotated.nodes, []

    def hoisted(arg: Node, node: Node) -> Node:
        pays = (
            costs[arg] >= _WORTH_STORING_IN_A_SHARED_LAUNCH
            and _is_repeated(arg, node, annotated)
            and _is_reused(arg, node, shapes, _LEAST_REUSE, least_elements)
        )
        if pays and arg not in copies:
            copy = copies[arg] = Node(ops.EXPAND, [arg], arg.dtype, arg.shape)
            annotated.spacings[copy] = annotated.spacings[arg]
            annotated.nodes.append(copy)
            annotated.stored.add(copy)
        return copies[arg] if pays else arg

    for node in nodes:
        if node in waiting:
            node.args = tuple(hoisted(arg, node) for arg in node.args)
        annotated.nodes.append(node)


def _waiting_for_partials(annotated: AnnotatedGraph) -> set[Node]:
    """The nodes that serve only results that are made from partial sums."""
    dependent: set[Node] = set()
    for node in annotated.nodes:
        if any(arg.op is ops.PARTIALS or arg in dependent for arg in node.args):
            dependent.add(node)
    if not dependent:
        return dependent
    early = annotated.stored.union(annotated.outputs) - dependent
    for node in reversed(annotated.nodes):
        if node in early:
            early.update(node.args)
    return set(annotated.nodes) - early


def _costs(annotated: AnnotatedGraph) -> dict[Node, int]:
    """Of computing an element of each node again."""
    costs: dict[Node, int] = {}
    for node in annotated.nodes:
        cost = max([0, *(costs[arg] for arg in node.args if not _is_broadcast(arg, node))])
        cost += (
            _WORTH_STORING if node.op is ops.GATHER else node.op.cost * (2 if node.dtype.bits == 64 else 1)
        )
        # What is made of a reduction is computed once for each row, or for each tile of columns.
        is_reduced = node.op in (ops.REDUCE, ops.SCAN) or (
            node.op is not ops.GATHER and any(costs[arg] < 0 for arg in node.args)
        )
        costs[node] = 0 if node in annotated.stored else -1 if is_reduced else cost
    return costs


def _is_broadcast(arg: Node, node: Node) -> bool:
    return arg.shape != node.shape and (node.op.is_elementwise or node.op is ops.EXPAND)


def _is_reused(arg: Node, node: Node, shapes: Shapes, times: int, least_elements: int) -> bool:
    count = sizes.product(node.shape)
    return shapes.at_least(count, least_elements) and shapes.at_least(count, times * sizes.product(arg.shape))


def _gathers_by_element(node: Node) -> bool:
    return node.op is ops.GATHER and node.ndim > 0 and node.ndim - 1 not in node.attr


def _is_repeated(arg: Node, node: Node, annotated: AnnotatedGraph) -> bool:
    """Whether `arg` is broadcast, but varies along the innermost loop, out of which it cannot be moved."""
    return _is_broadcast(arg, node) and any(
        spacing == 1 and size != 1 for spacing, size in zip(annotated.spacings[node][::-1], arg.shape[::-1])
    )
