"""Puts plain numbers and real tensors where a symbolic number or a proxy would be found out."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Callable
from typing import Any

import torch

from fuselet.capture import trees
from fuselet.capture.python import bytecode
from fuselet.capture.symbolic import Numbers, Symbolic
from fuselet.capture.trace import Trace
from fuselet.runtime import private
from fuselet.runtime.private import frames

Changes = dict[int, tuple[Any, Any]]
"""By the `id` of each object to replace: the object, and what takes its place."""

_DEEPEST = 32


def before_type_tests(trace: Trace, frame: types.FrameType, typed: frozenset[str]) -> None:
    """For a frame that is about to test the exact types of `typed`."""
    variables = dict(frame.f_locals)
    if not typed.issubset(variables):
        trace.loans.pin_all()
    is_any_number = bytecode.ANYTHING in typed or bytecode.ANY_NUMBER in typed
    trace.numbers.open &= not is_any_number
    for name, value in variables.items():
        if (is_any_number or name in typed) and (unmasked := plain(value, Symbolic.pin)) is not value:
            frames.set_variables(frame, {name: unmasked})
        if bytecode.ANYTHING in typed or name in typed:
            with private.without_function_modes():
                trace.flusher.flush(x for x in trees.reachable(value) if isinstance(x, torch.Tensor))


def plain(value: Any, convert: Callable[[Symbolic], Any]) -> Any:
    """`value` with its symbolic numbers converted. Lists and dicts stay the same objects."""
    done: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> Any:
        kind = type(value)
        if issubclass(kind, Symbolic):
            return convert(value)
        if depth < _DEEPEST and id(value) not in done and (kind in (list, dict) or issubclass(kind, tuple)):
            done[id(value)] = value
            done[id(value)] = _updated(value, lambda item: visit(item, depth + 1))
        return done.get(id(value), value)

    return visit(value, 0)


def recall(numbers: Numbers) -> None:
    """Puts plain numbers wherever the function has stored symbolic ones."""
    changes: Changes = {id(x): (x, numbers.example(x.number)) for x in numbers.alive()}
    while changes:
        changes = _replace(changes)


def _replace(changes: Changes) -> Changes:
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
    if issubclass(kind, dict):
        old = [part for item in dict.items(holder) for part in item]
    elif issubclass(kind, tuple | frozenset | list | set | collections.deque):
        old = list(holder)
    else:
        _update_fields(holder, update)
        return holder
    new = list(map(update, old))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return holder
    if issubclass(kind, tuple | frozenset):
        return trees.like(holder, new)
    if issubclass(kind, dict):
        mapping: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        if any(a is not b for a, b in zip(old[::2], new[::2], strict=True)):
            mapping.clear(holder)
        for key, value in zip(new[::2], new[1::2], strict=True):
            mapping.__setitem__(holder, key, value)
    else:
        holder.clear()
        (holder.update if issubclass(kind, set) else holder.extend)(new)
    return holder


def _update_fields(holder: Any, update: Callable[[Any], Any]) -> None:
    kind = type(holder)
    if kind is types.CellType:
        holder.cell_contents = update(holder.cell_contents)
    elif kind is types.FunctionType and holder.__defaults__:
        holder.__defaults__ = update(holder.__defaults__)
    elif issubclass(kind, BaseException):
        holder.args = update(holder.args)
    if kind.__dictoffset__:
        _updated(object.__getattribute__(holder, "__dict__"), update)
    for base in kind.__mro__:
        for slot in vars(base).values() if vars(base).get("__slots__") else ():
            if type(slot) is types.MemberDescriptorType and hasattr(holder, slot.__name__):
                slot.__set__(holder, update(slot.__get__(holder)))
