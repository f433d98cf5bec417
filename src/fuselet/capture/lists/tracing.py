"""Traces a function on one item, and puts its last region off in case list kernels can take its place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fuselet.capture.history import History
from fuselet.capture.tracer import Tracer
from fuselet.capture.values.traced import to_torch
from fuselet.ir.graph import Graph
from fuselet.records import NamedTuple
from fuselet.runtime import private
from fuselet.runtime.launching import PLAIN_TYPES
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.region import Region

_GET_DATA = torch.Tensor.data.__get__  # type: ignore[attr-defined]


class Postponed(NamedTuple):
    """`blanks` share the memory of the outputs that the function was given."""

    region: Region
    graph: Graph
    blanks: list[torch.Tensor]


class ItemTracer(Tracer):
    """If a region is `postponed`, nothing before it has run. Whoever does not replace it must `catch_up`."""

    def __init__(self, state: ThreadModes, history: History, *, strict: bool) -> None:
        super().__init__(state, history, strict=strict, recompute=True)
        self.postponed: Postponed | None = None

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Optimizers often write to `p.data`. As a call to torch, it would end the region."""
        if func == _GET_DATA and type(args[0]) in PLAIN_TYPES:
            view = super()._call(torch.Tensor.detach, args, kwargs)
            if known := self.trace.tensors.lookup(args[0]):
                self.trace.regions.unversioned.add(known)
            return view
        return super()._call(func, args, kwargs)

    def _finish(self, result: Any) -> Any:
        regions, tape = self.trace.regions, self.trace.tape
        launch, must_write = regions.launch, bool(self.trace.storages.pending)

        def postpone(region: Region, graph: Graph) -> list[torch.Tensor]:
            # Writes that are not in the graph are about to be copied from its outputs.
            if tape.steps or (must_write and len(region.allocated) == len(graph.outputs)):
                return launch(region, graph)
            allocate, hint = private.public_allocator(region.device), tape.shapes.hint_all
            outputs = [
                allocate(tuple(hint(buffer.shape)), tuple(hint(buffer.strides)), to_torch(buffer.dtype))
                for buffer in region.allocated
            ]
            self.postponed = Postponed(region, graph, [x.data for x in outputs])
            return outputs

        regions.launch = postpone
        return super()._finish(result)

    def close(self) -> None:
        self.postponed = None
        super().close()

    def catch_up(self) -> None:
        if self.postponed:
            region, _, blanks = self.postponed
            for blank, output in zip(blanks, region.run(self.trace.tape.shapes.hints), strict=True):
                blank.copy_(output)
