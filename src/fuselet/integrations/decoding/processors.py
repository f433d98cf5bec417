"""Reads the settings out of transformers' logits processors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation

# In the order in which transformers applies them, each with its setting.
_PROCESSORS = {
    generation.RepetitionPenaltyLogitsProcessor: "penalty",
    generation.MinLengthLogitsProcessor: "min_length",
    generation.MinNewTokensLengthLogitsProcessor: "min_new_tokens",
    generation.TemperatureLogitsWarper: "temperature",
    generation.TopKLogitsWarper: "top_k",
    generation.TopPLogitsWarper: "top_p",
    generation.MinPLogitsWarper: "min_p",
}
_DEFAULTS = {"filter_value": -math.inf, "min_tokens_to_keep": 1}


class Settings(NamedTuple):
    penalty: float | None = None
    min_length: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


def settings_of(processors: Sequence[Any], prompt: Tensor, ends: list[int], samples: bool) -> Settings | None:
    """None unless they are transformers' own, as `generate` makes them."""
    kinds, found = list(map(type, processors)), {}
    if kinds != [kind for kind in list(_PROCESSORS)[: None if samples else 3] if kind in kinds]:
        return None
    for each in processors:
        if any(vars(each).get(name, usual) != usual for name, usual in _DEFAULTS.items()):
            return None
        if hasattr(each, "eos_token_id") and each.eos_token_id.flatten().tolist() != ends:
            return None
        if (skipped := _skipped(each)).max() > prompt.shape[1] or len(skipped) not in (1, len(prompt)):
            return None
        name = _PROCESSORS[type(each)]
        found[name] = getattr(each, name) + getattr(each, "prompt_length_to_skip", 0)
    found["min_length"] = max(found.get("min_length", 0), found.pop("min_new_tokens", 0))
    return Settings(**found)


def _skipped(processor: Any) -> Tensor:
    """How many of each row's first tokens have no penalty."""
    count = getattr(processor, "prompt_ignore_length", None)
    return torch.as_tensor(0 if count is None else count).view(-1, 1)


def penalised(processors: Sequence[Any], prompt: Tensor) -> Tensor:
    """The prompt, with a token outside any vocabulary where the repetition penalty does not look."""
    if not processors or not (skipped := _skipped(processors[0])).any():
        return prompt
    places = torch.arange(prompt.shape[1], device=prompt.device)
    return prompt.masked_fill(places < skipped.to(prompt.device), torch.iinfo(prompt.dtype).max)
