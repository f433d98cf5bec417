"""`linear_scan`: the first-order linear recurrence behind discounted returns and state-space models."""

from __future__ import annotations

import torch
from torch import Tensor

from fuselet.api.fuse import fuse_quietly
from fuselet.capture.primitives import linear_recurrence
from fuselet.ops.dtypes import FLOATS


@fuse_quietly
def linear_scan(
    a: Tensor | float, b: Tensor, dim: int, *, initial: Tensor | float | None = None, reverse: bool = False
) -> Tensor:
    """`h[t] = a[t] * h[t - 1] + b[t]` along `dim`, from `initial` or else from zero.

    `a` and `b` broadcast together, and `initial` to their shape without `dim`. With `reverse` it runs from
    the end, and `h[t]` follows from `h[t + 1]`. The state is kept in float32 or wider.
    """
    if not isinstance(b, Tensor):
        raise TypeError(f"linear_scan: b is a {type(b).__name__} but must be a tensor")
    for name, value in (("a", a), ("initial", 0 if initial is None else initial)):
        if not isinstance(value, Tensor | int | float):
            raise TypeError(
                f"linear_scan: {name} is a {type(value).__name__} but must be a tensor or a number"
            )
    if (dtype := torch.result_type(a, b)) not in FLOATS:
        raise TypeError(
            f"linear_scan: a and b give {dtype} but must give float16, bfloat16, float32 or float64"
        )
    wide = torch.promote_types(dtype, torch.float32)
    factors, terms = torch.broadcast_tensors(_as_tensor(a, b, wide), b.to(wide))
    if not isinstance(dim, int) or not -terms.ndim <= dim < terms.ndim:
        raise IndexError(f"linear_scan: dim is {dim!r} but a and b have {terms.ndim} dims")
    dim %= terms.ndim
    if initial is not None:
        shape = (*terms.shape[:dim], *terms.shape[dim + 1 :])
        start = _as_tensor(initial, b, wide)
        if start.ndim > len(shape) or any(n not in (1, m) for n, m in zip(start.shape[::-1], shape[::-1])):
            raise ValueError(
                f"linear_scan: initial has shape {tuple(start.shape)} but must broadcast to {shape}"
            )
        steps = torch.arange(terms.shape[dim], device=b.device).view(-1, *[1] * (terms.ndim - dim - 1))
        is_first = steps == (terms.shape[dim] - 1 if reverse else 0)
        terms = torch.where(is_first, factors * start.expand(shape).unsqueeze(dim) + terms, terms)
        factors = factors.masked_fill(is_first, 0)
    return linear_recurrence(factors, terms, dim, bool(reverse)).to(dtype)


def _as_tensor(value: Tensor | float, beside: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(beside.device, dtype) if value.ndim == 0 else value.to(dtype)
    return beside.new_full((), value, dtype=dtype)
