"""Reshapes that would take a division and a scattered load for each element, as `x.T.reshape(x.shape)` does.

The divisions cancel if the source is contiguous, so a large one is first written out that way.
"""

from __future__ import annotations

from collections.abc import Mapping

from fuselet.ir import sizes
from fuselet.ir.graph import Node
from fuselet.schedule.demand import Demand, Place, Route
from fuselet.schedule.indexing import Loops
from fuselet.schedule.lowering import Term
from fuselet.schedule.reductions import Program


def untangle(
    program: Program,
    demand: Demand,
    lowered: Mapping[tuple[Node, Place], Term],
    gathers: int,
    loops: Loops,
    least_elements: int | None,
) -> bool:
    """Stores the source of each such reshape, and says whether there was one. `gathers` masks the loads."""
    if least_elements is None or not gathers:
        return False
    tangled = dict.fromkeys(
        node
        for (node, place), term in lowered.items()
        if node.op == "reshape"
        and term.sources & gathers
        and _divides_along_last_dim(place, demand.routes[node][place], loops)
        and loops.shapes.at_least(sizes.product(node.shape), least_elements)
    )
    for reshape in tangled:
        copy = reshape.args[0].copy()
        reshape.args = (copy,)
        program.nodes.insert(program.nodes.index(reshape), copy)
        program.paces[copy] = tuple(range(copy.ndim, 0, -1))
        program.stored.add(copy)
    return bool(tangled)


def _divides_along_last_dim(place: Place, route: Route | None, loops: Loops) -> bool:
    if route is None:
        return False
    ((source, inner),) = route.operands
    before = max(map(loops.division_depth, place.index), default=0)
    return source.op != "copy" and any(loops.division_depth(at) > before for at in inner.index[-1:])
