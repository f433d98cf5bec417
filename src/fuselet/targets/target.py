"""The interface of a target: it plans kernels, compiles them and loads them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from fuselet.ir.graph import Graph
from fuselet.ir.sizes import Symbol
from fuselet.loops.plan import Plan

if TYPE_CHECKING:
    from fuselet.loops.lists import ListPlan, ListStage
    from fuselet.targets.list_table import ListKernel


class Loader(Protocol):
    """From an LLVM module to code that can run."""

    name: str
    features: frozenset[str]
    identity: str
    """Everything about the machine that its code depends on."""
    unloads: bool
    """Whether a kernel is unloaded once nothing refers to what `load` returned."""

    def compile(self, module: object) -> bytes: ...
    def assembly(self, module: object) -> str: ...
    def load(self, code: bytes, name: str) -> int: ...


class Target(Loader, Protocol):
    """`runtime.kernels.target_for` chooses one. It imports each kind of kernel when that is first planned."""

    def plan(self, graph: Graph, hints: dict[Symbol, int]) -> Plan: ...
    def list_kernel(self, plan: ListPlan, stage: ListStage) -> ListKernel: ...
    def list_limits(self) -> tuple[int, int | None]:
        """The length of a piece, and the number of words that a table must have, if that is fixed."""
