"""Torch functions that have no rule, but that one of fuselet's library ops does better for some arguments."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fuselet import config
from fuselet.capture.trace import Trace
from fuselet.ir import sizes

# Each product's stand-in, and the names that torch gives its arguments.
_MATMUL = "instead_of_matmul", ("input", "other")
_PRODUCTS: dict[Callable[..., Any], tuple[str, tuple[str, ...]]] = {
    F.linear: ("instead_of_linear", ("input", "weight", "bias")),
    torch.matmul: _MATMUL,
    torch.Tensor.matmul: _MATMUL,
    torch.Tensor.__matmul__: _MATMUL,
}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Substitute(NamedTuple):
    """A replay calls `function` whatever the sizes are then, so it is right for all of them."""

    function: Callable[..., Any]
    why_in_torch: str | None
    """Why it passes these very arguments on to torch, if it does."""


def find(
    trace: Trace, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, strict: bool
) -> Substitute | None:
    """With `strict`, a replay checks that the rows are still few."""
    if func not in _PRODUCTS:
        return None
    name, parameters = _PRODUCTS[func]
    given = {**dict(zip(parameters, args)), **kwargs}
    x, w, *bias = (given.pop(parameter, None) for parameter in parameters)
    dims = [value.dim() if isinstance(value, torch.Tensor) else 0 for value in (x, w)]
    if given or len(args) > len(parameters) or not dims[0] or dims[1] != 2:
        return None
    assert x is not None
    if x.dtype not in _DTYPES or any(b is not None and getattr(b, "ndim", 0) != 1 for b in bias):
        return None
    few_rows = x.shape[:-1].numel() <= config.matmul_rows()
    if strict and few_rows:
        shape, _ = trace.tensors.find(x).layout(trace.tape.shapes)
        trace.tape.shapes.at_least(config.matmul_rows(), sizes.product(shape[:-1]))
    is_converted = torch.is_autocast_enabled(x.device.type) and any(
        value is not None and value.dtype != torch.get_autocast_dtype(x.device.type)
        for value in (x, w, *bias)
    )
    # The ops are built on capture, so it can name them but not import them.
    function = getattr(importlib.import_module("fuselet.ops.matmul"), name)
    if not few_rows:
        return Substitute(function, f"it has more than {config.matmul_rows()} rows")
    return Substitute(function, "autocast converts its operands" if is_converted else None)
