"""Chooses each row's next token as transformers' own processors would, in a few kernels and with no sort."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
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

_BLOCK = 512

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
        weights, best = _weights(scores, settings)
        tokens, is_valid = (weights / noise).argmax(-1, keepdim=True), best.isfinite()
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


def _count_before(marks: Tensor) -> Tensor:
    """In two levels, since one scan of a long row would leave most of a GPU idle."""
    count = marks.shape[1]
    blocks: Tensor = F.pad(marks.int(), (0, _BLOCK - count % _BLOCK)).unflatten(1, (-1, _BLOCK))
    totals = blocks.sum(-1, keepdim=True, dtype=torch.int32)
    earlier: Tensor = totals.cumsum(1, dtype=torch.int32) - totals
    return (earlier + blocks.cumsum(-1, dtype=torch.int32) - blocks).flatten(1)[:, :count]


def _weights(scores: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """The probabilities of the tokens that the filters keep, relative to the best; and the best score."""
    top_k, top_p = settings.top_k, settings.top_p
    if top_k is None and top_p is None:
        top = scores.amax(-1, keepdim=True)
    elif top_k is None or top_k >= scores.shape[1]:
        top = scores.sort(descending=True).values
    else:
        top = scores.topk(top_k).values
    best = top[:, :1]
    weights = (scores - best).exp()
    if top_k is not None:
        weights = weights.masked_fill(scores < top[:, -1:], 0)
    if top_p is not None:
        # A token stays if those ahead of it hold less than top_p. Of equal scores, the first is ahead.
        limit, shares = top_p * weights.sum(-1, keepdim=True), (top - best).exp()
        is_kept = shares.cumsum(-1) - shares < limit
        least = torch.where(is_kept, top, best).amin(-1, keepdim=True)
        above = shares.masked_fill(top <= least, 0).sum(-1, keepdim=True)
        is_tied = scores == least
        ahead = _count_before(is_tied)
        is_in = is_tied & ((ahead == 0) | (above + ahead * (least - best).exp() < limit))
        weights = torch.where((scores > least) | is_in, weights, 0)
    if settings.min_p is not None:
        weights = weights.masked_fill(weights < settings.min_p, 0)
    return weights, best
