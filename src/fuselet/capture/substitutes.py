"""Torch functions that have no rule, but that one of fuselet's library ops does better for some arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Function = Callable[..., Any]

# Given the real arguments, a chooser may name a function to call with them instead. A replay calls that
# function whatever the sizes are then, so it must be right for all of them.
_CHOOSERS: dict[Function, Callable[..., Function | None]] = {}


def find(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function | None:
    chooser = _CHOOSERS.get(func)
    return chooser(*args, **kwargs) if chooser else None
