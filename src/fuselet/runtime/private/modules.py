"""The private names of `nn.Module`. Unlike the rest of the runtime, this code is traced like a user's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as registry
from torch.nn.utils import parametrizations

WeightNormParametrization: type[nn.Module] = parametrizations._WeightNorm

_REPLICATE = "_replicate_for_data_parallel"


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it runs more than its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )


def pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def set_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """Gives one instance a `forward` of its own, or takes it away."""
    if forward is None:
        vars(module).pop("forward", None)
        vars(module).pop(_REPLICATE, None)
    else:
        vars(module).update({"forward": forward, _REPLICATE: functools.partial(_replicate, module)})


def _replicate(module: nn.Module) -> nn.Module:
    """`DataParallel` makes shallow copies, whose `forward` would still use the original's parameters."""
    replica: nn.Module = getattr(type(module), _REPLICATE)(module)
    set_forward(replica, None)
    return replica
