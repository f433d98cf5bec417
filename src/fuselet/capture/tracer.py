"""Runs a function once, sending each torch call to a rule or to torch, and following its Python."""

from __future__ import annotations

import collections
import contextlib
import gc
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fuselet import config
from fuselet.capture import rules, trees
from fuselet.capture.calls import effects, queries
from fuselet.capture.calls.effects import Behaviour
from fuselet.capture.calls.lazy import LazyCalls
from fuselet.capture.history import History
from fuselet.capture.python import calls, concretize, frames, stores
from fuselet.capture.python.models import attributes
from fuselet.capture.python.recorder import Recorder
from fuselet.capture.symbolic import KnowsSymbols, concrete
from fuselet.capture.tape import Effect, GuardStep, Modes, TorchCall
from fuselet.capture.trace import Trace
from fuselet.capture.trees import tensors_in
from fuselet.capture.values.real import DISABLED, RealTensor, why_foreign
from fuselet.errors import NotFusable, Unsupported
from fuselet.runtime import private
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.private.tensors import without_saved_tensor_hooks, without_top_mode

if TYPE_CHECKING:
    from fuselet.capture.calls.eager import EagerCall

MOST_CALLS = 100_000

# A replay sets the grad mode for each step, and a fused kernel has no place for the ranges of a profiler.
_PASSED_ON = ("_set_grad_enabled", "_record_function")
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "einsum")
_SHARED_WITH_NUMPY = "a tensor may share its memory with a NumPy array that it uses"


class Tracer(KnowsSymbols):
    """Once it gives up, `fallback` says why, and the rest of the function runs as plain torch."""

    def __init__(self, state: ThreadModes, history: History, *, strict: bool, recompute: bool) -> None:
        super().__init__()
        self.state, self.strict = state, strict
        self.obeys_strict = True
        """Whether a strict function inside this one may raise."""
        self.trace = Trace(history, self._on_escape, self._forbid_replay, recompute=recompute)
        self.fallback: str | None = None
        self.location: str | None = None
        self.result_template: Any = None
        self.mode_calls = 0
        devices = [mode for mode in state.function_modes if isinstance(mode, torch.device)]
        self._lazy = LazyCalls(self.trace, devices[-1] if devices else torch.device("cpu"))
        self.python = Recorder(self.trace.guards, self.trace.numbers, self, calls.resolve)
        self._refusal: NotFusable | None = None

    def run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace = self.trace
        trace.numbers.open &= not inspect.isgeneratorfunction(fn)  # Its frame would outlive the trace.
        try:
            args, kwargs = trace.guards.arguments(args, kwargs)
            with self, self.python.installed():
                result = self.python.call(trace.guards.fixed(fn).loaded, *args, **kwargs)
            with private.without_function_modes():
                result = self._finish(result)
        except BaseException:
            # The traceback's frames hold proxies, and eager would have made its writes by now.
            with (
                contextlib.suppress(Exception),
                private.without_function_modes(),
                without_saved_tensor_hooks(),
            ):
                trace.materializer.flush()
            trace.tensors.forget()
            raise
        finally:
            args, kwargs = (), {}
            trace.guards.drop_symbols()
            trace.numbers.open = False
            concretize.recall(trace.numbers)
        if self._refusal:
            trace.tensors.forget()
            raise self._refusal
        return result

    def note_guards(self) -> dict[str, list[str]]:
        """Gives a table that the trace fills with the guards on sizes and numbers that each line adds."""
        notes: dict[str, list[str]] = collections.defaultdict(list)
        self.trace.tape.shapes.on_guard = lambda g: notes[frames.location(self.python) or "it"].append(str(g))
        return notes

    def close(self) -> None:
        """Lets go of the user's objects now: the parts of a trace refer to each other."""
        self.trace.close()
        self.result_template = None

    @property
    def is_recording(self) -> bool:
        return self.python.is_active

    def inline(self, owner: int, fn: Callable[..., Any], args: Any, kwargs: Any, *, strict: bool) -> Any:
        """Traces a fused function that this one calls as a part of it. `owner` is its `id`."""
        if source := self.trace.guards.objects.get(owner):
            fn = attributes.get(self.python, source.value, "__wrapped__")
        outer, self.strict = self.strict, self.strict or (strict and self.obeys_strict)
        try:
            return self.python.call(fn, *args, **kwargs)
        finally:
            self.strict = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_recording:
            return self._pass_on(func, args, kwargs)
        self.mode_calls += 1
        return self._call(func, args, kwargs)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, why = effects.name_of(func), "it has no rule"
        if name.startswith(_PASSED_ON):
            return func(*args, **kwargs)
        with private.without_function_modes():
            if reason := self._why_unseen(tensors_in((args, kwargs))):
                self.give_up(reason)
            elif (answer := queries.answer(self.trace, func, name, args, kwargs)) is not queries.UNANSWERED:
                return answer
            elif rule := rules.find(func):
                try:
                    self._lazy.line = frames.location(self.python) if self.trace.tape.log else None
                    return self._lazy.call(rule, func, args, kwargs)
                except Unsupported as error:
                    why = str(error)
            elif func.__name__ == "__get__" and name != "data":
                self.give_up(f"it reads a tensor's {name}")
        if self.fallback:
            return self._pass_on(func, args, kwargs)
        if name in _PRODUCTS and (logits := self._defer(func, args, kwargs)) is not None:
            return logits
        return self._call_torch(func, args, kwargs, why)

    def _defer(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
        from fuselet.capture.losses import deferral  # Most first calls have no large product.

        with private.without_function_modes():
            if func is torch.einsum and not kwargs:
                func, args = deferral.einsum_as_product(*args)
            if not (tensors := deferral.operands_of(func, args, kwargs)):
                return None
            call = deferral.Deferred(func, Modes.current(), tensors[0].device, frames.location(self.python))
            return deferral.Products(self.trace, self._note_late_call).defer(call, tensors)

    def _note_late_call(self, call: TorchCall) -> None:
        """It is in the middle of a flush, so a refusal waits for the end of the function."""
        if log := self.trace.tape.log:
            log.forward.append(call)
        if self.strict:
            self._refusal = self._refusal or NotFusable(
                f"{call.line}: {call.name} would run in torch: {call.why}"
            )

    def _pass_on(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call that is not recorded may still overwrite what a region has saved for backward."""
        if self.trace.regions.has_saved:
            with private.without_function_modes():
                for tensor in effects.written(effects.classify(func, args, kwargs), args, kwargs):
                    if why_foreign(tensor) is None:
                        self.trace.regions.protect_storage(tensor)
        return func(*concrete(args), **concrete(kwargs))

    def _why_unseen(self, tensors: Sequence[torch.Tensor]) -> str | None:
        """Why a replay would not do what this call does."""
        if self.mode_calls > MOST_CALLS:
            return f"it makes more than {MOST_CALLS} torch calls"
        now, before = ThreadModes.current(), self.state
        is_same = (now.function_modes, now.default_dtype) == (before.function_modes, before.default_dtype)
        if (
            now.intercepted
            or not is_same
            or torch.is_inference_mode_enabled() != self.trace.tape.modes.inference
        ):
            return "it changes one of torch's modes"
        table, proxies = self.trace.tensors, self.trace.proxies
        new = [x for x in tensors if x not in proxies and not table.lookup(x)]
        if self.python.has_met_array and any(map(_may_share_with_numpy, new)):
            return _SHARED_WITH_NUMPY
        return next(filter(None, map(why_foreign, new)), None)

    def _call_torch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], why: str) -> Any:
        with private.without_function_modes():
            from fuselet.capture import blas
            from fuselet.capture.calls.eager import EagerCall

            behaviour = effects.classify(func, args, kwargs)
            call = EagerCall(self.trace, behaviour, args, kwargs)
            func = blas.in_place_of(func, call.args, call.kwargs)
        if frames.may_catch(self.python):
            self._forbid_replay(f"it may catch an error from {behaviour.name}")
        if self.strict and behaviour.computes and behaviour.effect is Effect.WRITE:
            call.rehearse(func)  # Eager's own error comes first.
            self._refuse(f"{behaviour.name} would run in torch: {why}")
        try:
            with self._unfollowed(behaviour, call) as after:
                result = func(*call.args, **call.kwargs)
        except Exception as error:
            self._abandon(f"{behaviour.name} raised {type(error).__name__}")
            raise
        with private.without_function_modes():
            if result is NotImplemented:
                return result
            if reason := call.record(func, result):
                self.give_up(reason)
            elif behaviour.computes and (behaviour.effect or call.makes_memory(result)):
                self._note_torch_call(behaviour.name, why)
            self._guard_later_reads(after)
        return result

    @contextlib.contextmanager
    def _unfollowed(self, behaviour: Behaviour, call: EagerCall) -> Iterator[GuardStep | None]:
        """Around a call by torch, which may run a user's Python. That runs on a replay too."""
        guards = self.trace.guards
        if behaviour.is_opaque:
            self._lazy.forget_seeds()
        if not behaviour.runs_python:
            yield None
            return
        if changed := guards.changed():
            self._forbid_replay(f"it changes {changed}, which {behaviour.name} may read")
        step = GuardStep(behaviour.name)
        given = (guards.objects.get(id(x)) for x in (*call.args, *call.kwargs.values()))
        step.containers.update(source.label for source in given if source)
        with self.python.suspended(), stores.watched(step):
            yield step

    def _guard_later_reads(self, step: GuardStep | None) -> None:
        if step:
            if earlier := self.trace.guards.after_call:
                step.names |= earlier.names
                step.containers |= earlier.containers
            self.trace.guards.after_call = step
            self.trace.tape.add(step)

    def _note_torch_call(self, name: str, why: str) -> None:
        if log := self.trace.tape.log:
            log.forward.append(TorchCall(name, why, frames.location(self.python)))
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
            trace.materializer.flush()
            self.result_template = trace.tensors.template(result)
            for known in trees.leaves(self.result_template):
                if isinstance(known, RealTensor):
                    known.aliases.private = False
            trace.regions.keep_copies()
            if changed := trace.guards.changed():
                self._forbid_replay(f"it changes {changed}")
            if ThreadModes.current() != self.state:
                self._forbid_replay("it leaves one of torch's modes changed")
        numbers = trace.numbers
        most = concretize.NEARBY if self.fallback or trace.tape.unrepeatable else math.inf
        return concretize.replace(result, numbers.value_of, trace.guards.objects, most)

    # Giving up

    def _forbid_replay(self, reason: str) -> None:
        if self.fallback is None and self.trace.tape.unrepeatable is None:
            self.location = frames.location(self.python)
        self.trace.tape.forbid_replay(reason)

    def give_up(self, reason: str) -> None:
        self._abandon(reason)
        if self.strict and reason != DISABLED:
            self._refuse(reason)

    def _abandon(self, reason: str) -> None:
        if self.fallback is None:
            if frames.is_inside(self.python, "torch.distributions") and "__bool__" in reason:
                reason += ", to validate a distribution: give that validate_args=False"
            self.fallback, self.location = reason, frames.location(self.python)
            self.trace.numbers.open = False
            with private.without_function_modes():
                self.trace.materializer.flush()
                self.trace.tensors.expose_all()
                self.trace.regions.keep_copies()

    def _refuse(self, reason: str) -> None:
        self._abandon(reason)
        # It is raised again at the end, in case the function catches it.
        self._refusal = NotFusable(f"{self.location}: {reason}" if self.location else reason)
        raise self._refusal

    def _on_escape(self) -> None:
        self.give_up("a tensor was used where the trace cannot see")

    # What the recorder reports

    def materialize(self, tensors: Sequence[torch.Tensor]) -> None:
        with private.without_function_modes():
            self.trace.materializer.flush(tensors)

    def on_foreign_call(self) -> None:
        self._lazy.forget_seeds()
        with private.without_function_modes():
            self.trace.materializer.flush()
            self.trace.tensors.expose_all()

    def on_array(self) -> None:
        found = (source.value for source in self.trace.guards.objects.values())
        with private.without_function_modes():
            if any(_may_share_with_numpy(x) for x in found if issubclass(type(x), torch.Tensor)):
                self.give_up(_SHARED_WITH_NUMPY)

    def call_whole(self, function: Any, name: str, why: str, args: Any, kwargs: Any) -> Any:
        """For a call that the function mode would not be given, but whose gradient is its own."""
        self.mode_calls += 1
        with without_top_mode():
            with private.without_function_modes():
                if reason := self._why_unseen(tensors_in((args, kwargs))):
                    self.give_up(reason)
            if self.fallback:
                return function(*concrete(args), **concrete(kwargs))
            behaviour = Behaviour(name, Effect.HIDDEN, is_opaque=True, runs_python=why != calls.SCRIPT)
            self._note_torch_call(name, why)
            if frames.may_catch(self.python):
                self._forbid_replay(f"it may catch an error from {name}")
            with private.without_function_modes():
                from fuselet.capture.calls.eager import EagerCall

                call = EagerCall(self.trace, behaviour, args, kwargs)
        try:
            # The mode stays, to protect what regions have saved from the call's writes.
            with self.python.suspended(), self._unfollowed(behaviour, call) as after:
                result = function(*call.args, **call.kwargs)
        except Exception as error:
            self._abandon(f"{name} raised {type(error).__name__}")
            raise
        with private.without_function_modes():
            if reason := call.record(function, result):
                self._abandon(reason)
            self._guard_later_reads(after)
        return result


def _may_share_with_numpy(x: torch.Tensor) -> bool:
    """Torch marks a storage that NumPy has lent or borrowed as one that it must not resize."""
    return why_foreign(x) is None and not x.untyped_storage().resizable()
