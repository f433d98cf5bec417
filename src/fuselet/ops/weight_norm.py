"""Weight normalisation, written in plain torch and fused like any user's function."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fuselet.api.fuse import fuse_quietly
from fuselet.capture.primitives import wide_norm
from fuselet.ops.dtypes import FLOATS


@fuse_quietly
def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0, *, eps: float = 0.0) -> Tensor:
    """`g * v / max(‖v‖, eps)` in `v`'s dtype, with the norm taken over every dim but `dim`.

    `None` and, as in torch, -1 take one norm of the whole tensor. `g` has `v`'s size along `dim`, and size 1
    along the others.
    """
    check("v", v, dim, eps)
    _check_magnitudes(g, v, dim)
    if v.numel() == 0:
        return (v * g).to(v.dtype)
    if v.dtype == torch.float64:
        return _without_wider_type(v, g.double(), dim, eps)
    norm = norms(v, dim, eps)
    # The norm of extreme values, or g over it, may be beyond float32. An exact power of two brings both back.
    far = 2.0**64
    lift = torch.ones_like(norm).masked_fill(norm < 1 / far, far).masked_fill(norm > far, 1 / far)
    scale = g.float() / (norm * lift).float()
    return (v.float() * lift.float() * scale).to(v.dtype)


def _without_wider_type(v: Tensor, g: Tensor, dim: int | None, eps: float) -> Tensor:
    """No type holds the squares of float64, or every norm. So a power of two first brings `v` into range."""
    largest = _norm(v.detach(), math.inf, dim, v.dtype).clamp_min(eps)
    far, back = 2.0**300, 2.0**700
    lift = torch.ones_like(largest).masked_fill(largest < 1 / far, back).masked_fill(largest > far, 1 / back)
    lifted = v * lift
    return lifted * (g / _norm(lifted, 2, dim, v.dtype).clamp_min(lift * eps))


def norms(v: Tensor, dim: int | None, eps: float) -> Tensor:
    """`max(‖v‖, eps)` in the shape that `g` has, and in a dtype whose range holds the squares."""
    narrow = v.dtype == torch.float16 or v.device.type == "mps"
    return _norm(v, 2, dim, torch.float32 if narrow else torch.float64).clamp_min(eps)


def _norm(v: Tensor, order: float, dim: int | None, dtype: torch.dtype) -> Tensor:
    others = None if dim is None or dim == -1 else [other for other in range(v.ndim) if other != dim % v.ndim]
    if others == []:
        return v.to(dtype).abs()
    if order == 2 and dtype == torch.float64:
        return wide_norm(v, others)
    norm: Tensor = torch.linalg.vector_norm(v, order, others, keepdim=others is not None, dtype=dtype)
    return norm


def check(name: str, v: Any, dim: Any, eps: Any) -> None:
    _check_float(name, v)
    if dim is not None and (not isinstance(dim, int) or isinstance(dim, bool)):
        raise TypeError(f"weight_norm: dim is {dim!r} but must be an int or None")
    if dim is not None and dim != -1 and not -v.ndim <= dim < v.ndim:
        raise IndexError(f"weight_norm: dim is {dim} but {name} has {v.ndim} dims")
    if not isinstance(eps, (int, float)):
        raise TypeError(f"weight_norm: eps is {eps!r} but must be a number")
    if not 0 <= eps < math.inf:
        raise ValueError(f"weight_norm: eps is {eps} but must be finite and at least 0")


def _check_float(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"weight_norm: {name} is a {x.__class__.__name__} but must be a tensor")
    if x.dtype not in FLOATS:
        raise TypeError(f"weight_norm: {name} is {x.dtype} but must be float16, bfloat16, float32 or float64")


def _check_magnitudes(g: Tensor, v: Tensor, dim: int | None) -> None:
    _check_float("g", g)
    if g.device != v.device:
        raise ValueError(f"weight_norm: g is on {g.device} but v is on {v.device}")
    wanted: tuple[int, ...] = ()
    if dim is not None and dim != -1:
        wanted = tuple(size if other == dim % v.ndim else 1 for other, size in enumerate(v.shape))
    is_one_value = math.prod(wanted) == 1 and g.numel() == 1 and g.ndim <= v.ndim
    if tuple(g.shape) != wanted and not is_one_value:
        raise ValueError(
            f"weight_norm: g has shape {tuple(g.shape)} but must have shape {wanted} "
            f"for v of shape {tuple(v.shape)} and dim={dim}"
        )
