"""Replaces symbolic numbers with plain ones, in values that are about to leave the trace's sight."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Callable, Container
from typing import Any

import torch

from fuselet.capture import trees
from fuselet.capture.python import objects
from fuselet.capture.symbolic import Numbers, Symbolic

Changes = dict[int, tuple[Any, Any]]
"""By the `id` of each object to replace: the object, and what takes its place."""

NEARBY = 256
"""How many values are worth searching on the way. `recall` finds whatever lay further off."""
_DEEPEST = 32
_CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)


def replace(value: Any, convert: Callable[[Symbolic], Any], outside: Container[int], most: float) -> Any:
    """`value` with its symbolic numbers converted, in place where it can be changed.

    It searches the `most` nearest values, and no object whose `id` is in `outside`: those never hold one.
    """
    done: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> Any:
        nonlocal most
        kind = type(value)
        if issubclass(kind, Symbolic):
            return convert(value)
        if id(value) in done or id(value) in outside or depth > _DEEPEST or not _may_hold(value):
            return done.get(id(value), value)
        most -= len(value) if kind in _CONTAINERS else 1
        if most >= 0 or depth < 2:
            done[id(value)] = value
            done[id(value)] = _updated(value, lambda item: visit(item, depth + 1))
        return done.get(id(value), value)

    try:
        return visit(value, 0)
    finally:
        done.clear()  # `visit` refers to itself, and would hold the user's tensors until the next collection.


def _may_hold(value: object) -> bool:
    kind = type(value)
    if kind is slice or issubclass(kind, _CONTAINERS):
        return True
    if (
        not kind.__dictoffset__
        or objects.is_lasting(kind)
        or issubclass(kind, torch.Tensor | torch.nn.Module)
    ):
        return False
    return kind is types.SimpleNamespace or objects.is_changeable_class(kind)


def recall(numbers: Numbers) -> None:
    """Puts plain numbers wherever symbolic ones have outlived their trace."""
    changes: Changes = {id(x): (x, x.example()) for x in numbers.alive()}
    while changes:
        changes = _replace_everywhere(changes)


def _replace_everywhere(changes: Changes) -> Changes:
    """Gives the tuples that must be replaced in turn."""
    mark = object()
    olds = (mark, *(old for old, _ in changes.values()))
    ours = set(map(id, changes.values()))
    rebuilt: Changes = {}
    for holder in gc.get_referrers(*olds):
        is_ours = id(holder) in ours or (type(holder) is tuple and holder[0] is mark)
        if not is_ours:
            new = _updated(holder, lambda item: changes[id(item)][1] if id(item) in changes else item)
            if new is not holder:
                rebuilt[id(holder)] = holder, new
    return rebuilt


def _updated(holder: Any, update: Callable[[Any], Any]) -> Any:
    """`holder` with `update` applied to what it holds directly: in place, unless it cannot be changed."""
    kind = type(holder)
    if kind is slice:
        return trees.map_leaves(update, holder)
    if kind not in _CONTAINERS:
        _update_fields(holder, update)
    base: Any = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    if base is None:
        return holder
    old = [part for item in dict.items(holder) for part in item] if base is dict else [*base.__iter__(holder)]
    new = list(map(update, old))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return holder
    if base in (tuple, frozenset):
        return trees.like(holder, new)
    if base is dict:
        mapping: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        if any(a is not b for a, b in zip(old[::2], new[::2], strict=True)):
            mapping.clear(holder)
        for key, value in zip(new[::2], new[1::2], strict=True):
            mapping.__setitem__(holder, key, value)
    else:
        base.clear(holder)
        (base.update if base is set else base.extend)(holder, new)
    return holder


def _update_fields(holder: Any, update: Callable[[Any], Any]) -> None:
    kind = type(holder)
    if kind is types.CellType:
        holder.cell_contents = update(holder.cell_contents)
    elif kind is types.FunctionType and holder.__defaults__:
        holder.__defaults__ = update(holder.__defaults__)
    elif issubclass(kind, BaseException):
        holder.args = update(holder.args)
    if kind.__dictoffset__ and not issubclass(kind, type):
        _updated(object.__getattribute__(holder, "__dict__"), update)
    for base in kind.__mro__:
        for slot in vars(base).values() if vars(base).get("__slots__") else ():
            is_set = type(slot) is types.MemberDescriptorType and hasattr(holder, slot.__name__)
            if is_set and (new := update(old := slot.__get__(holder))) is not old:
                slot.__set__(holder, new)
