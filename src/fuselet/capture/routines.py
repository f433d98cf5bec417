"""Traces a model into routines: one for the whole, which calls one for each kind of layer.

Tracing and planning then cost the same for 80 layers as for two.
"""

from __future__ import annotations

import contextvars
import functools
import operator
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fuselet import collector, counters
from fuselet.capture import blas, replay
from fuselet.capture.history import History
from fuselet.capture.python import frames, hooks
from fuselet.capture.python.models.registry import models
from fuselet.capture.python.recorder import Recorder
from fuselet.capture.python.sources import Source
from fuselet.capture.symbolic import Symbolic
from fuselet.capture.tape import CallStep, Effect, Log, Modes, TorchCall
from fuselet.capture.tracer import Tracer
from fuselet.capture.values.real import AliasSet, why_foreign
from fuselet.records import NamedTuple
from fuselet.runtime import private
from fuselet.runtime.executable import Routine, missed
from fuselet.runtime.instructions import MISSING
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.private.tensors import without_top_mode

Redirect = Callable[[Any], Any]

_MOST_ROUTINES = 256


class Traces(NamedTuple):
    """What one trace gave. Without a `routine`, `note` says why; with one, it names a call left to torch."""

    result: Any
    routine: Routine | None
    note: str | None
    variables: frozenset[object] = frozenset()
    """The context variables that it read."""


class ModelTracer:
    """`redirect` gives what to trace in place of a callable."""

    def __init__(self, name: str, redirect: Redirect) -> None:
        self._name, self._redirect, self._history = name, redirect, (History(), History())
        self._layers: list[Traces] = []
        self._lock = threading.RLock()
        self.outlines = True
        """Whether layers are routines of their own. If they cannot be, they are traced with the rest."""

    def trace(self, fn: Callable[..., Any], args: tuple[Any, ...], layers: Iterable[object]) -> Traces:
        chosen, token = frozenset(map(id, layers)), blas.avoided.set(True)
        try:
            with self._lock, collector.paused():
                outlines = self.outlines
                traces = self._trace(fn, args, {}, chosen if outlines else frozenset(), self._history[0])
                self.outlines |= not (outlines or traces.routine)  # Then the layers were not the cause.
                return traces
        finally:
            blas.avoided.reset(token)

    def _trace(
        self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], layers: frozenset[int], history: History
    ) -> Traces:
        counters.count("traces")
        state = ThreadModes.current()
        tracer = Tracer(state, history, strict=False, recompute=True)
        tape, notes = tracer.trace.tape, list[str]()
        tape.name, tape.log = self._name, Log()

        def redirect(function: Any) -> Any:
            if id(function) in layers and _may_outline(tracer, function):
                return functools.partial(_outlined, functools.partial(self._layer, tracer, notes), function)
            return self._redirect(function)

        tracer.python.redirect = redirect
        try:
            result = tracer.run(fn, args, kwargs)
            reason = tracer.fallback or tape.unrepeatable or (tape.is_random and "it draws random numbers")
            if reason:
                return Traces(result, None, f"{tracer.location}: {reason}" if tracer.location else reason)
            if layers and tape.effect:
                # A layer may miss after the write, and then the write would be made twice.
                if not tape.only_launches:
                    self.outlines = False
                    return Traces(result, None, "it writes to a tensor outside its layers")
                for step in tape.steps:  # But it is only ever recorded, which runs no kernel.
                    step.effect = Effect.NONE
            program = replay.build(tracer.trace, state, tracer.result_template, lambda *_: missed)
            calls = (each for each in tape.log.forward if isinstance(each, TorchCall))
            notes += (f"{each.line}: {each.name} runs in torch: {each.why}" for each in calls)
            routine = Routine(program, only_launches=tape.only_launches)
            return Traces(result, routine, next(iter(notes), None), _variables(tracer.trace.guards.sources))
        finally:
            tracer.close()

    def _layer(self, outer: Tracer, notes: list[str], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a layer as a routine, and adds the call to the `outer` trace."""
        trace = outer.trace
        args, kwargs = outer.python.plain((args, kwargs))
        with without_top_mode():
            with private.without_function_modes():
                outer.on_foreign_call()
                template = trace.tensors.template((args, kwargs))
            with outer.python.suspended():
                traces = self._run_layer(args, kwargs)
        with private.without_function_modes():
            is_plain = _is_plain(traces.result)
        # A replay sets none of the variables that the code around the layer has set.
        is_apart = traces.variables.isdisjoint(_variables(trace.guards.changes()))
        if not (traces.routine and is_plain and is_apart) or trace.tape.unrepeatable:
            self.outlines = False
            outer.give_up(traces.note or "its layers share Python's state")
            return traces.result
        notes += filter(None, [traces.note])
        with private.without_function_modes():
            slots = _slots(outer, traces.result)
        computes = not traces.routine.only_launches
        trace.tape.add(CallStep(traces.routine, template, result=slots, computes=computes))
        return traces.result

    def _run_layer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traces:
        for traces in self._layers:
            if traces.routine and (result := traces.routine(args, kwargs)) is not MISSING:
                return traces._replace(result=result)
        traces = self._trace(_call, args, kwargs, frozenset(), self._history[1])
        if traces.routine:
            self._layers = [traces._replace(result=None), *self._layers[: _MOST_ROUTINES - 1]]
        return traces


def _call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)


def _may_outline(tracer: Tracer, layer: object) -> bool:
    trace = tracer.trace
    is_as_it_was = all(_variables([source]) for source in trace.guards.changes())
    is_usual = Modes.current() == trace.tape.modes and not frames.may_catch(tracer.python)
    return is_as_it_was and is_usual and id(layer) in trace.guards.objects


def _variables(sources: Iterable[Source]) -> frozenset[object]:
    reads = (x for x in sources if x.parent and x.parent.value is contextvars.ContextVar.get)
    return frozenset(source.key[0].value for source in reads if source.kind == "call")


def _is_plain(result: Any) -> bool:
    if type(result) in (tuple, list):
        return all(map(_is_plain, result))
    return result is None or (isinstance(result, torch.Tensor) and not why_foreign(result))


def _slots(tracer: Tracer, result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(_slots(tracer, item) for item in result)
    if result is None:
        return None
    tensors = tracer.trace.tensors
    known = tensors.lookup(result) or tensors.add(result, AliasSet(private=False))
    known.is_checked = True  # so that the layer's MISSING is a miss
    return known


def _outlined(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return run(*args, **kwargs)


@models(_outlined)
def _unfollowed(r: Recorder, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return run(*args, **kwargs)


def of_layer(items: list[Any], index: int) -> Any:
    """`items[index]`. A trace takes no note of which index it is, so that layers share their routine."""
    return items[index]


@models(of_layer)
def _of_layer(r: Recorder, items: list[Any], index: Any) -> Any:
    if isinstance(index, Symbolic) and index.origin and (source := r.guards.source_of(items)):
        return r.guards.result(operator.getitem, source, index.origin.source)
    return hooks.apply(operator.getitem, items, index)
