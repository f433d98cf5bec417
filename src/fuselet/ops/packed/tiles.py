"""Products of many rows with packed weights, which are unpacked a tile at a time for torch's BLAS."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.capture import blas
from fuselet.ir.packing import TILE
from fuselet.ops.packed.layout import Packing, transposed_values

# In weights. A tile stays in the cache, and is wide enough for BLAS to reach its speed.
_CPU_TILE, _GPU_TILE, _LEAST_COLUMNS = 1 << 21, 1 << 24, 256


def _width(packing: Packing) -> int:
    most = _CPU_TILE if packing.arrays.codes.is_cpu else _GPU_TILE
    return max(most // packing.in_features, _LEAST_COLUMNS) // TILE * TILE


def _weights(packing: Packing, first: int, stop: int, dtype: torch.dtype) -> Tensor:
    """Of shape [K, stop - first]."""
    weights = transposed_values(packing, first // TILE, -(-stop // TILE), dtype)
    return weights[:, : stop - first] if stop % TILE else weights


def tiles(packing: Packing, columns: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Some columns at a time, and their weights, of shape [K, columns]."""
    for first in range(0, columns, width := _width(packing)):
        stop = min(first + width, columns)
        yield slice(first, stop), _weights(packing, first, stop, dtype)


def _is_one_call(x: Tensor, columns: int, packing: Packing) -> bool:
    """On a GPU most layers are one tile, and the host's time is most of a training step."""
    return columns <= _width(packing) and not blas.is_slow(x)


def _for_blas(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows.float() if blas.is_slow(x) else rows


def linear(x: Tensor, columns: int, packing: Packing, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`. The result is no view, so autograd lets it be changed in place."""
    if x.dim() > 1 and (bias is None or x.dim() == 2) and _is_one_call(x, columns, packing):
        weights = _weights(packing, 0, columns, x.dtype)
        return x @ weights if bias is None else torch.addmm(bias, x, weights)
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
    if _is_one_call(x, columns, packing):
        return F.linear(x, _weights(packing, 0, columns, x.dtype))
    rows, total = _for_blas(x), None
    for part, weights in tiles(packing, columns, rows.dtype):
        sums = rows[:, part] @ weights.T
        total = sums if total is None else total.to(torch.promote_types(x.dtype, torch.float32)).add_(sums)
    assert total is not None
    return total.to(x.dtype).view(*x.shape[:-1], packing.in_features)
