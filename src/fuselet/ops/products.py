"""What `matmul`, `linear` and `lora` share: their checks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fuselet.ops.dtypes import FLOATS


def check_tensors(op: str, required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
    """That each is a tensor on the device of x, which has floats and at least one dim."""
    given = {**required, **{name: value for name, value in optional.items() if value is not None}}
    x = given["x"]
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} is a {value.__class__.__name__} but must be a tensor")
        if value.device != x.device:
            raise ValueError(f"{op}: {name} is on {value.device} but x is on {x.device}")
    if x.dtype not in FLOATS:
        raise TypeError(f"{op}: x is {x.dtype} but must be float16, bfloat16, float32 or float64")
    if x.dim() == 0:
        raise ValueError(f"{op}: x is a scalar but must have at least one dim")


def check_dims(op: str, name: str, value: Tensor, dims: int) -> None:
    if value.dim() != dims:
        raise ValueError(f"{op}: {name} has shape {tuple(value.shape)} but must have {dims} dims")


def check_dtype(op: str, name: str, value: Tensor, x: Tensor) -> None:
    if value.dtype != x.dtype:
        raise TypeError(f"{op}: {name} is {value.dtype} but x is {x.dtype}")


def check_out(op: str, x: Tensor, columns: int, out: Tensor | None, accumulate: bool) -> None:
    if not isinstance(accumulate, bool):
        raise TypeError(f"{op}: accumulate is {accumulate!r} but must be True or False")
    if out is None:
        if accumulate:
            raise ValueError(f"{op}: accumulate is True but there is no out to add into")
        return
    check_dtype(op, "out", out, x)
    if out.shape != (wanted := (*x.shape[:-1], columns)):
        raise ValueError(f"{op}: out has shape {tuple(out.shape)} but the result has shape {wanted}")


def is_autocast(x: Tensor, out: Tensor | None = None) -> bool:
    """As with torch's own ops, autocast leaves a call with `out` alone."""
    return out is None and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)
