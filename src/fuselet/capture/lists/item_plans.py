"""Makes one item's trace into an item plan: list kernels, and a program that says which items they serve."""

from __future__ import annotations

import enum
import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuselet.capture import replay, trees
from fuselet.capture.lists.arguments import Place
from fuselet.capture.lists.tracing import ItemTracer, Postponed
from fuselet.capture.python.sources import Source
from fuselet.capture.tape import CallStep, Construct, RegionStep, Slot
from fuselet.capture.values.real import RealTensor
from fuselet.capture.values.traced import to_torch
from fuselet.errors import Unsupported
from fuselet.ir import ops, reals, sizes
from fuselet.ir.graph import Buffer, Graph
from fuselet.ir.reals import Number, Real
from fuselet.ir.rewrite import map_sizes
from fuselet.ir.sizes import Shape, Size, Symbol
from fuselet.passes.simplify import simplify
from fuselet.records import NamedTuple
from fuselet.runtime.launcher import Launcher
from fuselet.runtime.lists import launches
from fuselet.runtime.lists.batch import Column, Kernels
from fuselet.runtime.private.tensors import bump_versions
from fuselet.schedule.flattening import flatten
from fuselet.schedule.lists import Output, schedule_lists

_MOST_WORDS = 400


class Sharing(enum.Enum):
    """Among the items that an item plan serves, those for which one run of its program speaks."""

    ALL = enum.auto()
    SAME_SIZES = enum.auto()
    NONE = enum.auto()


class ItemWords(NamedTuple):
    """What an item plan's program gives, as a plain tuple. Each output is its sizes, strides and dtype."""

    shared: bytes
    own: bytes
    length: int
    outputs: tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype], ...]


@dataclass(eq=False, frozen=True)
class ItemPlan:
    """`launcher.call` gives a `ItemWords` for an item, or None. `result` is a tree of columns and Nones.

    `versioned` are the lists whose entries get new versions.
    """

    launcher: Launcher
    kernels: Kernels
    sharing: Sharing
    versioned: frozenset[int]
    result: Any


def make_item_plan(tracer: ItemTracer, places: Sequence[Place], device: torch.device) -> ItemPlan:
    """Raises `Unsupported` unless the trace has had no effect, and list kernels can do all that it would.

    `device` is for a trace that computes nothing.
    """
    tape = tracer.trace.tape
    if reason := tracer.fallback or tape.unrepeatable:
        raise Unsupported(reason)
    steps = [
        step for step in tape.steps if not (isinstance(step, CallStep) and step.function is bump_versions)
    ]
    match steps, tracer.postponed:
        case [RegionStep(result=outputs)], Postponed(region, graph):
            return _Maker(tracer, places, outputs).make(graph, region.device)
        case [], None:
            return _Maker(tracer, places, []).make(Graph([]), device)
    raise Unsupported("it is not one region: it calls torch, needs gradients, or draws random numbers")


class _Maker:
    def __init__(self, tracer: ItemTracer, places: Sequence[Place], outputs: Sequence[Slot]) -> None:
        self._tracer, self._trace, self._places, self._outputs = tracer, tracer.trace, places, outputs
        self._shapes = tracer.trace.tape.shapes
        self._entries: dict[RealTensor, int] = {}
        for known, source in self._trace.tensors.entries.items():
            if (position := self._position(source)) is not None:
                self._entries[known] = position
            elif self._is_of_item(source):
                raise Unsupported(f"it finds a tensor inside an item, at {source}")
        laid_out = [known for known in self._entries if known.shape is not None]
        shapes = [known.layout(self._shapes)[0] for known in laid_out]
        shape = max(shapes, key=len, default=())
        for other in filter(None, shapes):
            if len(other) != len(shape) or not all(list(map(self._shapes.equal, other, shape))):
                raise Unsupported("an item's tensors differ in shape")
        self._resolve = functools.cache(self._shapes.resolve)
        self._shape: Shape = tuple(map(self._resolve, shape))
        self._addresses = {known.start(self._shapes): known for known in laid_out}
        numbers = [
            symbol for source, symbol in self._trace.guards.symbols.items() if self._is_of_item(source)
        ]
        layouts = [size for known in laid_out for part in known.layout(self._shapes) for size in part]
        self._varying: frozenset[Symbol] = frozenset(numbers).union(
            *map(sizes.symbols, [*layouts, *self._addresses])
        )

    def _position(self, source: Source) -> int | None:
        """Of the list whose entry this is."""
        is_argument = source.parent and source.parent.kind in ("args", "kwargs")
        return self._places.index(source.key) if is_argument and source.key in self._places else None

    def _is_of_item(self, source: Source) -> bool:
        pending = [source]
        while pending and self._position(pending[-1]) is None:
            pending += pending.pop().inputs
        return bool(pending)

    def make(self, graph: Graph, device: torch.device) -> ItemPlan:
        graph = simplify(graph, self._resolve)
        graph = Graph([(node, map_sizes(self._resolve, buffer)) for node, buffer in graph.outputs])
        flat = flatten(graph, self._shape, self._varying)
        written = frozenset(self._target(buffer) for _, buffer in graph.outputs if buffer.address is not None)
        result = trees.map_leaves(self._result_leaf, self._tracer.result_template)
        allocated = {n: buffer for n, (_, buffer) in enumerate(graph.outputs) if buffer.address is None}

        queue = launches.queue_for(device)
        plan, (shared, words) = schedule_lists(flat, self._varying, queue.piece)
        if plan.shared + plan.columns > _MOST_WORDS:
            raise Unsupported(f"it takes more than {_MOST_WORDS} tensors and numbers")
        own: list[Number] = []
        columns = tuple(self._column(word, list(allocated), own) for word in words)
        read = frozenset(column.position for column in columns if column.source == "list")
        inputs = {node.attr.address: node.dtype.itemsize for node in flat.nodes() if node.op is ops.INPUT}
        shared_reads = tuple((n, inputs[word]) for n, word in enumerate(shared) if word in inputs)
        kernels = Kernels(queue, plan, queue.load(plan), columns, read, written, shared_reads)

        outputs = tuple((each.shape, each.strides, to_torch(each.dtype)) for each in allocated.values())
        reply = _packed(shared), _packed(own), sizes.product(self._shape), outputs
        self._trace.tape.steps.clear()
        launcher = Launcher(_no_reply, 1)
        launcher.add(replay.build(self._trace, self._tracer.state, reply, lambda *_: _no_reply))
        versioned = written - {self._entries.get(known) for known in self._trace.regions.unversioned}
        return ItemPlan(launcher, kernels, self._sharing(own), versioned, result)

    def _target(self, buffer: Buffer) -> int:
        known = self._addresses.get(buffer.address)  # type: ignore[arg-type]
        if known is None or self._steps(buffer.shape, buffer.strides) != self._steps(
            *known.layout(self._shapes)
        ):
            raise Unsupported("it writes through a view")
        return self._entries[known]

    def _steps(self, shape: Shape, strides: Shape) -> list[tuple[Size, Size]]:
        dims = zip(map(self._resolve, shape), map(self._resolve, strides), strict=True)
        return [(size, stride) for size, stride in dims if size != 1]

    def _result_leaf(self, leaf: Any) -> Column | None:
        if isinstance(leaf, Slot) and leaf in self._outputs:
            return Column("output", self._outputs.index(leaf))
        if isinstance(leaf, RealTensor) and leaf in self._entries:
            return Column("list", self._entries[leaf])
        if leaf is not None:
            raise Unsupported("it returns something other than new tensors and an item's own")
        return None

    def _column(self, word: Number | Output, allocated: list[int], own: list[Number]) -> Column:
        if isinstance(word, Output):
            return Column("output", allocated.index(word.position))
        if word in self._addresses:
            return Column("list", self._entries[self._addresses[word]])  # type: ignore[index]
        own.append(word)
        return Column("own", len(own) - 1)

    def _sharing(self, own: Sequence[Number]) -> Sharing:
        """A walk of the lists sees sizes, but neither the values of other things nor which are one object."""
        python = self._trace.guards
        if any(map(self._is_of_item, python.identified.values())):
            return Sharing.NONE
        for source in filter(self._is_of_item, python.sources):
            if self._position(source) is None or not isinstance(source.value, torch.Tensor | None):
                return Sharing.NONE
        for test, source, other in python.checks:
            if test == "same" and (self._is_of_item(source) or self._is_of_item(other)):
                return Sharing.NONE
        guards = [reals.symbols(guard.value) for guard in self._shapes.guards]
        is_mixed = any(symbols & self._varying and symbols - self._varying for symbols in guards)
        return Sharing.SAME_SIZES if own or is_mixed else Sharing.ALL


def _packed(words: Sequence[Number]) -> Construct:
    layout = "".join("d" if isinstance(word, float | Real) else "q" for word in words)
    return Construct(struct.Struct(layout).pack, tuple(words))


def _no_reply(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    return None
