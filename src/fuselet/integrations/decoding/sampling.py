"""Chooses each row's next token as transformers' own processors would, on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation

from fuselet.api.fuse import fuse_quietly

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

INVALID = -1
"""Stands for the token of a row whose probabilities are not numbers."""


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


class Sampler:
    """The state of a batch's rows stays on the device, so that nothing waits for a token."""

    def __init__(self, settings: Settings, samples: bool, prompt: Tensor, ends: list[int], pad: int) -> None:
        self._settings, self._samples, self._prompt = settings, samples, prompt
        self._ends, self._pad, self._length = tuple(ends), pad, prompt.shape[1]
        self._is_open = prompt.new_ones(len(prompt), 1, dtype=torch.bool)
        self._seen: Tensor | None = None

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens for the model, and the same with `INVALID` for the host."""
        settings, (rows, count) = self._settings, logits.shape
        if settings.penalty is not None and self._seen is None:
            seen = self._is_open.new_zeros(rows, count + 1).scatter_(1, self._prompt.clamp(max=count), True)
            self._seen = seen[:, :count].contiguous()
        # This is all the randomness of `torch.multinomial`.
        noise = logits.new_empty(rows, count, dtype=torch.float32).exponential_() if self._samples else None
        left = max(settings.min_length - self._length, 0) if settings.min_length else None
        self._length += 1
        return _choose(logits, noise, self._seen, self._is_open, settings, left, self._pad, self._ends)


@fuse_quietly
def _choose(
    logits: Tensor,
    noise: Tensor | None,
    seen: Tensor | None,
    is_open: Tensor,
    settings: Settings,
    left: int | None,
    pad: int,
    ends: tuple[int, ...],
) -> tuple[Tensor, Tensor]:
    scores, ids = logits.float(), torch.arange(logits.shape[1], device=logits.device)
    if seen is not None and settings.penalty is not None:
        lowered = torch.where(scores < 0, scores * settings.penalty, scores / settings.penalty)
        scores = torch.where(seen, lowered, scores)
    if left is not None:
        scores = scores.masked_fill(_is_any(ids, ends) & (torch.full_like(ids, left) > 0), -math.inf)
    if noise is None:
        tokens, is_valid = scores.argmax(-1, keepdim=True), None
    else:
        scores = scores if settings.temperature is None else scores / settings.temperature
        tokens, best = _draw(scores, noise, settings)
        is_valid = best.isfinite()
    if seen is not None:
        seen |= ids == tokens
    tokens = torch.where(is_open, tokens, pad)
    is_open &= ~_is_any(tokens, ends)
    return tokens, tokens if is_valid is None else torch.where(is_valid, tokens, INVALID)


def _is_any(ids: Tensor, ends: tuple[int, ...]) -> Tensor:
    found = torch.zeros_like(ids, dtype=torch.bool)
    for end in ends:
        found = found | (ids == end)
    return found


def _draw(scores: Tensor, noise: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Of the tokens that the filters keep, the most probable for its noise; and the best score."""
    top_k, top_p, min_p = settings.top_k, settings.top_p, settings.min_p or 0.0
    if top_k is None and top_p is None:
        weights = (scores - (best := scores.amax(-1, keepdim=True))).exp()
        return (weights.masked_fill(weights < min_p, 0) / noise).argmax(-1, keepdim=True), best
    is_all = top_k is None or top_k >= scores.shape[1]
    top, ids = scores.sort(descending=True) if is_all else scores.topk(top_k or 0)
    own_noise, best, last = noise.gather(1, ids), top[:, :1], top[:, -1:]
    # Top-k keeps every token that ties with the last, so those are one group. It wins by its least noise.
    is_tied = scores == last
    count, weight = is_tied.sum(-1, keepdim=True, dtype=torch.float32), (last - best).exp()
    least, tied_token = torch.where(is_tied, noise, math.inf).min(-1, keepdim=True)
    weights, share = (top - best).exp().masked_fill(top == last, 0), weight
    if top_p is not None:
        # A token stays if it is the first, or those ahead of it hold less than top_p.
        above, ahead = weights.sum(-1, keepdim=True), weights.cumsum(-1) - weights
        limit = top_p * (above + count * weight)
        weights = weights.masked_fill((ahead >= limit) & (ahead > 0), 0)
        # The least of n exponentials is distributed as the least of m, times m / n.
        kept = ((limit - above) / weight).ceil().clamp((above == 0).float(), count)
        share = weight * (kept / count)
    ratio, place = (weights.masked_fill(weights < min_p, 0) / own_noise).max(-1, keepdim=True)
    return torch.where((share / least > ratio) & (weight >= min_p), tied_token, ids.gather(1, place)), best
