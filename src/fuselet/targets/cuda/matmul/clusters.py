"""Blocks of a cluster hand each other sums through shared memory, on sm_90 and later.

A block waits only for the bytes that it expects. That takes no fence, which a barrier across the cluster
would, at a cost of a third of a short kernel's time.
"""

from __future__ import annotations

from collections.abc import Iterable

from fuselet.codegen.builder import Function
from fuselet.codegen.values import Value
from fuselet.ir.dtypes import float32, uint32, uint64
from fuselet.targets.cuda import threads
from fuselet.targets.cuda.matmul.inline import ptx

CLUSTER = 8


class Inbox:
    """Room for `places` floats from each block, of which each will send `expected`.

    Every thread of the cluster makes one at the start, and later calls `wait_until_open`.
    """

    def __init__(self, fn: Function, places: int, expected: Value) -> None:
        self._fn, self._places = fn, places
        self._slots = threads.shared_array(fn, "inbox", float32, CLUSTER * places)
        self._arrivals = threads.shared_array(fn, "arrivals", uint64, 1).address().cast(uint32)
        with fn.when(threads.thread_index(fn).eq(0)):
            ptx(fn, "mbarrier.init.shared::cta.b64 [$0], 1;", [self._arrivals])
            nbytes = expected.cast(uint32) * (CLUSTER * float32.itemsize)
            ptx(fn, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", [self._arrivals, nbytes])
            ptx(fn, "fence.mbarrier_init.release.cluster;")
        threads.arrive_in_cluster(fn)

    def wait_until_open(self) -> None:
        threads.wait_for_cluster(self._fn)

    def send(self, place: Value, value: Value, ranks: Iterable[int]) -> None:
        """Each block of `ranks` must `receive`, or it might be gone by the time that this arrives."""
        sender = threads.block_index(self._fn) % CLUSTER
        slot = (self._slots + (sender * self._places + place.cast(uint32))).address().cast(uint32)
        for rank in ranks:
            text = (
                f"{{ .reg .b32 slot, arrivals; mapa.shared::cluster.u32 slot, $0, {rank}; "
                f"mapa.shared::cluster.u32 arrivals, $2, {rank}; "
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [slot], $1, [arrivals]; }"
            )
            ptx(self._fn, text, [slot, value, self._arrivals])

    def receive(self, place: Value) -> Value:
        """The sum of what the blocks sent to this place, from the first block's to the last's."""
        text = (
            "{ .reg .pred done; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$1], 0; "
            "selp.u32 $0, 1, 0, done; }"
        )
        with self._fn.repeat(lambda: ptx(self._fn, text, [self._arrivals], uint32, 1)[0].eq(0)):
            pass
        first = self._slots + place
        total = first.load()
        for rank in range(1, CLUSTER):
            total += (first + rank * self._places).load()
        return total
