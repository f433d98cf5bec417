"""Bounds on integers that follow from the ops that make them, such as the four bits left by a mask."""

from __future__ import annotations

from fuselet.ir import ops
from fuselet.ir.graph import Node

_DEEPEST = 12


def most(node: Node, depth: int = _DEEPEST) -> int | None:
    """A number that no element is above, if none is negative either."""
    dtype, name = node.dtype, node.op.name
    if dtype.is_float:
        return None
    bounds = [most(arg, depth - 1) if depth else None for arg in node.args]
    known, found = [bound for bound in bounds if bound is not None], None
    if node.op in (ops.CONST, ops.SCALAR):
        found = node.attr if isinstance(node.attr, int) and node.attr >= 0 else None
    elif node.op.is_view or node.op.is_alias or node.op in (ops.CAST, ops.GATHER):
        found = bounds[0]
    elif node.op is ops.AND:
        found = min(known, default=None)
    elif name == "shr" and bounds[0] is not None:
        found = bounds[0] >> _least_shift(node.args[1])
    elif node.op is ops.CAT and len(known) == len(bounds):
        found = max(known)
    if found is not None and found <= dtype.highest:
        return found
    return int(dtype.highest) if dtype.lowest == 0 else None


def _least_shift(count: Node) -> int:
    source = count
    while source.op is ops.CAST:
        source = source.args[0]
    return (most(source) or 0) if source.op in (ops.CONST, ops.SCALAR) and most(source) == most(count) else 0
