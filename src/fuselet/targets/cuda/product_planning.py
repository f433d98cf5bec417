"""Plans a graph with products for CUDA: one kernel for each stage, with its x sides and its epilogues."""

from __future__ import annotations

from fuselet.ir.graph import Graph
from fuselet.loops.plan import Plan
from fuselet.loops.product import Slots, Stage
from fuselet.schedule.products.epilogues import join
from fuselet.schedule.products.stages import schedule_stages
from fuselet.targets.cuda import planning
from fuselet.targets.cuda.kernels.product import lora, split_k

_SLOTS = Slots(weight_runs=(8, 16, 32, 64), joins_nests=True)


def add_launches(result: Plan, graph: Graph, features: frozenset[str]) -> None:
    waiting: Stage | None = None
    for stage in schedule_stages(graph, result, planning.LIMITS, _SLOTS):
        before, tasks, after = join(stage, result.shapes)
        both = None
        if waiting and len(stage.products) == len(tasks) == 1 and not before:
            both = lora.launch(result, waiting.products[0], tasks[0], features)
        if waiting and not both:
            split_k.add_launches(result, join(waiting, result.shapes)[1], features)
        planning.add_launches(result, before, features)
        waiting = stage if stage.feeds_next and len(stage.products) == 1 and not both else None
        if both:
            result.launches.append(both)
        elif not waiting:
            split_k.add_launches(result, tasks, features)
        if not waiting:
            planning.add_launches(result, after, features)
