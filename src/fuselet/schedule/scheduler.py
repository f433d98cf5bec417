"""From a graph to levels of loop nests. The stages, each in a file of its own:

1. `passes.topk`, unless the target has a kernel for it. `passes.simplify`: value numbering and exact folds.
2. `scatters`: the form that their kernels take. `passes.online_softmax`: long rows in pieces.
   `long_scans` and `reductions`: the direction and the pieces of each scan and reduction.
3. `precompute` and `code_size`: values to compute ahead, because they are broadcast or the graph is huge.
4. `fusion`: what is fused, what is stored, and which loops a `cat` splits.
5. `lowering`: scalar terms over loop variables.
6. `reshape_elimination`: if a reshape's indices divide, they are made to cancel, and 4 and 5 run again.
7. `grouping`: levels, and the writes that share a nest.
8. `loop_order`: loop order and parameters.
"""

from __future__ import annotations

import functools

from fuselet import config
from fuselet.ir import ops
from fuselet.ir.graph import Buffer, Graph, Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Symbol
from fuselet.loops.nest import Limits, Part
from fuselet.loops.plan import Plan
from fuselet.loops.scatter import ScatterPart
from fuselet.passes.online_softmax import cut_long_softmaxes
from fuselet.passes.simplify import simplify
from fuselet.schedule.code_size import values_over_budget
from fuselet.schedule.fusion import Fusion, Root
from fuselet.schedule.grouping import Grouping, NestGroup, RootWrite
from fuselet.schedule.indexing import Loops, dense_strides
from fuselet.schedule.loop_order import bind, bind_scatter
from fuselet.schedule.lowering import Term, Terms
from fuselet.schedule.precompute import fill_short_runs, hoist_into_earlier_launches, reused_values
from fuselet.schedule.reductions import AnnotatedGraph, order_reductions
from fuselet.schedule.reshape_elimination import dividing_reshapes, reshape_outputs, store_sources, viewed
from fuselet.schedule.scatters import in_own_memory, lower_scatters, scatter_writes


def schedule(
    graph: Graph, hints: dict[Symbol, int], limits: Limits
) -> tuple[Plan, list[list[Part | ScatterPart]]]:
    """A plan with its allocations but no launches, and the nests to run: those of a level in any order."""
    return schedule_in(graph, Shapes(dict(hints)), limits)


def simplified(graph: Graph, shapes: Shapes, *, keeps_topk: bool = False) -> Graph:
    if config.debug_level():
        from fuselet.ir.verifier import verify

        verify(graph, shapes.hints)
    if not keeps_topk and any(node.op is ops.ARGTOPK for node in graph.nodes()):
        from fuselet.passes.topk import expand_topk

        graph = expand_topk(graph, shapes)
    _assume_exact_quotients(graph, shapes)
    return simplify(graph, functools.cache(shapes.resolve) if shapes.replacements else None, shapes)


def schedule_in(graph: Graph, shapes: Shapes, limits: Limits) -> tuple[Plan, list[list[Part | ScatterPart]]]:
    """The same, for one of several graphs that share their guards."""
    simple = simplified(graph, shapes)
    resolve = functools.cache(shapes.resolve) if shapes.replacements else None
    if limits.longest_scan and any(node.op is ops.SCAN for node in simple.nodes()):
        from fuselet.schedule.long_scans import cut_long_scans

        simple = cut_long_scans(simple, shapes, limits.longest_scan)
    if any(node.op is ops.SCATTER for node in simple.nodes()):
        simple = lower_scatters(simple)
    if limits.longest_softmax:
        simple = cut_long_softmaxes(
            simple, shapes, limits.longest_softmax, limits.longest_row, limits.softmax_piece
        )
    annotated = order_reductions(simple, shapes, limits)
    annotated.stored.update(node for node in annotated.nodes if node.op is ops.SCATTER)
    fill_short_runs(annotated, shapes, limits.elements_for_reuse)
    annotated.stored.update([*reused_values(annotated, shapes, limits.elements_for_reuse)])
    hoist_into_earlier_launches(annotated, shapes, limits.elements_for_reuse)
    annotated.stored.update([*values_over_budget(annotated)])
    loops = Loops(shapes, {node.shape[node.attr.dim] for node in annotated.nodes if node.op is ops.SCAN})
    for node in annotated.nodes:
        if node.op is ops.RESHAPE and 0 not in node.shape:
            loops.expect_reshape(node.args[0].shape, node.shape)

    fresh = {number for number, (_, buffer) in enumerate(graph.outputs) if buffer.address is None}
    reshaped: set[int] = set()
    homes = in_own_memory(annotated.outputs, [buffer for _, buffer in graph.outputs])
    while True:
        plan = Plan(shapes)
        outputs = [plan.placed(buffer, resolves=bool(resolve)) for _, buffer in graph.outputs]
        for number in reshaped:
            outputs[number] = viewed(outputs[number], annotated.outputs[number].shape)
        fusion, terms = Fusion(annotated, loops, limits.elements_for_reuse), Terms(loops)
        temporaries = _temporaries(annotated, fusion, plan, {node: outputs[n] for node, n in homes.items()})
        lowered = terms.lower(annotated.nodes, fusion, temporaries)
        if dividing := dividing_reshapes(fusion, lowered, terms.gathers, loops, limits.elements_for_reshapes):
            if more := reshape_outputs(
                annotated, dividing, {n: outputs[n] for n in sorted(fresh - reshaped)}
            ):
                reshaped.update(more)
            else:
                store_sources(annotated, dividing)
            continue
        overwritten = {node for node, number in homes.items() if number not in fresh}
        writes, copied = scatter_writes(fusion.roots, lowered, temporaries, overwritten, terms)
        if copied:
            homes = {node: number for node, number in homes.items() if node not in copied}
            continue
        for root in fusion.roots:
            if root.node.op is ops.UPDATES or (
                root.node.op is ops.SCATTER and root.output in (None, homes.get(root.node))
            ):
                continue
            buffer = temporaries[root.node] if root.output is None else outputs[root.output]
            in_place = root.output is not None and graph.outputs[root.output][1].address is not None
            writes.append(_write(root, lowered[root.node, root.place], buffer, in_place, terms))
        grouping = Grouping(writes, terms, set(plan.allocations.values()))
        if not grouping.hazards:
            return plan, [[_bound(group, loops) for group in level] for level in grouping.levels]
        for write in grouping.hazards:
            annotated.stored.update(write.root.node.args if write.table else [write.root.node])


def _bound(group: NestGroup, loops: Loops) -> Part | ScatterPart:
    return bind_scatter(group.writes[0], loops) if group.writes[0].table else bind(group, loops)


def _assume_exact_quotients(graph: Graph, shapes: Shapes) -> None:
    extents = dict.fromkeys(
        size for node in graph.nodes() if node.op in (ops.SLICE, ops.RESHAPE) for size in node.shape
    )
    for size in extents:
        shapes.factor(size)


def _temporaries(
    annotated: AnnotatedGraph, fusion: Fusion, plan: Plan, homes: dict[Node, Buffer]
) -> dict[Node, Buffer]:
    """The memory of each stored node. Those that have `homes` need no more."""
    stored = dict.fromkeys(root.node for root in fusion.roots if root.output is None)
    return homes | {
        node: plan.placed(
            Buffer(node.dtype, node.shape, dense_strides(node.shape, annotated.spacings[node])),
            resolves=False,
        )
        for node in stored
        if node not in homes and node.op is not ops.UPDATES
    }


def _write(root: Root, term: Term, buffer: Buffer, in_place: bool, terms: Terms) -> RootWrite:
    index = root.cell.index
    if root.partials:
        index = (*(0 if dim in root.node.attr.dims else at for dim, at in enumerate(index)), 0)
    location, _ = terms.locate(buffer, index)
    return RootWrite(root, term, location, in_place, buffer.strides[-1] if root.partials else 0)
