"""Tells a call's lists from its shared arguments, and puts the results of single items back together."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fuselet.capture import trees
from fuselet.runtime.launching import require_memory
from fuselet.runtime.lists.walking import Lists, Walk, is_usable

Place = int | str
"""An argument's position or keyword."""

Item = tuple[tuple[Any, ...], dict[str, Any]]

_MAY_BE_LISTS: tuple[type[Any], ...] = (list, tuple, type({}.values()), torch.nn.ParameterList, Iterator)
# The usual types are told first, because a test against an abstract class is slow.
_NEVER_LISTS = (float, int, type(None), torch.Tensor)


class ListCall:
    """`lists` are the arguments at `places`."""

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], places: tuple[Place, ...], lists: Lists
    ) -> None:
        self.args, self.kwargs, self.places, self.lists = args, kwargs, places, lists
        self.length = len(lists[0])

    @staticmethod
    def of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ListCall:
        found: dict[Place, tuple[Any, ...]] = {}
        given: Iterator[tuple[Place, Any]] = itertools.chain(enumerate(args), kwargs.items())
        for place, value in given:
            if isinstance(value, _NEVER_LISTS) or not isinstance(value, _MAY_BE_LISTS):
                continue
            # Other tuples are dims, betas and the like.
            if not isinstance(value, tuple) or (isinstance(value[0], torch.Tensor) if value else not found):
                found[place] = tuple(value)
        if not found:
            raise TypeError(f"foreach: {name} was given no list but needs at least one")
        call = ListCall(args, kwargs, tuple(found), tuple(found.values()))
        for place, entries in found.items():
            if len(entries) != call.length:
                raise ValueError(
                    f"foreach: in {name}, {_named(place)} has length {len(entries)} "
                    f"but {_named(call.places[0])} has length {call.length}"
                )
        return call

    def item(self, index: int) -> Item:
        args, kwargs = list(self.args), self.kwargs.copy()
        for place, entries in zip(self.places, self.lists):
            if isinstance(place, int):
                args[place] = entries[index]
            else:
                kwargs[place] = entries[index]
        return tuple(args), kwargs

    def part(self, start: int, stop: int | None = None) -> ListCall:
        return ListCall(self.args, self.kwargs, self.places, tuple(each[start:stop] for each in self.lists))

    def check(self, name: str, walk: Walk) -> bool:
        """Raises if an item is ill-formed. Whether list kernels can read every tensor."""
        are_usable, seen = True, set()
        for index, signature in enumerate(walk.item_signatures()):
            if are_usable and signature in seen:
                continue
            seen.add(signature)
            self.check_item(name, index)
            for place, entries in zip(self.places, self.lists):
                if isinstance(x := entries[index], torch.Tensor) and not is_usable(x):
                    are_usable = False
                    require_memory("foreach", f"item {index} of {_named(place)} of {name}", x)
        return are_usable

    def check_item(self, name: str, index: int) -> None:
        """An item's tensors have one shape and one device. Those with no dims go with any shape."""
        entries = [(place, each[index]) for place, each in zip(self.places, self.lists)]
        tensors = [(place, x) for place, x in entries if isinstance(x, torch.Tensor)]
        shapes = [(place, tuple(x.shape)) for place, x in tensors if x.dim()]
        devices = [(place, x.device) for place, x in tensors if x.dim() or x.device.type != "cpu"]
        for what, found in (("shape", shapes), ("device", devices)):
            for place, value in found[1:]:
                if value != found[0][1]:
                    raise ValueError(
                        f"foreach: in {name}, item {index} of {_named(place)} has the {what} {value} "
                        f"but that of {_named(found[0][0])} has {found[0][1]}"
                    )


def _named(place: Place) -> str:
    return f"argument {place}"


def transposed(rows: Sequence[Any]) -> Any:
    """From each item's result to a list for each output, in the tuples and dicts that the results have."""
    first = rows[0]
    if all(row is None for row in rows):
        return None
    if all(type(row) is type(first) for row in rows):
        if isinstance(first, (tuple, list)) and not isinstance(first, torch.Size):
            if all(len(row) == len(first) for row in rows):
                return trees.like(first, [transposed(column) for column in zip(*rows)])
        elif type(first) is dict and all(row.keys() == first.keys() for row in rows):
            return {key: transposed([row[key] for row in rows]) for key in first}
    return list(rows)
