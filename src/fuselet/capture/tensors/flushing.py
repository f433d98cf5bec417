"""Ends a region: chooses the values to compute now, and turns their proxies into real tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from fuselet.capture.tape import CallStep, Effect, Tape
from fuselet.capture.tensors import proxy
from fuselet.capture.tensors.known import dense_like
from fuselet.capture.tensors.ledger import Ledger
from fuselet.capture.tensors.origins import Origins
from fuselet.capture.tensors.proxy import Proxies
from fuselet.capture.tensors.regions import Regions, Write, inputs_of
from fuselet.capture.tensors.storages import Storages
from fuselet.capture.tensors.traced import Storage, Traced, to_torch
from fuselet.ir import graph, rewrite
from fuselet.ir.graph import Node

# The function may never use a value again. So it is left to be computed anew, unless that would read more
# than storing and loading it moves, or take many nodes.
_MOST_READ_AGAIN = 2
_MOST_NODES_AGAIN = 64

Holders = dict[Storage, list[torch.Tensor]]


class Flusher:
    def __init__(
        self,
        tape: Tape,
        ledger: Ledger,
        proxies: Proxies,
        storages: Storages,
        regions: Regions,
        origins: Origins,
    ) -> None:
        self._tape, self._ledger, self._proxies = tape, ledger, proxies
        self._storages, self._regions, self._origins = storages, regions, origins
        self.exposes_gradients = False
        """Whether each value that the function holds must be a place where autograd can be asked."""

    def flush(self, wanted: Iterable[torch.Tensor] | None = None) -> None:
        """Makes the pending writes, and makes the `wanted` proxies real. None wants them all."""
        alive = self._proxies.alive()
        chosen = alive if wanted is None else list({id(x): x for x in wanted if x in self._proxies}.values())
        writes = self._storages.take_pending()
        if chosen or writes:
            self._tape.modes.call(self._flush, alive, chosen, writes)

    def _flush(self, alive: list[torch.Tensor], chosen: list[torch.Tensor], writes: list[Write]) -> None:
        for value in map(proxy.traced, alive):
            value.is_bypassed |= value.was_read and (bool(value.views) or not self.exposes_gradients)
        holders = self._holders(alive)
        needed = self._choose(holders, {proxy.traced(x).storage for x in chosen}, writes)
        if self.exposes_gradients:
            needed, writes = self._compute_one_by_one(holders, needed, writes)
        for device in dict.fromkeys([*(x.device for x in needed), *(x.target.device for x in writes)]):
            here = [storage for storage in needed if storage.device == device]
            self._compute(here, [write for write in writes if write.target.device == device], device, holders)
        for x in chosen:
            if x in self._proxies:
                self._fulfil(x)

    def _holders(self, alive: Sequence[torch.Tensor]) -> Holders:
        """The proxies of each storage that is not real yet."""
        holders: Holders = {}
        for x in alive:
            if not (storage := proxy.traced(x).storage).is_real:
                holders.setdefault(storage, []).append(x)
        for storage, (x, *others) in list(holders.items()):
            view = proxy.traced(x)
            # The only view of a whole storage can be computed as it is, which saves a call to torch.
            if not others and view.views and all(step[0] in ("reshape", "permute") for step in view.views):
                whole = Traced.fresh(view.seen_in(storage.value), view.strides, view.device)
                whole.storage.keeper, whole.is_bypassed = self._storages, view.is_bypassed
                self._proxies.point(x, whole)
                holders[whole.storage] = holders.pop(storage)
        return holders

    def _choose(self, holders: Holders, wanted: set[Storage], writes: Sequence[Write]) -> list[Storage]:
        stale: set[Node] = set()
        for node in graph.in_order(storage.value for storage in holders) if writes else ():
            family = node.attr.memory.known.family if node.op == "input" else None
            is_written = family and any(self._storages.may_share(write, family) for write in writes)
            if is_written or not stale.isdisjoint(node.args):
                stale.add(node)
        needed = {s for s in holders if s in wanted or s.value in stale}
        if len(needed) < len(holders):
            passed = set(graph.in_order([*(s.value for s in needed), *(write.node for write in writes)]))
            needed.update(s for s in holders if s.value in passed and not self._is_cheap_again(s.value))
        return [s for s in holders if s in needed or (self.exposes_gradients and s.value.needs_grad)]

    def _is_cheap_again(self, value: Node) -> bool:
        seen, pending, inputs = {value}, [value], {}
        while pending and len(seen) <= _MOST_NODES_AGAIN:
            node = pending.pop()
            if node.op == "input":
                inputs[node.attr.memory] = self._bytes(node)
            pending += [arg for arg in node.args if arg not in seen]
            seen.update(node.args)
        return not pending and sum(inputs.values()) // max(self._bytes(value), 1) <= _MOST_READ_AGAIN

    def _bytes(self, node: Node) -> int:
        return math.prod(self._tape.shapes.hint_all(node.shape)) * to_torch(node.dtype).itemsize

    def _compute_one_by_one(
        self, holders: Holders, needed: list[Storage], writes: list[Write]
    ) -> tuple[list[Storage], list[Write]]:
        """A region for each value that needs a gradient. Gives what is left to do."""
        by_value = {storage.value: storage for storage in needed if storage.value.needs_grad}
        computed: dict[Node, Node] = {}
        for value in filter(by_value.__contains__, graph.in_order(by_value)):
            storage = by_value[value]
            storage.value = rewrite.rebuild([value], computed)[value]
            self._compute([storage], [], storage.device, holders)
            computed[value] = storage.value
        writes = [Write(target, rewrite.rebuild([node], computed)[node]) for target, node in writes]
        return [storage for storage in needed if not storage.is_real], writes

    def _compute(
        self, storages: Sequence[Storage], writes: Sequence[Write], device: torch.device, holders: Holders
    ) -> None:
        outputs = [(storage.value, storage.base_strides) for storage in storages]
        roots = [*(node for node, _ in outputs), *(write.node for write in writes)]
        # Autograd must see a write that it tracks, and a kernel knows of no overlap between its tensors.
        staged = writes if any(node.needs_grad for node in roots) or self._clobbers(writes, roots) else []
        outputs += [
            (node, dense_like(node.shape, self._tape.shapes.hint_all(target.strides)))
            for target, node in staged
        ]
        for write in [] if staged else writes:
            self._regions.protect(write.memory.known.family)
        memories = self._regions.run(outputs, [] if staged else writes, device, staged)
        for storage, memory in zip(storages, memories):
            self._storages.make_real(storage, memory)
            for x in holders[storage]:
                if not proxy.traced(x).views:
                    self._fulfil(x)
        for write, source in zip(staged, memories[len(storages) :], strict=True):
            self._regions.protect(write.memory.known.family)
            target = self._origins.memory(write.target)
            modes = self._tape.modes._replace(grad=write.node.needs_grad)
            modes.call(torch.Tensor.copy_, target.tensor, source.tensor)
            self._tape.add(
                CallStep(torch.Tensor.copy_, [target.known, source.known], {}, ..., modes, Effect.WRITE)
            )

    def _clobbers(self, writes: Sequence[Write], roots: Sequence[Node]) -> bool:
        return bool(writes) and any(
            memory is not write.memory and self._storages.may_share(write, memory.known.family)
            for memory in inputs_of(roots)
            for write in writes
        )

    def _fulfil(self, x: torch.Tensor) -> None:
        memory = self._origins.memory(proxy.traced(x))
        real, memory.known.is_bypassed = memory.tensor, proxy.traced(x).is_bypassed
        self._ledger.move(memory, x)
        self._proxies.fulfil(x, real)
