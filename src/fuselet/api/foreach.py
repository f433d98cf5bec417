"""`foreach`: a function of one item, run over lists by kernels that take all the items at once."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from fuselet import collector, config, counters
from fuselet.api.fuse import MOST_VARIANTS, Failure, FusedCallable, fuse_quietly, signature_of, unfused
from fuselet.capture import trees
from fuselet.capture.history import History
from fuselet.capture.lists.arguments import Item, ListCall, Place, transposed
from fuselet.capture.lists.dispatch import ListDispatch, NoItemPlan
from fuselet.capture.lists.item_plans import ItemPlan, ItemWords, make_item_plan
from fuselet.capture.lists.tracing import ItemTracer
from fuselet.capture.tracer import Tracer
from fuselet.errors import NotFusable, Unsupported
from fuselet.runtime import private
from fuselet.runtime.lists.memo import Memo
from fuselet.runtime.lists.native import walker
from fuselet.runtime.lists.walking import Walk, Words, is_usable
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.private.tensors import storage_identity

# Lists of one signature may come with different shared arguments by turns, as param groups do.
_DISPATCHES_PER_SIGNATURE = 4

# A dispatch and this call's pool, which it lacks if the items overlap.
_Found = tuple[ListDispatch, Words | None]


@overload
def foreach(fn: Callable[..., Any], *, strict: bool = ...) -> Callable[..., Any]: ...
@overload
def foreach(*, strict: bool = ...) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def foreach(fn: Any = None, *, strict: bool = False) -> Any:
    """Runs `fn` on each item of its list arguments, in step, and returns a list for each of its outputs.

    Other arguments are shared. Elementwise ops, in-place updates and reductions over whole tensors become
    kernels over all the items at once. Anything else runs item by item, or with `strict` raises `NotFusable`.
    """
    if fn is None:
        return functools.partial(foreach, strict=strict)
    if not callable(fn):
        raise TypeError(f"foreach: fn is a {type(fn).__name__} but must be callable")
    return Foreach(unfused(fn), strict, quiet=False)


class _ListVariants:
    """What is known of the calls that have their lists in the same places."""

    def __init__(self) -> None:
        self.item_plans: list[ItemPlan] = []
        self.dispatchs = Memo[list[ListDispatch]]()
        self.failures: dict[Hashable, Failure] = {}

    def find(self, item: Item) -> tuple[ItemPlan, ItemWords] | None:
        for item_plan in self.item_plans:
            if (reply := item_plan.launcher.call(*item)) is not None:
                return item_plan, ItemWords(*reply)
        return None


class Foreach:
    """A `quiet` one does not warn where it runs as plain torch, as the library's own ops are meant to."""

    __slots__ = ("__dict__", "__weakref__", "_fused", "_history", "_name", "_result", "_strict", "_variants")

    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any], strict: bool = False, quiet: bool = True) -> None:
        functools.update_wrapper(self, fn, updated=[])
        self._name, self._strict = getattr(fn, "__qualname__", type(fn).__name__), strict
        self._fused = fuse_quietly(fn) if quiet else FusedCallable(fn, strict, recompute=True)
        self._history = History()
        self._variants: dict[tuple[Place, ...], _ListVariants] = {}
        self._result: Any = ...

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(ListCall.of(self._name, args, kwargs), stacked=False)

    def stacked(self, /, *args: Any) -> Any:
        """For outputs with no dims and one dtype: gives each as a vector, which takes one allocation."""
        return self._call(ListCall.of(self._name, args, {}), stacked=True)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> Any:
        """A decorated function goes by its name, as a plain one does."""
        found: Any = sys.modules.get(getattr(self, "__module__", ""))
        for name in self._name.split("."):
            found = getattr(found, name, None)
        return self._name if found is self else (Foreach, (self.__wrapped__, self._strict, False))

    def _call(self, call: ListCall, *, stacked: bool) -> Any:
        if call.length == 0:
            return trees.map_leaves(lambda leaf: None if leaf is None else [], self._result)
        if is_dynamo_compiling():
            return _joined(self._loop(call), stacked)
        variants = self._variants.get(call.places) or self._variants.setdefault(call.places, _ListVariants())
        walk = walker().walk(call.lists)
        for dispatch in variants.dispatchs.get(walk) or ():
            if answers := dispatch.confirm(call):
                return self._follow(dispatch, call, dispatch.pool(walk, answers), stacked)
        rows, rest, found = self._prepare(call, walk, variants)
        if found and not rows:
            return self._follow(found[0], call, found[1], stacked)
        return _joined(rows + self._rows(rest, found), stacked)

    def _follow(self, dispatch: ListDispatch, call: ListCall, pool: Words | None, stacked: bool) -> Any:
        if pool is None:
            return _joined(self._loop(call), stacked)
        return dispatch.assemble(call, dispatch.run(call, pool, self._one, stacked=stacked))

    def _rows(self, call: ListCall, found: _Found | None) -> list[Any]:
        """Each item's result."""
        if found is None or found[1] is None:
            return self._loop(call)
        outputs = found[0].run(call, found[1], self._one, stacked=False)
        return [found[0].assemble(call, outputs, index) for index in range(call.length)]

    def _one(self, item: Item) -> Any:
        args, kwargs = item
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        count = private.function_mode_count()
        if count and isinstance(outer := private.function_mode_at(count - 1), Tracer) and outer.is_recording:
            return outer.inline(id(self), self.__wrapped__, args, kwargs, strict=self._strict)
        return self._fused(*args, **kwargs)

    def _loop(self, call: ListCall) -> list[Any]:
        return [self._one(call.item(index)) for index in range(call.length)]

    def _prepare(
        self, call: ListCall, walk: Walk, variants: _ListVariants
    ) -> tuple[list[Any], ListCall, _Found | None]:
        """Traces what has no item plan. A trace may run its item, so the items before it are run first.

        Gives the results of those that have run, the call that is left, and its dispatch if it has one.
        """
        state, rows = ThreadModes.current(), list[Any]()
        if state.intercepted:
            for index in range(call.length):
                call.check_item(self._name, index)
        if state.intercepted or not call.check(self._name, walk) or config.is_disabled():
            return rows, call, None
        while True:
            try:
                return rows, call, self._dispatch(call, walk, variants)
            except NoItemPlan as missing:
                (index,) = missing.args
            key = _kind_of(call.item(index))
            if (failure := variants.failures.get(key)) and not failure.is_due():
                return rows, call, None
            if index:
                head, call = call.part(0, index), call.part(index)
                done, rest, found = self._prepare(head, walker().walk(head.lists), variants)
                rows += done + self._rows(rest, found)
                walk = walker().walk(call.lists)
            if ran := self._trace(call, state, variants):
                if len(variants.failures) >= MOST_VARIANTS:
                    variants.failures.clear()
                variants.failures.setdefault(key, Failure(0))
                return rows + ran, call.part(1), None

    def _dispatch(self, call: ListCall, walk: Walk, variants: _ListVariants) -> _Found:
        dispatch = ListDispatch(call, walk, variants.find)
        variants.dispatchs.put(
            walk, [dispatch, *(variants.dispatchs.get(walk) or ())][:_DISPATCHES_PER_SIGNATURE]
        )
        self._result, answers = dispatch.result, dispatch.confirm(call)
        return dispatch, dispatch.pool(walk, answers) if answers else None

    def _trace(self, call: ListCall, state: ThreadModes, variants: _ListVariants) -> list[Any]:
        """Adds a plan for the first item. Failing that it runs the item, and gives its result in a list."""
        counters.count("traces")
        with collector.paused():
            tracer = ItemTracer(state, self._history, strict=self._strict)
            result = tracer.run(self.__wrapped__, *call.item(0))
            try:
                devices = (x.device for each in call.lists if isinstance(x := each[0], torch.Tensor))
                item_plan = make_item_plan(tracer, call.places, next(devices, torch.device("cpu")))
                if item_plan.launcher.call(*call.item(0)) is None:
                    raise Unsupported("its own guards do not hold")
                variants.item_plans = [item_plan, *variants.item_plans[: MOST_VARIANTS - 1]]
                return []
            except Unsupported as reason:
                message = f"foreach: {self._name} runs item by item, because {reason}"
                if self._strict:
                    raise NotFusable(message) from None
                if config.debug_level():
                    print(f"fuselet: {message}", file=sys.stderr)
                tracer.catch_up()
                return [result]
            finally:
                tracer.close()


def _kind_of(item: Item) -> Hashable:
    """What most often decides whether a function can be list kernels."""
    tensors = [x for x in (*item[0], *item[1].values()) if isinstance(x, torch.Tensor)]
    layouts = tuple((x.requires_grad, *(min(size, 2) for size in x.shape)) for x in tensors)
    storages = {storage_identity(x) for x in tensors if is_usable(x)}
    return signature_of(*item), torch.is_grad_enabled(), layouts, len(storages)


def _joined(rows: list[Any], stacked: bool) -> Any:
    if not stacked:
        return transposed(rows)
    return tuple(map(torch.stack, zip(*rows))) if isinstance(rows[0], tuple) else torch.stack(rows)
