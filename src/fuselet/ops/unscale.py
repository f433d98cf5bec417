"""Unscaling of gradients, with the check for overflow in the same pass."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fuselet.api.foreach import Foreach
from fuselet.api.fuse import fuse_quietly
from fuselet.ops import gradients
from fuselet.ops.dtypes import FLOATS
from fuselet.ops.gradients import GradientGroup, Survey, scaled
from fuselet.runtime.launching import require_memory


def unscale(
    grads: Tensor | Iterable[Tensor],
    inv_scale: float | Tensor,
    found_inf: Tensor,
    *,
    out: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Multiplies `grads` by `inv_scale`, in place or into the float32 tensors `out`.

    A non-finite input or result sets `found_inf`, a float32 or int32 tensor of one element, to 1. Nothing
    clears it. Once it is set, the rest of the work may be skipped. The host never waits for the device.
    """
    grads = _as_list("grads", grads)
    found = gradients.survey("unscale", "grads", grads)
    gradients.require_dtypes("unscale", "grads", grads, found, FLOATS)
    _check_flag(found_inf, grads, found)
    with torch.no_grad():
        inv_scale = _checked_scale(inv_scale, found_inf.device)
        if out is None:
            gradients.require_writable("unscale", "grads", found)
            unscale_groups(gradients.groups(grads, found), inv_scale, found_inf)
            return
        out = _as_list("out", out)
        is_simple = _check_out(out, grads, found)
        if is_simple:
            _set_unless(_unscale_into.stacked(grads, out, inv_scale), found_inf)
        elif grads:
            parts = gradients.groups(grads, found)
            sources, targets = ([gradients.local(x) for x in each] for each in (grads, out))
            finite = _unscale_into.stacked(sources, targets, inv_scale)
            _set_unless(torch.cat([part.from_all_ranks(finite) for part in parts]), found_inf)


def unscale_groups(parts: Sequence[GradientGroup], inv_scale: float | Tensor, found_inf: Tensor) -> None:
    if parts:
        _set_unless(gradients.measure(_unscale_in_place, parts, found_inf.device, inv_scale)[0], found_inf)


def check_groups(parts: Sequence[GradientGroup], inv_scale: Tensor, found_inf: Tensor) -> None:
    """Sets `found_inf` if unscaling would, but only reads the gradients."""
    if parts:
        _set_unless(gradients.measure(_check, parts, found_inf.device, inv_scale)[0], found_inf)


@fuse_quietly
def _set_unless(finite: Tensor, found_inf: Tensor) -> None:
    found_inf.masked_fill_(~finite.all(), 1)


@Foreach
def _unscale_into(grad: Tensor, out: Tensor, inv_scale: float | Tensor) -> Tensor:
    # A non-finite input gives a non-finite result, whatever the scale.
    return out.copy_(scaled(grad, inv_scale)).isfinite().all()


@Foreach
def _unscale_in_place(grad: Tensor, inv_scale: float | Tensor) -> tuple[Tensor]:
    return (grad.copy_(scaled(grad, inv_scale)).isfinite().all(),)


@Foreach
def _check(grad: Tensor, inv_scale: Tensor) -> tuple[Tensor]:
    return (scaled(grad, inv_scale).isfinite().all(),)


def _as_list(name: str, tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, (Tensor, Iterable)):
        raise TypeError(f"unscale: {name} is {type(tensors).__name__} but must be a tensor or a list of them")
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _check_flag(found_inf: Tensor, grads: Sequence[Tensor], found: Survey) -> None:
    if not isinstance(found_inf, Tensor) or found_inf.dtype not in (torch.float32, torch.int32):
        came = found_inf.dtype if isinstance(found_inf, Tensor) else type(found_inf).__name__
        raise TypeError(f"unscale: found_inf is {came} but must be a float32 or int32 tensor")
    if found_inf.numel() != 1:
        raise ValueError(f"unscale: found_inf has {found_inf.numel()} elements but must have 1")
    gradients.require_writable("unscale", "found_inf", gradients.survey("unscale", "found_inf", [found_inf]))
    _check_device("grads", grads, found, "found_inf", found_inf.device)


def _check_device(
    name: str, tensors: Sequence[Tensor], found: Survey, other: str, device: torch.device
) -> None:
    if found.devices not in ((), (device,)):
        position, x = next((n, x) for n, x in enumerate(tensors) if x.device != device)
        raise ValueError(
            f"unscale: {name}[{position}] is on the device {x.device} but {other} is on {device}"
        )


def _checked_scale(inv_scale: float | Tensor, device: torch.device) -> float | Tensor:
    if not isinstance(inv_scale, Tensor):
        if not isinstance(inv_scale, numbers.Real):
            raise TypeError(
                f"unscale: inv_scale is {type(inv_scale).__name__} but must be a number or a tensor"
            )
        return float(inv_scale)
    if inv_scale.dtype not in FLOATS:
        raise TypeError(f"unscale: inv_scale is {inv_scale.dtype} but must be floating point")
    if inv_scale.numel() != 1:
        raise ValueError(f"unscale: inv_scale has {inv_scale.numel()} elements but must have 1")
    if inv_scale.device == device:
        return inv_scale.view(()) if inv_scale.dim() else inv_scale
    if inv_scale.device.type != "cpu":
        raise ValueError(
            f"unscale: inv_scale is on the device {inv_scale.device} but found_inf is on {device}"
        )
    require_memory("unscale", "inv_scale", inv_scale)
    return float(inv_scale)


def _check_out(out: Sequence[Tensor], grads: Sequence[Tensor], found: Survey) -> bool:
    """Whether both lists are simple."""
    if len(out) != len(grads):
        raise ValueError(f"unscale: out has length {len(out)} but grads has length {len(grads)}")
    targets = gradients.survey("unscale", "out", out)
    gradients.require_dtypes("unscale", "out", out, targets, [torch.float32])
    gradients.require_writable("unscale", "out", targets)
    if (
        found.is_simple
        and targets.is_simple
        and (found.shapes, found.devices) == (targets.shapes, targets.devices)
    ):
        return True
    for n, (grad, target) in enumerate(zip(grads, out, strict=True)):
        for what in ("device", "shape", "layout", "placements"):
            if (came := getattr(target, what, None)) != (wanted := getattr(grad, what, None)):
                raise ValueError(f"unscale: out[{n}] has the {what} {came} but grads[{n}] has {wanted}")
        if grad.layout != torch.strided:
            raise ValueError(f"unscale: grads[{n}] is sparse, so it can only be unscaled in place")
    return False
