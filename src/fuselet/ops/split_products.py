"""A float32 adapter on bfloat16 activations, at float32's accuracy but on tensor cores.

A float32 number is exactly the sum of three bfloat16 parts. Only the thin factors are split, which multiplies
the rank, so the activations and their gradients are never converted.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fuselet.api.fuse import fuse_quietly
from fuselet.capture.blas import HAS_OUT_DTYPE
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.private.tensors import direct_apply

# Below this many elements of input and result, converting them costs less than the further launches.
_WORTH_SPLITTING = 1 << 25

# In a product of two split factors, these pairs of parts give every term above float32's rounding.
_ALL, _LEFT, _RIGHT = (0, 1, 2), (2, 1, 0, 1, 0, 0), (0, 1, 2, 0, 1, 0)


def serves(out: Tensor, x: Tensor) -> bool:
    """Whether `add_low_rank` is the quicker way for these matrices."""
    if torch.compiler.is_compiling() or x.numel() + out.numel() < _WORTH_SPLITTING:
        return False
    is_usual = type(x) is type(out) is Tensor and x.dtype == out.dtype == torch.bfloat16
    return HAS_OUT_DTYPE and x.is_cuda and is_usual and not ThreadModes.current().intercepted


@fuse_quietly
def _parts(wide: Tensor, order: tuple[int, ...]) -> Tensor:
    """The high, middle and low parts of a matrix, side by side in this order."""
    high = wide.bfloat16()
    middle = (wide - high).bfloat16()
    low = (wide - high - middle).bfloat16()
    return torch.cat([(high, middle, low)[k] for k in order], 1)


@fuse_quietly
def _sum_of_parts(products: Tensor, scale: float) -> Tensor:
    high, middle, low = products.chunk(3, 1)
    return (low + middle + high) * scale


def _thin_product(narrow: Tensor, wide: Tensor, scale: float = 1.0) -> Tensor:
    """`scale * narrow @ wide` in float32."""
    parts = _parts(wide, _ALL)
    if narrow.is_cuda:
        return _sum_of_parts(torch.mm(narrow, parts, out_dtype=torch.float32), scale)
    return _sum_of_parts(narrow.float() @ parts.float(), scale)


class _AddLowRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        hidden = _thin_product(x, a.T, scale)
        ctx.save_for_backward(x, a, b, hidden)
        ctx.mark_dirty(out)
        return out.addmm_(_parts(hidden, _LEFT), _parts(b, _RIGHT).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        (x, a, b, hidden), (_, for_x, for_a, for_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        with torch.autocast(x.device.type, enabled=False):
            if torch.is_grad_enabled() or ThreadModes.current().intercepted:
                wide, wide_grad = x.float(), grad.float()
                back = wide_grad @ b * ctx.scale
                return (
                    grad,
                    (back @ a).to(x.dtype),
                    back.T @ wide,
                    wide_grad.T @ (wide @ a.T * ctx.scale),
                    None,
                )
            back = _thin_product(grad, b, ctx.scale)
            return (
                grad,
                _parts(back, _LEFT) @ _parts(a.T, _RIGHT).T if for_x else None,
                _thin_product(x.T, back).T if for_a else None,
                _thin_product(grad.T, hidden) if for_b else None,
                None,
            )


add_low_rank = direct_apply(_AddLowRank)
"""`(out, x, a, b, scale)`: adds `scale * (x @ a.T) @ b.T` to `out`, which is rounded once."""
