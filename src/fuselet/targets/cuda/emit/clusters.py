"""Blocks of a cluster hand each other values through shared memory, on sm_90 and later.

A block waits only for the bytes that it expects. That takes no fence, which a barrier across the cluster
would, at a cost of a third of a short kernel's time.
"""

from __future__ import annotations

from fuselet.codegen.builder import Function, Pointer, Value
from fuselet.ir.dtypes import uint32, uint64
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.ptx import ptx

CLUSTER = 8


class Arrivals:
    """For each of `rounds` rounds, counts down the `nbytes` that this block is sent.

    Every thread of the cluster makes one at the start, and calls `open` before it sends.
    A block that is sent anything must `wait` for it, or it might be gone by the time that it arrives.
    """

    def __init__(self, fn: Function, nbytes: Value, rounds: int = 1) -> None:
        self._fn, self._counters = fn, threads.shared_array(fn, "arrivals", uint64, rounds)
        self._nbytes, self._rounds = nbytes, rounds
        with fn.when(threads.thread_index(fn).eq(0)):
            for counter in map(self._counter, range(rounds)):
                ptx(fn, "mbarrier.init.shared::cta.b64 [$0], 1;", [counter])
            ptx(fn, "fence.mbarrier_init.release.cluster;")
        threads.arrive_in_cluster(fn)

    def open(self) -> None:
        """Waits until every block has made its counters. Bytes may arrive before they are expected."""
        fn = self._fn
        threads.wait_for_cluster(fn)
        # Straight after the init, with no barrier between them, compute-sanitizer takes this for a race.
        with fn.when(threads.thread_index(fn).eq(0)):
            for counter in map(self._counter, range(self._rounds)):
                ptx(fn, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", [counter, self._nbytes])

    def send(self, value: Value, place: Pointer, rank: Value, number: int = 0) -> None:
        """Stores 32 or 64 bits at this place in the shared memory of the block `rank`, in round `number`."""
        text = (
            "{ .reg .b32 place, counter; mapa.shared::cluster.u32 place, $0, $3; "
            "mapa.shared::cluster.u32 counter, $2, $3; "
            f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{value.dtype.bits} "
            "[place], $1, [counter]; }"
        )
        ptx(
            self._fn, text, [place.address().cast(uint32), value.unsigned_bits(), self._counter(number), rank]
        )

    def wait(self, number: int = 0) -> None:
        text = (
            "{ .reg .pred done; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$1], 0; "
            "selp.u32 $0, 1, 0, done; }"
        )
        counter = self._counter(number)
        with self._fn.repeat(lambda: ptx(self._fn, text, [counter], uint32, 1)[0].eq(0)):
            pass

    def _counter(self, number: int) -> Value:
        return (self._counters + number).address().cast(uint32)
