"""A region as one node of autograd's graph, whose backward is a region too.

It saves its inputs and the results of its reductions, and recomputes the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fuselet.capture.gradients import evaluation
from fuselet.capture.gradients.formula import Formula, Output
from fuselet.capture.rules import strides
from fuselet.ir import graph, rewrite
from fuselet.ir.graph import Buffer, Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Symbol
from fuselet.passes import autodiff
from fuselet.runtime.instructions import NO_KEYWORDS
from fuselet.runtime.launcher import Launcher
from fuselet.runtime.private import tensors as private

Pattern = tuple[bool | None, ...]
"""For each output: None if no cotangent comes, or else whether its cotangent needs a gradient itself."""

_CHANGED_INPUT = (
    "fuse: an input was changed in place after the call, but backward recomputes from it. "
    "Use fuselet.fuse(fn, recompute=False), which saves a copy"
)


class Differentiable:
    """A region's outputs as a function of its inputs. `layouts` are the strides for the inputs' gradients.

    Its results are the outputs and then the `statistics`. Whoever has computed them calls `attach`.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        layouts: Sequence[Shape],
        outputs: Sequence[Output],
        symbols: Sequence[Symbol],
        device: torch.device,
        name: str,
    ) -> None:
        self._inputs, self._layouts, self._outputs = inputs, layouts, outputs
        self._symbols, self._device, self._name = symbols, device, name
        self._values = [node for node, _ in outputs]
        self.count = len(outputs)
        self.constant = [position for position, node in enumerate(self._values) if not node.needs_grad]
        self._usual = tuple(False if node.needs_grad else None for node in self._values)
        self._usual_gradients = self._gradients(self._usual)
        roots = [node for node in self._usual_gradients[1] if node is not None]
        reductions = {node for node in graph.in_order(self._values) if node.op == "reduce"}
        self.statistics = [n for n in graph.in_order(roots, reductions.__contains__) if n in reductions]
        needed = set(graph.in_order(roots))
        self.saved = [position for position, node in enumerate(inputs) if node in needed]
        self.backward = Launcher(self._miss_backward)
        """Takes the numbers, the saved tensors and the cotangents, and gives what autograd wants back."""
        self._forward = Launcher(lambda args, _: _run(self._forward_formula, args, self._forward))
        self._higher: dict[Pattern, tuple[Differentiable, list[int], list[int]]] = {}

    def call(self, numbers: tuple[int, ...], inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The outputs, in autograd's graph, for tensors of any kind."""
        args = (numbers, *inputs)
        if not self._forward_formula.accepts_all(args):
            return _through_torch(self._forward_formula, args)[: self.count]
        results = self._forward.call(args, NO_KEYWORDS)
        return attach(*self.arguments(numbers, inputs, results))  # type: ignore[no-any-return]

    def arguments(self, numbers: Shape, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """What `attach` takes. Given a trace's slots in place of tensors, it is what a replay builds."""
        saved = (*(inputs[position] for position in self.saved), *results[self.count :])
        return [(self, numbers, saved, tuple(results[: self.count])), *inputs]

    def differentiable_backward(
        self, numbers: tuple[int, ...], saved: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None]
    ) -> tuple[torch.Tensor | None, ...]:
        """For `create_graph`. It uses no saved statistic, since those have no gradient."""
        pattern = tuple(None if grad is None else grad.requires_grad for grad in grads)
        if pattern not in self._higher:
            self._higher[pattern] = self._differentiate(pattern)
        function, taken, given = self._higher[pattern]
        operands: Sequence[Any] = (*saved[: len(self.saved)], *grads)
        found = dict(zip(given, function.call(numbers, [operands[k] for k in taken]) if given else ()))
        return None, *map(found.get, range(len(self._inputs)))

    @functools.cached_property
    def _forward_formula(self) -> Formula:
        # A statistic gets a tensor of its own, even where an output has the same value.
        results = [(node.copy(), steps) for node, steps in self._outputs]
        results += [(node, _contiguous(node)) for node in self.statistics]
        return Formula(self._inputs, results, self._symbols, self._device, self._name)

    def _miss_backward(self, args: tuple[Any, ...], _: dict[str, Any]) -> tuple[Any, ...]:
        pattern = tuple(None if grad is None else False for grad in args[-self.count :])
        cotangents, found = self._usual_gradients if pattern == self._usual else self._gradients(pattern)
        inputs = [*(self._inputs[position] for position in self.saved), *self.statistics, *cotangents]
        shared: dict[tuple[Node, object], Node] = {}
        outputs: list[Output | None] = [None]
        for node, layout in zip(found, self._layouts, strict=True):
            if node is not None:
                source = _uncast(node)
                node = source if source.dtype is node.dtype else shared.setdefault((source, node.dtype), node)
            outputs.append(None if node is None else (node, layout))
        formula = Formula(inputs, outputs, self._symbols, self._device, f"{self._name}.backward")
        return _run(formula, args, self.backward)

    def _differentiate(self, pattern: Pattern) -> tuple[Differentiable, list[int], list[int]]:
        """The gradients as a function; which of backward's operands it takes; and which inputs' it gives."""
        cotangents, found = self._gradients(pattern)
        operands = [*(self._inputs[position] for position in self.saved), *cotangents]
        layouts = [*(self._layouts[position] for position in self.saved), *map(_contiguous, cotangents)]
        taken = {position: node for position, node in enumerate(operands) if node is not None}
        given = {position: node for position, node in enumerate(found) if node is not None}
        function = Differentiable(
            list(taken.values()),
            [layouts[position] for position in taken],
            [(node, self._layouts[position]) for position, node in given.items()],
            self._symbols,
            self._device,
            f"{self._name}.backward",
        )
        return function, list(taken), list(given)

    def _gradients(self, pattern: Pattern) -> tuple[list[Node | None], list[Node | None]]:
        """A new input for each cotangent, and the gradient of each of its own inputs."""
        cotangents = [
            None if needs_grad is None or not node.needs_grad else _placeholder(node, needs_grad)
            for node, needs_grad in zip(self._values, pattern, strict=True)
        ]
        return cotangents, autodiff.gradients(self._values, cotangents, self._inputs)


def _placeholder(like: Node, needs_grad: bool) -> Node:
    return graph.read(Buffer(like.dtype, like.shape, ()), needs_grad)


def _contiguous(node: Node | None) -> Shape:
    return () if node is None else strides.contiguous(node.shape)


def _uncast(node: Node) -> Node:
    """The value that `node` is a conversion of, through types that lose nothing on the way."""
    source = node
    while source.op == "cast" and (source is node or source.dtype is source.args[0].dtype.compute):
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
        if node not in given and (not foreign.isdisjoint(node.args) or node.op in ("const", "scalar")):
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


class Fused(torch.autograd.Function):
    """Autograd shows its nodes as `FusedBackward`."""

    @staticmethod
    def forward(ctx: Any, computed: tuple[Differentiable, Any, Any, Any], *inputs: torch.Tensor) -> Any:
        # Every line here counts on tiny inputs, so it sets what `ctx`'s methods would.
        function, numbers, saved, outputs = computed
        ctx.to_save = saved
        ctx.materialize_grads = False
        # Autograd does not check the versions of tensors that hooks have packed, as checkpointing's do.
        hooked = private.has_saved_tensor_hooks()
        ctx.state = function, numbers, hooked and list(map(private.version, saved[: len(function.saved)]))
        if function.constant:
            ctx.mark_non_differentiable(*[outputs[position] for position in function.constant])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        function, numbers, versions = ctx.state
        try:
            saved = ctx.saved_tensors
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                raise RuntimeError(_CHANGED_INPUT) from error
            raise
        if versions and any(map(_is_newer, saved, versions)):
            raise RuntimeError(_CHANGED_INPUT)
        if torch.is_grad_enabled():
            return function.differentiable_backward(numbers, saved, grads)
        return function.backward.call((numbers, *saved, *grads), NO_KEYWORDS)


def _is_newer(tensor: torch.Tensor, version: int) -> bool:
    """Offloading fills pinned memory with `copy_`, which counts as a change."""
    return private.version(tensor) > version and not tensor.is_pinned()


attach = private.direct_apply(Fused)
"""Gives a region's outputs their `grad_fn`. It takes `Differentiable.arguments`."""
