"""Fuses the module-level functions that a `forward` calls, such as rotary, without writing to its globals.

The instance gets a copy of `forward`, decorators kept, whose globals pass each lookup on to the real ones.
"""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from fuselet.api.fuse import is_tracing
from fuselet.integrations import hub_kernels
from fuselet.integrations.trial import Candidate

_MOST_PARAMETERS = 7
_LIBRARIES = ("torch", "fuselet", "builtins", "functools", "typing", "logging", "warnings")


class Helped(NamedTuple):
    """A copy of a `forward`, and the candidate that it calls in place of each global."""

    forward: Callable[..., Any]
    candidates: dict[str, Candidate]


def takes_few_arguments(fn: Callable[..., Any], most: int) -> bool:
    """Code that is handed caches, masks and any keywords steers other code, rather than computing."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    if code is None or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR):
        return False
    return bool(0 < code.co_argcount + code.co_kwonlyargcount <= most)


def with_helpers(
    forward: Callable[..., Any], candidate_for: Callable[[Callable[..., Any]], Candidate]
) -> Helped | None:
    """None if `forward` calls no helper, or cannot be copied."""
    candidates = {name: candidate_for(helper) for name, helper in _helpers_of(forward).items()}
    if not candidates:
        return None
    body = inspect.unwrap(forward)
    code, copy = body.__code__, _with_globals(forward, _Globals(body.__globals__, candidates))
    assert copy is not None

    def either(*args: Any, **kwargs: Any) -> Any:
        # Reloading tools edit a function by giving it new code.
        return (forward if is_tracing() or body.__code__ is not code else copy)(*args, **kwargs)

    return Helped(either, candidates)


def _helpers_of(forward: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The function behind each global that may be a function of tensors."""
    body = inspect.unwrap(forward)
    if not isinstance(body, types.FunctionType) or _with_globals(forward, body.__globals__) is None:
        return {}
    instructions = list(dis.get_instructions(body))
    if any(each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for each in instructions):
        return {}
    found: dict[str, Callable[..., Any]] = {}
    for name in dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL"):
        value = body.__globals__.get(name)
        function = hub_kernels.function_behind(value) if isinstance(value, nn.Module) else value
        if isinstance(function, types.FunctionType) and _is_models_own(function):
            found[name] = function
    return found


def _is_models_own(function: types.FunctionType) -> bool:
    library = (function.__module__ or "").partition(".")[0]
    return library not in _LIBRARIES and takes_few_arguments(function, _MOST_PARAMETERS)


class _Globals(dict[str, Any]):
    """Gives a candidate's choice for as long as the real global means the candidate's function."""

    def __init__(self, real: dict[str, Any], candidates: Mapping[str, Candidate]) -> None:
        # The interpreter reads these straight from the dict.
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self._real = real
        self._candidates = {name: (real[name], candidate) for name, candidate in candidates.items()}

    def __missing__(self, name: str) -> Any:
        value = self._real[name]
        original, candidate = self._candidates.get(name, (None, None))
        if candidate is None or value is not original or candidate.chosen is candidate.plain:
            return value
        if isinstance(value, nn.Module) and not hub_kernels.only_calls(value, candidate.plain):
            return value
        return candidate.chosen


def _with_globals(fn: Any, namespace: dict[str, Any]) -> Callable[..., Any] | None:
    """None if a decorator holds the function that it wraps anywhere but in its closure."""
    if not isinstance(fn, types.FunctionType):
        return None
    closure = fn.__closure__
    if (inner := vars(fn).get("__wrapped__")) is not None:
        replacement, namespace = _with_globals(inner, namespace), fn.__globals__
        holds = [cell == types.CellType(inner) if _is_function(cell) else False for cell in closure or ()]
        if replacement is None or not any(holds):
            return None
        closure = tuple(
            types.CellType(replacement) if held else cell for cell, held in zip(closure or (), holds)
        )
    copy = types.FunctionType(fn.__code__, namespace, fn.__name__, fn.__defaults__, closure)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy if inner is None else functools.update_wrapper(copy, fn)


def _is_function(cell: types.CellType) -> bool:
    return cell != types.CellType() and isinstance(cell.cell_contents, types.FunctionType)
