"""Turns traced values into regions: runs each once, and records it for later calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fuselet import compiler
from fuselet.capture import trees
from fuselet.capture.gradients import autograd
from fuselet.capture.gradients.formula import Output
from fuselet.capture.python.loans import History
from fuselet.capture.rules.strides import contiguous
from fuselet.capture.tape import CallStep, Construct, Effect, RegionStep, Tape
from fuselet.capture.tensors.known import Family, Known, Memory, dense_like, memory_of
from fuselet.capture.tensors.ledger import Ledger
from fuselet.capture.tensors.traced import Traced
from fuselet.ir import graph, rewrite, sizes
from fuselet.ir.graph import Buffer, Graph, Node
from fuselet.ir.sizes import Shape, Size, Symbol
from fuselet.runtime.private import tensors as private
from fuselet.runtime.region import Region

Inputs = Mapping[Memory, Sequence[Node]]
Launch = Callable[[Region, Graph], list[torch.Tensor]]


class Write(NamedTuple):
    """A value for a view of a real storage."""

    target: Traced
    node: Node

    @property
    def memory(self) -> Memory:
        return memory_of(self.target.storage)


class _Saved(NamedTuple):
    """An input that a region keeps for backward: its place in the step's arguments, and in the node."""

    known: Known
    storage: int
    step: CallStep
    argument: int
    grad_fn: Any
    position: int
    region: int


def inputs_of(roots: Sequence[Node]) -> Inputs:
    found: dict[Memory, list[Node]] = {}
    for node in graph.in_order(roots):
        if node.op == "input":
            found.setdefault(node.attr.memory, []).append(node)
    return found


class Regions:
    def __init__(self, tape: Tape, ledger: Ledger, history: History, *, recompute: bool) -> None:
        self._tape, self._ledger, self._shapes, self._recompute = tape, ledger, tape.shapes, recompute
        self._history = history
        self._saved: list[_Saved] = []
        self.launch: Launch = self._launch_now
        """Gives a region's outputs. `foreach` puts its last region off."""
        self.unversioned: set[Known] = set()
        """Tensors that `foreach` writes through `.data`, which leaves their versions alone."""

    def run(
        self,
        outputs: Sequence[Output],
        writes: Sequence[Write],
        device: torch.device,
        staged: Sequence[Write] = (),
    ) -> list[Memory]:
        """A new tensor for each output. There may be `writes` only if no output needs a gradient.

        The caller makes the `staged` writes straight afterwards.
        """
        self._tape.regions += 1
        inputs = inputs_of([*(node for node, _ in outputs), *(write.node for write in writes)])
        if any(node.needs_grad for node, _ in outputs):
            return self._run_differentiable(outputs, inputs, device, staged)
        return self._run_directly(outputs, writes, inputs, device, self.launch)

    def protect(self, family: Family) -> None:
        """`family` is about to be overwritten, so backward needs copies of what it would have read there."""
        self._copy([x for x in self._saved if self._ledger.overlaps.may_share(family, x.known.family)])

    @property
    def has_saved(self) -> bool:
        return bool(self._saved)

    def protect_storage(self, tensor: torch.Tensor) -> None:
        """As `protect`, for a tensor that the trace knows nothing of."""
        self._copy([x for x in self._saved if x.storage == private.storage_identity(tensor)])

    def forget(self) -> None:
        self._saved.clear()

    def _launch_now(self, region: Region, _: Graph) -> list[torch.Tensor]:
        return region.run(self._shapes.hints)

    def _run_directly(
        self,
        outputs: Sequence[Output],
        writes: Sequence[Write],
        inputs: Inputs,
        device: torch.device,
        launch: Launch,
    ) -> list[Memory]:
        shapes, resolve = self._shapes, functools.cache(self._shapes.resolve)
        reads: dict[Node, Node] = {}
        for memory, nodes in inputs.items():
            buffer = Buffer(nodes[0].dtype, *memory.known.layout(shapes), memory.known.start(shapes))
            reads.update(dict.fromkeys(nodes, graph.read(rewrite.map_sizes(resolve, buffer))))
        placed = [(node, Buffer(node.dtype, node.shape, strides)) for node, strides in outputs]
        for write in writes:
            target, start = write.target, write.memory.known.start(shapes)
            address = start + target.offset * write.memory.known.kind.dtype.itemsize
            placed.append((write.node, Buffer(target.dtype, target.shape, target.strides, address)))
        copies = rewrite.rebuild((node for node, _ in placed), reads, resolve)
        whole = Graph([(copies[node], rewrite.map_sizes(resolve, buffer)) for node, buffer in placed])

        if self._tape.graphs is not None:
            self._tape.graphs.append((whole, shapes.hints, device))
        region = compiler.compile_graph(whole, device, self._tape.name)
        memories = self._adopt(launch(region, whole), outputs)
        operands = [memory.known for memory in (*inputs, *(write.memory for write in writes))]
        results = [memory.known for memory in memories]
        self._tape.add(RegionStep(region, operands, results, Effect.WRITE if writes else Effect.NONE))
        tracked = (write.memory for write in writes if write.memory.known not in self.unversioned)
        if written := [memory for memory in tracked if not memory.tensor.is_inference()]:
            private.bump_versions(tuple(memory.tensor for memory in written))
            self._tape.add(CallStep(private.bump_versions, [tuple(memory.known for memory in written)]))
        return memories

    def _run_differentiable(
        self, outputs: Sequence[Output], inputs: Inputs, device: torch.device, staged: Sequence[Write]
    ) -> list[Memory]:
        """The kernels run as they would with no gradient. Then their outputs join autograd's graph."""
        function, symbols, statistics = self._differentiate(outputs, inputs, device)
        kept = [(node, contiguous(node.shape)) for node in statistics]
        results = self._run_directly([*outputs, *kept], (), inputs, device, self._launch_now)

        given, modes = list(inputs), self._tape.modes._replace(grad=True)
        knowns = [memory.known for memory in given]
        # Saved-tensor hooks allow no copy afterwards, so those that can be foreseen are made now.
        copied = {k for k, x in enumerate(inputs) if k in function.saved and self._needs_copy(x, k, staged)}
        operands = [_tracked_copy(x.tensor) if k in copied else x.tensor for k, x in enumerate(inputs)]
        numbers = tuple(self._shapes.hint_all(symbols))
        tensors = modes.call(
            autograd.attach, *function.arguments(numbers, operands, [x.tensor for x in results])
        )
        memories = self._adopt(tensors, outputs)
        slots = [Construct(_tracked_copy, (x,)) if k in copied else x for k, x in enumerate(knowns)]
        arguments = function.arguments(symbols, slots, [x.known for x in results])
        step = CallStep(autograd.attach, arguments, {}, tuple(memory.known for memory in memories), modes)
        self._tape.add(step)

        grad_fn = next(tensor.grad_fn for tensor in tensors if tensor.requires_grad)
        for position, k in enumerate(function.saved):
            if k not in copied:
                storage = private.storage_identity(given[k].tensor)
                self._saved.append(_Saved(knowns[k], storage, step, k, grad_fn, position, self._tape.regions))
        return memories

    def _differentiate(
        self, outputs: Sequence[Output], inputs: Inputs, device: torch.device
    ) -> tuple[autograd.Differentiable, Shape, list[Node]]:
        """The region apart from this trace; and in the trace's terms, its numbers and its statistics."""
        # A formula is given its symbols' values, so to it none of them has a definition.
        renamed: dict[Symbol, Size] = {}

        @functools.cache
        def rename(size: Size) -> Size:
            size = self._shapes.resolve(size)
            for symbol in sorted(sizes.symbols(size) - renamed.keys(), key=lambda symbol: symbol.order):
                renamed[symbol] = Symbol(symbol.name, symbol.lowest).size
            return sizes.substitute(size, renamed)

        parameters, layouts, reads = [], [], {}
        for memory, nodes in inputs.items():
            shape = rewrite.map_sizes(rename, memory.known.layout(self._shapes)[0])
            parameters.append(graph.read(Buffer(nodes[0].dtype, shape, ()), nodes[0].needs_grad))
            layouts.append(dense_like(shape, memory.known.example[1]))
            reads.update(dict.fromkeys(nodes, parameters[-1]))
        copies = rewrite.rebuild((node for node, _ in outputs), reads, rename)
        results = [(copies[node], rewrite.map_sizes(rename, strides)) for node, strides in outputs]
        symbols = [symbol for size in renamed.values() for symbol in sizes.symbols(size)]
        function = autograd.Differentiable(parameters, layouts, results, symbols, device, self._tape.name)
        originals = {copy: node for node, copy in copies.items()}
        return function, tuple(symbol.size for symbol in renamed), [originals[x] for x in function.statistics]

    def keep_copies(self) -> None:
        """Of the saved inputs that the caller has come to reach."""
        self._copy([x for x in self._saved if self._may_change(x.known)])

    def _needs_copy(self, memory: Memory, argument: int, staged: Sequence[Write]) -> bool:
        if memory.tensor.is_inference():  # Autograd refuses to save one, where eager may not have had to.
            return True
        known = memory.known
        is_written = any(self._ledger.overlaps.may_share(x.memory.known.family, known.family) for x in staged)
        return is_written or self._may_change(known) or (self._tape.regions, argument) in self._history.copied

    def _may_change(self, known: Known) -> bool:
        """Without `recompute`, the caller may change what it can reach, and what eager would let it."""
        return not (self._recompute or known.family.private or known.is_saved_by_eager)

    def _copy(self, chosen: Sequence[_Saved]) -> None:
        for saved in chosen:
            saved.step.args = _replaced(
                saved.step.args, saved.known, Construct(_tracked_copy, (saved.known,))
            )
            if not private.copy_saved_tensor(saved.grad_fn, saved.position):
                self._history.copied.add((saved.region, saved.argument))
            self._saved.remove(saved)

    def _adopt(self, tensors: Sequence[torch.Tensor], outputs: Sequence[Output]) -> list[Memory]:
        return [
            self._ledger.add_computed(tensor, Family(private=True), node.shape, strides)
            for tensor, (node, strides) in zip(tensors, outputs, strict=True)
        ]


def _replaced(template: Any, old: Known, new: Construct) -> Any:
    return trees.map_leaves(lambda leaf: new if leaf is old else leaf, template)


def _tracked_copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return tensor.clone()
