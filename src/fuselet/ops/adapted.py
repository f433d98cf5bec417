"""A linear layer and its low-rank adapters as one call, so that each adapter adds to the result in place."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet import config
from fuselet.api.fuse import is_tracing
from fuselet.ops import split_products
from fuselet.ops.lora import lora
from fuselet.ops.matmul import instead_of_linear
from fuselet.ops.products import is_autocast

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
    dtype = result.dtype
    if len(adapters) > 1:
        result = _for_sums(result, adapters)
    for a, b, scale, dropped, rows in adapters:
        source = x if dropped is None else dropped
        if a.dtype != b.dtype or (a.dtype != torch.float32 and a.dtype != result.dtype):
            if torch.float64 in (a.dtype, b.dtype):
                return _by_torch(x, weight, bias, adapters)
            a, b = a.float(), b.float()
        if source.dtype != result.dtype:
            if source.dtype != x.dtype:  # Dropout has widened it.
                return _by_torch(x, weight, bias, adapters)
            source = source.to(result.dtype)  # as autocast has done for the layer
        source, out = (source, result) if rows is None else (source[rows], result[rows])
        lora(source, a, b, scale=scale, out=out, accumulate=True)
    return result if result.dtype == dtype else result.to(dtype)


def _for_sums(result: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """Several adapters on the same rows add up in the widest of their dtypes, and are rounded once."""
    dtypes = [a.dtype for a, _, _, _, rows in adapters if rows is None]
    if len(dtypes) < 2 or is_autocast(result):
        return result
    return result.to(functools.reduce(torch.promote_types, dtypes, result.dtype))


def _by_torch(x: Tensor, weight: Tensor, bias: Tensor | None, adapters: Sequence[Adapter]) -> Tensor:
    """On matrices, so that autograd needs no node for a view between the products."""
    matrix = x.flatten(0, -2)
    base = F.linear(matrix, weight, bias)
    result = _for_sums(base, adapters)
    for a, b, scale, dropped, rows in adapters:
        source, out = matrix if dropped is None else dropped.flatten(0, -2), result
        if rows is not None:
            each = x.shape[1:-1].numel()
            source, out = (part[rows.start * each : rows.stop * each] for part in (source, result))
        is_converted = is_autocast(x) and a.dtype != torch.float64
        dtype = out.dtype if is_converted else torch.promote_types(out.dtype, a.dtype)
        if dtype == out.dtype:
            out.addmm_(F.linear(source.to(dtype), a.to(dtype)), b.to(dtype).t(), alpha=scale)
        elif dtype == torch.float32 and split_products.serves(out, source):
            split_products.add_low_rank(out, source, a.float(), b.float(), float(scale))
        else:
            # As `add_`'s alpha, the scale would be applied to the gradient in the narrower dtype.
            hidden = F.linear(source.to(dtype), a.to(dtype))
            out.add_(F.linear(hidden if scale == 1 else hidden * scale, b.to(dtype)))
    return result.to(base.dtype).view(*x.shape[:-1], result.shape[1])
