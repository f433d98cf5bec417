"""`matmul` and `linear`: a few rows times a matrix, summed in float32 and rounded once."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.api.fuse import fuse_quietly
from fuselet.ops import overlap, products

Stream = torch.cuda.Stream


def matmul(
    x: Tensor, w: Tensor, *, out: Tensor | None = None, accumulate: bool = False, stream: Stream | None = None
) -> Tensor:
    """`x @ w`, for x of shape [..., K] and w of shape [K, N] with any strides.

    A few rows run on fuselet's kernels, where a row's bits do not depend on the others; more go to torch.
    `out` receives the result, or with `accumulate` has it added before the one rounding. `stream` is the CUDA
    stream to run on: as with `torch.cuda.stream`, it is for the caller to make it wait for the inputs.
    """
    return _matmul(x, w, out, accumulate) if stream is None else _on_stream(x, w, out, accumulate, stream)


@fuse_quietly
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of shape [N, K]: `matmul` as `F.linear` spells it."""
    _check_linear(x, weight, bias)
    return F.linear(x, weight, bias)


@fuse_quietly
def _matmul(x: Tensor, w: Tensor, out: Tensor | None, accumulate: bool) -> Tensor:
    _check_matmul(x, w, out, accumulate)
    if out is None:
        return x @ w
    dense = out.contiguous()
    if not accumulate and torch.compiler.is_compiling():
        dense.zero_()  # a compiler may multiply by beta
    products.as_rows(dense).addmm_(products.as_rows(x), w, beta=int(accumulate))
    return out if dense is out else out.copy_(dense)


def _on_stream(x: Tensor, w: Tensor, out: Tensor | None, accumulate: bool, stream: Stream) -> Tensor:
    products.check_tensors("matmul", {"x": x}, {})
    if not isinstance(stream, torch.Stream):
        raise TypeError(f"matmul: stream is a {type(stream).__name__} but must be a torch.cuda.Stream")
    if not (x.is_cuda and stream.device == x.device):
        raise ValueError(f"matmul: stream must be a CUDA stream on the device of x, which is {x.device}")
    caller = torch.cuda.current_stream(x.device)
    with torch.cuda.stream(stream):
        result = _matmul(x, w, out, accumulate)
    # Or the allocator would hand their memory out again as soon as the caller lets go of them.
    for used in (x, w, result):
        used.record_stream(stream)
    result.record_stream(caller)
    return result


def _check_matmul(x: Tensor, w: Tensor, out: Tensor | None, accumulate: bool) -> None:
    products.check_tensors("matmul", {"x": x, "w": w}, {"out": out})
    products.check_dims("matmul", "w", w, 2)
    if x.shape[-1] != w.shape[0]:
        raise ValueError(f"matmul: x has {x.shape[-1]} columns but w has {w.shape[0]} rows")
    if not products.is_autocast(x, out):
        products.check_dtype("matmul", "w", w, x)
    products.check_out("matmul", x, w.shape[1], out, accumulate)
    overlap.check_memory("matmul", out, {"x": x, "w": w})


def _check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    products.check_tensors("linear", {"x": x, "weight": weight}, {"bias": bias})
    products.check_dims("linear", "weight", weight, 2)
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"linear: x has {x.shape[-1]} columns but weight has {weight.shape[1]}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear: bias has shape {tuple(bias.shape)} but weight has {weight.shape[0]} rows")
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None and not products.is_autocast(x):
            products.check_dtype("linear", name, value, x)
    optional = {} if bias is None else {"bias": bias}
    overlap.check_memory("linear", None, {"x": x, "weight": weight, **optional})
