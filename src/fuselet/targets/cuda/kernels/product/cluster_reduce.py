"""Adds up the split-K partial sums of a cluster's blocks."""

from __future__ import annotations

from collections.abc import Iterable

from fuselet.codegen.builder import Function, Value
from fuselet.ir.dtypes import float32, uint32
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.clusters import CLUSTER as CLUSTER
from fuselet.targets.cuda.emit.clusters import Arrivals


class Inbox:
    """Room for `places` floats from each block, of which each will send `expected`.

    Every thread of the cluster makes one at the start, and later calls `wait_until_open`.
    """

    def __init__(self, fn: Function, places: int, expected: Value) -> None:
        self._fn, self._places = fn, places
        self._slots = threads.shared_array(fn, "inbox", float32, CLUSTER * places)
        self._arrivals = Arrivals(fn, expected.cast(uint32) * (CLUSTER * float32.itemsize))

    def wait_until_open(self) -> None:
        self._arrivals.open()

    def send(self, place: Value, value: Value, ranks: Iterable[int]) -> None:
        """Each block of `ranks` must `receive`, or it might be gone by the time that this arrives."""
        sender = threads.block_index(self._fn) % CLUSTER
        slot = self._slots + (sender * self._places + place.cast(uint32))
        for rank in ranks:
            self._arrivals.send(value, slot, sender.like(rank))

    def receive(self, place: Value) -> Value:
        """The sum of what the blocks sent to this place, from the first block's to the last's."""
        self._arrivals.wait()
        first = self._slots + place
        total = first.load()
        for rank in range(1, CLUSTER):
            total += (first + rank * self._places).load()
        return total
