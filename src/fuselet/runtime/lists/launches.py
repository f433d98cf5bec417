"""Loads a list plan's kernels for a device, and launches them on a table."""

from __future__ import annotations

import torch

from fuselet.loops.lists import ListPlan, ListStage
from fuselet.records import NamedTuple
from fuselet.runtime import kernels, launching, private
from fuselet.runtime.lists.walking import Words
from fuselet.targets.list_table import ListKernel, table_words


class Loaded(NamedTuple):
    stage: ListStage
    code: ListKernel
    entry: int


class ListWork(NamedTuple):
    items: int
    pieces: int
    elements: int

    def units(self, stage: ListStage) -> int:
        return self.pieces if stage.over == "pieces" else self.items


class Queue:
    """`table_size` is the number of words that a table must have, if that is fixed."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._target = device, kernels.target_for(device)
        self.piece, self.table_size = self._target.list_limits()

    def load(self, plan: ListPlan) -> list[Loaded]:
        codes = [self._target.list_kernel(plan, stage) for stage in plan.stages]
        entries = [kernels.entry_point(code.kernel, self._target) for code in codes]
        return list(map(Loaded, plan.stages, codes, entries))

    def capacity(self, plan: ListPlan, items: int) -> int:
        """How many of `items` one table takes."""
        if self.table_size is None:
            return items
        fixed = table_words(plan, 0)
        return (self.table_size - fixed) // (table_words(plan, 1) - fixed)

    def allocator(self) -> private.Allocator:
        return private.allocator(self.device)

    def run(self, stages: list[Loaded], table: Words, work: ListWork) -> None:
        namespace, name = private.PROFILING
        if namespace.get(name) is not True:
            return self._launch(stages, table, work)
        for loaded in stages:
            with private.profiler_range(loaded.code.kernel.name):
                self._launch([loaded], table, work)

    def _launch(self, stages: list[Loaded], table: Words, work: ListWork) -> None:
        raise NotImplementedError


class CpuQueue(Queue):
    def _launch(self, stages: list[Loaded], table: Words, work: ListWork) -> None:
        for stage, code, entry in stages:
            amount = work.elements if stage.over == "pieces" else work.items
            launching.launch_cpu(
                min(amount // code.grain + 1, work.units(stage)), entry, 0, table.buffer_info()[0]
            )


class CudaQueue(Queue):
    def __init__(self, device: torch.device) -> None:
        from fuselet.targets.cuda import driver

        super().__init__(device)
        self._driver, self._context = driver, driver.primary_context(device.index)
        self._early = "early_start" in self._target.features

    def allocator(self) -> private.Allocator:
        is_current = private.current_device() == self.device.index
        return (private.allocator if is_current else private.public_allocator)(self.device)

    def _launch(self, stages: list[Loaded], table: Words, work: ListWork) -> None:
        launches = [(entry, work.units(stage), code.threads) for stage, code, entry in stages]
        stream = private.current_stream(self.device.index)
        self._driver.launch(launches, self._early, self._context, stream, *table.buffer_info())


def queue_for(device: torch.device) -> Queue:
    return CudaQueue(device) if device.type == "cuda" else CpuQueue(device)
