"""The parts that make up one trace of a function, wired together."""

from __future__ import annotations

from collections.abc import Callable

from fuselet.capture.python.loans import History, Loans
from fuselet.capture.python.reads import Reads
from fuselet.capture.symbolic import Numbers
from fuselet.capture.tape import Tape
from fuselet.capture.tensors.flushing import Flusher
from fuselet.capture.tensors.ledger import Ledger
from fuselet.capture.tensors.origins import Origins
from fuselet.capture.tensors.proxy import Proxies
from fuselet.capture.tensors.regions import Regions
from fuselet.capture.tensors.storages import Storages


class Trace:
    def __init__(self, history: History, on_escape: Callable[[], None], *, recompute: bool) -> None:
        self.history, self.tape = history, Tape()
        shapes = self.tape.shapes
        self.numbers = Numbers(shapes)
        self.numbers.open = not history.forbids_symbols
        self.loans = Loans(self.numbers, history)
        self.reads = Reads(self.tape, self.loans)
        self.ledger = Ledger(self.tape, self.reads, self.numbers)
        self.proxies = Proxies(shapes, on_escape)
        self.storages = Storages(shapes, self.ledger, self.proxies)
        self.regions = Regions(self.tape, self.ledger, history, recompute=recompute)
        origins = Origins(self.tape, self.ledger, self.numbers)
        self.flusher = Flusher(self.tape, self.ledger, self.proxies, self.storages, self.regions, origins)
        self.flusher.exposes_gradients = history.exposes_gradients

    def close(self) -> None:
        self.reads.forget()
        self.regions.forget()
