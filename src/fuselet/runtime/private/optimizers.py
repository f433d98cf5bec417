"""The private names of torch's optimizers, of its scalers and of FSDP."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

_registry: Any = importlib.import_module("torch.optim.optimizer")


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """All that run before or after its step."""
    return [
        *_registry._global_optimizer_pre_hooks.values(),
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *_registry._global_optimizer_post_hooks.values(),
    ]


def step_function(optimizer: torch.optim.Optimizer) -> Any:
    """What `optimizer.step` runs, without the wrappers that torch adds for schedulers and hooks."""
    step: Any = getattr(optimizer.step, "__func__", optimizer.step)
    for mark in ("_wrapped_by_lr_sched", "hooked"):
        if hasattr(step, mark):
            step = getattr(step, "__wrapped__", step)
    return step


def sharded_scaler_ranks(scaler: object) -> int:
    """The size of a `ShardedGradScaler`'s group, and 0 for anything else."""
    module = sys.modules.get("torch.distributed.fsdp.sharded_grad_scaler")
    if module is None or not isinstance(scaler, module.ShardedGradScaler):
        return 0
    return dist.get_world_size(scaler.process_group)


def has_fsdp1_shards(groups: Iterable[dict[str, Any]]) -> bool:
    """Whether FSDP1 manages a parameter of these groups over several ranks. Its shards are plain tensors."""
    if "torch.distributed.fsdp" not in sys.modules or not dist.is_initialized() or dist.get_world_size() < 2:
        return False
    return any("_fsdp_flattened" in vars(p) for group in groups for p in group["params"])
