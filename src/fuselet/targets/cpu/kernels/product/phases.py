"""A product's kernel: the nests that make x, the products, and their epilogues, with barriers between.

With few rows, x and the sums stay in the cache. So each phase keeps its own schedule and its own bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Protocol

from fuselet.codegen import arguments
from fuselet.codegen.builder import Function, Module, Pointer, Value
from fuselet.ir.dtypes import int64
from fuselet.ir.reals import Number
from fuselet.loops.plan import Plan
from fuselet.loops.scatter import ScatterPart, ScatterPlanner
from fuselet.records import NamedTuple
from fuselet.targets.cpu.kernels.entry_point import thread_and_count
from fuselet.targets.cpu.kernels.launching import Worker
from fuselet.targets.cpu.kernels.scatter import in_order


class PhaseBody(Protocol):
    def emit(self, fn: Function, params: Pointer, thread: Value, threads: Value) -> None:
        """Does this thread's share."""


class _ScatterBody(NamedTuple):
    form: in_order.InOrderPass

    def emit(self, fn: Function, params: Pointer, thread: Value, threads: Value) -> None:
        slots = itertools.count()
        in_order.scatter(
            Worker(thread, threads), arguments.replace(self.form, lambda _: (params + next(slots)).load())
        )


def scatter_body(plan: Plan, part: ScatterPart) -> tuple[PhaseBody, list[Number]]:
    form, params = arguments.split(in_order.pass_of(ScatterPlanner(plan), part))
    return _ScatterBody(form), params


Phase = Sequence[tuple[PhaseBody, int]]
"""Bodies that may run in any order, and how many parameters each takes."""


def emit_phases(name: str, phases: Sequence[Phase], features: frozenset[str]) -> Module:
    module = Module(features)
    fn = module.function(name)
    params = fn.pointer_parameter(int64, "noalias")
    thread, threads = thread_and_count(fn, params)
    # In functions of their own, the bodies use the same stack by turns.
    names = {body: f"body{n}" for n, body in enumerate(dict.fromkeys(b for b, _ in itertools.chain(*phases)))}
    for body, callee in names.items():
        part = module.function(callee, prefix="internal", attributes="noinline")
        body.emit(part, part.pointer_parameter(int64), part.parameter(int64), part.parameter(int64))
        part.finish()
    slot = 1
    for number, phase in enumerate(phases):
        if number:
            with fn.when(threads > 1):
                fn.call_void("GOMP_barrier", [])
        for body, count in phase:
            fn.call_void(names[body], [params + slot, thread, threads])
            slot += count
    fn.finish()
    return module
