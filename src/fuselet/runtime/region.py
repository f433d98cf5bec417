"""A graph that is ready to run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fuselet.ir import reals, sizes
from fuselet.ir.graph import Buffer
from fuselet.ir.reals import Number, Real
from fuselet.ir.sizes import Symbol
from fuselet.loops.plan import Plan
from fuselet.runtime import interpreter
from fuselet.runtime.plans import PlanBuilder, refuse
from fuselet.runtime.program_cache import ProgramCache

Planner = Callable[[dict[Symbol, int]], tuple[Plan, Sequence[int]]]
"""Gives a plan for these values of the symbols, and the loaded entry point of each of its launches."""

MOST_PLANS = 32
_MANY_LAUNCHES = 4


class Region:
    """Values of `symbols` in; the `allocated` tensors out. It plans and compiles when it first needs to.

    `numbers` are all the sizes, addresses and scalars that the kernels depend on.
    """

    def __init__(
        self,
        numbers: Iterable[Number],
        allocated: Sequence[Buffer],
        device: torch.device,
        planner: Planner,
        name: str,
    ) -> None:
        distinct = dict.fromkeys(numbers)
        free = frozenset().union(*map(reals.symbols, distinct))
        self.symbols: list[Symbol] = sorted(free, key=lambda symbol: symbol.order)
        self.fallible = [number for number in distinct if isinstance(number, Real)]
        self.allocated, self.device = allocated, device
        self.table = ProgramCache(self._plan_and_run, MOST_PLANS)
        self.table.plan, self._planner, self._name = self._plan, planner, name

    def run(self, values: Mapping[Symbol, int]) -> list[torch.Tensor]:
        """The caller answers for the memory at each address."""
        inputs = tuple(_value(symbol, values) for symbol in self.symbols)
        results = interpreter.dispatch(self.table, inputs)
        return self._plan_and_run(inputs) if results is None else results

    def _plan(self, inputs: tuple[int, ...]) -> None:
        plan, entries = self._planner(dict(zip(self.symbols, inputs)))
        for is_joined in (False, True) if len(plan.launches) >= _MANY_LAUNCHES else (None,):
            builder = PlanBuilder(self.symbols, self.device, self._name)
            self.table.add(builder.build(plan, entries, self.allocated, is_joined))

    def _plan_and_run(self, inputs: tuple[int, ...]) -> list[Any]:
        self._plan(inputs)
        if (results := interpreter.dispatch(self.table, inputs)) is None:
            refuse()
        return results


def _value(symbol: Symbol, values: Mapping[Symbol, int]) -> int:
    if symbol in values or symbol.definition is None:
        return values[symbol]
    return sizes.evaluate(symbol.definition, {s: _value(s, values) for s in sizes.symbols(symbol.definition)})
