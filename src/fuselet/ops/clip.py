"""Clipping of gradients by their norm, which is computed so that it cannot overflow."""

from __future__ import annotations

import functools
import math
import types
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from fuselet.api.foreach import Foreach
from fuselet.api.fuse import fuse_quietly
from fuselet.ops import gradients
from fuselet.ops.dtypes import FLOATS
from fuselet.ops.gradients import Survey

_GRADIENT_DTYPES = (*FLOATS, torch.complex64, torch.complex128)
_torch_clip = torch.nn.utils.clip_grad_norm_


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, right also where the norm overflows the gradients' dtype.

    Returns the norm in float32, or in float64 if a gradient is as wide. `foreach` changes nothing.
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed and isinstance(parameters, types.GeneratorType):
        warnings.warn(
            "clip_grad_norm_: `parameters` is an empty generator, so nothing is clipped", stacklevel=2
        )
    max_norm, order = float(max_norm), float(norm_type)
    grads = [grad for p in listed if (grad := p.grad) is not None]
    found = gradients.survey("clip_grad_norm_", "gradients", grads)
    gradients.require_dtypes("clip_grad_norm_", "gradients", grads, found, _GRADIENT_DTYPES)
    gradients.require_writable("clip_grad_norm_", "gradients", found)
    dtype = functools.reduce(torch.promote_types, found.dtypes, torch.float32).to_real()
    if not grads or not order > 0:
        return _torch_clip(listed, max_norm, order, error_if_nonfinite, foreach).to(dtype)

    with torch.no_grad():
        careful = needs_care(found, order)
        parts = gradients.groups(grads, found, summed=True)
        (norms,) = gradients.measure(_norms, parts, found.devices[0], order, careful)
        total, rounded, factor = _total(norms, order, careful, max_norm, dtype)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                f"clip_grad_norm_: the total norm of order {order} for gradients from `parameters` is "
                "non-finite, so it cannot be clipped; error_if_nonfinite=False scales by it anyway"
            )
        for part in gradients.groups(grads, found):
            _scale(list(part.tensors), gradients.moved(factor, part.device))
    return _replicated(rounded, grads[0]) if gradients.is_sharded(grads[0]) else rounded


def needs_care(found: Survey, order: float) -> bool:
    """Whether a power of a finite value might leave the range of float64."""
    return order > 4 or not found.dtypes.isdisjoint((torch.float64, torch.complex128))


def norm(x: Tensor, order: float, careful: bool) -> Tensor:
    """In float64. A `careful` one reads `x` twice, and divides by its largest value."""
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float64)
    size = gradients.widened(x).abs()
    if order == math.inf:
        return size.amax().double()
    if not careful:
        return _root_of_powers(size.double(), order)
    largest = size.amax().double()
    unit = torch.where((largest > 0) & (largest < math.inf), largest, 1.0)
    return _root_of_powers(size.double() / unit, order) * unit


def _root_of_powers(size: Tensor, order: float) -> Tensor:
    if order == 2:
        return (size * size).sum().sqrt()
    return size.sum() if order == 1 else (size**order).sum() ** (1 / order)


def clipping_factor(total: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (total + 1e-6)).clamp(max=1.0)


@Foreach
def _norms(grad: Tensor, order: float, careful: bool) -> tuple[Tensor]:
    return (norm(grad, order, careful),)


@fuse_quietly
def _total(
    norms: Tensor, order: float, careful: bool, max_norm: float, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    total = norm(norms, order, careful)
    return total, total.to(dtype, copy=True), clipping_factor(total, max_norm)


@Foreach
def _scale(grad: Tensor, factor: Tensor) -> None:
    grad.copy_(gradients.scaled(grad, factor))


def _replicated(value: Tensor, like: Tensor) -> Tensor:
    """Torch gives the norm of DTensors as one."""
    from torch.distributed.tensor import DTensor, Replicate

    assert isinstance(like, DTensor)
    return DTensor.from_local(value, like.device_mesh, [Replicate()] * like.device_mesh.ndim, run_check=False)
