"""Infers a call's result dtypes, and whether torch accepts it, by running it on tiny stand-in tensors."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fuselet.capture.rules.registry import Function
from fuselet.capture.values.traced import Traced, to_ir, to_torch
from fuselet.errors import Unsupported
from fuselet.ir import reals
from fuselet.ir.dtypes import DType
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Polynomial
from fuselet.records import NamedTuple


class _Tensor(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    device: torch.device


class _Value(NamedTuple):
    """Holds the type, since 1, 1.0 and True are equal as keys."""

    kind: type
    value: Any


_CPU = torch.device("cpu")


def result_dtypes(
    func: Function, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Shapes
) -> tuple[DType, ...]:
    """Symbolic numbers take their example's values: errors that depend on those are the rule's to guard."""
    autocast = tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    )

    def describe(value: Any) -> Any:
        if isinstance(value, Traced):
            shape = tuple(min(size, 2) if isinstance(size, int) else 2 for size in value.shape)
            # Autocast goes by the tensor's device; otherwise the CPU can speak for CUDA.
            return _Tensor(value.dtype, shape, value.device if any(autocast) else _CPU)
        if isinstance(value, list | tuple):
            return tuple(map(describe, value))
        if isinstance(value, Polynomial | reals.Real):
            value = reals.evaluate(value, shapes.hints)
        return _Value(type(value), value)

    keywords = tuple((name, describe(value)) for name, value in kwargs.items())
    outcome = _run(func, describe(args), keywords, (autocast, torch.get_default_dtype()))
    if isinstance(outcome, str):
        raise Unsupported(outcome)
    return tuple(map(to_ir, outcome))


@functools.lru_cache(maxsize=4096)
def _run(
    func: Function, args: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...], modes: object
) -> tuple[torch.dtype, ...] | str:
    try:
        result = func(*_build(args), **{name: _build(value) for name, value in keywords})
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError, AssertionError) as error:
        return f"torch may refuse these arguments: {error}"
    if result is NotImplemented:
        return "torch does not implement this operator for these operands"
    results = result if isinstance(result, list | tuple) else [result]
    return tuple(item if isinstance(item, torch.dtype) else item.dtype for item in results)


def _build(description: Any) -> Any:
    if isinstance(description, _Tensor):
        return torch.ones(description.shape, dtype=to_torch(description.dtype), device=description.device)
    if isinstance(description, _Value):
        return description.value
    return tuple(map(_build, description))
