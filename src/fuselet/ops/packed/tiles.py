"""Products of many rows with packed weights, which are unpacked a tile at a time for torch's BLAS."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fuselet.capture import blas
from fuselet.ir.packing import TILE
from fuselet.ops.packed.layout import Packing, transposed_values

# In weights. A tile stays in the cache, and is wide enough for BLAS to reach its speed.
_CPU_TILE, _GPU_TILE, _LEAST_COLUMNS = 1 << 21, 1 << 24, 256


def tiles(packing: Packing, columns: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Some columns at a time, and their weights, of shape [K, columns]."""
    codes = packing.arrays.codes
    step = max((_CPU_TILE if codes.is_cpu else _GPU_TILE) // packing.in_features, _LEAST_COLUMNS) // TILE
    for first in range(0, len(codes), step):
        weights = transposed_values(packing, first, min(first + step, len(codes)), dtype)
        yield slice(first * TILE, (first + step) * TILE), weights[:, : columns - first * TILE]


def _for_blas(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows.float() if blas.is_slow(x) else rows


def linear(x: Tensor, columns: int, packing: Packing, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`."""
    rows, result = _for_blas(x), x.new_empty(*x.shape[:-1], columns)
    for part, weights in tiles(packing, columns, rows.dtype):
        out = result.view(-1, columns)[:, part]
        direct = out if out.dtype == rows.dtype else None
        if bias is None:
            sums = torch.mm(rows, weights, out=direct)
        else:
            sums = torch.addmm(bias[part].to(rows.dtype), rows, weights, out=direct)
        out.copy_(sums)
    return result


def matmul(x: Tensor, columns: int, packing: Packing) -> Tensor:
    """`x @ weight`. The tiles' sums are added in float32."""
    rows, total = _for_blas(x), None
    for part, weights in tiles(packing, columns, rows.dtype):
        sums = rows[:, part] @ weights.T
        total = sums if total is None else total.to(torch.promote_types(x.dtype, torch.float32)).add_(sums)
    assert total is not None
    return total.to(x.dtype).view(*x.shape[:-1], packing.in_features)
