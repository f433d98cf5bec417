"""An adapter's first product, in float32 or wider, without a wide copy of x that waits for backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.capture.blas import most_rows
from fuselet.ops.products import as_rows


def hidden_values(x: Tensor, a: Tensor, chosen: Tensor | None) -> Tensor:
    """`x @ a.T` in the dtype of a. Rows that are not `chosen` count as zeros."""
    is_copy_saved = (x.dtype != a.dtype or chosen is not None) and a.requires_grad and torch.is_grad_enabled()
    if is_copy_saved and not torch.compiler.is_compiling() and not _joins_graph(x):
        result: Tensor = _Hidden.apply(x, a, chosen)  # type: ignore[no-untyped-call]
        return result
    return F.linear(_masked(x.to(a.dtype), chosen), a)


def _joins_graph(x: Tensor) -> bool:
    """With few rows it does, and the graph's backward converts x again by itself."""
    return x.numel() <= most_rows(x.device, x.dtype, suits_blas=False) * x.shape[-1]


def _masked(x: Tensor, chosen: Tensor | None) -> Tensor:
    return x if chosen is None else x.where(chosen, 0)


class _Hidden(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, a: Tensor, chosen: Tensor | None) -> Tensor:
        return F.linear(_masked(x, chosen).to(a.dtype), a)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, a, chosen), (for_x, for_a, _) = ctx.saved_tensors, ctx.needs_input_grad
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            return (
                _masked((grad @ a).to(x.dtype), chosen) if for_x else None,
                as_rows(grad).T @ as_rows(_masked(x, chosen)).to(a.dtype) if for_a else None,
                None,
            )

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, a_tangent: Tensor, _: None) -> Tensor:
        x, a, chosen = ctx.saved_tensors
        return _Hidden.forward(x_tangent, a, chosen) + _Hidden.forward(x, a_tangent, chosen)
