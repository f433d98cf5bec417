"""`fuse`: replays a function's traces where their guards hold, and decides what to do where none does."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast, overload

import torch

from fuselet import collector, config, counters
from fuselet.capture import replay, retracing
from fuselet.capture.history import History
from fuselet.capture.tape import Effect
from fuselet.capture.tracer import Tracer
from fuselet.capture.values.real import DISABLED
from fuselet.errors import FallbackWarning, NotFusable
from fuselet.records import NamedTuple
from fuselet.runtime import kernels, private
from fuselet.runtime.launcher import Launcher, NativeCallable
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.private.tensors import has_saved_tensor_hooks, without_top_mode

_Function = TypeVar("_Function", bound=Callable[..., Any])

MOST_VARIANTS = 256

# A function that cannot be replayed may only be filling a cache, so it gets this many traces to settle.
_TRACES_TO_SETTLE = 3
_TRACES_TO_WARN = 8
# From this many elements on, kernels repay the Python that a trace costs.
_WORTH_TRACING = 1 << 22

INTERCEPTED = "a torch mode, a transform or forward-mode AD must see each op"


@overload
def fuse(fn: _Function, *, strict: bool = ..., recompute: bool = ...) -> _Function: ...
@overload
def fuse(*, strict: bool = ..., recompute: bool = ...) -> Callable[[_Function], _Function]: ...
def fuse(fn: Any = None, *, strict: bool = False, recompute: bool = True) -> Any:
    """Runs `fn` as fused kernels, with eager's results. An `nn.Module` is changed in place and returned.

    With `strict`, leaving any computation to torch raises `NotFusable`. Backward recomputes from the
    inputs; `recompute=False` saves copies of them, so that the caller may change the originals meanwhile.
    """
    if fn is None:
        return functools.partial(fuse, strict=strict, recompute=recompute)
    if isinstance(fn, torch.nn.Module):
        _fuse_module(fn, strict, recompute)
        return fn
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(fuse(fn.__func__, strict=strict, recompute=recompute))
    if not callable(fn):
        raise TypeError(f"fuse: fn is a {type(fn).__name__} but must be callable")
    plain = unfused(fn)
    if not isinstance(plain, types.FunctionType):
        return FusedCallable(plain, strict, recompute)
    fused = FusedFunction(plain, strict, recompute)
    owner = plain.__qualname__.rpartition(".")[0]
    return _as_method(fused) if owner and not owner.endswith(">") else fused


def _fuse_module(module: torch.nn.Module, strict: bool, recompute: bool) -> None:
    from fuselet.runtime.private import modules

    override = modules.override_of(module)
    if override is None and ("forward" in vars(module) or isinstance(module, torch.jit.ScriptModule)):
        # Its `forward` is not its class's, and a copy would share it in eager too.
        vars(module)["forward"] = fuse(module.forward, strict=strict, recompute=recompute)
        return
    # A patched module keeps the kernels that it was given.
    function = getattr(override.bind, "function", None) if override else None
    bind = functools.partial(_fused_forward, function, strict, recompute)
    modules.set_forward(module, bind, is_pickled=function is None)


def _fused_forward(function: Any, strict: bool, recompute: bool, module: torch.nn.Module) -> FusedCallable:
    from fuselet.runtime.private import modules

    return FusedCallable(modules.Method(function, module), strict, recompute)


def _as_method(fused: FusedCallable) -> Callable[..., Any]:
    """In a class, only a real function is traced by the Dynamo of every torch. It also binds sooner."""

    @functools.wraps(fused.__wrapped__)
    def fused_method(*args: Any, **kwargs: Any) -> Any:
        return fused(*args, **kwargs)

    return fused_method


def fuse_quietly(fn: _Function, *, recompute: bool = True) -> _Function:
    """For the library's own ops, whose plain body is meant to serve other devices and transforms."""
    kind = FusedFunction if isinstance(fn, types.FunctionType) else FusedCallable
    fused = kind(fn, strict=False, recompute=recompute)
    fused._fuselet_variants.is_quiet = True
    return cast(_Function, fused)


class TraceOutcome(NamedTuple):
    """Of a trace. `refusal` is where and why it cannot be replayed."""

    regions: int
    writes: bool
    draws_seeds: bool
    refusal: str | None


def latest_outcome(fused: Callable[..., Any]) -> TraceOutcome | None:
    assert isinstance(fused, FusedCallable)
    return fused._fuselet_variants.outcome


def is_tracing() -> bool:
    """Whether fuselet or torch's compiler is following this call."""
    if torch.compiler.is_compiling():
        return True
    count = private.function_mode_count()
    return count > 0 and isinstance(private.function_mode_at(count - 1), Tracer)


def unfused(fn: _Function) -> _Function:
    is_method = isinstance(fn, types.FunctionType) and fn.__globals__ is globals()
    return cast(_Function, vars(fn)["__wrapped__"] if is_method or isinstance(fn, FusedCallable) else fn)


class FusedCallable(NativeCallable):
    # Its own state is in slots, out of the way of the attributes that it takes over from the function.
    __slots__ = ("__dict__", "__weakref__", "_fuselet_variants")

    def __init__(self, fn: Callable[..., Any], strict: bool, recompute: bool) -> None:
        functools.update_wrapper(self, fn, updated=["__dict__"] if isinstance(fn, types.FunctionType) else [])
        self._fuselet_variants = _Variants(fn, id(self), strict, recompute)
        self._fuselet_launcher = self._fuselet_variants.launcher

    def __reduce__(self) -> Any:
        """A decorated function goes by its name, as a plain one does."""
        found: Any = sys.modules.get(getattr(self, "__module__", ""))
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        variants = self._fuselet_variants
        return (
            self.__qualname__
            if found is self
            else (type(self), (self.__wrapped__, variants.strict, variants.recompute))
        )

    def __repr__(self) -> str:
        return f"<fused {self.__wrapped__!r}>"


class FusedFunction(FusedCallable):
    """It binds as a method if it is put in a class, as the function would."""

    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        # Dynamo cannot trace the making of a bound method.
        bind: Any = functools.partial if torch.compiler.is_dynamo_compiling() else types.MethodType
        return self if instance is None else bind(self, instance)


class _Variants:
    """The programs of one function, and the calls for which it has none."""

    def __init__(self, fn: Callable[..., Any], identity: int, strict: bool, recompute: bool) -> None:
        self._fn, self.identity, self.strict, self.recompute = fn, identity, strict, recompute
        self._name = getattr(fn, "__qualname__", type(fn).__name__)
        self.launcher = Launcher(self._miss, MOST_VARIANTS)
        self._history = History()
        self.outcome: TraceOutcome | None = None
        self._failures: dict[Hashable, Failure] = {}
        self.is_quiet = self._has_warned = self._draws_seeds = False
        self._programs = 0
        self._assumptions: retracing.Assumptions = {}

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        count = private.function_mode_count()
        if count and isinstance(outer := private.function_mode_at(count - 1), Tracer):
            if outer.is_recording:
                return outer.inline(self.identity, self._fn, args, kwargs, strict=self.strict)
            with without_top_mode():
                return self.launcher.call(args, kwargs)

        signature = signature_of(args, kwargs)
        failure = self._failures.get(signature)
        if failure and not failure.is_due() and not self._must_trace(failure):
            return self._run_plain(args, kwargs)
        state = ThreadModes.current()
        if config.is_disabled() or torch.compiler.is_compiling():
            return self._run_plain(args, kwargs)
        if state.intercepted:
            self._report(INTERCEPTED, None)
            return self._run_plain(args, kwargs)
        if len(self.launcher.programs) >= MOST_VARIANTS and not failure:
            self._report(f"it has more than {MOST_VARIANTS} variants", None)
            self._fail(signature)
        return self._trace(state, signature, args, kwargs)

    def _must_trace(self, failure: Failure) -> bool:
        """Checkpointing runs a function twice, and needs the same random numbers and saved tensors."""
        return (
            self._draws_seeds
            or failure.keeps_tracing
            or (torch.is_grad_enabled() and has_saved_tensor_hooks())
        )

    def _trace(
        self, state: ThreadModes, signature: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        counters.count("traces")
        if config.debug_level():
            print(f"fuselet: tracing {self._name}", file=sys.stderr)

        with collector.paused():
            tracer = Tracer(state, self._history, strict=self.strict, recompute=self.recompute)
            tape = tracer.trace.tape
            tape.name = self._name
            guards = tracer.note_guards() if _TRACES_TO_WARN - 2 <= self._programs < _TRACES_TO_WARN else None
            result = tracer.run(self._fn, args, kwargs)
            self._draws_seeds |= tape.draws_seeds
            refusal = tracer.fallback or tape.unrepeatable
            refusal = f"{tracer.location}: {refusal}" if refusal and tracer.location else refusal
            self.outcome = TraceOutcome(tape.regions, tape.effect is Effect.WRITE, tape.draws_seeds, refusal)
            if tracer.fallback:
                counters.count("fallbacks")
                self._fail(signature).keeps_tracing = False
                self._report(tracer.fallback, tracer.location)
            elif tape.unrepeatable:
                failure = self._fail(signature, _TRACES_TO_SETTLE)
                failure.keeps_tracing = self.strict or tracer.trace.tensors.largest >= _WORTH_TRACING
                if failure.calls >= 0 and not self.strict:
                    self._report(tape.unrepeatable, tracer.location, "runs its Python on every call")
            else:
                tracer.trace.materializer.settle(tracer.result_template)
                self.launcher.add(replay.build(tracer.trace, state, tracer.result_template, self._handler))
                if len(self.launcher.programs) < MOST_VARIANTS:
                    self._failures.pop(signature, None)
                self._programs += len(self.launcher.programs) < MOST_VARIANTS
                if guards is not None:
                    self._look_for_cause(retracing.assumptions(tracer.trace, guards))
            tracer.close()
        return result

    def _look_for_cause(self, latest: retracing.Assumptions) -> None:
        cause, self._assumptions = retracing.cause(self._assumptions, latest), latest
        if self._programs == _TRACES_TO_WARN and not self.is_quiet:
            message = f"{self._name} has been traced {_TRACES_TO_WARN} times, because {cause}"
            warnings.warn(FallbackWarning(message), stacklevel=_outside())

    def _fail(self, signature: Hashable, grace: int = 0) -> Failure:
        if len(self._failures) >= MOST_VARIANTS and signature not in self._failures:
            self._failures.clear()
        return self._failures.setdefault(signature, Failure(grace))

    def _run_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        counters.count("fallbacks")
        return self._fn(*args, **kwargs)

    def _report(self, reason: str, location: str | None, what: str = "runs as plain torch") -> None:
        if reason == DISABLED:
            return
        location = location or _location_of(self._fn)
        where = f"{location}: " if location else ""
        if self.strict:
            raise NotFusable(f"{where}{reason}")
        if not (self.is_quiet or self._has_warned) and kernels.is_news(reason):
            self._has_warned = True
            warnings.warn(
                FallbackWarning(f"{where}{self._name} {what}, because {reason}"), stacklevel=_outside()
            )

    def _handler(self, effect: Effect, is_of_state: bool) -> Callable[..., Any]:
        return functools.partial(self._on_surprise, effect, is_of_state)

    def _on_surprise(
        self, effect: Effect, is_of_state: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """A torch call has gone unlike the trace's, too late to try another program."""
        if is_of_state:
            self._history.calls_change_state = True
        else:
            self._history.forbids_guesses = True
        self.launcher.clear()
        if effect is Effect.WRITE:
            what = (
                "changed a value that is read later"
                if is_of_state
                else "gave a result whose shape or type depends on data"
            )
            raise RuntimeError(
                f"fuse: a torch call in {self._name} {what}, "
                "after the function had written to a tensor. Move that call out of the fused function"
            )
        return self._run_plain(args, kwargs)


class Failure:
    """Calls of one signature that have no program. Ever fewer are traced, in case that has changed."""

    def __init__(self, grace: int) -> None:
        self.calls, self.keeps_tracing = -grace, False

    def is_due(self) -> bool:
        self.calls += 1
        return self.calls <= 0 or (self.calls >= 16 and self.calls.bit_count() == 1)


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    with private.without_function_modes():
        return tuple(map(_kind_of, (*args, *kwargs.values())))


def _kind_of(argument: object) -> tuple[Any, ...]:
    if isinstance(argument, torch.Tensor):
        return type(argument), argument.dtype, argument.device, argument.layout
    return type(argument), argument is True


def _location_of(fn: Callable[..., Any]) -> str | None:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if isinstance(code, types.CodeType) else None


def _outside() -> int:
    """The `stacklevel` of the nearest caller that is not part of fuselet."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("fuselet."):
        frame, level = frame.f_back, level + 1
    return level
