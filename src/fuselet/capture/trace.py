"""The parts that make up one trace of a function, wired together."""

from __future__ import annotations

from collections.abc import Callable

from fuselet.capture.history import History
from fuselet.capture.python.guards import Guards
from fuselet.capture.symbolic import Numbers
from fuselet.capture.tape import Tape
from fuselet.capture.tensors.flushing import Flusher
from fuselet.capture.tensors.ledger import Ledger
from fuselet.capture.tensors.origins import Origins
from fuselet.capture.tensors.proxy import Proxies
from fuselet.capture.tensors.regions import Regions
from fuselet.capture.tensors.storages import Storages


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
        self.ledger = Ledger(self.tape, self.guards, self.numbers)
        self.proxies = Proxies(shapes, on_escape)
        self.storages = Storages(shapes, self.ledger, self.proxies)
        self.regions = Regions(self.tape, self.ledger, history, recompute=recompute)
        origins = Origins(self.tape, self.ledger, self.numbers)
        self.flusher = Flusher(self.tape, self.ledger, self.proxies, self.storages, self.regions, origins)
        self.flusher.exposes_gradients = history.exposes_gradients

    def close(self) -> None:
        self.guards.forget()
        self.ledger.forget()
        self.proxies.forget()
        self.regions.forget()
