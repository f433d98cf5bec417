"""A linear layer and its low-rank adapters as one call, so that each adapter adds to the result in place."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet import config
from fuselet.capture.fuse import is_tracing
from fuselet.ops.lora import lora
from fuselet.ops.matmul import instead_of_linear

Adapter = tuple[Tensor, Tensor, float, Tensor | None, slice | None]
"""a, b and the scale; its own input, if dropout has made one; and its part of the batch, if not all."""

_FEW_ROWS = config.matmul_rows()


def adapted_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *adapters: Adapter) -> Tensor:
    if torch.compiler.is_compiling():
        return _by_torch(x, weight, bias, adapters)
    if is_tracing():
        return torch.overrides.handle_torch_function(adapted_linear, (x,), x, weight, bias, *adapters)
    if torch.is_grad_enabled() or x.numel() > _FEW_ROWS * x.shape[-1]:
        return _by_torch(x, weight, bias, adapters)
    result = instead_of_linear(x, weight, bias)
    for a, b, scale, dropped, rows in adapters:
        source = x if dropped is None else dropped
        if source.dtype != result.dtype:
            source = source.to(result.dtype)  # as autocast has done for the layer
        if a.dtype != torch.float32 and a.dtype != result.dtype:
            a, b = a.to(result.dtype), b.to(result.dtype)
        source, out = (source, result) if rows is None else (source[rows], result[rows])
        lora(source, a, b, scale=scale, out=out, accumulate=True)
    return result


def _by_torch(x: Tensor, weight: Tensor, bias: Tensor | None, adapters: Sequence[Adapter]) -> Tensor:
    """On matrices, so that autograd needs no node for a view between the products."""
    matrix = x.flatten(0, -2)
    result = F.linear(matrix, weight, bias)
    for a, b, scale, dropped, rows in adapters:
        source, out = matrix if dropped is None else dropped.flatten(0, -2), result
        if rows is not None:
            each = x.shape[1:-1].numel()
            source, out = (part[rows.start * each : rows.stop * each] for part in (source, result))
        if result.dtype == torch.float16 and a.dtype == torch.float32 and x.dtype == weight.dtype:
            # An adapter's gradients are often too small for float16, though not for bfloat16.
            out.add_(F.linear(F.linear(source.float(), a), b), alpha=scale)
        else:
            dtype = result.dtype
            out.addmm_(F.linear(source.to(dtype), a.to(dtype)), b.to(dtype).t(), alpha=scale)
    return result.view(*x.shape[:-1], result.shape[1])
