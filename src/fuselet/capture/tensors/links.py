"""Shows autograd the paths from a tensor that the function holds into the outputs of a region.

Whether the caller will get such a tensor is known only when the function returns. So a trace links them all,
and `settle` then keeps the links to those that were returned. A value that would have stayed lazy is computed
as a spare, by a kernel of its own that goes with the link. What is left is what there would be with no links.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fuselet.capture import trees
from fuselet.capture.gradients import nodes, paths
from fuselet.capture.tape import CallStep, GuardStep, RecheckStep, RegionStep, Slot, Step, Tape
from fuselet.capture.tensors.regions import Attached, replaced
from fuselet.capture.tensors.views import Views
from fuselet.capture.values.real import Memory, RealTensor, memory_of
from fuselet.capture.values.traced import Traced
from fuselet.ir.graph import Node
from fuselet.records import NamedTuple

if TYPE_CHECKING:
    from fuselet.capture.gradients.autograd import Differentiable


class _Visible(NamedTuple):
    """A tensor over a real storage, with the state in which it stands for some node."""

    tensor: Traced
    contents: Node
    grad_fn: Any


class _Linked(NamedTuple):
    """One node's function; a slot for each source that its links use; and each linked output's step."""

    function: Differentiable
    slots: dict[int, RealTensor]
    steps: dict[int, CallStep]


class Links:
    def __init__(self, tape: Tape, origins: Views) -> None:
        self._tape, self._origins = tape, origins
        self._visible: dict[Node, _Visible] = {}
        self._linked: list[_Linked] = []
        self._optional: set[Step] = set()
        """Steps that make a tensor only so that a link can end there."""
        self._spares: dict[RealTensor, tuple[CallStep, RealTensor, list[Any]]] = {}
        """For each that is still unused: the step that attaches it, its slot before that, and its graphs."""

    def show(self, node: Node, tensor: Traced) -> None:
        """From now on, what gradient reaches `node` may go to `tensor`, whose storage is real."""
        storage = tensor.storage
        self._visible[node] = _Visible(tensor, storage.value, memory_of(storage).tensor.grad_fn)

    def find(self, node: Node) -> Traced | None:
        """The tensor for `node`, unless a write has made another value of it."""
        if node not in self._visible:
            return None
        tensor, contents, grad_fn = self._visible[node]
        is_same = tensor.storage.value is contents and memory_of(tensor.storage).tensor.grad_fn is grad_fn
        return tensor if is_same else None

    def take_spare(self, node: Node) -> Memory | None:
        """The tensor that holds `node`, if it has been computed as a spare."""
        tensor = self.find(node)
        memory = memory_of(tensor.storage) if tensor else None
        if memory is None or memory.known not in self._spares:
            return None
        *_, graphs = self._spares.pop(memory.known)
        if self._tape.log and graphs:
            self._tape.log.forward.append(graphs.pop())
        return memory

    def keep_for(self, values: Iterable[Node]) -> None:
        """Lets go of the tensors that no gradient of `values` can reach."""
        if self._visible:
            self._visible = {n: self._visible[n] for n in paths.reached(values) if n in self._visible}

    def connect(self, region: Attached, shown: Mapping[Node, Sequence[tuple[Node, Traced]]]) -> None:
        """Links a region's outputs. `shown` has, for some, the nodes and tensors of itself and its views."""
        places: dict[Node, tuple[int, _Linked, int]] = {}
        for function, positions, step in region.nodes:
            linked = _Linked(function, {}, {})
            self._linked.append(linked)
            places.update({region.values[k]: (k, linked, at) for at, k in enumerate(positions)})
            for k in region.spares.keys() & positions:
                self._spares[region.outputs[k].known] = step, region.spares[k], region.spare_graphs
        self._optional.update(region.spare_steps)
        # A view must be taken after its base has been linked, and before what was computed from it is.
        for value in filter(places.__contains__, paths.reached(places)):
            k, linked, position = places[value]
            self._link(region, linked, position, region.outputs[k])
            for node, tensor in shown.get(value, ()):
                self.show(node, tensor)

    def _link(self, region: Attached, linked: _Linked, position: int, output: Memory) -> None:
        sources, count = linked.function.sources(position), len(region.inputs)
        if not (cuts := tuple(k for k in sources if k >= count)):
            return
        start = len(self._tape.steps)
        found = [
            region.inputs[k]
            if k < count
            else self._origins.memory(self._visible[region.cuts[k - count]].tensor)
            for k in sources
        ]
        self._optional.update(self._tape.steps[start:])
        plan, modes = (position, sources, cuts), self._tape.modes._replace(grad=True)
        modes.call(nodes.link, plan, output.tensor, *(memory.tensor for memory in found))
        slots = [memory.known for memory in found]
        linked.slots.update(zip(sources, slots))
        linked.steps[position] = CallStep(nodes.link, [plan, output.known, *slots], modes=modes)
        self._tape.add(linked.steps[position])

    def settle(self, result: Any) -> None:
        """Keeps only the links to the tensors in `result`, the template of what the function returns."""
        returned = {id(leaf.reference()) for leaf in trees.leaves(result) if isinstance(leaf, RealTensor)}
        dropped: set[Step] = set()
        for function, slots, steps in self._linked:
            if steps:
                function.cut_at({k for k, known in slots.items() if id(known.reference()) in returned})
            for position, step in steps.items():
                crossing, output = function.crossing(position), step.args[1]
                if crossing.cuts and output not in self._spares:
                    plan = position, crossing.sources, crossing.nonlinear
                    step.args = [plan, output, *(slots[k] for k in crossing.sources)]
                else:
                    dropped.add(step)
        for spare, (step, computed, _) in self._spares.items():
            step.args = replaced(step.args, computed, None)
            step.result = replaced(step.result, spare, ...)
        if dropped or self._optional:
            self._tape.steps[:] = self._needed([s for s in self._tape.steps if s not in dropped], result)

    def _needed(self, steps: Sequence[Step], result: Any) -> list[Step]:
        used, kept = set(_slots(result)), []
        for step in reversed(steps):
            if isinstance(step, RecheckStep):
                used.add(step.old)
            elif isinstance(step, GuardStep):
                pass
            elif step in self._optional and used.isdisjoint(_slots(step.result)):
                continue
            else:
                used.update(
                    _slots(step.operands if isinstance(step, RegionStep) else (step.args, step.kwargs))
                )
            kept.append(step)
        return kept[::-1]


def _slots(template: Any) -> list[Slot]:
    return [leaf for leaf in trees.leaves(template) if isinstance(leaf, Slot)]
