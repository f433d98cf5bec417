"""Decides whether a contender's result is right, before it is timed."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Mismatch(Exception):
    """A contender computed something else."""


def tensors(tree: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples and lists."""
    if isinstance(tree, tuple | list):
        return [x for branch in tree for x in tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def size_in_bytes(tree: Any) -> int:
    return sum(x.numel() * x.element_size() for x in tensors(tree))


def compare(result: Any, expected: Any) -> None:
    """Holds each tensor to its own dtype's precision, both overall and at its worst element."""
    got, wanted = tensors(result), tensors(expected)
    if len(got) != len(wanted):
        raise Mismatch(f"gave {len(got)} tensors, not {len(wanted)}")
    for k, (x, y) in enumerate(zip(got, wanted)):
        if x.shape != y.shape:
            raise Mismatch(f"result {k} has shape {list(x.shape)}, not {list(y.shape)}")
        if not x.is_floating_point() or not x.numel():
            if not torch.equal(x, y):
                raise Mismatch(f"result {k} differs")
            continue
        y = y.detach().to(torch.promote_types(y.dtype, torch.float32))
        error, tolerance = (x.detach() - y).abs_(), _TOLERANCE[x.dtype]
        if not (error.norm() <= tolerance * y.norm() and error.max() <= 2 * tolerance * y.abs().max()):
            raise Mismatch(f"result {k} is off by up to {error.max():.3g}")


def close_to(reference: Callable[[], Any]) -> Callable[[Any], None]:
    """A check against `reference()`, which is computed once, when first needed."""
    expected = cache(reference)
    return lambda result: compare(result, expected())
