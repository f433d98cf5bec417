"""Ends a region: chooses the values to compute now, and turns their proxies into real tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fuselet.capture.gradients import paths
from fuselet.capture.tape import CallStep, Effect, Tape
from fuselet.capture.tensors.links import Links
from fuselet.capture.tensors.mutation import Storages
from fuselet.capture.tensors.regions import PendingWrite, Regions, inputs_of
from fuselet.capture.tensors.table import TensorTable
from fuselet.capture.tensors.views import Views
from fuselet.capture.values import proxy
from fuselet.capture.values.proxy import Proxies
from fuselet.capture.values.real import Memory, dense_like
from fuselet.capture.values.strides import contiguous
from fuselet.capture.values.traced import Storage, Traced, to_torch
from fuselet.ir import graph, ops
from fuselet.ir.graph import Node

if TYPE_CHECKING:
    from fuselet.capture.gradients.formula import Output

# The function may never use a value again. So it is left to be computed anew, unless that would read more
# than storing and loading it moves, or take many nodes.
_MOST_READ_AGAIN = 2
_MOST_NODES_AGAIN = 64

Holders = dict[Storage, list[torch.Tensor]]
HeldViews = dict[Node, Traced]
"""The views that the function holds and that need a gradient."""


class Materializer:
    def __init__(
        self,
        tape: Tape,
        tensors: TensorTable,
        proxies: Proxies,
        storages: Storages,
        regions: Regions,
        origins: Views,
    ) -> None:
        self._tape, self._tensors, self._proxies = tape, tensors, proxies
        self._storages, self._regions, self._origins = storages, regions, origins
        self._links = Links(tape, origins)
        self.exposes_gradients = False
        """Whether the function itself asks autograd about the values that it holds."""
        self.resolve: Callable[[Sequence[Node], Collection[Node]], Mapping[Node, Memory]] | None = None
        """Set once a product has been put off: see `losses.deferral`."""

    def flush(self, wanted: Iterable[torch.Tensor] | None = None) -> None:
        """Makes the pending writes, and makes the `wanted` proxies real. None wants them all."""
        alive = self._proxies.alive()
        chosen = alive if wanted is None else list({id(x): x for x in wanted if x in self._proxies}.values())
        writes = self._storages.take_pending()
        if chosen or writes:
            self._tape.modes.call(self._flush, alive, chosen, writes)

    def settle(self, result: Any) -> None:
        """Once a function that will be replayed has returned `result`, drops the links that none can use."""
        if not self.exposes_gradients:
            self._links.settle(result)

    def _flush(
        self, alive: list[torch.Tensor], chosen: list[torch.Tensor], writes: list[PendingWrite]
    ) -> None:
        if self.resolve:
            alive = self._run_products(alive, chosen, writes)
        holders = self._holders(alive)
        tracked = [value for value in map(proxy.traced, alive) if value.views and value.requires_grad]
        views = {view.seen_in(view.storage.value): view for view in tracked}
        needed = self._choose(
            holders, {proxy.traced(x).storage for x in chosen if x in self._proxies}, writes, views
        )
        for node, view in views.items():
            if view.storage.is_real:
                self._links.show(node, view)
        for storage in needed:
            if spare := self._links.take_spare(storage.value):
                shown = _views_of(storage, views)
                self._make_real(storage, spare, holders)
                for node, view in shown:
                    self._links.show(node, view)
        needed = [storage for storage in needed if not storage.is_real]
        for device in dict.fromkeys([*(x.device for x in needed), *(x.target.device for x in writes)]):
            here = [storage for storage in needed if storage.device == device]
            self._compute(here, [x for x in writes if x.target.device == device], device, holders, views)
        for x in chosen:
            if x in self._proxies:
                self._fulfil(x)
        self._links.keep_for(storage.value for storage in holders if not storage.is_real)

    def _run_products(
        self, alive: list[torch.Tensor], chosen: list[torch.Tensor], writes: list[PendingWrite]
    ) -> list[torch.Tensor]:
        """Gives the proxies that are left."""
        assert self.resolve
        holders: Holders = {}
        for x in alive:
            holders.setdefault(proxy.traced(x).storage, []).append(x)
        held = [storage.value for storage in holders]
        wanted = held if self.exposes_gradients else [proxy.traced(x).storage.value for x in chosen]
        stale = self._stale(holders, writes)
        whole = self.resolve([*wanted, *filter(stale.__contains__, held), *(x.node for x in writes)], held)
        for storage, proxies in holders.items():
            if storage.value in whole:
                self._make_real(
                    storage, whole[storage.value], {storage: [x for x in proxies if x in self._proxies]}
                )
        return self._proxies.alive()

    def _stale(self, holders: Holders, writes: Sequence[PendingWrite]) -> set[Node]:
        """The nodes that read memory which is about to be written."""
        stale: set[Node] = set()
        for node in graph.in_order(storage.value for storage in holders) if writes else ():
            aliases = node.attr.memory.known.aliases if node.op is ops.INPUT else None
            is_written = aliases and any(self._storages.may_share(write, aliases) for write in writes)
            if is_written or not stale.isdisjoint(node.args):
                stale.add(node)
        return stale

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
                whole.storage.keeper = self._storages
                if view.requires_grad:  # What was computed from the view knows it by this node.
                    whole.storage.value = view.seen_in(storage.value)
                self._proxies.point(x, whole)
                holders[whole.storage] = holders.pop(storage)
        return holders

    def _choose(
        self, holders: Holders, wanted: set[Storage], writes: Sequence[PendingWrite], views: HeldViews
    ) -> list[Storage]:
        stale = self._stale(holders, writes)
        needed = {s for s in holders if s in wanted or s.value in stale}
        if len(needed) < len(holders):
            passed = set(graph.in_order([*(s.value for s in needed), *(write.node for write in writes)]))
            needed.update(s for s in holders if s.value in passed and not self._is_cheap_again(s.value))
            needed.update(_made_of(holders, passed, ops.PRODUCT, ops.ATTENTION, ops.ARGTOPK))
            reduced = _made_of(holders, passed, ops.REDUCE)
            needed.update(s for s in reduced if not (s.value.needs_grad or self._is_cheap_again(s.value)))
            needed.update(view.storage for node, view in views.items() if node in passed)
        return [s for s in holders if s in needed or (self.exposes_gradients and s.value.needs_grad)]

    def _is_cheap_again(self, value: Node) -> bool:
        seen, pending, inputs = {value}, [value], {}
        while pending and len(seen) <= _MOST_NODES_AGAIN:
            node = pending.pop()
            if node.op is ops.INPUT:
                inputs[node.attr.memory] = self._bytes(node)
            pending += [arg for arg in node.args if arg not in seen]
            seen.update(node.args)
        return not pending and sum(inputs.values()) // max(self._bytes(value), 1) <= _MOST_READ_AGAIN

    def _bytes(self, node: Node) -> int:
        return math.prod(self._tape.shapes.hint_all(node.shape)) * to_torch(node.dtype).itemsize

    def _compute(
        self,
        storages: Sequence[Storage],
        writes: Sequence[PendingWrite],
        device: torch.device,
        holders: Holders,
        views: HeldViews,
    ) -> None:
        outputs = [(storage.value, storage.base_strides) for storage in storages]
        roots = [*(node for node, _ in outputs), *(write.node for write in writes)]
        is_tracked = any(node.needs_grad for node in roots)
        # Autograd must see a write that it tracks, and a kernel knows of no overlap between its tensors.
        staged = writes if is_tracked or self._clobbers(writes, roots) else []
        outputs += [
            (node.copy(), dense_like(node.shape, self._tape.shapes.hint_all(target.strides)))
            for target, node in staged
        ]
        for write in [] if staged else writes:
            self._regions.protect(write.memory.known.aliases)
        if is_tracked:
            memories = self._compute_tracked(storages, outputs, staged, device, holders, views)
        else:
            memories = self._regions.run(outputs, [] if staged else writes, device)
            for storage, memory in zip(storages, memories):
                self._make_real(storage, memory, holders)
        for write, source in zip(staged, memories[len(storages) :], strict=True):
            self._regions.protect(write.memory.known.aliases)
            target = self._origins.memory(write.target)
            modes = self._tape.modes._replace(grad=write.node.needs_grad)
            modes.call(torch.Tensor.copy_, target.tensor, source.tensor)
            self._tape.add(
                CallStep(torch.Tensor.copy_, [target.known, source.known], {}, ..., modes, Effect.WRITE)
            )

    def _compute_tracked(
        self,
        storages: Sequence[Storage],
        outputs: Sequence[Output],
        staged: Sequence[PendingWrite],
        device: torch.device,
        holders: Holders,
        views: HeldViews,
    ) -> list[Memory]:
        """Gradients that pass through a tensor which the function holds are shown to pass through it."""
        shown = {s.value: [(s.value, _whole(s)), *_views_of(s, views)] for s in storages}
        held = {node: tensor for pairs in shown.values() for node, tensor in pairs}
        waiting = (proxy.traced(x) for s, xs in holders.items() if not s.is_real for x in xs)
        lazy = {x.storage.value: x.storage for x in waiting if not x.views and x.device == device}
        cuts, spares = [], []
        for node in paths.reached(arg for value, _ in outputs if value.needs_grad for arg in value.args):
            if (tensor := held.get(node) or self._links.find(node)) and tensor.device == device:
                cuts.append((node, contiguous(node.shape) if tensor.views else tensor.strides))
            elif node in lazy:
                spares.append((node, lazy[node].base_strides))
        region = self._regions.run_differentiable(outputs, spares, [*cuts, *spares], device, staged)
        for storage, memory in zip(storages, region.outputs):
            self._make_real(storage, memory, holders)
        for (node, strides), memory in zip(spares, region.outputs[len(outputs) :], strict=True):
            shown[node] = [(node, _whole(Storage(memory.read(self._tape.shapes), strides, device)))]
        self._links.connect(region, shown)
        return region.outputs[: len(outputs)]

    def _make_real(self, storage: Storage, memory: Memory, holders: Holders) -> None:
        self._storages.make_real(storage, memory)
        for x in holders[storage]:
            if not proxy.traced(x).views:
                self._fulfil(x)

    def _clobbers(self, writes: Sequence[PendingWrite], roots: Sequence[Node]) -> bool:
        return bool(writes) and any(
            memory is not write.memory and self._storages.may_share(write, memory.known.aliases)
            for memory in inputs_of(roots)
            for write in writes
        )

    def _fulfil(self, x: torch.Tensor) -> None:
        memory = self._origins.memory(proxy.traced(x))
        real = memory.tensor
        self._tensors.move(memory, x)
        self._proxies.fulfil(x, real)


def _made_of(holders: Holders, passed: set[Node], *kinds: ops.OpDef) -> list[Storage]:
    """Those that would run a `passed` node of these kinds again if they were left for later."""
    dear = {node for node in passed if node.op in kinds}
    for node in graph.in_order(storage.value for storage in holders) if dear else ():
        if not dear.isdisjoint(node.args):
            dear.add(node)
    return [storage for storage in holders if storage.value in dear]


def _whole(storage: Storage) -> Traced:
    return Traced(storage, storage.value.shape, storage.base_strides)


def _views_of(storage: Storage, views: HeldViews) -> list[tuple[Node, Traced]]:
    return [(node, view) for node, view in views.items() if view.storage is storage]
