"""The parts that make up one trace of a function, wired together."""

from __future__ import annotations

from collections.abc import Callable

from fuselet.capture.history import History
from fuselet.capture.python.guards import Guards
from fuselet.capture.symbolic import Numbers
from fuselet.capture.tape import Tape
from fuselet.capture.tensors.materialization import Materializer
from fuselet.capture.tensors.mutation import Storages
from fuselet.capture.tensors.regions import Regions
from fuselet.capture.tensors.table import TensorTable
from fuselet.capture.tensors.views import Views
from fuselet.capture.values.proxy import Proxies


class Trace:
    def __init__(
        self,
        history: History,
        on_escape: Callable[[], None],
        refuse: Callable[[str], None],
        *,
        recompute: bool,
    ) -> None:
        self.history, self.tape = history, Tape()
        shapes = self.tape.shapes
        self.numbers = Numbers(shapes)
        self.guards = Guards(self.numbers, history, refuse)
        self.tensors = TensorTable(self.tape, self.guards, self.numbers)
        self.proxies = Proxies(shapes, on_escape)
        self.storages = Storages(shapes, self.tensors, self.proxies)
        self.regions = Regions(self.tape, self.tensors, recompute=recompute)
        origins = Views(self.tape, self.tensors, self.numbers)
        self.materializer = Materializer(
            self.tape, self.tensors, self.proxies, self.storages, self.regions, origins
        )
        self.materializer.exposes_gradients = history.exposes_gradients

    def close(self) -> None:
        self.guards.forget()
        self.tensors.forget()
        self.proxies.forget()
        self.regions.forget()
