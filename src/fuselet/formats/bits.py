"""Takes bytes apart and puts them together."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.api.fuse import fuse_quietly


def read(data: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    """The last dim's bytes as numbers of `dtype`, however they are aligned."""
    return torch.empty_like(data, memory_format=torch.contiguous_format).copy_(data).view(dtype)


def as_bytes(tensor: Tensor) -> Tensor:
    """The last dim's numbers as bytes, the lowest first."""
    return tensor.contiguous().flatten().view(torch.uint8).view(*tensor.shape[:-1], -1)


def bit_fields(data: Tensor, bits: int, stride: int = 1) -> Tensor:
    """Splits the last dim's bytes into fields of 1, 2, 4 or 8 bits.

    Of each `stride` bytes, all the lowest fields come first, then the next ones, and so on.
    """
    if bits == 8:
        return data
    if stride > 1:
        return _fields(data.unflatten(-1, (-1, stride)), bits).flatten(-3)
    # A byte is widened, and its fields are spread over the wider number's bytes.
    return as_bytes(_spread(data, bits))


@fuse_quietly
def _fields(data: Tensor, bits: int) -> Tensor:
    return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2)


@fuse_quietly
def _spread(data: Tensor, bits: int) -> Tensor:
    wide = data.to({4: torch.int16, 2: torch.int32, 1: torch.int64}[bits])
    fields = [(wide >> n * bits & (1 << bits) - 1) << 8 * n for n in range(8 // bits)]
    return functools.reduce(torch.bitwise_or, fields)


def join_fields(fields: Tensor, bits: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """The inverse of `bit_fields` with a stride of 1. Zeros fill the last number."""
    padded = F.pad(fields, (0, -fields.shape[-1] % (dtype.itemsize * 8 // bits)))
    parts = padded.unflatten(-1, (-1, 8 // bits)).unbind(-1)
    return read(functools.reduce(torch.bitwise_or, (part << n * bits for n, part in enumerate(parts))), dtype)
