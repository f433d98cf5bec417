"""`matmul` and `linear`: a few rows times a matrix, summed in float32 and rounded once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fuselet.ir import sizes
from fuselet.ir.graph import Buffer
from fuselet.loops.product import Matrix, Product
from fuselet.ops import overlap, products
from fuselet.ops.dispatch import Operator, Recording
from fuselet.runtime.instructions import NO_KEYWORDS
from fuselet.runtime.private.tensors import direct_apply
from fuselet.runtime.program import Handle

Stream = torch.cuda.Stream


def matmul(
    x: Tensor, w: Tensor, *, out: Tensor | None = None, accumulate: bool = False, stream: Stream | None = None
) -> Tensor:
    """`x @ w`, for x of shape [..., K] and w of shape [K, N] with any strides.

    Up to 8 rows run on fuselet's kernels, where a row's bits do not depend on the others; more go to torch.
    `out` receives the result, or with `accumulate` has it added before the one rounding. `stream` is the CUDA
    stream to run on: as with `torch.cuda.stream`, it is for the caller to make it wait for the inputs.
    """
    if is_dynamo_compiling():
        _check_matmul(x, w, out, accumulate, stream)
        return _torch_matmul(x, w, out, accumulate, stream)
    return _MATMUL.launcher.call((x, w, out, accumulate, stream), NO_KEYWORDS)  # type: ignore[no-any-return]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of shape [N, K]: `matmul` as `F.linear` spells it."""
    if is_dynamo_compiling():
        return F.linear(x, weight, bias)
    return _LINEAR.launcher.call((x, weight, bias), NO_KEYWORDS)  # type: ignore[no-any-return]


# A fused function calls these in place of torch's own, whose keywords and errors they keep.


def instead_of_matmul(input: Tensor, other: Tensor) -> Tensor:
    try:
        return matmul(input, other)
    except (TypeError, ValueError):
        return torch.matmul(input, other)


def instead_of_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    try:
        return linear(input, weight, bias)
    except (TypeError, ValueError):
        return F.linear(input, weight, bias)


# Checks


def _check_matmul(x: Tensor, w: Tensor, out: Tensor | None, accumulate: bool, stream: Stream | None) -> None:
    products.check_tensors("matmul", {"x": x, "w": w}, {"out": out})
    products.check_dims("matmul", "w", w, 2)
    if x.shape[-1] != w.shape[0]:
        raise ValueError(f"matmul: x has {x.shape[-1]} columns but w has {w.shape[0]} rows")
    if not products.is_autocast(x, out):
        products.check_dtype("matmul", "w", w, x)
    products.check_out("matmul", x, w.shape[1], out, accumulate)
    if stream is not None and not isinstance(stream, torch.Stream):
        raise TypeError(f"matmul: stream is a {type(stream).__name__} but must be a torch.cuda.Stream")
    if stream is not None and not (x.is_cuda and stream.device == x.device):
        raise ValueError(f"matmul: stream must be a CUDA stream on the device of x, which is {x.device}")
    overlap.refuse_if_visible("matmul", out, {"x": x, "w": w})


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


# The ways through Python


def _torch_matmul(
    x: Tensor, w: Tensor, out: Tensor | None, accumulate: bool, stream: Stream | None
) -> Tensor:
    if stream is not None:
        return _on_stream(x, w, out, accumulate, stream)
    if out is None:
        return x @ w
    if not out.is_contiguous():
        return out.copy_(_torch_matmul(x, w, out.contiguous(), accumulate, None))
    if not accumulate and torch.compiler.is_compiling():
        out.zero_()  # a compiler may multiply by beta
    products.as_rows(out).addmm_(products.as_rows(x), w, beta=int(accumulate))
    return out


def _on_stream(x: Tensor, w: Tensor, out: Tensor | None, accumulate: bool, stream: Stream) -> Tensor:
    if stream.device != x.device:
        _check_matmul(x, w, out, accumulate, stream)
    caller = torch.cuda.current_stream(x.device)
    with torch.cuda.stream(stream):
        result = matmul(x, w, out=out, accumulate=accumulate)
    # Or the allocator would hand their memory out again as soon as the caller lets go of them.
    for used in (x, w, result):
        used.record_stream(stream)
    result.record_stream(caller)
    return result


def _matmul_of_copies(x: Tensor, w: Tensor, out: Tensor | None, accumulate: bool) -> Tensor:
    result = matmul(x.contiguous(), w, out=None if out is None else out.contiguous(), accumulate=accumulate)
    return result if out is None or result is out else out.copy_(result)


def _linear_of_copy(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x.contiguous(), weight, bias)


def _matmul_with_gradient(x: Tensor, w: Tensor, out: Tensor | None, accumulate: bool) -> Tensor:
    result: Tensor = _apply_matmul(x, w, out if accumulate else None)
    return result if out is None else out.copy_(result)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, addend: Tensor | None) -> Tensor:
        _save_factors(ctx, x, w)
        return matmul(x, w) if addend is None else matmul(x, w, out=addend.clone(), accumulate=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        (x, w), (for_x, for_w, for_addend) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(grad, w) if for_x else None,
            products.as_rows(x).T @ products.as_rows(grad) if for_w else None,
            grad if for_addend else None,
        )


_apply_matmul = direct_apply(_Matmul)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _save_factors(ctx, x, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            matmul(grad, weight) if for_x else None,
            products.as_rows(grad).T @ products.as_rows(x) if for_weight else None,
            products.as_rows(grad).sum(0) if for_bias else None,
        )


def _save_factors(ctx: Any, x: Tensor, w: Tensor) -> None:
    """Each is needed only for the other's gradient."""
    for_x, for_w, _ = ctx.needs_input_grad
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if for_w else None, w if for_x else None)


# The way to the kernels


def _record_matmul(call: Recording) -> Handle:
    x, w, out, accumulate, stream = call.values
    shape = (*x.shape[:-1], w.shape[1])
    call.shapes.equal(x.shape[-1], w.shape[0])
    products.assume_shape(call, out, shape)
    if stream is not None:
        return call.delegate(_on_stream)
    written = [] if out is None else [call.writes(2)]
    if _is_for_torch(call, shape, call.args[2], *call.args[:2]):
        return call.delegate(torch.matmul, range(2)) if out is None else call.delegate(_torch_matmul)
    if call.needs_gradient:
        return call.delegate(_matmul_with_gradient, range(4))
    rows, result = products.rows_of(call.shapes, x), out and products.rows_of(call.shapes, out)
    if rows is None or (out and result is None):
        return call.delegate(_matmul_of_copies, range(4))
    describe = _product(x, rows, Matrix(w.dtype, w.address, *w.strides), shape[-1], None, accumulate)
    return (products.launch(call, shape, result, describe) or written)[0]


def _record_linear(call: Recording) -> Handle:
    x, weight, bias = call.values
    shape = (*x.shape[:-1], weight.shape[0])
    call.shapes.equal(x.shape[-1], weight.shape[1])
    products.assume_shape(call, bias, shape[-1:])
    if _is_for_torch(call, shape, None, *call.args):
        return call.delegate(F.linear)
    if call.needs_gradient:
        return call.delegate(direct_apply(_Linear))
    if (rows := products.rows_of(call.shapes, x)) is None:
        return call.delegate(_linear_of_copy)
    return products.launch(
        call, shape, None, _product(x, rows, products.transposed(weight), shape[-1], bias)
    )[0]


def _is_for_torch(
    call: Recording, shape: sizes.Shape, out: Tensor | None, x: Tensor, *others: Tensor | None
) -> bool:
    return (
        x.dtype not in products.KERNEL_DTYPES
        or products.autocast_converts(out, x, *others)
        or not products.has_few_rows(call, call.values[0])
        or products.is_too_large(call, shape)
    )


def _product(
    x: Buffer, rows: Matrix, w: Matrix, columns: sizes.Size, bias: Buffer | None, accumulate: bool = False
) -> Callable[[Matrix], Product]:
    added = Matrix(x.dtype, 0) if bias is None else Matrix(bias.dtype, bias.address, 0, *bias.strides)
    count = sizes.product(x.shape[:-1])
    return lambda out: Product(count, x.shape[-1], columns, rows, w, out, added, int(accumulate))


_MATMUL = Operator(matmul, _check_matmul, _torch_matmul, _record_matmul)
_LINEAR = Operator(linear, _check_linear, F.linear, _record_linear)
_MATMUL.describe_for(instead_of_matmul)
_LINEAR.describe_for(instead_of_linear)
