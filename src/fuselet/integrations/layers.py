"""Layers whose meaning is known, and the `forward` that sends each to fuselet's kernels."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm as WeightNormHook

from fuselet.api.fuse import fuse_quietly
from fuselet.integrations.methods import is_class
from fuselet.ops.dtypes import FLOATS, IDS
from fuselet.ops.embedding import embedding
from fuselet.ops.weight_norm import weight_norm
from fuselet.runtime.private import modules


class Replacement(NamedTuple):
    """What becomes of a module. Without a `forward` it stays as it is, and `note` says why."""

    forward: Callable[..., Any] | None
    note: str


def is_linear(module: nn.Module) -> bool:
    return is_class(module, "torch.nn.modules.linear", "Linear")


def is_conv1d(module: nn.Module) -> bool:
    return is_class(module, "transformers.pytorch_utils", "Conv1D")


def has_plain_weights(module: nn.Module) -> bool:
    return all(type(p) is nn.Parameter and p.is_floating_point() for p in module.parameters())


# Inside a fused function, `F.linear` runs on the skinny kernels wherever the rows are few.
@fuse_quietly
def linear(self: nn.Linear, input: Tensor) -> Tensor:
    return F.linear(input, self.weight, self.bias)


@fuse_quietly
def conv1d(self: Any, x: Tensor) -> Tensor:
    return F.linear(x, self.weight.t(), self.bias)


@fuse_quietly
def _embedding(self: nn.Embedding, input: Tensor) -> Tensor:
    is_usual = self.max_norm is None and not self.sparse and not self.scale_grad_by_freq
    are_ids = input.dtype in IDS and input.device == self.weight.device
    if is_usual and are_ids and self.weight.dtype in FLOATS:
        return embedding(input, self.weight, self.padding_idx)
    return self.__class__.forward(self, input)


def _parametrization(self: Any, weight_g: Tensor, weight_v: Tensor) -> Tensor:
    if weight_v.dtype in FLOATS:
        return weight_norm(weight_v, weight_g, self.dim)
    return self.__class__.forward(self, weight_g, weight_v)  # type: ignore[no-any-return]


def compute_weight(self: WeightNormHook, module: nn.Module) -> Tensor:
    v, g = getattr(module, f"{self.name}_v"), getattr(module, f"{self.name}_g")
    return weight_norm(v, g, self.dim) if v.dtype in FLOATS else WeightNormHook.compute_weight(self, module)


def route(module: nn.Module) -> Replacement | None:
    if is_class(module, "torch.nn.utils.parametrizations", "_WeightNorm"):
        return Replacement(_parametrization, "weight norm kernels")
    if is_linear(module) or is_conv1d(module):
        found = Replacement(conv1d if is_conv1d(module) else linear, "skinny matmul kernels, for few rows")
    elif is_class(module, "torch.nn.modules.sparse", "Embedding"):
        found = Replacement(_embedding, "embedding kernels")
    else:
        return None
    return (
        found
        if has_plain_weights(module)
        else Replacement(None, "its weights are quantised, sharded or lazy")
    )


def weight_norm_hooks(module: nn.Module) -> list[WeightNormHook]:
    """Those of `torch.nn.utils.weight_norm`."""
    return [hook for hook in modules.pre_hooks(module) if type(hook) is WeightNormHook]


def route_hooks(module: nn.Module, *, on: bool) -> None:
    for hook in weight_norm_hooks(module):
        vars(hook).pop("compute_weight", None)
        if on:
            vars(hook)["compute_weight"] = types.MethodType(compute_weight, hook)
