"""Finds out, from its first call, whether a piece of a model's own code is worth fusing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fuselet.api.fuse import fuse_quietly, is_tracing, latest_outcome
from fuselet.runtime.private.tensors import has_saved_tensor_hooks

NOTHING_TO_FUSE = "it has nothing to fuse"


class Candidate:
    """Stands in for `fn` until a verdict. Then `on_verdict(first argument)` gives what to call instead."""

    def __init__(
        self, fn: Callable[..., Any], on_verdict: Callable[[Any], Callable[..., Any]] | None = None
    ) -> None:
        self.plain, self._on_verdict = fn, on_verdict
        # The model's other code may change an input later, as in `x += block(x)`.
        self._fused = fuse_quietly(fn, recompute=False)
        self._trying = self._try
        self.is_decided = False
        self.refusal: str | None = None
        self._must_stay = False

    @property
    def chosen(self) -> Callable[..., Any]:
        """What to call from now on."""
        if not self.is_decided or self._must_stay:
            return self._trying
        return self.plain if self.refusal else self._fused

    def _try(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self.plain(*args, **kwargs)
        if self.chosen is not self._trying:
            return self._settle(args)(*args, **kwargs)
        result = self._fused(*args, **kwargs)
        if not self.is_decided and (outcome := latest_outcome(self._fused)):
            self.is_decided = True
            if outcome.refusal or outcome.writes:
                self.refusal = outcome.refusal or "it writes to a tensor that it did not make"
                # A checkpoint's second run must save the same tensors and draw the same numbers as its first.
                self._must_stay = outcome.draws_seeds or (
                    torch.is_grad_enabled() and has_saved_tensor_hooks()
                )
            elif not outcome.regions:
                self.refusal = NOTHING_TO_FUSE
            self._settle(args)
        return result

    def _settle(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        return (
            self._on_verdict(args[0]) if self._on_verdict and self.chosen is not self._trying else self.chosen
        )
