"""What torch's BLAS is good at on this machine, and ways around its slow half kernels and its page faults."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet import config
from fuselet.ir.packing import Encoding
from fuselet.runtime.instructions import HUGE_ALLOCATION
from fuselet.runtime.launching import advise_huge_pages
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.private.tensors import direct_apply

# LLVM's names for the instructions that multiply each half type.
_HALF_INSTRUCTIONS = {
    torch.bfloat16: ("avx512bf16", "amx-bf16", "bf16"),
    torch.float16: ("avx512fp16", "amx-fp16", "fullfp16"),
}
# In elements. A tile of weights stays in the cache, and is wide enough for BLAS to reach its speed.
_TILE, _LEAST_COLUMNS = 1 << 21, 256
_MOST_ROWS_AT_ONCE = 2048
# The kernels may hold several float32 sums for each result.
_MOST_PACKED_ROWS = 256

HAS_OUT_DTYPE = torch.__version__ >= "2.8"
"""Whether a product of halves can give float32 on CUDA."""

avoided = contextvars.ContextVar("avoided", default=False)
"""Set while a decoding step is traced: BLAS cannot join an executable, and its bits depend on the batch."""


def most_rows(device: torch.device, dtype: torch.dtype, *, suits_blas: bool = True) -> int:
    """Up to so many rows, the kernels are no slower than BLAS. Thin or computed weights do not suit it."""
    if (chosen := config.matmul_rows()) is not None:
        return chosen
    if not suits_blas or avoided.get():
        return 32
    if device.type == "cuda":
        return 16 if dtype in _HALF_INSTRUCTIONS else 8
    if dtype in _HALF_INSTRUCTIONS:
        return 8 if _has_any(_HALF_INSTRUCTIONS[dtype]) else 32
    return 8 if _has_any(("avx512f", "neon")) else 32


def most_packed_rows(device: torch.device, dtype: torch.dtype, encoding: Encoding) -> int:
    """Up to so many rows, the kernels beat unpacking a tile at a time for BLAS. Zero if there is none."""
    if not encoding.suits_kernels or dtype not in (torch.float32, *_HALF_INSTRUCTIONS):
        return 0
    if device.type != "cpu":
        has_cores = dtype in _HALF_INSTRUCTIONS and config.matmul_rows() is None
        return 128 if has_cores else most_rows(device, dtype, suits_blas=False)
    if config.matmul_rows() is None and prefers_packed_kernels(device, dtype, encoding):
        return _MOST_PACKED_ROWS
    return most_rows(device, dtype, suits_blas=False)


def prefers_packed_kernels(device: torch.device, dtype: torch.dtype, encoding: Encoding) -> bool:
    """For any number of rows. In fixed point, they do more in a cycle than float32 BLAS can."""
    has_no_instructions = dtype in _HALF_INSTRUCTIONS and not _has_any(_HALF_INSTRUCTIONS[dtype])
    return device.type == "cpu" and has_no_instructions and not encoding.is_float8


@functools.cache
def _has_any(features: tuple[str, ...]) -> bool:
    return any(map(llvm.get_host_cpu_features().get, features))


def in_place_of(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[..., Any]:
    """The function to call, which is right for any sizes: `func` itself, unless `linear` is quicker."""
    is_product = func is F.linear or func in (torch.matmul, Tensor.matmul, Tensor.__matmul__)
    if not is_product or kwargs or len(args) < 2 or not all(isinstance(x, Tensor) for x in args[:2]):
        return func
    x, weight = args[:2]
    if is_slow(x) or _is_large(x, weight):
        return linear if func is F.linear else matmul
    return func


def is_slow(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.is_cpu
        and x.dtype in _HALF_INSTRUCTIONS
        and not _has_any(_HALF_INSTRUCTIONS[x.dtype])
    )


def _is_large(x: Tensor, weight: Tensor) -> bool:
    """Whether the result or the weight's gradient is worth huge pages, which torch does not ask for."""
    if not (x.is_cpu and x.is_floating_point() and x.dim() and x.size(-1)):
        return False
    rows, depth = x.numel() // x.size(-1), x.size(-1)
    lines = max(rows, depth) if weight.requires_grad and torch.is_grad_enabled() else rows
    return lines * (weight.numel() // depth) * x.element_size() >= HUGE_ALLOCATION


def _is_usual(x: Tensor, weight: Any, bias: Any) -> bool:
    """Any other call is torch's to run or to refuse."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if not all(type(each) in (Tensor, torch.nn.Parameter) and not each.is_nested for each in tensors):
        return False
    if not is_slow(x) and not _is_large(x, weight):
        return False
    is_converted = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != x.dtype
    return (
        not is_converted
        and all(each.is_cpu and each.dtype == x.dtype and each.layout == torch.strided for each in tensors)
        and (weight.dim(), x.shape[-1:]) == (2, weight.shape[1:])
        and (bias is None or bias.shape == weight.shape[:1])
        and x.numel() * weight.numel() > 0
        and not ThreadModes.current().intercepted
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.compiler.is_compiling() or not _is_usual(x, weight, bias):
        return F.linear(x, weight, bias)
    if x.dim() > 2 and not x.is_contiguous():  # If this copies, backward keeps the copy, as in eager.
        x = x.reshape(-1, x.shape[-1]).view(x.shape)
    result: Tensor = _apply(x, weight, bias)
    return result


def matmul(x: Tensor, other: Tensor) -> Tensor:
    is_matrix = isinstance(other, Tensor) and other.dim() == 2
    return linear(x, other.T) if is_matrix and _is_usual(x, other.T, None) else x @ other


def _in_float32(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Converts the weights a tile at a time."""
    columns, depth = weight.shape
    width = min(max(_TILE // depth, _LEAST_COLUMNS), columns)
    tile = torch.empty_like(weight[:width], dtype=torch.float32)
    with torch.autocast("cpu", enabled=False):
        for rows, results in zip(x.split(_MOST_ROWS_AT_ONCE), out.split(_MOST_ROWS_AT_ONCE)):
            wide = rows.float()
            for first in range(0, columns, width):
                part = slice(first, first + width)
                weights = tile[: columns - first].copy_(weight[part])
                results[:, part] = F.linear(wide, weights, None if bias is None else bias[part].float())


class _Linear(torch.autograd.Function):
    """`F.linear` into huge pages, and by float32 BLAS where that is quicker.

    Autograd would keep every converted tile, and leave the gradients in small pages.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.set_materialize_grads(False)
        result = x.new_empty(*x.shape[:-1], len(weight))
        advise_huge_pages(result.data_ptr(), result.nbytes)
        out, rows = result.view(-1, len(weight)), x.reshape(-1, weight.shape[1])
        ctx.is_x_turned = rows.stride() == (1, len(rows))
        ctx.is_weight_turned = weight.stride(0) < weight.stride(1)
        if is_slow(x):
            _in_float32(out, rows, weight, bias)
        elif bias is None:
            torch.mm(rows, weight.T, out=out)
        else:
            torch.addmm(bias, rows, weight.T, out=out)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad if grad.layout == torch.strided else grad.to_dense()
        rows, of_x, of_weight = grad.reshape(-1, grad.shape[-1]), None, None
        # Each is laid out as its tensor is, so that autograd need not copy it.
        if for_x and ctx.is_x_turned:
            of_x = linear(weight.T, rows).T.reshape(*grad.shape[:-1], -1)
        elif for_x:
            of_x = linear(grad, weight.T)
        if for_weight:
            terms = x.reshape(len(rows), -1).T
            of_weight = linear(terms, rows.T).T if ctx.is_weight_turned else linear(rows.T, terms)
        return of_x, of_weight, rows.sum(0) if for_bias else None


_apply = direct_apply(_Linear)
