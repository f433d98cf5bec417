"""A model's decoding steps: their traces, and the caches and executables that are kept between calls."""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fuselet.api.fuse import Failure
from fuselet.capture import trees
from fuselet.capture.routines import ModelTracer
from fuselet.integrations.decoding import cache as caches
from fuselet.integrations.decoding import models
from fuselet.integrations.decoding.cache import StepCache
from fuselet.integrations.decoding.state import Decoding
from fuselet.runtime import executable, private
from fuselet.runtime.executable import Executable, Routine
from fuselet.runtime.instructions import MISSING, NO_KEYWORDS

_MOST_ROUTINES, _MOST_IDLE = 16, 4
# Caches are kept for later calls up to this share of the weights' bytes, or this many bytes if that is more.
_IDLE_SHARE, _IDLE_BYTES = 0.25, 64 << 20
# A GPU makes many tokens in the time that a recording takes, so its caches get this much more room.
_SPARE_SHARE = 1 / 32
# A model may fill a cache of its own on its first call, or have to be traced again with its layers inlined.
_TRACES_TO_SETTLE = 3
_UNSETTLED = "it is different on every step"


class StepOutput(NamedTuple):
    """The model's class of output, and logits that the next step may overwrite."""

    kind: Any
    logits: Tensor


def _step(model: Any, cache: StepCache, name: str, has_positions: bool) -> Any:
    inputs: dict[str, Any] = {"input_ids": cache.tokens, name: cache, "use_cache": True, "return_dict": True}
    inputs["attention_mask"] = cache.attention_mask()
    if has_positions:
        inputs["position_ids"] = cache.position_ids
    output = type(model).forward(model, **inputs)
    if tuple(output.keys()) != ("logits", name) or output[name] is not cache:
        raise ValueError(f"its output holds {', '.join(output.keys())}")
    return type(output), output["logits"]


class Session:
    """A cache, and the executable that has been recorded for its addresses. One thread uses it at a time."""

    def __init__(self, cache: StepCache, place: object) -> None:
        self.cache, self.place, self.is_busy = cache, place, False
        self.executable: Executable | None = None
        self.storages: list[torch.UntypedStorage] | None = None
        """While steps run unchecked, the memory that they read, so that nothing can free it."""

    def check(self, args: tuple[Any, ...], *, holds: bool) -> bool:
        if not self.executable or (tensors := self.executable.check(args, NO_KEYWORDS)) is MISSING:
            return False
        self.storages = [x.untyped_storage() for x in trees.leaves(tensors)] if holds else None
        return True

    def can_continue(self, cache: Any, place: object) -> bool:
        is_free = not self.is_busy and self.place == place
        return is_free and self.cache.resume(cache) and self.cache.length < self.cache.capacity


class _Failure(Failure):
    """Counts the traces since a step was last replayed."""

    def __init__(self, signature: object) -> None:
        super().__init__(grace=0)
        self.signature, self.traces, self.reason = signature, 0, _UNSETTLED


class Decoder:
    """It is given the model on each call, and holds no reference to it."""

    def __init__(self, model: nn.Module, state: Decoding) -> None:
        self.cache_name = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        self.state = state
        self._tracer = ModelTracer(type(model).__name__, models.redirect)
        self._routines: list[tuple[Routine, str | None]] = []
        self._failure: _Failure | None = None
        self._idle: list[Session] = []
        self._lent: weakref.WeakKeyDictionary[Any, Session] = weakref.WeakKeyDictionary()
        self._lock, self._arena_bytes = threading.Lock(), 0

    # Caches

    def open(self, model: nn.Module, cache: Any, longest: int | None = None) -> Session | None:
        """A session that holds what `cache` does, with room for another token. Use it under `closing`."""
        place = _place(cache.layers[0].keys.device)
        with self._lock:
            session = self._lent.pop(cache, None)
            if session and session.can_continue(cache, place):
                session.is_busy = True
                return session
        if reason := self._why_given_up(model) or caches.why_unusable(cache) or models.why_unusable(model):
            self.state.decline(reason)
            return None
        session = self._take(model, cache, longest, place)
        with self.closing(session, on_success=False):
            session.cache.load(cache)
        return session

    def lend(self, session: Session, cache: Any) -> None:
        """Leaves the keys and values where they are, for the step that follows."""
        session.cache.store(cache, copies=False)
        self._lent[cache] = session

    @contextlib.contextmanager
    def closing(self, session: Session, *, on_success: bool = True) -> Iterator[None]:
        is_done = True
        try:
            yield
            is_done = on_success
        finally:
            session.storages, session.is_busy = None, not is_done

    def _take(self, model: nn.Module, cache: Any, longest: int | None, place: object) -> Session:
        forms, weights = (
            caches.forms_of(cache),
            sum(x.nbytes for x in (*model.parameters(), *model.buffers())),
        )
        spare = _SPARE_SHARE * weights * cache.layers[0].keys.is_cuda
        capacity = caches.capacity_for(forms, cache.get_seq_length(), longest, spare)
        with self._lock:
            for session in self._idle:
                own = session.cache
                fits = (session.place, own.forms) == (
                    place,
                    forms,
                ) and capacity <= own.capacity <= 2 * capacity
                if fits and not session.is_busy and not own.is_viewed():
                    session.is_busy = True
                    self._idle.remove(session)
                    self._idle.insert(0, session)
                    return session
        session = Session(StepCache(forms, capacity, cache.layers[0].keys.device), place)
        session.is_busy, room = True, max(_IDLE_SHARE * weights, _IDLE_BYTES)
        with self._lock:
            candidates, self._idle = [session, *self._idle], []
            for each in candidates:
                is_here = each.cache.position.device == session.cache.position.device
                if is_here and each.cache.nbytes <= room and len(self._idle) < _MOST_IDLE:
                    self._idle.append(each)
                    room -= each.cache.nbytes
        return session

    # Steps

    def step(
        self, model: nn.Module, session: Session, has_positions: bool, *, trusts: bool
    ) -> StepOutput | None:
        """Runs the forward on what the cache was fed. None if the model must run it itself.

        If it `trusts` the model to stay as it is, it checks that only once until the session is closed.
        """
        args = model, session.cache, self.cache_name, has_positions
        if session.storages is None and not session.check(args, holds=trusts):
            session.executable = None
            if (result := self._prepare(model, session, args)) is not MISSING:
                session.cache.length += result is not None
                return result and StepOutput(*result)
        assert session.executable
        if not session.executable.run():
            return None
        session.cache.length += 1
        self.state.engage(_executed(session.executable))
        return StepOutput(*session.executable.result)

    def _prepare(self, model: nn.Module, session: Session, args: tuple[Any, ...]) -> Any:
        """MISSING once the session has an executable. Otherwise the step's result, or None."""
        for routine, note in self._routines:
            if routine.only_launches:
                if self._record(routine, session, args):
                    return MISSING
            elif (result := routine(args, NO_KEYWORDS)) is not MISSING:
                self.state.engage(_replayed(note))
                self._failure = None
                return result
        if reason := models.why_unusable(model):
            return self.state.decline(reason)
        return self._trace(model, session, args)

    def _record(self, routine: Routine, session: Session, args: tuple[Any, ...]) -> bool:
        device = session.cache.position.device
        session.executable = found = executable.record(
            routine, (args, NO_KEYWORDS), device, self._arena_bytes
        )
        if found:
            self._arena_bytes, self._failure = found.needed, None
            self.state.engage(_executed(found))
        return found is not None

    def _trace(self, model: nn.Module, session: Session, args: tuple[Any, ...]) -> Any:
        failure = self._failure = self._failure or _Failure(_signature(model))
        if failure.traces >= _TRACES_TO_SETTLE:
            return self.state.decline(failure.reason)
        try:
            result, routine, note, _ = self._tracer.trace(_step, args, models.layers_of(model))
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # If the fault is in the call, the model's own forward will raise it.
            result, routine, note = None, None, models.describe(error)
        failure.traces += 1
        if routine:
            failure.reason = f"{note}; and {_UNSETTLED}" if note else _UNSETTLED
            self._routines = [(routine, note), *self._routines[: _MOST_ROUTINES - 1]]
            self.state.engage(_replayed(note))
            if routine.only_launches and not self._record(routine, session, args):
                self.state.decline(failure.reason)
        else:
            failure.reason = note or failure.reason
            self.state.decline(failure.reason)
        return result

    def _why_given_up(self, model: nn.Module) -> str | None:
        if (failure := self._failure) is None or failure.traces < _TRACES_TO_SETTLE:
            return None
        if failure.signature != _signature(model) or failure.is_due():
            failure.signature, failure.traces = _signature(model), 1
            return None
        return failure.reason


def _executed(step: Executable) -> str:
    return f"one executable of {step.kernels} kernels a token"


def _replayed(note: str | None) -> str:
    return f"one replay a token; {note or 'torch copies or checks a tensor between its kernels'}"


def _place(device: torch.device) -> object:
    """Memory is reused only in the order of one stream."""
    stream = private.current_stream(device.index) if device.type == "cuda" else None
    return device, stream, torch.is_inference_mode_enabled()


def _signature(model: nn.Module) -> object:
    """A trace that has failed is tried again at once if any of this changes."""
    weight = next(model.parameters())
    return weight.dtype, weight.device, model.training
