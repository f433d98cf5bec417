"""Keeps the small values of float16 gradients that are unscaled in place, for the step that follows.

The step takes the float32 value wherever the gradient still holds its rounding, and otherwise whatever has
been written there since.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fuselet.api.foreach import Foreach
from fuselet.ops import gradients

_SMALLEST = 2.0**-24


class Unrounded:
    """Make one just before the gradients are unscaled, and call `mark` just after."""

    def __init__(self, params: Sequence[Tensor], inv_scale: Tensor) -> None:
        by_device: dict[torch.device, list[Tensor]] = {}
        for p in filter(_has_half_gradient, params):
            by_device.setdefault(p.device, []).append(p)
        self._values: dict[int, Tensor] = {}
        self._params = [p for each in by_device.values() for p in each]
        for device, each in by_device.items():
            values = _unscaled(_local_gradients(each), gradients.moved(inv_scale, device))
            self._values.update(zip(map(id, each), values, strict=True))

    def mark(self) -> None:
        _store_rounded(_local_gradients(self._params), list(self._values.values()))

    def restored(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        """`grads`, with a float32 tensor for each one that was kept."""
        kept = {id(p): p for p in params if id(p) in self._values and _has_half_gradient(p)}
        _take_changes([self._values[key] for key in kept], _local_gradients(list(kept.values())))
        return [self._values[id(p)] if id(p) in kept else grad for p, grad in zip(params, grads, strict=True)]


def _has_half_gradient(p: Tensor) -> bool:
    if p.grad is None or p.grad.dtype != torch.float16 or p.grad.layout != torch.strided:
        return False
    return getattr(p.grad, "placements", None) == getattr(p, "placements", None)


def _local_gradients(params: Sequence[Tensor]) -> list[Tensor]:
    return [gradients.local(p.grad) for p in params]


def _rounded(value: Tensor) -> Tensor:
    """Never to zero, so that a zero which the caller writes is seen as a change."""
    return torch.where(value.abs() < _SMALLEST, value.sign() * _SMALLEST, value).half()


@Foreach
def _unscaled(grad: Tensor, inv_scale: Tensor) -> Tensor:
    return gradients.scaled(grad, inv_scale)


@Foreach
def _store_rounded(grad: Tensor, value: Tensor) -> None:
    grad.copy_(_rounded(value))


@Foreach
def _take_changes(value: Tensor, grad: Tensor) -> None:
    value.copy_(torch.where(_rounded(value) == grad, value, grad.float()))
