"""The graph's gather and scatter in plain torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fuselet.ir.ops import Axes

_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}


def gather(axes: Axes, shape: Sequence[int], source: Tensor, *indices: Tensor) -> Tensor:
    if source.numel() == 0:
        return source.sum().to(source.dtype).expand(shape)
    flat, _ = _flat_index(axes, shape, source, indices)
    return source.reshape(-1)[flat.flatten()].reshape(shape)


def scatter(kind: str, axes: Axes, base: Tensor, values: Tensor, *indices: Tensor) -> Tensor:
    if base.numel() == 0:
        return base
    flat, inside = _flat_index(axes, values.shape, base, indices)
    # One more element takes what is skipped.
    places = flat.masked_fill(~inside, base.numel()).flatten()
    result = torch.cat([base.reshape(-1), base.new_zeros(1)]).to(values.dtype)
    if kind == "set":
        result = result.scatter(0, places, values.reshape(-1))
    else:
        result = result.scatter_reduce(0, places, values.reshape(-1), _REDUCTIONS[kind])
    return result[:-1].reshape(base.shape).to(base.dtype)


def _flat_index(
    axes: Axes, shape: Sequence[int], table: Tensor, indices: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Of the element of `table` for each position of `shape`, and whether its indices are in range."""
    flat = torch.zeros(shape, dtype=torch.int64, device=table.device)
    inside, picks = flat == 0, iter(indices)
    for size, axis in zip(table.shape, axes, strict=True):
        if axis is None:
            index = next(picks)
            inside = inside & (index >= 0) & (index < size)
        else:
            index = torch.arange(size, device=table.device).reshape(-1, *[1] * (len(shape) - 1 - axis))
        flat = flat * size + index.clamp(0, size - 1)
    return flat, inside
