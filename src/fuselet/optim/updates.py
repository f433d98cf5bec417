"""The pieces from which an optimizer writes its update of one parameter."""

from __future__ import annotations

import torch
from torch import Tensor

from fuselet.ops.gradients import scaled, widened


def weight_of(param: Tensor, master: Tensor | None) -> Tensor:
    """The master, unless something else has changed the parameter since the master was rounded into it."""
    if master is None:
        return widened(param)
    return torch.where(master.to(param.dtype) == param, master, param.float())


def gradient_of(grad: Tensor, factor: Tensor | None, maximize: bool) -> Tensor:
    grad = widened(grad) if factor is None else scaled(grad, factor)
    return -grad if maximize else grad


def like(x: Tensor, value: Tensor | float) -> Tensor | float:
    """A single value in `x`'s dtype, which torch would choose only if `x` had dims."""
    return value.to(x.dtype) if isinstance(value, Tensor) else value


def store(skip: Tensor | None, *updates: tuple[Tensor | None, Tensor]) -> None:
    for target, value in updates:
        if target is not None:
            target.copy_(value if skip is None else torch.where(skip != 0, target, value.to(target.dtype)))
