"""The nests of tuples, lists, dicts and slices that torch functions take and return."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch


def like(original: Sequence[Any], items: list[Any]) -> Any:
    """A tuple or list of `original`'s type, named tuples and `torch.Size` included."""
    kind: Any = type(original)
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to its leaves. A container whose leaves all stay is not copied."""
    kind = type(value)
    if issubclass(kind, tuple | list):
        items = [map_leaves(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return tuple(items) if kind.__name__ == "Size" and not _all_ints(items) else like(value, items)
    if kind is dict:
        entries = {key: map_leaves(function, item) for key, item in value.items()}
        return value if all(entries[key] is item for key, item in value.items()) else entries
    if kind is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def _all_ints(items: list[Any]) -> bool:
    return all(isinstance(item, int) for item in items)


def reachable(value: Any) -> Iterator[Any]:
    """The leaves of a user's value, in no order. It may be of any depth, and contain itself."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if not issubclass(type(value), tuple | list | dict):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            pending += dict.values(value) if isinstance(value, dict) else value


def leaves(value: Any) -> Iterator[Any]:
    kind: Any = type(value)
    if kind is dict or issubclass(kind, tuple | list):
        for item in value.values() if kind is dict else value:
            yield from leaves(item)
    elif kind is slice:
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]
