"""Follows the Python that a traced function runs, through the interpreter's profiling hook."""

from __future__ import annotations

import collections
import contextvars
import re
import sys
import types
from collections.abc import Callable
from typing import Any, Protocol

import torch

from fuselet.capture import bytecode
from fuselet.runtime.private import custom_functions, frames, modules

# Frames of these modules only pass a call on to the function mode, or read state that the launcher checks.
_TRUSTED_MODULES = frozenset(
    "torch torch._tensor torch._jit_internal torch._VF torch._ops torch.functional torch.nn.functional "
    "torch.nn._reduction torch.overrides torch.compiler torch.autograd torch.autograd.grad_mode "
    "torch.amp.autocast_mode torch.cuda torch.jit._trace torch.utils._device abc typing enum "
    "fuselet.ops.weight_norm".split()
)
_TRUSTED_CODE = (torch.nn.Module.__getattr__.__code__,)
# These ops hand the whole call to the function mode before they read anything.
_OPS_SEEN_WHOLE = tuple(
    f"fuselet.ops.{name}" for name in ("adapted", "dispatch", "embedding", "lora", "matmul")
)
_OWN_MODULES = ("fuselet.capture", "fuselet.runtime", "fuselet.ir", "fuselet.config", *_OPS_SEEN_WHOLE)
# What an import gives is guarded through `sys.modules`.
_IMPORT_MODULES = ("importlib", "_frozen_importlib")

_PURE_OWNERS = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, slice, range),
    *(re.Pattern, contextvars.ContextVar),
)
_PURE_CLASSES = (*_PURE_OWNERS, object, type, collections.OrderedDict)
_PURE_MODULES = frozenset({"math", "cmath", "_operator", "_functools", "itertools", "_abc"})
_PURE_BUILTINS = frozenset(
    "abs all any bin callable chr divmod format getattr hasattr hex isinstance issubclass iter len max "
    "min next ord pow repr round sorted sum".split()
)
_TORCH_QUERIES = frozenset(
    "is_grad_enabled is_inference_mode_enabled is_autocast_enabled is_autocast_cpu_enabled "
    "get_autocast_dtype get_autocast_gpu_dtype get_autocast_cpu_dtype get_default_dtype "
    "_get_tracing_state _is_tracing _has_torch_function _has_torch_function_unary "
    "_has_torch_function_variadic _log_api_usage_once _are_functorch_transforms_active _set_grad_enabled".split()
)
# These cannot be given a proxy: newer torch refuses to retype what `__torch_dispatch__` returns.
_SUBCLASSERS = ("as_subclass", "_make_subclass")
_TENSOR_MODULES = frozenset({"torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft"})


class Observer(Protocol):
    def on_frame(self, frame: types.FrameType) -> bytecode.Names: ...

    def on_computed_name(self) -> None: ...

    def on_foreign_call(self, name: str, is_torch: bool) -> None: ...

    def on_unseen_call(self, name: str) -> None: ...

    def on_function_entry(self, frame: types.FrameType) -> None: ...

    def on_function_exit(self, result: Any) -> None: ...


class Watcher:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._frames: list[tuple[types.FrameType, bytecode.Names | None]] = []
        self._applying: types.FrameType | None = None
        self._awaited: str | None = None
        self._outer: Any = None
        self._is_on = False

    def start(self) -> None:
        self._outer, self._is_on = sys.getprofile(), True
        custom_functions.show_apply(self, True)
        sys.setprofile(self._on_event)

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            self._frames.clear()
            custom_functions.show_apply(self, False)
            sys.setprofile(self._outer if callable(self._outer) else None)
            if hasattr(self._outer, "enable"):
                self._outer.enable()  # cProfile's hook is in C, and cannot be set back from here.

    def pause(self) -> bool:
        """For the function mode, which has been given a call. False if the hook had been taken away."""
        self._awaited = None
        was_watching = not self._is_on or sys.getprofile() == self._on_event
        if self._is_on:
            sys.setprofile(None)
        return was_watching

    def resume(self) -> None:
        if self._is_on:
            sys.setprofile(self._on_event)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Frames are watched if this one, or a watched one, called them."""
        return function(*args, **kwargs)

    def location(self) -> str | None:
        """The innermost line of the user's own code."""
        for frame, _ in reversed(self._frames):
            if not frame.f_globals.get("__name__", "").startswith(("torch.", "fuselet.", "logging")):
                return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return None

    def is_in_try(self) -> bool:
        """Whether the function's own code could catch an error from the call that it is making."""
        return any(
            names and any(frame.f_lasti in span for span in names.tries) for frame, names in self._frames
        )

    def tests_any_type(self) -> bool:
        """Whether the code that is making this call may ask for the exact type of its result."""
        names = next((names for _, names in reversed(self._frames) if names), None)
        return names is not None and bytecode.ANYTHING in names.typed

    def _on_event(self, frame: types.FrameType, event: str, value: Any) -> None:
        if self._applying is not None:
            if event == "return" and frame is self._applying:
                self._applying = None
                self._observer.on_function_exit(value)
        elif event == "call":
            self._on_call(frame)
        elif self._frames and frame is self._frames[-1][0]:
            names = self._frames[-1][1]
            if event == "return":
                self._frames.pop()
            elif names and event == "c_call":
                self._on_c_call(value, names)
            elif self._awaited:
                awaited, self._awaited = self._awaited, None
                if event == "c_return":  # Otherwise torch has refused the arguments.
                    self._observer.on_unseen_call(awaited)
        frames.keep_cells(frame, event)

    def _on_call(self, frame: types.FrameType) -> None:
        caller, code = frame.f_back, frame.f_code
        if not caller or not (caller.f_code is _CALL or (self._frames and caller is self._frames[-1][0])):
            return
        module = str(frame.f_globals.get("__name__"))
        if module == "contextlib" and caller.f_globals.get("__name__") == "torch.overrides":
            return  # `handle_torch_function`, on its way to the tracer.
        if code is custom_functions.APPLY_CODE:
            self._applying = frame
            self._observer.on_function_entry(frame)
        elif module in _TRUSTED_MODULES or code in _TRUSTED_CODE:
            self._frames.append((frame, None))
        elif module == modules.__name__ or (
            module != "fuselet" and not module.startswith((*_OWN_MODULES, *_IMPORT_MODULES))
        ):
            self._frames.append((frame, self._observer.on_frame(frame)))

    def _on_c_call(self, function: Any, names: bytecode.Names) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        module = owner.__name__ if isinstance(owner, types.ModuleType) else function.__module__ or ""
        if function is id and names.identifies_self:
            pass
        elif module == "builtins" and name in _PURE_BUILTINS:
            if names.computes_names and name in ("getattr", "hasattr"):
                self._observer.on_computed_name()
        elif (
            isinstance(owner, _PURE_OWNERS)
            or (isinstance(owner, type) and owner in _PURE_CLASSES)
            or module in _PURE_MODULES
            or name in ("__instancecheck__", "__subclasscheck__")
            or (module.startswith("torch") and name in _TORCH_QUERIES)
        ):
            pass
        elif name in _SUBCLASSERS:
            self._observer.on_unseen_call(name)
        elif isinstance(owner, torch.Tensor) or module in _TENSOR_MODULES or _is_torch_function(function):
            self._awaited = name
        else:
            self._observer.on_foreign_call(name, (module or type(owner).__module__).startswith("torch"))


_CALL = Watcher.call.__code__


def _is_torch_function(function: Any) -> bool:
    return bool(function.__qualname__.startswith("_VariableFunctionsClass."))
