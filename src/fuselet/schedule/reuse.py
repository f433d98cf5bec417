"""Finds the costly values that a broadcast would have a kernel compute many times over.

A nest hoists what does not vary along its innermost loop. That leaves the likes of `x * angles.cos()`, where
one row of cosines serves every row of `x`. For a large `x` they are worth a small kernel of their own.
"""

from __future__ import annotations

from collections.abc import Iterator

from fuselet.ir import ops, sizes
from fuselet.ir.graph import Node
from fuselet.ir.shapes import Shapes
from fuselet.schedule.reductions import Program

# In simple float32 instructions, along the longest chain.
_WORTH_STORING = 16
_LEAST_REUSE = 8


def reused_values(program: Program, shapes: Shapes, least_elements: int) -> Iterator[Node]:
    costs: dict[Node, int] = {}
    for node in program.nodes:
        cost = 0
        for arg in node.args:
            if arg.shape == node.shape or not (node.op in ops.ARITY or node.op == "expand"):
                cost = max(cost, costs[arg])
            elif costs[arg] >= _WORTH_STORING and _varies_innermost(arg, node, program):
                count = sizes.product(node.shape)
                enough = _LEAST_REUSE * sizes.product(arg.shape)
                if shapes.at_least(count, least_elements) and shapes.at_least(count, enough):
                    yield arg
        cost += _cost(node)
        # What is made of a reduction is computed once for each row, or for each tile of columns.
        is_reduced = node.op == "reduce" or any(costs[arg] < 0 for arg in node.args)
        costs[node] = 0 if node in program.stored else -1 if is_reduced else cost


def _cost(node: Node) -> int:
    single = 8 if node.op in ops.DIVISIONS else 16 if node.op in ops.COSTLY else int(node.op in ops.ARITY)
    return single * (2 if node.dtype.bits == 64 else 1)


def _varies_innermost(arg: Node, node: Node, program: Program) -> bool:
    return any(pace == 1 and size != 1 for pace, size in zip(program.paces[node][::-1], arg.shape[::-1]))
