"""Follows the Python that a traced function runs, through the interpreter's profiling hook."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any, Protocol

from fuselet.capture.python import bytecode, purity
from fuselet.capture.python.purity import Builtin
from fuselet.runtime.private import custom_functions, frames


class Observer(Protocol):
    def on_frame(self, frame: types.FrameType) -> bytecode.Names: ...

    def on_computed_name(self) -> None: ...

    def on_identity(self, value: object) -> None: ...

    def on_setting(self, getter: Callable[[], Any]) -> None: ...

    def on_foreign_call(self, name: str) -> None: ...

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
        custom_functions.show_calls(self, True)
        sys.setprofile(self._on_event)

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            self._frames.clear()
            custom_functions.show_calls(self, False)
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
            elif event == "c_call":
                self._on_c_call(frame, value, names)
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
        if code in custom_functions.SHOWN_CODE:
            self._applying = frame
            self._observer.on_function_entry(frame)
        elif purity.is_trusted(module, code):
            self._frames.append((frame, None))
        elif not purity.is_ignored(module, code):
            self._frames.append((frame, self._observer.on_frame(frame)))

    def _on_c_call(self, frame: types.FrameType, function: Any, names: bytecode.Names | None) -> None:
        if names and function is id and (variable := names.identified.get(frame.f_lasti)):
            return self._observer.on_identity(frame.f_locals[variable])
        asks_by_name = names and names.computes_names and (function is getattr or function is hasattr)
        if asks_by_name or purity.formats_attributes(function):
            self._observer.on_computed_name()
        match purity.classify(function, by_trusted_code=names is None):
            case Builtin.SETTING:
                for getter in purity.getters(function):
                    self._observer.on_setting(getter)
            case Builtin.TENSOR_OP:
                self._awaited = function.__name__
            case Builtin.UNSEEN:
                self._observer.on_unseen_call(function.__name__)
            case Builtin.FOREIGN:
                self._observer.on_foreign_call(function.__name__)


_CALL = Watcher.call.__code__
