"""Plans a graph with products for the CPU: one kernel for each stage, with the nests on either side of it."""

from __future__ import annotations

import functools
import itertools

from fuselet.ir import sizes
from fuselet.ir.graph import Graph
from fuselet.ir.reals import Number
from fuselet.ir.sizes import Size
from fuselet.loops.descriptions import describe
from fuselet.loops.nest import Part, Step
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.loops.product import Levels, Product, Slots, Task
from fuselet.loops.scatter import ScatterPart
from fuselet.schedule.products.epilogues import join
from fuselet.schedule.products.stages import schedule_stages
from fuselet.targets.cpu import planning, variants
from fuselet.targets.cpu.emit.costs import WORK_PER_THREAD
from fuselet.targets.cpu.kernels.product import phases, split_k

_SLOTS = Slots(weight_runs=(32, 64, 128, 256, 16, 8), joins_nests=False)


def add_launches(result: Plan, graph: Graph, features: frozenset[str]) -> None:
    *stages, last = schedule_stages(graph, result, planning.LIMITS, _SLOTS)
    kernel = _KernelBuilder(result, features)
    for stage in stages:
        before, tasks, after = join(stage, result.shapes)
        if all(split_k.can_finish(result.shapes, task) for task in tasks):
            kernel.add_nests(before)
            kernel.add_products([(task.dots[0].product, task) for task in tasks])
            kernel.add_nests(after)
        else:
            kernel.add_nests(stage.before)
            kernel.add_products([(product, None) for product in stage.products])
            kernel.add_nests(stage.after)
        if not stage.feeds_next:
            kernel.finish()
    planning.add_launches(result, last.before, features)


class _KernelBuilder:
    def __init__(self, plan: Plan, features: frozenset[str]) -> None:
        self._plan, self._features = plan, features
        self._start()

    def _start(self) -> None:
        self._phases: list[list[tuple[phases.PhaseBody, list[Number]]]] = []
        self._products: list[list[Product]] = []
        self._steps: tuple[list[Step], list[Step]] = [], []
        self._work: Size = 0

    def add_nests(self, levels: Levels) -> None:
        for parts in levels:
            if any(isinstance(part, ScatterPart) and part.is_float_sum for part in parts):
                self.finish()  # It sorts, in kernels of its own.
                planning.add_launches(self._plan, [parts], self._features)
            else:
                self._phases.append([*map(self._body, parts)])

    def _body(self, part: Part | ScatterPart) -> tuple[phases.PhaseBody, list[Number]]:
        self._steps[bool(self._products)].extend((part if isinstance(part, Part) else part.values).nest.steps)
        if isinstance(part, ScatterPart):
            return phases.scatter_body(self._plan, part)
        self._work += planning.divisible_work(part)
        return variants.choose(part, self._plan.shapes, self._features, variants.LARGE), part.params

    def add_products(self, work: list[tuple[Product, Task | None]]) -> None:
        products = [product for product, _ in work]
        bodies = (split_k.bodies(self._plan, product, task, self._features) for product, task in work)
        self._steps[1].extend(step for _, task in work if task for step in task.epilogue.nest.steps)
        self._phases.extend([*filter(None, step)] for step in itertools.zip_longest(*bodies))
        self._work += sizes.total(p.batch * (p.rows + 1) * p.depth * p.columns for p in products)
        self._products.append(products)

    def finish(self) -> None:
        if self._phases:
            name = ("fused_map", "matmul", "lora")[min(len(self._products), 2)]
            code = [[(body, len(params)) for body, params in phase] for phase in self._phases]
            emit = functools.partial(phases.emit_phases, name, code, self._features)
            description = describe([*itertools.chain(*self._products)], *self._steps)
            kernel = Kernel(name, (code, sorted(self._features)), emit, description)
            params = [param for phase in self._phases for _, own in phase for param in own]
            self._plan.launches.append(Launch(kernel, params, self._work // WORK_PER_THREAD + 1))
        self._start()
