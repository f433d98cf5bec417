"""`lora`: both products of a low-rank adapter in one launch, with one adapter or one for each row."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.api.fuse import fuse_quietly
from fuselet.capture.primitives import pick_checked
from fuselet.ops import overlap, products
from fuselet.ops.dtypes import FLOATS, IDS
from fuselet.ops.lora_hidden import hidden_values

Scale = float | Sequence[float] | Tensor


def lora(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    scale: Scale = 1.0,
    out: Tensor | None = None,
    accumulate: bool = False,
    adapter_ids: Tensor | None = None,
) -> Tensor:
    """`scale * (x @ a.T) @ b.T`, for a of shape [r, K] and b of shape [N, r], in the dtype of x.

    The adapter is float32 or has the dtype of x. The hidden values stay in float32, and the result is rounded
    once. `out` and `accumulate` are as in `matmul`.

    With `adapter_ids`, an id for each row of x, a and b are stacks of shape [A, r, K] and [A, N, r],
    and `scale` may have a number for each adapter. A row whose id is -1 gives zeros. Any other id outside
    the stack raises `IndexError` on the CPU, and is a device-side assertion on CUDA.
    """
    # Guards on keywords and their defaults would cost more than this call does.
    return _lora(x, a, b, scale, out, accumulate, adapter_ids)


@fuse_quietly
def _lora(
    x: Tensor, a: Tensor, b: Tensor, scale: Scale, out: Tensor | None, accumulate: bool, ids: Tensor | None
) -> Tensor:
    _check(x, a, b, scale, out, accumulate, ids)
    is_autocast = products.is_autocast(x, out)
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocast and x.dtype != torch.float64 else x.dtype
    result = wide_terms(x, a, b, scale, ids)
    if out is None:
        return result.to(dtype)
    return out.add_(result) if accumulate else out.copy_(result)


def wide_terms(x: Tensor, a: Tensor, b: Tensor, scale: Scale, adapter_ids: Tensor | None = None) -> Tensor:
    """The result in float32 or wider, before its one rounding."""
    if products.is_autocast(x):
        with torch.autocast(x.device.type, enabled=False):
            return wide_terms(x, a, b, scale, adapter_ids)
    wide = torch.promote_types(x.dtype, torch.float32)
    return _terms(x, wide, a, b, _factors(scale, x, wide), adapter_ids)


def _factors(scale: Any, x: Tensor, dtype: torch.dtype) -> Any:
    """A number, or a tensor on the device."""
    if isinstance(scale, Tensor):
        return scale.to(dtype)
    if isinstance(scale, (list, tuple)):
        return torch.stack([x.new_full((), number, dtype=dtype) for number in scale]) if scale else 1.0
    return scale * 1.0 if isinstance(scale, (int, float)) else float(scale)


def _terms(x: Tensor, wide: torch.dtype, a: Tensor, b: Tensor, scale: Any, ids: Tensor | None) -> Tensor:
    if ids is None:
        scaled: Tensor = F.linear(hidden_values(x, a.to(wide), None), b.to(wide)) * scale
        return scaled
    rows, ids, count = products.as_rows(x), ids.reshape(-1).long(), a.shape[0]
    # Looking each id up has torch refuse a bad one, without the host reading it.
    places = (ids + 1).masked_fill(ids < -1, count + 1)
    ids = F.embedding(places, torch.arange(-1, count, device=ids.device).unsqueeze(1))
    is_for_each = isinstance(scale, Tensor) and scale.dim() > 0
    is_trained = torch.is_grad_enabled() and any(
        isinstance(t, Tensor) and t.requires_grad for t in (x, a, b, scale)
    )
    if count and not is_trained:
        picks = ids[:, 0].clamp_min(0)
        down, up = pick_checked(a, picks).to(wide), pick_checked(b, picks).to(wide)
        terms = (rows.to(wide).unsqueeze(1) @ down.mT @ up.mT).squeeze(1)
        factors = pick_checked(scale, picks).unsqueeze(1) if is_for_each else scale
        result = torch.where(ids >= 0, terms * factors, 0)
    else:
        result = rows.new_zeros(rows.shape[0], b.shape[1], dtype=wide)
        for number in range(count):
            # Masked on both sides, a NaN in one adapter or row reaches no other, nor their gradients.
            chosen, factor = ids == number, scale[number] if is_for_each else scale
            hidden = hidden_values(rows, a[number].to(wide), chosen)
            result = torch.where(chosen, F.linear(hidden, b[number].to(wide)) * factor, result)
    return result.reshape(*x.shape[:-1], b.shape[1])


def _check(
    x: Tensor, a: Tensor, b: Tensor, scale: Scale, out: Tensor | None, accumulate: bool, ids: Tensor | None
) -> None:
    inputs = {"x": x, "a": a, "b": b}
    optional = {"adapter_ids": ids, "scale": scale if isinstance(scale, Tensor) else None}
    products.check_tensors("lora", inputs, {**optional, "out": out})
    for name, value in (("a", a), ("b", b)):
        products.check_dims(
            "lora" if ids is None else "lora with adapter_ids", name, value, 2 + (ids is not None)
        )
    if x.shape[-1] != a.shape[-1]:
        raise ValueError(f"lora: x has {x.shape[-1]} columns but a has {a.shape[-1]}")
    if a.shape[-2] != b.shape[-1]:
        raise ValueError(f"lora: a has rank {a.shape[-2]} (its rows) but b has {b.shape[-1]} (its columns)")
    if not products.is_autocast(x, out):
        if a.dtype not in (x.dtype, torch.float32):
            raise TypeError(f"lora: a is {a.dtype} but must be float32 or, like x, {x.dtype}")
        if b.dtype != a.dtype:
            raise TypeError(f"lora: b is {b.dtype} but a is {a.dtype}")
    if ids is not None:
        _check_stacks(x, a, b, ids)
    _check_scale(scale, a)
    products.check_out("lora", x, b.shape[-2], out, accumulate)
    given = {name: x for name, x in optional.items() if x is not None}
    overlap.check_memory("lora", out, {**inputs, **given})  # Dynamo 2.6 cannot trace `|` on dicts


def _check_stacks(x: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> None:
    if a.shape[0] != b.shape[0]:
        raise ValueError(f"lora: a has {a.shape[0]} adapters but b has {b.shape[0]}")
    if ids.dtype not in IDS:
        raise TypeError(f"lora: adapter_ids is {ids.dtype} but must be int32 or int64")
    if ids.shape != x.shape[:-1] and ids.shape != (x.shape[:-1].numel(),):
        raise ValueError(
            f"lora: adapter_ids has shape {tuple(ids.shape)} but must have an id for each row of x, "
            f"which is {tuple(x.shape[:-1])}"
        )


def _check_scale(scale: Any, a: Tensor) -> None:
    if isinstance(scale, (float, int)):
        return
    if isinstance(scale, Tensor):
        if scale.dtype not in FLOATS:
            raise TypeError(f"lora: scale is {scale.dtype} but must hold floats")
        shape = tuple(scale.shape)
    else:
        shape = (len(scale),) if isinstance(scale, (list, tuple)) else ()
        for number in scale if shape else [scale]:
            if not isinstance(number, (numbers.Real, torch.SymFloat, torch.SymInt)):
                raise TypeError(f"lora: scale has a {number.__class__.__name__} but must have numbers")
    if shape not in ((), tuple(a.shape[:-2])):
        stack = f", or one for each of the {a.shape[0]} adapters" if a.dim() == 3 else ""
        raise ValueError(f"lora: scale has shape {shape} but must be one number{stack}")
