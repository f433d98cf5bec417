"""Turns the functions of `functions.py` into workloads, forward or with gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.bench import functions
from fuselet.bench.checking import Mismatch, close_to, compare, size_in_bytes, tensors
from fuselet.bench.contenders import Function, three_ways, with_backward
from fuselet.bench.suite import Workload

Shape = tuple[int, int]
Builder = Callable[[Function, Shape, torch.dtype, torch.device], Workload]

TINY: Shape = (4, 16)
SMALL: Shape = (128, 1024)
LARGE: dict[str, Shape] = {"cpu": (8192, 4096), "cuda": (16384, 4096)}

HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
"""fuselet asks for huge pages under large outputs; this makes torch's allocator do so for everyone."""


def label(shape: Shape) -> str:
    return "×".join(map(str, shape))


def grid(
    build: Builder,
    fns: Iterable[Function],
    shape: Shape,
    device: torch.device,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16),
) -> dict[str, Callable[[], Workload]]:
    """A case for each function and dtype."""
    return {
        f"{fn.__name__}/{str(dtype).removeprefix('torch.')}": partial(build, fn, shape, dtype, device)
        for fn in fns
        for dtype in dtypes
    }


def forward(fn: Function, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    args = functions.arguments(fn, *shape, dtype, device)
    check = close_to(lambda: fn(*_widened(args)))
    if fn is functions.dropout_residual:
        check = partial(_check_dropout_residual, args)
    return Workload(three_ways(fn, lambda f: partial(f, *args)), size_in_bytes([args, fn(*args)]), check)


def training(fn: Function, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    args = trainable_arguments(fn, shape, dtype, device)
    incoming = [torch.randn_like(y) for y in tensors(fn(*args))]
    check = close_to(lambda: with_backward(fn, _widened(args), _widened(incoming))())
    if fn is functions.dropout_layer_norm:
        check = partial(_check_dropout_layer_norm, args, incoming)
    leaves = [x for x in args if x.requires_grad]
    # Rotary is linear in q and k, so its backward need not read them again.
    reread = args[2:] if fn is functions.rotary else args
    moved = size_in_bytes([args, reread, leaves]) + 2 * size_in_bytes(incoming)
    return Workload(three_ways(fn, lambda f: with_backward(f, args, incoming)), moved, check)


def trainable_arguments(fn: Function, shape: Shape, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    args = functions.arguments(fn, *shape, dtype, device)
    for x in args[:2] if fn is functions.rotary else args:
        x.requires_grad_()
    return args


def _widened(values: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().float().requires_grad_(x.requires_grad) for x in values]


# Each contender draws its own mask. These read the mask off the result, and check the rest under it.


def _check_dropout_residual(args: Sequence[Tensor], result: Tensor) -> None:
    x, bias, residual = _widened(args)
    kept = result != residual
    _check_drop_rate(kept[(x + bias).abs() > 0.1])  # a smaller term may vanish in the rounding
    compare(result, _dropped(x + bias, kept) + residual)


def _check_dropout_layer_norm(args: Sequence[Tensor], incoming: Sequence[Tensor], result: Any) -> None:
    def masked(kept: Tensor, x: Tensor, bias: Tensor, residual: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.layer_norm(_dropped(x + bias, kept) + residual, x.shape[-1:], w, b)

    output, (x_gradient, _, residual_gradient, *_) = result
    wide = _widened(args)
    kept, unclear = x_gradient != 0, residual_gradient == 0
    with torch.no_grad():  # where a gradient cancelled to zero, the output tells what was kept
        as_dropped, as_kept = ((masked(mask, *wide) - output).abs() for mask in (kept, kept | unclear))
        kept |= unclear & (as_kept < as_dropped)
    _check_drop_rate(kept)
    compare(result, with_backward(partial(masked, kept), wide, _widened(incoming))())


def _dropped(x: Tensor, kept: Tensor) -> Tensor:
    return x * kept / (1 - functions.DROP_RATE)


def _check_drop_rate(kept: Tensor) -> None:
    rate, wanted = 1 - int(kept.sum()) / kept.numel(), functions.DROP_RATE
    if abs(rate - wanted) > 6 * math.sqrt(wanted * (1 - wanted) / kept.numel()):
        raise Mismatch(f"dropped {rate:.1%} of the values, not {wanted:.0%}")
