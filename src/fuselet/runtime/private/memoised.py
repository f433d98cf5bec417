"""What the standard library remembers out of sight: the results of `lru_cache`, and a logger's verdicts."""

from __future__ import annotations

import functools
import gc
import itertools
from typing import Any

Memoised: type = type(functools.cache(id))

LOGGER_STATE = ("disabled", "level", "parent", "_cache")
"""The attributes that decide whether a `logging.Logger` drops a message."""


def contents(function: Any) -> tuple[dict[Any, Any], list[Any]] | None:
    """Its table and results, as the garbage collector is told them. None if they are kept otherwise."""
    parts, info = gc.get_referents(function), function.cache_info()
    tables = [part for part in parts if type(part) is dict and part is not vars(function)]
    if not tables or len(tables[-1]) != info.currsize:
        return None
    table = tables[-1]
    if info.maxsize is None or not table:
        return table, list(table.values())
    # The table of a bounded cache holds links. Each shows its key, its result and then its own type.
    link = type(next(iter(table.values())))
    results = [result for result, kind in itertools.pairwise(parts) if kind is link][: len(table)]
    return (table, results) if len(results) == len(table) else None
