"""The CPU as a `Target`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fuselet.ir import ops
from fuselet.ir.graph import Graph
from fuselet.ir.sizes import Symbol
from fuselet.loops.plan import Plan
from fuselet.targets.cpu.loading import CpuLoader

if TYPE_CHECKING:
    from fuselet.loops.lists import ListPlan, ListStage
    from fuselet.targets.list_table import ListKernel


class CpuTarget(CpuLoader):
    def plan(self, graph: Graph, hints: dict[Symbol, int]) -> Plan:
        if {node.op for node in graph.nodes()}.isdisjoint((ops.PRODUCT, ops.ATTENTION, ops.ARGTOPK)):
            from fuselet.targets.cpu import planning

            return planning.plan(graph, hints, self.features)
        from fuselet.schedule.attention.cuts import plan_around
        from fuselet.targets.cpu import product_planning
        from fuselet.targets.cpu.kernels import attention, topk

        adders = product_planning.add_launches, attention.add_launches, topk.add_launches
        return plan_around(graph, hints, self.features, *adders)

    def list_kernel(self, plan: ListPlan, stage: ListStage) -> ListKernel:
        from fuselet.targets.cpu.kernels import lists

        return lists.list_kernel(plan, stage, self.features)

    def list_limits(self) -> tuple[int, int | None]:
        from fuselet.targets.cpu.kernels import lists

        return lists.PIECE, None
