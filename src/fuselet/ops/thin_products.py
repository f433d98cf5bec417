"""A float32 linear layer with an adapter of low rank, for many rows on the CPU.

BLAS is slow when a result has so few columns. Transposed, such a product has a few rows, and the activations
are its weights, so the skinny kernels make it at the speed of memory.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.api.fuse import fuse_quietly
from fuselet.capture import blas
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.private.tensors import direct_apply

_MOST_RANK = 16
# In elements of the input and the result. With fewer, BLAS is done before a backward pass in Python starts.
_LEAST_SIZE = 1 << 17


def serves(
    x: Tensor, weight: Tensor, bias: Tensor | None, source: Tensor | None, a: Tensor, b: Tensor
) -> bool:
    """Whether `adapted_linear` is the quicker way for these matrices."""
    if torch.compiler.is_compiling() or not x.is_cpu or len(x) * sum(weight.shape) < _LEAST_SIZE:
        return False
    tensors = [each for each in (x, weight, bias, source, a, b) if each is not None]
    return (
        all(type(each) in (Tensor, torch.nn.Parameter) and each.dtype == torch.float32 for each in tensors)
        and len(a) <= min(_MOST_RANK, blas.most_rows(x.device, x.dtype))
        and (a.requires_grad or not torch.is_grad_enabled())  # A frozen `a` is meant to spare keeping x.
        and not torch.is_autocast_enabled("cpu")
        and not ThreadModes.current().intercepted
    )


@fuse_quietly
def _thin_product(thin: Tensor, wide: Tensor, scale: float) -> Tensor:
    return F.linear(thin, wide) * scale


class _AdaptedLinear(torch.autograd.Function):
    """The hidden values and their gradient have a column for each row of x."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dropped: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
    ) -> Tensor:
        source = x if dropped is None else dropped
        hidden = _thin_product(a, source, scale)
        ctx.scale, ctx.is_dropped = scale, dropped is not None
        ctx.set_materialize_grads(False)
        for_x, for_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None, source, a, b, hidden)
        return blas.linear(x, weight, bias).addmm_(hidden.T, b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 7
        x, weight, source, a, b, hidden = ctx.saved_tensors
        for_x, for_weight, for_bias, for_dropped, for_a, for_b, _ = ctx.needs_input_grad
        with torch.autocast("cpu", enabled=False):
            if torch.is_grad_enabled():
                hidden = _thin_product(a, source, ctx.scale)
            grad = grad.contiguous()
            back = _thin_product(b.T, grad, ctx.scale)
            of_b = _thin_product(hidden, grad.T, 1.0).T.contiguous() if for_b else None
            of_x = blas.linear(grad, weight.T) if for_x else None
            if of_x is not None and not ctx.is_dropped:
                of_x.addmm_(back.T, a)
            return (
                of_x,
                blas.linear(grad.T, x.T) if for_weight else None,
                grad.sum(0) if for_bias else None,
                back.T @ a if for_dropped else None,
                _thin_product(back, source.T, 1.0) if for_a else None,
                of_b,
                None,
            )


adapted_linear = direct_apply(_AdaptedLinear)
"""`(x, weight, bias, dropped, a, b, scale)`, where `dropped` is the adapter's own input, if it has one."""
