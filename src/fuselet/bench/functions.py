"""The functions that the compiler is measured on, as models write them.

This file imports only torch, because the start-up probe loads it before it times `import fuselet`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

DROP_RATE = 0.1


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias, approximate="tanh")


def lstm_gates(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return q * cos + _quarter_turn(q) * sin, k * cos + _quarter_turn(k) * sin


def _quarter_turn(x: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([-high, low], -1)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def softmax(scores: Tensor) -> Tensor:
    return (scores * 0.125).softmax(-1)


def dropout_residual(x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return F.dropout(x + bias, DROP_RATE) + residual


def dropout_layer_norm(x: Tensor, bias: Tensor, residual: Tensor, weight: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(dropout_residual(x, bias, residual), x.shape[-1:], weight, shift)


DETERMINISTIC: tuple[Callable[..., Any], ...] = (bias_gelu, lstm_gates, swiglu, rotary, rms_norm, softmax)


def arguments(
    fn: Callable[..., Any], rows: int, width: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Random arguments for one of these functions, over `rows` tokens of `width` features."""
    grid, vector = (rows, width), (width,)
    head, length = min(128, width // 4), min(2048, rows)
    heads = width // head
    q, k = ((rows // length, length, count, head) for count in (heads - heads // 4, heads // 4))
    shapes: dict[Callable[..., Any], list[tuple[int, ...]]] = {
        bias_gelu: [grid, vector],
        lstm_gates: [grid, (rows, width // 4)],
        swiglu: [grid, grid],
        rotary: [q, k, (length, head), (length, head)],
        rms_norm: [grid, vector],
        softmax: [grid],
        dropout_residual: [grid, vector, grid],
        dropout_layer_norm: [grid, vector, grid, vector, vector],
    }
    values = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes[fn]]
    # Attention projects to [batch, length, heads, head] and then puts the heads first.
    return [x.transpose(1, 2) if x.dim() == 4 else x for x in values]
