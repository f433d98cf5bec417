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


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler` with fuselet's kernels. A result that overflows counts as an overflow too.

    With fuselet's optimizers, the check shares one pass with their gradient norm, and `step` never waits.
    """

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        grads, found = _gradients_of(optimizer)
        refuses = torch.float16 in found.dtypes and not (
            allow_fp16 or getattr(optimizer, "master_weights", False)
        )
        if refuses and any(grad.dtype == torch.float16 and not grad.is_sparse for grad in grads):
            raise ValueError(
                "Attempting to unscale FP16 gradients. Keep the parameters in float32, "
                "or use a fuselet optimizer with master_weights=True."
            )
        flag = found_inf.clone()
        with torch.no_grad():
            unscale_groups(gradients.groups(grads, found), inv_scale.view(()), flag)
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
        is_ours = self._enabled and isinstance(optimizer, TwoPassOptimizer) and "closure" not in kwargs
        if not is_ours or (state := self._per_optimizer_states[id(optimizer)])["stage"] is not OptState.READY:
            return super().step(optimizer, *args, **kwargs)
        assert isinstance(optimizer, TwoPassOptimizer)
        scale, _ = self._check_scale_growth_tracker("step")
        flag = scale.new_zeros(())
        with optimizer.checking(scale, flag):
            result = optimizer.step(*args, **kwargs)
        state.update(found_inf_per_device={flag.device: flag}, stage=OptState.STEPPED)
        return result


def _gradients_of(optimizer: Optimizer) -> tuple[list[Tensor], Survey]:
    grads = [
        grad for group in optimizer.param_groups for p in group["params"] if (grad := p.grad) is not None
    ]
    found = gradients.survey("GradScaler", "gradients", grads)
    gradients.require_dtypes("GradScaler", "gradients", grads, found, FLOATS)
    return grads, found
