"""Models of subscripts, of iteration, and of the builtins that consume an iterable."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from fuselet.capture.python import hooks
from fuselet.capture.python.models import arguments, operators
from fuselet.capture.python.models.registry import by_item_method, models
from fuselet.capture.python.recorder import Recorder, type_of
from fuselet.capture.symbolic import concrete
from fuselet.runtime.instructions import MISSING

_COMPENSATES = sys.version_info >= (3, 12)
_function: Any


for _function in (operator.getitem, operator.setitem, operator.delitem):
    models(_function)(partial(by_item_method, _function, f"__{_function.__name__}__"))


@models(len)
def _len(r: Recorder, value: Any) -> Any:
    is_usual_tensor = r.guards.member(type_of(value), "__len__") is _TENSOR_LEN
    return value.size(0) if is_usual_tensor and value.dim() else by_item_method(len, "__len__", r, value)


_TENSOR_LEN = torch.Tensor.__len__


@models(operator.contains)
def _contains(r: Recorder, holder: Any, item: Any) -> bool:
    if r.guards.member(type_of(holder), "__contains__") is MISSING:
        return bool(_contains(r, list(arguments.iterable(r, holder)), item))
    return operators.truth(r, by_item_method(operator.contains, "__contains__", r, holder, item))


@models(iter)
def _iter(r: Recorder, value: Any, *sentinel: Any) -> Any:
    if sentinel:
        return iter(arguments.callback(r, value), arguments.key(r, sentinel[0], arguments.EQUAL))
    kind = type_of(value)
    if r.guards.member(kind, "__iter__") is MISSING and r.guards.member(kind, "__getitem__") is not MISSING:
        return _by_index(value, itertools.count())
    return by_item_method(iter, "__iter__", r, value)


def _by_index(sequence: Any, indices: Any) -> Iterator[Any]:
    for index in indices:
        try:
            item = hooks.apply(operator.getitem, sequence, index)
        except (IndexError, StopIteration):
            return
        yield item


@models(reversed)
def _reversed(r: Recorder, value: Any) -> Any:
    kind = type_of(value)
    if (
        r.guards.member(kind, "__reversed__") is MISSING
        and r.guards.member(kind, "__getitem__") is not MISSING
    ):
        return _by_index(value, reversed(range(r.call(len, value))))
    return by_item_method(reversed, "__reversed__", r, value)


@models(next)
def _next(r: Recorder, iterator: Any, *default: Any) -> Any:
    try:
        return by_item_method(next, "__next__", r, iterator)
    except StopIteration:
        if not default:
            raise
        return default[0]


models(hooks.itself_as_iterable)(arguments.iterable)
models(hooks.itself_as_mapping)(arguments.mapping)
models(hooks.itself_as_key)(arguments.key)
models(any)(lambda r, items: any(operators.truth(r, x) for x in arguments.iterable(r, items)))
models(all)(lambda r, items: all(operators.truth(r, x) for x in arguments.iterable(r, items)))
models(sorted)(lambda r, items, **kw: sorted(arguments.iterable(r, items), **operators.with_ordering(kw)))


def _extreme(function: Any, r: Recorder, *args: Any, **options: Any) -> Any:
    items = [arguments.iterable(r, *args)] if len(args) == 1 else args
    return function(*items, **operators.with_ordering(options))


def _fold(function: Any, step: Any, unit: int, r: Recorder, items: Any, start: Any = MISSING) -> Any:
    """Plain numbers go to `function`, whose sum of floats may be compensated."""
    items, total = list(arguments.iterable(r, items)), unit if start is MISSING else start
    if all(type(x) in (int, float, bool, str) for x in (total, *items)):
        return function(items, start=total)
    is_compensated = function is sum and _COMPENSATES and sum(type_of(x) is float for x in items) > 2
    if is_compensated and all(type(x) in operators.NUMBERS for x in (total, *items)):
        return function(concrete(items), start=concrete(total))
    return functools.reduce(partial(r.call, step), items, total)


models(min)(partial(_extreme, min))
models(max)(partial(_extreme, max))
models(sum)(partial(_fold, sum, operator.add, 0))
models(math.prod)(partial(_fold, math.prod, operator.mul, 1))


@models(itertools.accumulate)
def _accumulate(r: Recorder, iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    step = arguments.callback(r, operator.add if func is None else func)
    return itertools.accumulate(arguments.iterable(r, iterable), step, initial=initial)


@models(itertools.starmap)
def _starmap(r: Recorder, function: Any, iterable: Any) -> Any:
    return itertools.starmap(
        arguments.callback(r, function), map(hooks.iterable, arguments.iterable(r, iterable))
    )


@models(itertools.groupby)
def _groupby(r: Recorder, iterable: Any, key: Any = None) -> Any:
    def compared(item: Any) -> Any:
        return hooks.key(item if key is None else hooks.apply(key, item))

    return itertools.groupby(arguments.iterable(r, iterable), compared)
