"""For many rows, a linear layer and its adapters are one call of BLAS products that add in place."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.api.fuse import is_tracing
from fuselet.capture import blas
from fuselet.ops import split_products, thin_products
from fuselet.ops.products import is_autocast

Adapter = tuple[Tensor, Tensor, float, Tensor | None, slice | None]
"""a, b and the scale; its own input, if dropout has made one; and its part of the batch, if not all."""


def _for_sums(result: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """Several adapters on the same rows add up in the widest of their dtypes, and are rounded once."""
    dtypes = [a.dtype for a, _, _, _, rows in adapters if rows is None]
    if len(dtypes) < 2 or is_autocast(result):
        return result
    return result.to(functools.reduce(torch.promote_types, dtypes, result.dtype))


def adapted_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *adapters: Adapter) -> Tensor:
    """On matrices, so that autograd needs no node for a view between the products."""
    if not torch.compiler.is_compiling() and is_tracing():
        return torch.overrides.handle_torch_function(adapted_linear, (x,), x, weight, bias, *adapters)
    matrix = x.flatten(0, -2)
    if len(adapters) == 1 and adapters[0][-1] is None:
        a, b, scale, dropped, _ = adapters[0]
        operands = matrix, weight, bias, None if dropped is None else dropped.flatten(0, -2), a, b
        if thin_products.serves(*operands):
            whole: Tensor = thin_products.adapted_linear(*operands, float(scale))
            return whole.view(*x.shape[:-1], whole.shape[1])
    base = blas.linear(matrix, weight, bias)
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
