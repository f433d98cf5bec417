"""Turns traced values into regions: runs each once, and records it for later calls."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fuselet import compiler
from fuselet.capture import trees
from fuselet.capture.gradients import nodes, paths
from fuselet.capture.tape import CallStep, CheckStep, Construct, Effect, Launches, RegionStep, Step, Tape
from fuselet.capture.tensors.table import TensorTable
from fuselet.capture.values.real import AliasSet, Memory, RealTensor, dense_like, memory_of
from fuselet.capture.values.strides import contiguous
from fuselet.capture.values.traced import Traced
from fuselet.ir import graph, ops, rewrite
from fuselet.ir.graph import Buffer, Graph, Node
from fuselet.ir.sizes import Shape
from fuselet.records import NamedTuple
from fuselet.runtime.private import tensors as private
from fuselet.runtime.region import Region

if TYPE_CHECKING:
    from fuselet.capture.gradients.autograd import Differentiable
    from fuselet.capture.gradients.formula import Output

Inputs = Mapping[Memory, Sequence[Node]]
Launch = Callable[[Region, Graph], list[torch.Tensor]]


class PendingWrite(NamedTuple):
    """A value for a view of a real storage."""

    target: Traced
    node: Node

    @property
    def memory(self) -> Memory:
        return memory_of(self.target.storage)


class _Saved(NamedTuple):
    """An input that a node keeps for backward, and its place there."""

    known: RealTensor
    storage: int
    step: CallStep
    grad_fn: Any
    position: int
    packed: Memory | None
    """The input itself, if saved-tensor hooks have taken it."""


class Attached(NamedTuple):
    """A region whose outputs have joined autograd's graph."""

    values: Sequence[Node]
    outputs: list[Memory]
    inputs: Sequence[Memory]
    cuts: Sequence[Node]
    nodes: list[tuple[Differentiable, list[int], CallStep]]
    """Each node's function, the positions of its outputs, and the step that makes it."""
    spares: dict[int, RealTensor]
    """The position of each spare output, and the slot in which `spare_steps` leave it."""
    spare_steps: Sequence[Step]
    spare_graphs: list[Any]
    """What `explain` lists for those steps, should a spare be used."""


def inputs_of(roots: Sequence[Node]) -> Inputs:
    found: dict[Memory, list[Node]] = {}
    for node in graph.in_order(roots):
        if node.op is ops.INPUT:
            found.setdefault(node.attr.memory, []).append(node)
    return found


class Regions:
    def __init__(self, tape: Tape, tensors: TensorTable, *, recompute: bool) -> None:
        self._tape, self._tensors, self._shapes, self._recompute = tape, tensors, tape.shapes, recompute
        self._saved: list[_Saved] = []
        self.launch: Launch = self._launch_now
        """Gives a region's outputs. `foreach` puts its last region off."""
        self.unversioned: set[RealTensor] = set()
        """Tensors that `foreach` writes through `.data`, which leaves their versions alone."""

    def run(
        self, outputs: Sequence[Output], writes: Sequence[PendingWrite], device: torch.device
    ) -> list[Memory]:
        """A new tensor for each output. None of them needs a gradient."""
        self._tape.regions += 1
        return self._run_directly(outputs, writes, device, self.launch)

    def check(self, condition: Node, error: Exception) -> bool:
        """The value of a bool on the CPU. If it is False, a replay that finds it True fails with `error`."""
        self._tape.regions += 1
        inputs, flag = inputs_of([condition]), ctypes.c_bool()
        address = self._shapes.symbol("flag", ctypes.addressof(flag))
        placed = condition, Buffer(condition.dtype, (), (), address.size)
        region, _ = self._compile(inputs, [placed], torch.device("cpu"))
        region.run(self._shapes.hints)
        if not flag:
            self._tape.add(CheckStep(region, [memory.known for memory in inputs], address, error))
        return flag.value

    def run_differentiable(
        self,
        outputs: Sequence[Output],
        spares: Sequence[Output],
        cuts: Sequence[Output],
        device: torch.device,
        staged: Sequence[PendingWrite],
    ) -> Attached:
        """The kernels run as they would with no gradient. Then their outputs join autograd's graph.

        `spares` are more outputs, from a step of their own. The caller links the outputs to the `cuts`,
        and makes the `staged` writes straight afterwards.
        """
        self._tape.regions += 1
        every = [*outputs, *spares]
        values = [node for node, _ in every]
        inputs, groups = inputs_of(values), paths.for_separate_nodes(values)
        described = [self._differentiate([every[k] for k in group], inputs, cuts, device) for group in groups]
        statistics = list(dict.fromkeys(node for *_, found in described for node in found))
        kept = [(node, contiguous(node.shape)) for node in statistics]
        results = self._run_directly([*outputs, *kept], (), device, self._launch_now)
        rows, memories = dict(zip(statistics, results[len(outputs) :])), results[: len(outputs)]
        start, listed = len(self._tape.steps), self._tape.log.forward if self._tape.log else []
        if spares:
            memories += self._run_directly(spares, (), device, self._launch_now)
        spare_slots = {k: memories[k].known for k in range(len(outputs), len(every))}
        attached = Attached(
            values,
            memories,
            list(inputs),
            [node for node, _ in cuts],
            [],
            spare_slots,
            self._tape.steps[start:],
            [listed.pop()] if spares and listed else [],
        )
        for group, (function, symbols, found) in zip(groups, described, strict=True):
            computed = [*(memories[k] for k in group), *(rows[node] for node in found)]
            tensors, step = self._attach(function, symbols, list(inputs), computed, staged)
            for k, memory in zip(group, self._adopt(tensors, [every[k] for k in group]), strict=True):
                memories[k] = memory
            step.result = tuple(memories[k].known for k in group)
            attached.nodes.append((function, group, step))
            if log := self._tape.log:
                lines = log.lines_of([values[k] for k in group])
                log.backward.append(
                    functools.partial(function.listings, self._shapes.hint_all(symbols), lines)
                )
        return attached

    def protect(self, aliases: AliasSet) -> None:
        """`aliases` is about to be overwritten, so backward needs copies of what it would have read there."""
        self._copy([x for x in self._saved if self._tensors.overlaps.may_share(aliases, x.known.aliases)])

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
        writes: Sequence[PendingWrite],
        device: torch.device,
        launch: Launch,
    ) -> list[Memory]:
        inputs = inputs_of([*(node for node, _ in outputs), *(write.node for write in writes)])
        placed = [(node, Buffer(node.dtype, node.shape, strides)) for node, strides in outputs]
        for write in writes:
            target, start = write.target, write.memory.known.start(self._shapes)
            address = start + target.offset * write.memory.known.kind.dtype.itemsize
            placed.append((write.node, Buffer(target.dtype, target.shape, target.strides, address)))
        region, whole = self._compile(inputs, placed, device)
        memories = self._adopt(launch(region, whole), outputs)
        operands = [memory.known for memory in (*inputs, *(write.memory for write in writes))]
        results = [memory.known for memory in memories]
        self._tape.add(RegionStep(region, operands, results, Effect.WRITE if writes else Effect.NONE))
        tracked = (write.memory for write in writes if write.memory.known not in self.unversioned)
        if written := [memory for memory in tracked if not memory.tensor.is_inference()]:
            private.bump_versions(tuple(memory.tensor for memory in written))
            self._tape.add(CallStep(private.bump_versions, [tuple(x.known for x in written)], computes=False))
        return memories

    def _compile(
        self, inputs: Inputs, placed: Sequence[tuple[Node, Buffer]], device: torch.device
    ) -> tuple[Region, Graph]:
        shapes, resolve = self._shapes, functools.cache(self._shapes.resolve)
        reads: dict[Node, Node] = {}
        for memory, uses in inputs.items():
            buffer = Buffer(uses[0].dtype, *memory.known.layout(shapes), memory.known.start(shapes))
            reads.update(dict.fromkeys(uses, graph.read(rewrite.map_sizes(resolve, buffer))))
        copies = rewrite.rebuild((node for node, _ in placed), reads, resolve)
        whole = Graph([(copies[node], rewrite.map_sizes(resolve, buffer)) for node, buffer in placed])

        if log := self._tape.log:
            log.forward.append(Launches(whole, shapes.hints, device, log.lines_of([x for x, _ in placed])))
        return compiler.compile_graph(whole, device, self._tape.name), whole

    def _attach(
        self,
        function: Differentiable,
        symbols: Shape,
        inputs: Sequence[Memory],
        results: Sequence[Memory],
        staged: Sequence[PendingWrite],
    ) -> tuple[Sequence[torch.Tensor], CallStep]:
        copied = {k for k in function.saved if self._needs_copy(inputs[k], staged)}
        operands = [nodes.tracked_copy(x.tensor) if k in copied else x.tensor for k, x in enumerate(inputs)]
        numbers, modes = tuple(self._shapes.hint_all(symbols)), self._tape.modes._replace(grad=True)
        tensors = modes.call(
            nodes.attach, *function.arguments(numbers, operands, [x.tensor for x in results])
        )
        slots = [_copy_of(x.known) if k in copied else x.known for k, x in enumerate(inputs)]
        step = CallStep(
            nodes.attach, function.arguments(symbols, slots, [x.known for x in results]), modes=modes
        )
        self._tape.add(step)
        is_packed = private.has_saved_tensor_hooks()
        for position, k in enumerate(function.saved):
            if k not in copied:
                known, storage = inputs[k].known, private.storage_identity(inputs[k].tensor)
                packed = inputs[k] if is_packed else None
                self._saved.append(_Saved(known, storage, step, tensors[0].grad_fn, position, packed))
        return tensors, step

    def _differentiate(
        self, outputs: Sequence[Output], inputs: Inputs, cuts: Sequence[Output], device: torch.device
    ) -> tuple[Differentiable, Shape, list[Node]]:
        """The region apart from this trace; and in the trace's terms, its numbers and its statistics."""
        # With them comes all that backward needs, so that it imports nothing.
        from fuselet.capture.gradients.autograd import Differentiable
        from fuselet.capture.gradients.formula import Renaming

        rename = Renaming(self._shapes)
        parameters, layouts, reads = [], [], {}
        for memory, uses in inputs.items():
            shape = rewrite.map_sizes(rename, memory.known.layout(self._shapes)[0])
            parameters.append(graph.read(Buffer(uses[0].dtype, shape, ()), uses[0].needs_grad))
            layouts.append(dense_like(shape, memory.known.example[1]))
            reads.update(dict.fromkeys(uses, parameters[-1]))
        copies = rewrite.rebuild((node for node, _ in outputs), reads, rename)
        results = [(copies[node], rewrite.map_sizes(rename, strides)) for node, strides in outputs]
        passed = [(copies[x], rewrite.map_sizes(rename, steps)) if x in copies else None for x, steps in cuts]
        function = Differentiable(
            parameters, layouts, results, rename.symbols, device, self._tape.name, passed
        )
        originals = {copy: node for node, copy in copies.items()}
        return function, rename.sizes, [originals[x] for x in function.statistics]

    def keep_copies(self) -> None:
        """Of the saved inputs that the caller has come to reach."""
        self._copy([x for x in self._saved if self._may_change(x.known)])

    def _needs_copy(self, memory: Memory, staged: Sequence[PendingWrite]) -> bool:
        if memory.tensor.is_inference():  # Autograd refuses to save one, where eager may not have had to.
            return True
        known = memory.known
        is_written = any(
            self._tensors.overlaps.may_share(x.memory.known.aliases, known.aliases) for x in staged
        )
        return is_written or self._may_change(known)

    def _may_change(self, known: RealTensor) -> bool:
        """Without `recompute`, the caller may change what it can reach, and what eager would let it."""
        return not (self._recompute or known.aliases.private or known.is_saved_by_eager)

    def _copy(self, chosen: Sequence[_Saved]) -> None:
        for saved in chosen:
            saved.step.args = replaced(saved.step.args, saved.known, _copy_of(saved.known))
            nodes.save_copy(saved.grad_fn, saved.position, saved.packed.tensor if saved.packed else None)
            self._saved.remove(saved)

    def _adopt(self, tensors: Sequence[torch.Tensor], outputs: Sequence[Output]) -> list[Memory]:
        return [
            self._tensors.add_computed(tensor, AliasSet(private=True), node.shape, strides)
            for tensor, (node, strides) in zip(tensors, outputs, strict=True)
        ]


def replaced(template: Any, old: RealTensor, new: Any) -> Any:
    return trees.map_leaves(lambda leaf: new if leaf is old else leaf, template)


def _copy_of(known: RealTensor) -> Construct:
    return Construct(nodes.tracked_copy, (known,))
