"""A region as one node of autograd's graph, whose backward is a region too.

It saves its inputs and the results of its reductions, and recomputes the rest.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuselet.capture.gradients import evaluation
from fuselet.capture.gradients.formula import NO_KEYWORDS, Formula, Output, is_dual
from fuselet.capture.rules import strides
from fuselet.ir import graph, rewrite
from fuselet.ir.graph import Buffer, Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Symbol
from fuselet.passes import autodiff
from fuselet.runtime.private import tensors as private
from fuselet.runtime.private import without_function_modes

_CHANGED_INPUT = (
    "fuse: an input was changed in place after the call, but backward recomputes from it. "
    "Use fuselet.fuse(fn, recompute=False), which saves a copy"
)

_is_none = functools.partial(operator.is_, None)


class Differentiable:
    """`apply(function, numbers, *tensors)` gives the outputs. `layouts` are the strides for the gradients."""

    def __init__(
        self,
        inputs: Sequence[Node],
        layouts: Sequence[Shape],
        outputs: Sequence[Output],
        symbols: Sequence[Symbol],
        device: torch.device,
        name: str,
    ) -> None:
        self._backward_name = f"{name}.backward"
        self._inputs, self._layouts, self._symbols, self._device = inputs, layouts, symbols, device
        self._values = [node for node, _ in outputs]
        self.count = len(outputs)
        self.constant = [position for position, node in enumerate(self._values) if not node.needs_grad]
        self.backwards: dict[tuple[bool, ...], Formula] = {}
        self._higher: dict[tuple[bool | None, ...], tuple[Differentiable, list[int], list[int]]] = {}

        self._usual = tuple(not node.needs_grad for node in self._values)
        self._usual_gradients = self._gradients([None if absent else False for absent in self._usual])
        roots = [node for node in self._usual_gradients[1] if node is not None]
        reductions = {node for node in graph.in_order(self._values) if node.op == "reduce"}
        self._statistics = [n for n in graph.in_order(roots, reductions.__contains__) if n in reductions]
        needed = set(graph.in_order(roots))
        self.saved = [position for position, node in enumerate(inputs) if node in needed]
        kept = [(node, strides.contiguous(node.shape)) for node in self._statistics]
        # A statistic gets a tensor of its own, even where an output has the same value.
        results = [*((node.copy(), steps) for node, steps in outputs), *kept]
        self.forward = Formula(inputs, results, symbols, device, _through_torch, name)
        self.pick_saved = _picker([*(1 + position for position in self.saved), *range(-len(kept), 0)])

    def backward(self, absent: tuple[bool, ...]) -> Formula:
        """Takes the saved tensors and a cotangent for each output, and gives what autograd wants back."""
        is_usual = absent == self._usual
        cotangents, found = (
            self._usual_gradients if is_usual else self._gradients([None if a else False for a in absent])
        )
        inputs = [*(self._inputs[position] for position in self.saved), *self._statistics, *cotangents]
        shared: dict[tuple[Node, object], Node] = {}
        outputs: list[Output | None] = [None, None]
        for node, layout in zip(found, self._layouts, strict=True):
            if node is not None:
                source = _uncast(node)
                node = source if source.dtype is node.dtype else shared.setdefault((source, node.dtype), node)
            outputs.append(None if node is None else (node, layout))
        formula = Formula(inputs, outputs, self._symbols, self._device, _through_torch, self._backward_name)
        self.backwards[absent] = formula
        return formula

    def differentiable_backward(
        self, numbers: tuple[int, ...], saved: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None]
    ) -> tuple[torch.Tensor | None, ...]:
        """For `create_graph`. It uses no saved statistic, since those have no gradient."""
        key = tuple(None if grad is None else grad.requires_grad for grad in grads)
        if key not in self._higher:
            cotangents, found = self._gradients(key)
            inputs = [*(self._inputs[position] for position in self.saved), *cotangents]
            layouts = [*(self._layouts[position] for position in self.saved), *map(_contiguous, cotangents)]
            taken = [position for position, node in enumerate(inputs) if node is not None]
            given = [position for position, node in enumerate(found) if node is not None]
            outputs = [(node, layout) for node, layout in zip(found, self._layouts) if node is not None]
            present = [node for node in inputs if node is not None]
            function = Differentiable(
                present,
                [layouts[k] for k in taken],
                outputs,
                self._symbols,
                self._device,
                self._backward_name,
            )
            self._higher[key] = function, taken, given
        function, taken, given = self._higher[key]
        operands = (*saved[: len(self.saved)], *grads)
        args = (numbers, *(operands[position] for position in taken))
        results: list[torch.Tensor | None] = [None] * (2 + len(self._inputs))
        for position, result in zip(given, function.call(args) if given else ()):
            results[2 + position] = result
        return tuple(results)

    def call(self, args: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        """`apply`, for tensors of any kind."""
        with without_function_modes():
            is_accepted = all(self.forward.accepts(args[k], node) for k, node in self.forward.inputs.items())
        return apply(self, *args) if is_accepted else _through_torch(self.forward, args)[: self.count]

    def _gradients(self, pattern: Sequence[bool | None]) -> tuple[list[Node | None], list[Node | None]]:
        """`pattern` says of each cotangent that it is absent, or whether it needs a gradient itself."""
        cotangents = [
            None if needs_grad is None or not node.needs_grad else placeholder(node, needs_grad)
            for node, needs_grad in zip(self._values, pattern, strict=True)
        ]
        return cotangents, autodiff.gradients(self._values, cotangents, self._inputs)


def placeholder(like: Node, needs_grad: bool) -> Node:
    return graph.read(Buffer(like.dtype, like.shape, ()), needs_grad)


def _contiguous(node: Node | None) -> Shape:
    return () if node is None else strides.contiguous(node.shape)


def _uncast(node: Node) -> Node:
    """The value that `node` is a conversion of, through types that lose nothing on the way."""
    source = node
    while source.op == "cast" and (source is node or source.dtype is source.args[0].dtype.compute):
        source = source.args[0]
    return source


def _through_torch(formula: Formula, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Torch computes what depends on the tensors that kernels cannot read, and kernels the rest."""
    given = {node: args[position] for position, node in formula.inputs.items()}
    given = {node: x.to_dense() if x.layout != torch.strided else x for node, x in given.items()}
    with without_function_modes():
        plain = {node: x for node, x in given.items() if formula.accepts(x, node) and not is_dual(x)}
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
        inputs = {node: placeholder(node, tracked and x.requires_grad) for node, x in plain.items()}
        copies = rewrite.rebuild(wanted, inputs)
        outputs = [(copies[node], _contiguous(node)) for node in wanted]
        layouts = list(map(_contiguous, inputs))
        rest = Differentiable(
            list(inputs.values()), layouts, outputs, formula.symbols, formula.device, formula.name
        )
        if tracked:
            given.update(zip(wanted, apply(rest, args[0], *plain.values())))
        else:
            given.update(zip(wanted, rest.forward.launcher.call((args[0], *plain.values()), NO_KEYWORDS)))
    shapes = Shapes(dict(zip(formula.symbols, args[0], strict=True)))
    values = evaluation.evaluate(by_torch, given, shapes, formula.device)
    return tuple(values[output[0]] if output else None for output in formula.outputs)


class Fused(torch.autograd.Function):
    """Autograd shows its nodes as `FusedBackward`."""

    @staticmethod
    def forward(ctx: Any, function: Differentiable, *args: Any) -> Any:
        # Every line here counts on tiny inputs, so it sets what `ctx`'s methods would.
        results = function.forward.launcher.call(args, NO_KEYWORDS)
        ctx.to_save = saved = function.pick_saved(args + results)
        ctx.materialize_grads = False
        # Autograd does not check the versions of tensors that hooks have packed, as checkpointing's do.
        hooked = private.has_saved_tensor_hooks()
        ctx.state = function, args[0], hooked and list(map(private.version, saved[: len(function.saved)]))
        if function.constant:
            ctx.mark_non_differentiable(*[results[position] for position in function.constant])
        return results[: function.count]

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
        absent = tuple(map(_is_none, grads))
        formula = function.backwards.get(absent) or function.backward(absent)
        return formula.launcher.call((numbers, *saved, *grads), NO_KEYWORDS)


def _picker(positions: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Like `itemgetter`, but it always gives a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))


def _is_newer(tensor: torch.Tensor, version: int) -> bool:
    """Offloading fills pinned memory with `copy_`, which counts as a change."""
    return private.version(tensor) > version and not tensor.is_pinned()


apply = private.direct_apply(Fused)
