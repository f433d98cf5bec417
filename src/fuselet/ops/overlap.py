"""Refuses an output that shares memory with itself or with an input."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fuselet.capture.symbolic import is_traced
from fuselet.runtime.launching import require_memory
from fuselet.runtime.private.tensors import is_plain


def refuse(op: str, name: str, written: Tensor, inputs: Mapping[str, Tensor]) -> None:
    """Exact, so that views that only interleave, such as the two halves of a matrix, are let through."""
    if written.numel() == 0:
        return
    if overlaps_itself(written):
        raise ValueError(
            f"{op}: {name} has shape {tuple(written.shape)} and strides {written.stride()}, "
            "so its elements overlap, but each must have memory of its own"
        )
    for other, x in inputs.items():
        if x.numel() and x.device == written.device and _share_memory(written, x):
            raise ValueError(f"{op}: {name} overlaps {other} in memory but must be apart from every input")


def overlaps_itself(x: Tensor) -> bool:
    return x.numel() > 0 and not _is_nested(x) and int(_footprint(x, *_bounds(x)).sum()) < x.nbytes


def refuse_if_visible(op: str, out: Tensor | None, inputs: Mapping[str, Tensor | None]) -> None:
    """`refuse`, among those tensors that have memory to look at."""
    if out is not None and not torch.compiler.is_compiling() and _has_memory(out):
        refuse(op, "out", out, {name: x for name, x in inputs.items() if x is not None and _has_memory(x)})


def check_memory(op: str, out: Tensor | None, inputs: dict[str, Tensor]) -> None:
    """Refuses a storage that was freed or shrunk, and an `out` that overlaps. A trace makes guards of it."""
    if torch.compiler.is_compiling():
        return
    if is_traced() and torch.overrides.has_torch_function(tensors := [*inputs.values()]):
        return torch.overrides.handle_torch_function(check_memory, tensors, op, out, inputs)
    for name, x in {**inputs, "out": out}.items():
        require_memory(op, name, x)
    refuse_if_visible(op, out, inputs)


def _has_memory(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta and is_plain(x)


def _is_nested(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape)):
        if size > 1 and stride < reach:
            return False
        reach += (size - 1) * stride
    return True


def _bounds(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


def _share_memory(a: Tensor, b: Tensor) -> bool:
    starts, stops = zip(_bounds(a), _bounds(b))
    if max(starts) >= min(stops):
        return False
    return bool((_footprint(a, min(starts), max(stops)) & _footprint(b, min(starts), max(stops))).any())


def _footprint(x: Tensor, start: int, stop: int) -> Tensor:
    """Which bytes from `start` to `stop` are part of `x`."""
    used = torch.zeros(stop - start, dtype=torch.bool, device="cpu")
    strides = [stride * x.itemsize for stride in x.stride()]
    used.as_strided([*x.shape, x.itemsize], [*strides, 1], x.data_ptr() - start).fill_(True)
    return used
