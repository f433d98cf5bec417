"""A drop-in `GradScaler`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from fuselet.ops import gradients
from fuselet.ops.dtypes import FLOATS
from fuselet.ops.gradients import Survey
from fuselet.ops.unscale import check_groups, unscale_groups
from fuselet.optim.stepping import TwoPassOptimizer
from fuselet.optim.underflow import Unrounded
from fuselet.runtime.private.optimizers import has_fsdp1_shards


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler` with fuselet's kernels. A result that overflows counts as an overflow too.

    With fuselet's optimizers, the check shares one pass with their gradient norm, and `step` never waits.
    """

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        grads, found = _gradients_of(optimizer)
        gradients.require_writable("GradScaler", "gradients", found)
        has_halves = torch.float16 in found.dtypes and any(
            grad.dtype == torch.float16 and not grad.is_sparse for grad in grads
        )
        # ZeroRedundancyOptimizer steps through the optimizer that it holds.
        stepper = getattr(optimizer, "optim", optimizer)
        has_masters = getattr(stepper, "master_weights", False)
        if has_halves and not (allow_fp16 or has_masters):
            raise ValueError(
                "Attempting to unscale FP16 gradients. Keep the parameters in float32, "
                "or use a fuselet optimizer with master_weights=True."
            )
        flag = found_inf.clone()
        with torch.no_grad():
            unrounded = None
            if has_halves and has_masters and isinstance(stepper, TwoPassOptimizer):
                params = [p for group in optimizer.param_groups for p in group["params"]]
                unrounded = stepper.unrounded = Unrounded(params, inv_scale.view(()))
            unscale_groups(gradients.groups(grads, found), inv_scale.view(()), flag)
            if unrounded:
                unrounded.mark()
        return {flag.device: flag} if grads else {}

    def _check_inf_per_device(self, optimizer: Optimizer) -> dict[Any, Any]:
        """For optimizers that unscale as they step. Torch's own check rewrites every gradient."""
        scale, _ = self._check_scale_growth_tracker("_check_inf_per_device")
        flag = scale.new_zeros(())
        with torch.no_grad():
            check_groups(gradients.groups(*_gradients_of(optimizer)), scale.reciprocal(), flag)
        flags = self._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {flag.device: flag}
        return flags

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        stepper = getattr(optimizer, "optim", optimizer)
        if not self._enabled or not isinstance(stepper, TwoPassOptimizer) or "closure" in kwargs:
            return super().step(optimizer, *args, **kwargs)
        try:
            is_ready = self._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY
            if is_ready and stepper is optimizer and not stepper.shows_gradients():
                return self._step_in_two_passes(stepper, *args, **kwargs)
            return super().step(optimizer, *args, **kwargs)
        finally:
            stepper.unrounded = None
            vars(stepper).pop("grad_scale", None)  # As in torch, one that was preset lasts for one step.

    def _step_in_two_passes(self, optimizer: TwoPassOptimizer, *args: Any, **kwargs: Any) -> Any:
        _refuse_fsdp1(optimizer)
        scale, _ = self._check_scale_growth_tracker("step")
        flag, preset = scale.new_zeros(()), getattr(optimizer, "grad_scale", None)
        with optimizer.checking(scale if preset is None else scale * preset, flag):
            result = optimizer.step(*args, **kwargs)
        state = self._per_optimizer_states[id(optimizer)]
        state.update(found_inf_per_device={flag.device: flag}, stage=OptState.STEPPED)
        return result


def _refuse_fsdp1(optimizer: Optimizer) -> None:
    if has_fsdp1_shards(optimizer.param_groups):
        raise ValueError("GradScaler: FSDP1's ranks would skip steps separately; use its ShardedGradScaler")


def _gradients_of(optimizer: Optimizer) -> tuple[list[Tensor], Survey]:
    _refuse_fsdp1(optimizer)
    grads = [
        grad for group in optimizer.param_groups for p in group["params"] if (grad := p.grad) is not None
    ]
    found = gradients.survey("GradScaler", "gradients", grads)
    gradients.require_dtypes("GradScaler", "gradients", grads, found, FLOATS)
    return grads, found
