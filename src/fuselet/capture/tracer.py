"""Runs a function once, sending each torch call to a rule or to torch, and watching its Python."""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuselet import config
from fuselet.capture import rules, trees
from fuselet.capture.calls import natures, queries, substitutes
from fuselet.capture.calls.eager import AUTOGRAD_NAMES, EagerCall
from fuselet.capture.calls.lazy import LazyCalls
from fuselet.capture.calls.natures import Nature
from fuselet.capture.python import bytecode, unmasking
from fuselet.capture.python.loans import History
from fuselet.capture.python.watcher import Watcher
from fuselet.capture.symbolic import KnowsSymbols, concrete
from fuselet.capture.tape import Effect
from fuselet.capture.tensors.known import DISABLED, Known, why_foreign
from fuselet.capture.trace import Trace
from fuselet.capture.trees import tensors_in
from fuselet.errors import NotFusable, Unsupported
from fuselet.runtime import private
from fuselet.runtime.private import custom_functions, frames
from fuselet.runtime.private.tensors import (
    has_saved_tensor_hooks,
    without_saved_tensor_hooks,
    without_top_mode,
)
from fuselet.runtime.state import State

MOST_CALLS = 100_000

# A replay sets the grad mode for each step, and a fused kernel has no place for the ranges of a profiler.
_PASSED_ON = ("_set_grad_enabled", "_record_function")


def follow(
    make_tracer: Callable[[], Tracer], fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tracer, Any]:
    """Traces one call. Code that demands exact types refuses symbolic numbers, and then gets plain ones."""
    tracer = make_tracer()
    try:
        return tracer, tracer.run(fn, args, kwargs)
    except TypeError:
        if not (tracer.trace.numbers.were_issued and tracer.has_left_no_mark):
            raise
    tracer.close()
    history = tracer.trace.history
    history.forbids_symbols = True
    try:
        tracer = make_tracer()
        return tracer, tracer.run(fn, args, kwargs)
    except BaseException:
        history.forbids_symbols = False  # The numbers were not to blame.
        raise


class Tracer(KnowsSymbols):
    """Once it gives up, `fallback` says why, and the rest of the function runs as plain torch."""

    def __init__(self, state: State, history: History, *, strict: bool, recompute: bool) -> None:
        super().__init__()
        self.state, self.strict = state, strict
        self.obeys_strict = True
        """Whether a strict function inside this one may raise."""
        self.trace = Trace(history, self._on_escape, recompute=recompute)
        self.fallback: str | None = None
        self.location: str | None = None
        self.result_template: Any = None
        self.has_left_no_mark = False
        """Whether the function raised before it did anything that running it again would repeat."""
        devices = [mode for mode in state.function_modes if isinstance(mode, torch.device)]
        self._lazy = LazyCalls(self.trace, devices[-1] if devices else torch.device("cpu"))
        self._watcher, self._thread = Watcher(self), threading.get_ident()
        self._refusal: NotFusable | None = None
        self._applying: tuple[EagerCall, Callable[..., Any]] | None = None
        self._calls, self._has_run_python = 0, False

    def run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace = self.trace
        trace.numbers.open &= not inspect.isgeneratorfunction(fn)  # Its frame would outlive the trace.
        try:
            with private.without_function_modes():
                root = trace.reads.start(fn, args, kwargs)
            with self:
                self._watcher.start()
                try:
                    result = self._watcher.call(fn, trace.loans.current(root), kwargs)
                finally:
                    self._watcher.stop()
            with private.without_function_modes():
                result = self._finish(result)
        except BaseException:
            # The traceback's frames hold proxies, and eager would have made its writes by now.
            with (
                contextlib.suppress(Exception),
                private.without_function_modes(),
            ):
                with without_saved_tensor_hooks():
                    trace.flusher.flush()
                self.has_left_no_mark = self._is_unnoticed()
            raise
        finally:
            trace.loans.take_back()
            trace.numbers.open = False
            unmasking.recall(trace.numbers)
        if self._refusal:
            raise self._refusal
        return result

    def _is_unnoticed(self) -> bool:
        tape = self.trace.tape
        is_noticed = self.fallback or tape.unrepeatable or tape.effect or has_saved_tensor_hooks()
        return not (is_noticed or self.trace.reads.changed() or State.current() != self.state)

    def close(self) -> None:
        """Lets go of the user's objects now: the parts of a trace refer to each other."""
        self.trace.close()
        self.result_template = None

    @property
    def is_recording(self) -> bool:
        return self.fallback is None and self._applying is None

    def inline(self, owner: int, fn: Callable[..., Any], args: Any, kwargs: Any, *, strict: bool) -> Any:
        """Traces a fused function that this one calls as a part of it. `owner` is its `id`."""
        if source := self.trace.reads.objects.get(owner):
            with private.without_function_modes():
                self.trace.reads.attribute(source, "__wrapped__")
        outer, self.strict = self.strict, self.strict or (strict and self.obeys_strict)
        try:
            return self._watcher.call(fn, args, kwargs)
        finally:
            self.strict = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_recording:
            return self._pass_on(func, args, kwargs)
        if not self._watcher.pause():
            self._forbid_replay("another profiler or debugger hid part of it")
        try:
            return self._call(func, args, kwargs)
        finally:
            self._watcher.resume()

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, why = natures.name_of(func), "it has no rule"
        if name.startswith(_PASSED_ON):
            return func(*args, **kwargs)
        with private.without_function_modes():
            self.trace.reads.tensor_method(func)
            if reason := self._why_unseen(tensors_in((args, kwargs))):
                self._give_up(reason)
            elif (answer := queries.answer(self.trace, func, name, args, kwargs)) is not queries.UNANSWERED:
                return answer
            elif rule := rules.find(func):
                try:
                    result = self._lazy.call(rule, func, args, kwargs, strict=self.strict)
                except Unsupported as error:
                    why = str(error)
                else:
                    if self._watcher.tests_any_type():
                        self.trace.flusher.flush(tensors_in(result))
                    return result
            elif func.__name__ == "__get__" and name != "data":
                self._give_up(f"it reads a tensor's {name}")
        if self.fallback:
            return self._pass_on(func, args, kwargs)
        return self._call_torch(func, args, kwargs, why)

    def _pass_on(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call that is not recorded may still overwrite what a region has saved for backward."""
        if self.trace.regions.has_saved:
            with private.without_function_modes():
                for tensor in natures.written(natures.classify(func, args, kwargs), args, kwargs):
                    if why_foreign(tensor) is None:
                        self.trace.regions.protect_storage(tensor)
        return func(*concrete(args), **concrete(kwargs))

    def _why_unseen(self, tensors: Sequence[torch.Tensor]) -> str | None:
        """Why a replay would not do what this call does."""
        self._calls += 1
        if self._calls > MOST_CALLS:
            return f"it makes more than {MOST_CALLS} torch calls"
        now, before = State.current(), self.state
        is_same = (now.function_modes, now.default_dtype) == (before.function_modes, before.default_dtype)
        if (
            now.intercepted
            or not is_same
            or torch.is_inference_mode_enabled() != self.trace.tape.modes.inference
        ):
            return "it changes one of torch's modes"
        ledger, proxies = self.trace.ledger, self.trace.proxies
        new = (x for x in tensors if x not in proxies and not ledger.lookup(x))
        return next(filter(None, map(why_foreign, new)), None)

    def _call_torch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], why: str) -> Any:
        with private.without_function_modes():
            nature = natures.classify(func, args, kwargs)
            if nature.is_opaque and nature.effect is Effect.HIDDEN:
                self._check_what_it_reads(nature.name)
            call = EagerCall(self.trace, nature, args, kwargs)
            if substitute := substitutes.find(self.trace, func, call.args, call.kwargs, strict=self.strict):
                func, why = substitute.function, substitute.why_in_torch or ""
                nature = nature._replace(computes=bool(why))
        if self._watcher.is_in_try():
            self._forbid_replay(f"it may catch an error from {nature.name}")
        if self.strict and nature.computes and nature.effect is Effect.WRITE:
            call.rehearse(func)  # Eager's own error comes first.
            self._refuse(f"{nature.name} would run in torch: {why}")
        try:
            result = func(*call.args, **call.kwargs)
        except Exception as error:
            self._abandon(f"{nature.name} raised {type(error).__name__}")
            raise
        with private.without_function_modes():
            if result is NotImplemented:
                return result
            if nature.is_opaque:
                self._lazy.forget_seeds()
            if self.trace.tape.graphs is not None and not nature.computes and hasattr(func, "planners"):
                self.trace.tape.graphs += func.planners(*call.args, **call.kwargs)
            if reason := call.record(func, result):
                self._give_up(reason)
            elif nature.computes and (nature.effect or call.makes_memory(result)):
                self._note_torch_call(nature.name, why)
        return result

    def _check_what_it_reads(self, name: str) -> None:
        """Before a call that runs a user's Python on a replay too, where the function's own does not run."""
        if not self.trace.tape.unrepeatable and (changed := self.trace.reads.changed()):
            self._forbid_replay(f"it changes {changed}, which {name} may read")

    def _note_torch_call(self, name: str, why: str) -> None:
        self.trace.tape.torch_calls.append((name, why))
        if config.debug_level():
            print(f"fuselet: {name} runs in torch: {why}", file=sys.stderr)
        if self.strict:
            self._refuse(f"{name} would run in torch: {why}")

    def _finish(self, result: Any) -> Any:
        trace = self.trace
        if self.fallback is None:
            returned = set(map(id, trees.reachable(result)))
            if any(id(x) not in returned for x in trace.proxies.alive()):
                gc.collect(0)  # A proxy that only a dead cycle holds needs no value.
            trace.flusher.flush()
            self.result_template = trace.ledger.template(result)
            for known in trees.leaves(self.result_template):
                if isinstance(known, Known):
                    known.family.private = False
            trace.regions.keep_copies()
            if changed := trace.reads.changed():
                trace.history.forbids_symbols |= bool(trace.loans.symbols)
                self._forbid_replay(f"it changes {changed}")
            if State.current() != self.state:
                self._forbid_replay("it leaves one of torch's modes changed")
            if not (self._calls or self._has_run_python):
                self._forbid_replay("it is neither Python nor torch")
        trace.loans.take_back()
        return unmasking.plain(result, lambda x: trace.numbers.example(trace.numbers.unwrap(x)))

    # Giving up

    def _forbid_replay(self, reason: str) -> None:
        self.trace.tape.forbid_replay(reason)

    def _give_up(self, reason: str) -> None:
        self._abandon(reason)
        if self.strict and reason != DISABLED:
            self._refuse(reason)

    def _abandon(self, reason: str) -> None:
        if self.fallback is None:
            self.fallback, self.location = reason, self._watcher.location()
            if threading.get_ident() == self._thread:
                self._watcher.stop()
            self.trace.loans.take_back()
            self.trace.numbers.open = False
            with private.without_function_modes():
                self.trace.flusher.flush()
                self.trace.ledger.expose_all()
                self.trace.regions.keep_copies()

    def _refuse(self, reason: str) -> None:
        self._abandon(reason)
        # It is raised again at the end, in case the function catches it.
        self._refusal = NotFusable(f"{self.location}: {reason}" if self.location else reason)
        raise self._refusal

    def _on_escape(self) -> None:
        self._give_up("a tensor was used where the trace cannot see")

    # What the watcher reports

    def on_frame(self, frame: types.FrameType) -> bytecode.Names:
        trace = self.trace
        with private.without_function_modes():
            names = trace.reads.enter(frame)
        if trace.reads.guards.hides_a_gradient:
            self._give_up("it may call an autograd.Function where the trace cannot see")
        if trace.reads.guards.reaches_an_array and self._reaches_borrowed_memory():
            self._give_up("a tensor may share its memory with a NumPy array that it can reach")
        if names.typed:
            unmasking.before_type_tests(trace, frame, names.typed)
        self._has_run_python = True
        trace.flusher.exposes_gradients |= trace.reads.may_name(AUTOGRAD_NAMES)
        return names

    def _reaches_borrowed_memory(self) -> bool:
        """Torch marks a storage that NumPy has lent or borrowed as one that it must not resize."""
        found = (source.value for source in self.trace.reads.objects.values())
        with private.without_function_modes():
            tensors = (x for x in found if isinstance(x, torch.Tensor) and why_foreign(x) is None)
            return not all(x.untyped_storage().resizable() for x in tensors)

    def on_computed_name(self) -> None:
        with private.without_function_modes():
            self.trace.reads.read_everything()

    def on_identity(self, value: object) -> None:
        self.trace.reads.guards.pin_identity(value)

    def on_setting(self, getter: Callable[[], Any]) -> None:
        self.trace.reads.setting(getter)

    def on_foreign_call(self, name: str) -> None:
        self.location = self.location or self._watcher.location()
        self._forbid_replay(f"it calls {name}, which may have an effect or give another value each time")
        self._lazy.forget_seeds()
        with private.without_function_modes():
            self.trace.flusher.flush()
            self.trace.ledger.expose_all()

    def on_unseen_call(self, name: str) -> None:
        self._give_up(f"it calls torch's {name}, which the trace cannot see into")

    def on_function_entry(self, frame: types.FrameType) -> None:
        variables = frame.f_locals
        callee, args, kwargs = variables["cls"], variables["args"], variables["kwargs"]
        if custom_functions.is_script(callee):
            function, name, why = callee, callee.name, "it is TorchScript"
        else:
            function, name, why = callee.apply, f"{callee.__name__}.apply", "it has a gradient of its own"
        with without_top_mode(), private.without_function_modes():
            if reason := self._why_unseen(tensors_in((args, kwargs))):
                self._give_up(reason)
                return frames.set_variables(frame, {"args": concrete(args), "kwargs": concrete(kwargs)})
            self._note_torch_call(name, why)
            self._check_what_it_reads(name)
            call = EagerCall(self.trace, Nature(name, Effect.HIDDEN, is_opaque=True), args, kwargs)
        frames.set_variables(frame, {"args": call.args, "kwargs": call.kwargs})
        self._applying = call, function

    def on_function_exit(self, result: Any) -> None:
        if self._applying:
            (call, apply), self._applying = self._applying, None
            self._lazy.forget_seeds()
            with private.without_function_modes():
                if reason := f"{call.name} failed" if result is None else call.record(apply, result):
                    self._abandon(reason)
