"""A region as a function that autograd can differentiate, whose backward is a region too.

It saves its inputs and the results of its reductions, and recomputes the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from fuselet.capture.gradients import evaluation, paths
from fuselet.capture.gradients.formula import Formula, Output
from fuselet.capture.gradients.nodes import attach
from fuselet.capture.tape import Launches
from fuselet.capture.values import strides
from fuselet.ir import graph, ops, rewrite
from fuselet.ir.graph import Buffer, Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Symbol
from fuselet.passes import autodiff
from fuselet.records import NamedTuple
from fuselet.runtime.instructions import NO_KEYWORDS
from fuselet.runtime.launcher import Launcher

Pattern = tuple[bool | None, ...]
"""For each output: None if no cotangent comes, or else whether its cotangent needs a gradient itself."""


class Differentiable:
    """A region's outputs as a function of its inputs. `layouts` are the strides for the inputs' gradients.

    Its results are the outputs and then the `statistics`. Whoever has computed them calls `attach`.

    `cuts` are values on the way to the outputs that autograd has tensors for. A gradient that reaches one
    leaves through a `Crossing`. The inputs and then the cuts are numbered together, as its sources.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        layouts: Sequence[Shape],
        outputs: Sequence[Output],
        symbols: Sequence[Symbol],
        device: torch.device,
        name: str,
        cuts: Sequence[Output | None] = (),
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._symbols, self._device, self._name = symbols, device, name
        self._values = [node for node, _ in outputs]
        self.count = len(outputs)
        self.constant = [position for position, node in enumerate(self._values) if not node.needs_grad]
        reached = set(paths.reached(self._values))
        every = enumerate([*zip(inputs, layouts, strict=True), *cuts])
        self._sources = {k: source for k, source in every if source and source[0] in reached}
        self._layouts = layouts
        self._edges = [k for k in self._sources if k < len(inputs)]
        self.backward = Launcher(self._miss_backward)
        """Takes the numbers, the saved tensors and the cotangents, and gives what autograd wants back."""
        self._forward = Launcher(lambda args, _: _run(self._forward_formula, args, self._forward))
        self.cut_at(self._sources)

        # Whichever of the cuts stay, backward needs no more than this.
        starts = [node for node in dict.fromkeys([*self._values, *self._stops]) if node.needs_grad]
        found = self._gradients(starts, [_placeholder(node, False) for node in starts], self._sources)
        roots = list(found.values())
        reductions = {node for node in graph.in_order(self._values) if _is_saved(node)}
        self.statistics = [n for n in graph.in_order(roots, reductions.__contains__) if n in reductions]
        needed = set(graph.in_order(roots))
        self.saved = [position for position, node in enumerate(inputs) if node in needed]

    def cut_at(self, sources: Collection[int]) -> None:
        """Keeps the cuts among `sources`. Gradients pass through the others inside the kernels."""
        self._stops = {
            node: k for k, (node, _) in self._sources.items() if k >= len(self._inputs) and k in sources
        }
        parts = paths.for_separate_passes(self._values, self._stops) if self.count > 1 else []
        self.parts = parts if len(parts) > 1 else []
        """Groups of outputs that may be differentiated one after another, if there are several."""
        self._crossings: dict[int, Crossing] = {}
        self._higher: dict[tuple[int | None, Pattern], _Higher] = {}
        self.backward.clear()

    def sources(self, position: int, stops: Collection[Node] = ()) -> tuple[int, ...]:
        """Those that the gradient of one output reaches."""
        reached = set(paths.upstream(self._values[position], stops))
        return tuple(k for k, (node, _) in self._sources.items() if node in reached)

    def crossing(self, position: int) -> Crossing:
        if position not in self._crossings:
            value = self._values[position]
            near = [
                k for k in self.sources(position, self._stops) if k < len(self._inputs) or self._is_cut(k)
            ]
            cuts, cotangent = list(filter(self._is_cut, near)), _placeholder(value, False)
            found = self._gradients([value], [cotangent], near) if cuts else {}
            read = set(graph.in_order(found.values(), self._stops.__contains__))
            formula = self._formula([cotangent], [(found.get(k), self._sources[k][1]) for k in cuts])
            launcher: Launcher = Launcher(lambda args, _: _run(formula, args, launcher))
            self._crossings[position] = Crossing(
                tuple(near),
                tuple(cuts),
                tuple(k for k in cuts if self._sources[k][0] in read),
                launcher,
                functools.partial(self._differentiable_crossing, position),
            )
        return self._crossings[position]

    def reads_saved(self, grads: Sequence[torch.Tensor | None]) -> bool:
        """Whether backward needs any saved tensor for these cotangents."""
        cotangents = _cotangents(self._values, [None if grad is None else False for grad in grads])
        found = self._gradients(self._values, cotangents, self._edges)
        return not set(self._inputs).isdisjoint(graph.in_order(found.values()))

    def call(self, numbers: tuple[int, ...], inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The outputs, in autograd's graph, for tensors of any kind."""
        args = (numbers, *inputs)
        if not self._forward_formula.accepts_all(args):
            return _through_torch(self._forward_formula, args)[: self.count]
        results = self._forward.call(args, NO_KEYWORDS)
        return attach(*self.arguments(numbers, inputs, results))  # type: ignore[no-any-return]

    def listings(self, numbers: Sequence[int], lines: Sequence[str]) -> list[Launches]:
        """The backward pass, for dense tensors and a cotangent of every output."""
        cotangents = _cotangents(self._values, [False] * self.count)
        found = self._gradients(self._values, cotangents, self._edges)
        layouts = dict(zip(self._inputs, self._layouts))
        layouts |= {x: steps for x, (_, steps) in zip(cotangents, self._outputs) if x is not None}
        formula = self._formula(cotangents, [(x, self._layouts[k]) for k, x in found.items()])
        return [formula.listing(numbers, lines, layouts)]

    def arguments(self, numbers: Shape, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """What `attach` takes. Given a trace's slots in place of tensors, it is what a replay builds."""
        saved = (*(inputs[position] for position in self.saved), *results[self.count :])
        return [(self, numbers, saved, tuple(results[: self.count])), *(inputs[k] for k in self._edges)]

    def differentiable_backward(
        self, numbers: tuple[int, ...], saved: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None]
    ) -> tuple[torch.Tensor | None, ...]:
        """For `create_graph`. It uses no saved statistic, since those have no gradient."""
        key = None, tuple(None if grad is None else grad.requires_grad for grad in grads)
        if key not in self._higher:
            self._higher[key] = self._differentiate(self._values, key[1], self._edges, ())
        return None, *map(
            self._higher[key].call(numbers, (*saved[: len(self.saved)], *grads)).get, self._edges
        )

    def _differentiable_crossing(
        self, position: int, numbers: Any, saved: Any, grad: torch.Tensor, handles: Mapping[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        key, (sources, _, nonlinear, *_) = (position, (grad.requires_grad,)), self.crossing(position)
        if key not in self._higher:
            self._higher[key] = self._differentiate([self._values[position]], key[1], sources, nonlinear)
        operands = *saved[: len(self.saved)], grad, *(handles[k] for k in nonlinear)
        return self._higher[key].call(numbers, operands)

    @functools.cached_property
    def _forward_formula(self) -> Formula:
        # A statistic gets a tensor of its own, even where an output has the same value.
        results = [(node.copy(), steps) for node, steps in self._outputs]
        results += [(node, _contiguous(node)) for node in self.statistics]
        return Formula(self._inputs, results, self._symbols, self._device, self._name)

    def _miss_backward(self, args: tuple[Any, ...], _: dict[str, Any]) -> tuple[Any, ...]:
        cotangents = _cotangents(
            self._values, [None if grad is None else False for grad in args[-self.count :]]
        )
        found = self._gradients(self._values, cotangents, self._edges)
        outputs = [(None, ()), *((found.get(k), self._layouts[k]) for k in self._edges)]
        return _run(self._formula(cotangents, outputs), args, self.backward)

    def _formula(
        self, cotangents: Sequence[Node | None], gradients: Sequence[tuple[Node | None, Shape]]
    ) -> Formula:
        shared: dict[tuple[Node, object], Node] = {}
        outputs: list[Output | None] = []
        for node, layout in gradients:
            if node is not None:
                source = _uncast(node)
                node = source if source.dtype is node.dtype else shared.setdefault((source, node.dtype), node)
            outputs.append(None if node is None else (node, layout))
        inputs = [*(self._inputs[position] for position in self.saved), *self.statistics, *cotangents]
        return Formula(inputs, outputs, self._symbols, self._device, f"{self._name}.backward")

    def _differentiate(
        self, values: Sequence[Node], pattern: Pattern, sources: Sequence[int], nonlinear: Sequence[int]
    ) -> _Higher:
        """The gradients of `sources` as a function of the saved inputs, the cotangents and some handles.

        It recomputes the `nonlinear` cuts from the inputs, but their gradients go to their handles.
        """
        cotangents = _cotangents(values, pattern)
        found = self._gradients(values, cotangents, sources)
        handles = {self._sources[k][0]: _placeholder(self._sources[k][0], True) for k in nonlinear}
        if handles:
            rerouted = {cut: autodiff.with_gradient(cut, _unchanged, x) for cut, x in handles.items()}
            kept = {node: node for node in (*self._inputs, *cotangents) if node is not None}
            copies = rewrite.rebuild(found.values(), {**kept, **rerouted})
            found = {k: copies[node] for k, node in found.items()}
        rest = [*cotangents, *handles.values()]
        operands = [*(self._inputs[position] for position in self.saved), *rest]
        layouts = [*(self._layouts[position] for position in self.saved), *map(_contiguous, rest)]
        taken = {position: node for position, node in enumerate(operands) if node is not None}
        function = Differentiable(
            list(taken.values()),
            [layouts[position] for position in taken],
            [(node, self._sources[k][1]) for k, node in found.items()],
            self._symbols,
            self._device,
            f"{self._name}.backward",
        )
        return _Higher(function, list(taken), list(found))

    def _gradients(
        self, values: Sequence[Node], cotangents: Sequence[Node | None], sources: Iterable[int]
    ) -> dict[int, Node]:
        """Of those `sources` that get one."""
        # A value's own cotangent starts from a twin of it, so as not to stop there.
        roots = [Node(x.op, x.args, x.dtype, x.shape, x.attr) if x in self._stops else x for x in values]
        wanted = {k: self._sources[k][0] for k in sources}
        found = autodiff.gradients(roots, cotangents, [*wanted.values(), *self._stops])
        return {k: node for k, node in zip(wanted, found) if node is not None}

    def _is_cut(self, source: int) -> bool:
        return self._sources[source][0] in self._stops


class Crossing(NamedTuple):
    """The part of one output's gradient that goes to cuts."""

    sources: tuple[int, ...]
    """All that it reaches without passing a cut."""
    cuts: tuple[int, ...]
    nonlinear: tuple[int, ...]
    """The cuts on whose values the gradients depend."""
    backward: Launcher
    """Takes the numbers, the saved tensors and the cotangent, and gives the gradients of `cuts`."""
    differentiable: Callable[..., dict[int, torch.Tensor]]
    """For `create_graph`. It also takes handles on the `nonlinear`, and gives the gradients of `sources`."""


class _Higher(NamedTuple):
    """Gradients as a function; which of backward's operands it takes; and which sources' it gives."""

    function: Differentiable
    taken: list[int]
    given: list[int]

    def call(self, numbers: tuple[int, ...], operands: Sequence[Any]) -> dict[int, torch.Tensor]:
        results = self.function.call(numbers, [operands[k] for k in self.taken]) if self.given else ()
        return dict(zip(self.given, results))


def _cotangents(values: Sequence[Node], pattern: Sequence[bool | None]) -> list[Node | None]:
    return [
        None if needs_grad is None or not node.needs_grad else _placeholder(node, needs_grad)
        for node, needs_grad in zip(values, pattern, strict=True)
    ]


def _is_saved(node: Node) -> bool:
    """Whether computing it again would cost a pass over memory of its own. A norm stands for its sum."""
    if node.op is ops.SQRT:
        return node.args[0].op is ops.REDUCE
    return node.op in (ops.REDUCE, ops.PRODUCT, ops.ATTENTION, ops.ARGTOPK) or (
        node.op is ops.SCAN and node.attr.kind == "linear" and node.attr.exclusive
    )


def _unchanged(g: Node, *_: Node) -> list[Node]:
    return [g]


def _placeholder(like: Node, needs_grad: bool) -> Node:
    return graph.read(Buffer(like.dtype, like.shape, ()), needs_grad)


def _contiguous(node: Node | None) -> Shape:
    return () if node is None else strides.contiguous(node.shape)


def _uncast(node: Node) -> Node:
    """The value that `node` is a conversion of, through types that lose nothing on the way."""
    source = node
    while source.op is ops.CAST and (source is node or source.dtype is source.args[0].dtype.compute):
        source = source.args[0]
    return source


def _run(formula: Formula, args: tuple[Any, ...], launcher: Launcher) -> tuple[Any, ...]:
    return formula.run(args, launcher) if formula.accepts_all(args) else _through_torch(formula, args)


def _through_torch(formula: Formula, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Torch computes what depends on the tensors that kernels cannot read, and kernels the rest."""
    given = {node: args[position] for position, node in formula.inputs.items()}
    given = {node: x.to_dense() if x.layout != torch.strided else x for node, x in given.items()}
    plain = {node: x for node, x in given.items() if formula.accepts(x, node)}
    roots = [output[0] for output in formula.outputs if output]
    foreign, by_torch = given.keys() - plain.keys(), []
    for node in graph.in_order(roots, given.__contains__):
        if node not in given and (not foreign.isdisjoint(node.args) or node.op in (ops.CONST, ops.SCALAR)):
            by_torch.append(node)
            if node.args:
                foreign.add(node)
    known = {*given, *by_torch}
    wanted = dict.fromkeys(
        n for n in (*roots, *(a for node in by_torch for a in node.args)) if n not in known
    )
    if wanted:
        tracked = torch.is_grad_enabled()
        inputs = {node: _placeholder(node, tracked and x.requires_grad) for node, x in plain.items()}
        copies = rewrite.rebuild(wanted, inputs)
        outputs = [(copies[node], _contiguous(node)) for node in wanted]
        common = outputs, formula.symbols, formula.device, formula.name
        if tracked:
            rest = Differentiable(list(inputs.values()), list(map(_contiguous, inputs)), *common)
            given.update(zip(wanted, rest.call(args[0], list(plain.values()))))
        else:
            given.update(zip(wanted, Formula(list(inputs.values()), *common).run((args[0], *plain.values()))))
    shapes = Shapes(dict(zip(formula.symbols, args[0], strict=True)))
    values = evaluation.evaluate(by_torch, given, shapes, formula.device)
    return tuple(values[output[0]] if output else None for output in formula.outputs)
