"""transformers stacks a mixture's experts in one tensor. To stay packed, each needs layers of its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
"""What checkpoints call an expert's layers."""


class Expert(nn.Module):
    def __init__(self, stack: Any, names: tuple[str, str, str]) -> None:
        super().__init__()
        (_, outer, inner), self.names, self.act_fn = stack.down_proj.shape, names, stack.act_fn
        for name, sizes in zip(names, [(outer, inner), (outer, inner), (inner, outer)], strict=True):
            self.add_module(name, nn.Linear(*sizes, bias=False, device="meta", dtype=stack.down_proj.dtype))

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = (getattr(self, name) for name in self.names)
        result: Tensor = down(self.act_fn(gate(x)) * up(x))
        return result


class Experts(nn.ModuleList):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = torch.zeros_like(hidden_states)
        for number in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == number)
            weighted = self[number](hidden_states[tokens]) * top_k_weights[tokens, ranks, None]
            result.index_add_(0, tokens, weighted.to(result.dtype))
        return result


def stacks(model: nn.Module) -> Iterator[str]:
    """The names of the stacks of plain gated experts."""
    for name, module in list(model.named_modules()):
        flags = [getattr(module, flag, None) for flag in ("has_gate", "has_bias", "is_transposed")]
        gating = getattr(getattr(module, "_apply_gate", None), "__name__", None)
        is_plain = flags == [True, False, False] and gating == "_default_apply_gate"
        if is_plain and dict(module.named_parameters()).keys() == {"gate_up_proj", "down_proj"}:
            yield name


def unstack(model: nn.Module, name: str, names: tuple[str, str, str]) -> None:
    stack: Any = model.get_submodule(name)
    model.set_submodule(name, Experts(Expert(stack, names) for _ in range(len(stack.down_proj))))


def as_layers(stack: Any, names: tuple[str, str, str]) -> Experts:
    """Of a stack that has its weights. Those of the layers are views of them."""
    experts = Experts(Expert(stack, names) for _ in range(len(stack.down_proj))).train(stack.training)
    for expert, gate_up, down in zip(experts, stack.gate_up_proj.data, stack.down_proj.data, strict=True):
        for name, weight in zip(names, (*gate_up.chunk(2), down), strict=True):
            expert.get_submodule(name).weight = nn.Parameter(weight, stack.down_proj.requires_grad)
    return experts


def saved_names(model: Any) -> tuple[str, str, str]:
    """What this model's checkpoints call an expert's layers."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model) if hasattr(model, "save_pretrained") else ()
    return NAMES[any(".w1." in pattern for rule in rules for pattern in rule.source_patterns)]
