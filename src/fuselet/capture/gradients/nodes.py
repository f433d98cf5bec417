"""The nodes of autograd's graph that stand for a region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fuselet.runtime.instructions import NO_KEYWORDS
from fuselet.runtime.private import engine
from fuselet.runtime.private import tensors as private

_CHANGED_INPUT = (
    "fuse: an input was changed in place after the call, but backward recomputes from it. "
    "Use fuselet.fuse(fn, recompute=False), which saves a copy"
)


class Fused(torch.autograd.Function):
    """All of a `Differentiable`'s outputs. Autograd shows its nodes as `FusedBackward`."""

    @staticmethod
    def forward(ctx: Any, computed: tuple[Any, Any, Any, Any], *inputs: torch.Tensor) -> Any:
        # Every line here counts on tiny inputs, so it sets what `ctx`'s methods would.
        function, numbers, saved, outputs = computed
        ctx.to_save = saved
        ctx.materialize_grads = False
        if private.has_saved_tensor_hooks():
            ctx.state = function, numbers, _Retained(saved[: len(function.saved)], is_packed=True)
        else:
            ctx.state = function, numbers, _Retained((), is_packed=False) if function.parts else None
        if function.constant:
            ctx.mark_non_differentiable(*[outputs[position] for position in function.constant])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        function, numbers, retained = ctx.state
        try:
            saved = _unpack(ctx)
        except RuntimeError:  # They have been freed or changed, which matters only if they are read.
            if function.reads_saved(grads):
                raise
            saved = [None] * (len(function.saved) + len(function.statistics))
        else:
            if retained:
                retained.after_backward(saved, function.parts, grads)
        if torch.is_grad_enabled():
            return function.differentiable_backward(numbers, saved, grads)
        return function.backward.call((numbers, *saved, *grads), NO_KEYWORDS)


class _Retained:
    """What a `Fused` node holds beside its saved tensors, where autograd's keeping of those falls short."""

    def __init__(self, inputs: Sequence[torch.Tensor], *, is_packed: bool) -> None:
        self.is_packed = is_packed
        # Autograd does not check the versions of tensors that hooks have packed, as checkpointing's do.
        self.versions = list(map(private.version, inputs))
        self.copies: dict[int, torch.Tensor] = {}
        """Of packed tensors that the function went on to overwrite."""
        self.tensors: Sequence[torch.Tensor] | None = None
        """The saved tensors, if autograd could not give them again."""
        self._served: set[int] | None = None
        """The outputs that have had their backward, once autograd has freed the saved tensors."""

    def hold(self, saved: Sequence[torch.Tensor]) -> None:
        self.tensors, self.versions = saved, list(map(private.version, saved))

    def after_backward(self, saved: Any, parts: Sequence[Sequence[int]], grads: Sequence[Any]) -> None:
        """Autograd frees all outputs' saved tensors at once, so they stay here until each part is done."""
        if not engine.retains_graph():
            self._served = {k for k, grad in enumerate(grads) if grad is not None}.union(self._served or ())
        if self._served is not None and any(map(self._served.isdisjoint, parts)):
            self.hold(saved)
        else:
            self.tensors = None


def _unpack(ctx: Any) -> Sequence[Any]:
    retained: _Retained | None = ctx.state[2]
    try:
        saved = ctx.saved_tensors if retained is None or retained.tensors is None else retained.tensors
    except RuntimeError as error:
        if "modified by an inplace operation" in str(error):
            raise RuntimeError(_CHANGED_INPUT) from error
        raise
    if retained and retained.versions:
        saved = [retained.copies.get(position, tensor) for position, tensor in enumerate(saved)]
        if any(map(_is_newer, saved, retained.versions)):
            raise RuntimeError(_CHANGED_INPUT)
    return saved


def _is_newer(tensor: torch.Tensor, version: int) -> bool:
    """Offloading fills pinned memory with `copy_`, which counts as a change."""
    return private.version(tensor) > version and not tensor.is_pinned()


def save_copy(node: Any, position: int, tensor: torch.Tensor | None) -> None:
    """Has a `Fused` node keep a copy of a saved input. `tensor` is that input, if hooks have packed it."""
    if tensor is None:
        private.copy_saved_tensor(node, position)
    else:
        node.state[2].copies[position] = tracked_copy(tensor)


def tracked_copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return tensor.clone()


class Link(torch.autograd.Function):
    """Stands after an output of a `Fused` node, with edges to the visible values that it was computed from.

    It gives those their gradients, and hands its own on to the `Fused` node, which does the rest.
    """

    @staticmethod
    def forward(ctx: Any, plan: tuple[int, Any, Any], output: torch.Tensor, *tensors: torch.Tensor) -> Any:
        position, sources, nonlinear = plan
        with torch.enable_grad():
            handles = {source: _handle(x) for source, x in zip(sources, tensors) if source in nonlinear}
        ctx.state = output.grad_fn, position, sources, handles
        ctx.materialize_grads = False
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:
        region, position, sources, handles = ctx.state
        function, numbers, retained = region.state
        crossing = function.crossing(position)
        if grad is None or not crossing.cuts:
            return None, grad, *[None] * len(sources)
        saved = _unpack(region)
        if retained and retained.is_packed:
            retained.hold(saved)  # A checkpoint unpacks each tensor only once.
        if torch.is_grad_enabled():
            # The `Fused` node cannot hold handles on its own outputs, so this one gives every gradient.
            return None, None, *map(crossing.differentiable(numbers, saved, grad, handles).get, sources)
        found = crossing.backward.call((numbers, *saved, grad), NO_KEYWORDS)
        return None, grad, *map(dict(zip(crossing.cuts, found)).get, sources)


class _Handle(torch.autograd.Function):
    """A tensor's place in autograd's graph, without its memory. Its value is never read."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.materialize_grads = False
        return x.new_empty_strided(x.shape, (0,) * x.dim())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> torch.Tensor | None:
        return grad


attach = private.direct_apply(Fused)
"""Gives a region's outputs their `grad_fn`. It takes `Differentiable.arguments`."""
link = private.direct_apply(Link)
_handle = private.direct_apply(_Handle)
