"""A linear layer with its low-rank adapters."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.capture.blas import most_rows
from fuselet.ops import adapted_in_place as in_place
from fuselet.ops.adapted_in_place import Adapter as Adapter
from fuselet.ops.lora import wide_terms


def adapted_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *adapters: Adapter) -> Tensor:
    """With few rows and no gradient it is plain torch for a trace to fuse, with the sums in float32."""
    dtypes = [
        each.dtype for a, b, _, source, _ in adapters for each in (x, a, b, x if source is None else source)
    ]
    is_few = x.numel() <= most_rows(x.device, x.dtype) * x.shape[-1]
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not is_few or torch.float64 in dtypes:
        return in_place.adapted_linear(x, weight, bias, *adapters)
    base = F.linear(x, weight, bias)
    result = base.float() if adapters else base
    for a, b, scale, dropped, rows in adapters:
        source, out = x if dropped is None else dropped, result
        source, out = (source, out) if rows is None else (source[rows], out[rows])
        out.add_(wide_terms(source, a, b, scale))
    return result.to(base.dtype)
