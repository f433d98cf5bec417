"""Chooses each row's next token on the device, as transformers' own processors would."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fuselet.api.fuse import fuse_quietly
from fuselet.integrations.decoding.processors import Settings

INVALID = -1
"""Stands for the token of a row whose probabilities are not numbers."""


class _Rows(NamedTuple):
    """Which rows have not ended, and which tokens each has held, if those have a penalty."""

    is_open: Tensor
    seen: Tensor | None
    pad: int
    ends: tuple[int, ...]


class Sampler:
    """The state of a batch's rows stays on the device, so that nothing waits for a token."""

    def __init__(self, settings: Settings, samples: bool, prompt: Tensor, ends: list[int], pad: int) -> None:
        self._settings, self._samples, self._prompt = settings, samples, prompt
        self._rows = _Rows(prompt.new_ones(len(prompt), 1, dtype=torch.bool), None, pad, tuple(ends))
        self._length = prompt.shape[1]

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens for the model, and the same with `INVALID` for the host."""
        settings, rows, count = self._settings, self._rows, logits.shape[1]
        if settings.penalty is not None and rows.seen is None:
            seen = rows.is_open.new_zeros(len(logits), count + 1).scatter_(
                1, self._prompt.clamp(max=count), True
            )
            rows = self._rows = rows._replace(seen=seen[:, :count].contiguous())
        left = max(settings.min_length - self._length, 0) if settings.min_length else None
        self._length += 1
        if not self._samples:
            return _choose_best(logits, rows, settings, left)
        # This is all the randomness of `torch.multinomial`: it takes the most probable token for its noise.
        noise = logits.new_empty(logits.shape, dtype=torch.float32).exponential_()
        if settings.top_k is None and settings.top_p is None:
            return _draw_from_all(_scores(logits, rows, settings, left), noise, rows, settings)
        # Apart, the draw reads top-k's results. Fused, it would repeat their chain of gathers.
        return _draw_from_top(*_top(logits, rows, settings, left), noise, rows, settings)


@fuse_quietly
def _scores(logits: Tensor, rows: _Rows, settings: Settings, left: int | None) -> Tensor:
    """No row may end while there are tokens `left` to make."""
    scores, ids = logits.float(), torch.arange(logits.shape[1], device=logits.device)
    if rows.seen is not None and settings.penalty is not None:
        lowered = torch.where(scores < 0, scores * settings.penalty, scores / settings.penalty)
        scores = torch.where(rows.seen, lowered, scores)
    if left is not None:
        scores = scores.masked_fill(_is_any(ids, rows.ends) & (torch.full_like(ids, left) > 0), -math.inf)
    return scores if settings.temperature is None else scores / settings.temperature


@fuse_quietly
def _choose_best(logits: Tensor, rows: _Rows, settings: Settings, left: int | None) -> tuple[Tensor, Tensor]:
    return _accept(_scores(logits, rows, settings, left).argmax(-1, keepdim=True), None, rows)


@fuse_quietly
def _draw_from_all(scores: Tensor, noise: Tensor, rows: _Rows, settings: Settings) -> tuple[Tensor, Tensor]:
    weights = (scores - (best := scores.amax(-1, keepdim=True))).exp()
    ratios = weights.masked_fill(weights < (settings.min_p or 0.0), 0) / noise
    return _accept(ratios.argmax(-1, keepdim=True), best, rows)


@fuse_quietly
def _top(logits: Tensor, rows: _Rows, settings: Settings, left: int | None) -> tuple[Tensor, Tensor, Tensor]:
    scores, count = _scores(logits, rows, settings, left), settings.top_k
    top, ids = (
        scores.sort(descending=True) if count is None or count >= scores.shape[1] else scores.topk(count)
    )
    return scores, top, ids


@fuse_quietly
def _draw_from_top(
    scores: Tensor, top: Tensor, ids: Tensor, noise: Tensor, rows: _Rows, settings: Settings
) -> tuple[Tensor, Tensor]:
    best, last, min_p = top[:, :1], top[:, -1:], settings.min_p or 0.0
    # Top-k keeps every token that ties with its last, so those are a group, with their least noise.
    is_tied = scores == last
    count = is_tied.sum(-1, keepdim=True, dtype=torch.float32)
    least, tied_token = torch.where(is_tied, noise, math.inf).min(-1, keepdim=True)
    weights = (top - best).exp().masked_fill(top == last, 0)
    share = weight = (last - best).exp()
    if settings.top_p is not None:
        # A token stays if it is the first, or those ahead of it hold less than top_p.
        above, ahead = weights.sum(-1, keepdim=True), weights.cumsum(-1) - weights
        limit = settings.top_p * (above + count * weight)
        weights = weights.masked_fill((ahead >= limit) & (ahead > 0), 0)
        # The least of n exponentials is distributed as the least of m, times m / n.
        kept = ((limit - above) / weight).ceil().clamp((above == 0).float(), count)
        share = weight * (kept / count)
    ratios = weights.masked_fill(weights < min_p, 0) / noise.gather(1, ids)
    ratio = ratios.amax(-1, keepdim=True)
    token = torch.where(ratios == ratio, ids, 0).amax(-1, keepdim=True)
    return _accept(torch.where((share / least > ratio) & (weight >= min_p), tied_token, token), best, rows)


def _accept(tokens: Tensor, best: Tensor | None, rows: _Rows) -> tuple[Tensor, Tensor]:
    if rows.seen is not None:
        rows.seen.logical_or_(torch.arange(rows.seen.shape[1], device=tokens.device) == tokens)
    tokens = torch.where(rows.is_open, tokens, rows.pad)
    rows.is_open.logical_and_(~_is_any(tokens, rows.ends))
    return tokens, tokens if best is None else torch.where(best.isfinite(), tokens, INVALID)


def _is_any(ids: Tensor, ends: tuple[int, ...]) -> Tensor:
    found = torch.zeros_like(ids, dtype=torch.bool)
    for end in ends:
        found = found | (ids == end)
    return found
