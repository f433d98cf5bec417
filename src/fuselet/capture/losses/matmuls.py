"""The matrix products of a chunked loss, and the wide sums of its gradients."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fuselet.capture import blas
from fuselet.capture.gradients.formula import Formula
from fuselet.capture.values.traced import to_ir
from fuselet.ir import graph
from fuselet.ir.graph import Buffer
from fuselet.ir.sizes import Symbol

_BLOCK = 1 << 24


def wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if blas.is_slow(x):
        return out.copy_(blas.linear(x, weight, bias))
    return torch.mm(x, weight.t(), out=out) if bias is None else torch.addmm(bias, x, weight.t(), out=out)


def accumulate(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """`total = beta * total + a @ b`. A half-precision total would lose a little more with every chunk."""
    if total.dtype is a.dtype:
        total.addmm_(a, b, beta=beta)
    elif total.is_cuda and blas.HAS_OUT_DTYPE:
        torch.addmm(total, a, b, beta=beta, out_dtype=total.dtype, out=total)
    else:
        step, b = max(_BLOCK // max(b.shape), 1), b.to(total.dtype)
        for part, rows in zip(total.split(step), a.split(step), strict=True):
            part.addmm_(rows.to(total.dtype), b, beta=beta)


def scaled(total: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`total` is dense, and may be overwritten.

    Zeros stay zero: the mean over a batch whose labels are all ignored has an infinite factor.
    """
    if factor is None or total.numel() < 2:
        return (total if factor is None else total.where(total == 0, total * factor)).to(dtype)
    formula = _scaling(total.dtype, factor.dtype, dtype, total.device)
    (flat,) = formula.call(((total.numel(),), total.as_strided([total.numel()], [1]), factor))
    return flat.as_strided(total.shape, total.stride())  # type: ignore[no-any-return]


@functools.cache
def _scaling(source: torch.dtype, factor: torch.dtype, result: torch.dtype, device: torch.device) -> Formula:
    count, compute = Symbol("n", 2), to_ir(source).compute
    x, k = graph.read(Buffer(to_ir(source), (count.size,), ())), graph.read(Buffer(to_ir(factor), (), ()))
    term = x.cast(compute)
    y = graph.where(term.eq(0), term, term * k.cast(compute)).cast(to_ir(result))
    return Formula(
        [x, k], [(y, (1,))], [count], device, "scaled gradient", {y: x} if source is result else {}
    )
