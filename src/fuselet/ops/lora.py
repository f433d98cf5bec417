"""`lora`: both products of a low-rank adapter in one launch, with one adapter or one for each row."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fuselet.ir import reals, sizes
from fuselet.ir.dtypes import float32
from fuselet.ir.graph import Buffer
from fuselet.ir.reals import Real
from fuselet.loops.product import Adapters, LowRank, Matrix, Product
from fuselet.ops import overlap, products
from fuselet.ops.dispatch import Operator, Recording
from fuselet.ops.dtypes import FLOATS, IDS
from fuselet.runtime.instructions import NO_KEYWORDS
from fuselet.runtime.private.tensors import direct_apply
from fuselet.runtime.program import Handle

Scale = float | Sequence[float] | Tensor


def lora(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    scale: Scale = 1.0,
    out: Tensor | None = None,
    accumulate: bool = False,
    adapter_ids: Tensor | None = None,
) -> Tensor:
    """`scale * (x @ a.T) @ b.T`, for a of shape [r, K] and b of shape [N, r], in the dtype of x.

    The adapter is float32 or has the dtype of x. The hidden values stay in float32, and the result is rounded
    once. `out` and `accumulate` are as in `matmul`.

    With `adapter_ids`, an id for each row of x, a and b are stacks of shape [A, r, K] and [A, N, r],
    and `scale` may have a number for each adapter. A row whose id is -1 gives zeros. Any other id outside
    the stack raises `IndexError` on the CPU, and is a device-side assertion on CUDA.
    """
    args = x, a, b, scale, out, accumulate, adapter_ids
    if is_dynamo_compiling():
        _check(*args)
        return _formula(*args)
    return _LORA.launcher.call(args, NO_KEYWORDS)  # type: ignore[no-any-return]


# Checks


def _check(
    x: Tensor, a: Tensor, b: Tensor, scale: Scale, out: Tensor | None, accumulate: bool, ids: Tensor | None
) -> None:
    inputs = {"x": x, "a": a, "b": b}
    optional = {"adapter_ids": ids, "scale": scale if isinstance(scale, Tensor) else None}
    products.check_tensors("lora", inputs, {**optional, "out": out})
    for name, value in (("a", a), ("b", b)):
        products.check_dims(
            "lora" if ids is None else "lora with adapter_ids", name, value, 2 + (ids is not None)
        )
    if x.shape[-1] != a.shape[-1]:
        raise ValueError(f"lora: x has {x.shape[-1]} columns but a has {a.shape[-1]}")
    if a.shape[-2] != b.shape[-1]:
        raise ValueError(f"lora: a has rank {a.shape[-2]} (its rows) but b has {b.shape[-1]} (its columns)")
    if not products.is_autocast(x, out):
        if a.dtype not in (x.dtype, torch.float32):
            raise TypeError(f"lora: a is {a.dtype} but must be float32 or, like x, {x.dtype}")
        if b.dtype != a.dtype:
            raise TypeError(f"lora: b is {b.dtype} but a is {a.dtype}")
    if ids is not None:
        _check_stacks(x, a, b, ids)
    _check_scale(scale, a)
    products.check_out("lora", x, b.shape[-2], out, accumulate)
    overlap.refuse_if_visible("lora", out, {**inputs, **optional})


def _check_stacks(x: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> None:
    if a.shape[0] != b.shape[0]:
        raise ValueError(f"lora: a has {a.shape[0]} adapters but b has {b.shape[0]}")
    if ids.dtype not in IDS:
        raise TypeError(f"lora: adapter_ids is {ids.dtype} but must be int32 or int64")
    if ids.shape != x.shape[:-1] and ids.shape != (x.shape[:-1].numel(),):
        raise ValueError(
            f"lora: adapter_ids has shape {tuple(ids.shape)} but must have an id for each row of x, "
            f"which is {tuple(x.shape[:-1])}"
        )


def _check_ids(a: Tensor, ids: Tensor) -> None:
    """Reads them, so it is only for the CPU."""
    # For a few ids, a list is quicker than a call to torch.
    found = ids.tolist() if ids.dim() == 1 and len(ids) <= 64 else _extremes(ids)
    for number in (min(found), max(found)) if found else ():
        if not -1 <= number < len(a):
            raise IndexError(f"lora: adapter_ids has {number} but must have -1 or ids below {len(a)}")


def _extremes(ids: Tensor) -> list[int]:
    return [int(value) for value in torch.aminmax(ids)] if ids.numel() else []


def _check_scale(scale: Any, a: Tensor) -> None:
    if isinstance(scale, Tensor):
        if scale.dtype not in FLOATS:
            raise TypeError(f"lora: scale is {scale.dtype} but must hold floats")
        shape = tuple(scale.shape)
    else:
        shape = (len(scale),) if isinstance(scale, (list, tuple)) else ()
        for number in scale if shape else [scale]:
            if not isinstance(number, (numbers.Real, torch.SymFloat, torch.SymInt)):
                raise TypeError(f"lora: scale has a {type(number).__name__} but must have numbers")
    if shape not in ((), tuple(a.shape[:-2])):
        stack = f", or one for each of the {a.shape[0]} adapters" if a.dim() == 3 else ""
        raise ValueError(f"lora: scale has shape {shape} but must be one number{stack}")


# The ways through Python


def _formula(
    x: Tensor, a: Tensor, b: Tensor, scale: Scale, out: Tensor | None, accumulate: bool, ids: Tensor | None
) -> Tensor:
    if products.is_autocast(x, out):
        return _terms(x, a, b, scale, ids)
    wide = torch.promote_types(x.dtype, torch.float32)
    with (
        torch.autocast(x.device.type, enabled=False) if products.is_autocast(x) else contextlib.nullcontext()
    ):
        result = _terms(x.to(wide), a.to(wide), b.to(wide), scale, ids)
    if out is None:
        return result.to(x.dtype)
    return out.add_(result) if accumulate else out.copy_(result)


def _terms(x: Tensor, a: Tensor, b: Tensor, scale: Any, ids: Tensor | None) -> Tensor:
    if ids is None:
        return torch.matmul(x @ a.T * scale, b.T)
    # Looking each id up has torch refuse a bad one, without the host reading it.
    ids = ids.long()
    places = (ids + 1).masked_fill(ids < -1, len(a) + 1)
    ids = F.embedding(places, torch.arange(-1, len(a), device=ids.device).unsqueeze(1))
    result = (x[..., :0] @ x.new_zeros(0, b.shape[1])).detach()
    for number in range(len(a)):
        chosen = (ids == number).reshape(*x.shape[:-1], 1)
        factor = scale[number] if _is_for_each(scale) else scale
        # Masked on both sides, a NaN in one adapter or row reaches no other, nor their gradients.
        result = torch.where(chosen, _terms(x.where(chosen, 0), a[number], b[number], factor, None), result)
    return result


def _is_for_each(scale: Scale) -> bool:
    return scale.dim() > 0 if isinstance(scale, Tensor) else isinstance(scale, (list, tuple))


def _with_plain_scale(
    x: Tensor, a: Tensor, b: Tensor, scale: Any, out: Tensor | None, accumulate: bool, ids: Tensor | None
) -> Tensor:
    """Turns the scale into a float, or a float32 tensor."""
    _check_scale(scale, a)
    if isinstance(scale, Tensor):
        scale = scale.float()
    elif not _is_for_each(scale):
        scale = float(scale)
    elif x.is_cuda and torch.cuda.is_current_stream_capturing():
        # A graph would copy from the host's memory again at each replay.
        scale = torch.stack([x.new_full((), float(number), dtype=torch.float32) for number in scale])
    else:
        scale = torch.tensor(scale, dtype=torch.float32, device="cpu").to(x.device, non_blocking=True)
    return lora(x, a, b, scale=scale, out=out, accumulate=accumulate, adapter_ids=ids)


def _of_copies(
    x: Tensor, a: Tensor, b: Tensor, scale: Scale, out: Tensor | None, accumulate: bool, ids: Tensor | None
) -> Tensor:
    target, ids = (None if value is None else value.contiguous() for value in (out, ids))
    result = lora(x.contiguous(), a, b, scale=scale, out=target, accumulate=accumulate, adapter_ids=ids)
    return result if out is None or result is out else out.copy_(result)


def _with_gradient(
    x: Tensor, a: Tensor, b: Tensor, scale: Scale, out: Tensor | None, accumulate: bool, ids: Tensor | None
) -> Tensor:
    fixed, scales = (None, scale) if isinstance(scale, Tensor) else (scale, None)
    result: Tensor = _apply_lora(x, a, b, scales, out if accumulate else None, ids, fixed)
    return result if out is None else out.copy_(result)


class _Lora(torch.autograd.Function):
    """Saves no float32 copy of x, as the formula would: the hidden values are cheap to work out again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        scales, addend, ids, ctx.scale = rest
        ctx.save_for_backward(x, a, b, scales, ids)
        ctx.set_materialize_grads(False)
        scale, out = ctx.scale if scales is None else scales, None if addend is None else addend.clone()
        return lora(x, a, b, scale=scale, out=out, accumulate=out is not None, adapter_ids=ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 7
        x, a, b, scales, ids = ctx.saved_tensors
        for_x, *for_adapter, for_addend, _, _ = ctx.needs_input_grad
        scale = ctx.scale if scales is None else scales
        grad_x = lora(grad, b.mT, a.mT, scale=scale, adapter_ids=ids) if for_x else None
        found = _adapter_gradients(grad, x, a, b, scale, ids) if any(for_adapter) else [None] * 3
        wanted = [gradient if needed else None for gradient, needed in zip(found, for_adapter)]
        return grad_x, *wanted, grad if for_addend else None, None, None


_apply_lora = direct_apply(_Lora)


def _adapter_gradients(grad: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: Any, ids: Tensor | None) -> Any:
    """Of a, b and the scale, in float32."""
    grad, x = products.as_rows(grad).float(), products.as_rows(x).float()
    if ids is None:
        hidden, grad_hidden = x @ a.float().T, grad @ b.float()
        return (grad_hidden * scale).T @ x, grad.T @ (hidden * scale), (hidden * grad_hidden).sum()
    if len(a) == 0:
        return None, None, None
    parts = []
    for number in range(len(a)):
        chosen, factor = (ids == number).reshape(-1, 1), scale[number] if _is_for_each(scale) else scale
        rows = grad.where(chosen, 0), x.where(chosen, 0)
        parts.append(_adapter_gradients(*rows, a[number], b[number], factor, None))
    grad_a, grad_b, grad_scale = map(torch.stack, zip(*parts))
    return grad_a, grad_b, grad_scale if _is_for_each(scale) else grad_scale.sum()


# The way to the kernels


def _record(call: Recording) -> Handle:
    x, a, b, scale, out, _, ids = call.values
    given_x, _, _, given_scale, *_ = call.args
    shapes, shape = call.shapes, (*x.shape[:-1], b.shape[-2])
    _assume_shapes(call, shape)
    written = [] if out is None else [call.writes(4)]
    if not (isinstance(scale, Buffer | sizes.Polynomial) or type(given_scale) is float):
        return call.delegate(_with_plain_scale)
    few_rows = ids is not None or products.has_few_rows(call, x)
    if given_x.dtype not in products.KERNEL_DTYPES or _is_left_to_autocast(call, few_rows):
        return call.delegate(_formula)
    if isinstance(scale, Buffer) and scale.dtype.bits > 32:
        return call.delegate(_with_plain_scale)
    # Autograd on the formula is the faster way for many rows, unless it would hold a float32 copy of x.
    if call.needs_gradient and (few_rows or x.dtype.is_half):
        return call.delegate(_with_gradient)
    if not few_rows or products.is_too_large(call, shape):
        return call.delegate(_formula)
    rows, result = products.rows_of(shapes, x), out and products.rows_of(shapes, out)
    id_stride = ids and products.common_stride(shapes, ids.shape, ids.strides)
    if rows is None or (out and result is None) or (ids and id_stride is None):
        return call.delegate(_of_copies)
    if ids is not None and given_x.is_cpu:
        call.delegate(_check_ids, (1, 6))
    adapters = ids and Adapters(Matrix(ids.dtype, ids.address, id_stride), a.shape[0])
    return (products.launch(call, shape, result, lambda y: _pair(call, rows, adapters, y)) or written)[0]


def _assume_shapes(call: Recording, shape: sizes.Shape) -> None:
    x, a, b, scale, out, _, ids = call.values
    products.assume_shape(call, a, (*b.shape[:-2], b.shape[-1], x.shape[-1]))
    products.assume_shape(call, out, shape)
    if ids is not None:
        flat = len(ids.shape) == 1
        products.assume_shape(call, ids, (sizes.product(shape[:-1]),) if flat else shape[:-1])
    if isinstance(scale, Buffer) and scale.shape:
        products.assume_shape(call, scale, a.shape[:1])


def _is_left_to_autocast(call: Recording, few_rows: bool) -> bool:
    """The kernels serve an x that has autocast's dtype already: they are only more exact than it asks."""
    x, a, b, _, out, _, _ = call.args
    usual = a.dtype == b.dtype and a.dtype in (x.dtype, torch.float32)
    return products.is_autocast(x, out) and (products.autocast_converts(out, x) or not (usual and few_rows))


def _pair(call: Recording, rows: Matrix, adapters: Adapters | None, out: Matrix) -> LowRank:
    x, a, b, scale, _, accumulate, _ = call.values
    count, (rank, depth), hidden = sizes.product(x.shape[:-1]), a.shape[-2:], Matrix(float32, 0)
    down = Product(count, depth, rank, rows, products.transposed(a), hidden, hidden, adapters=adapters)
    up = Product(count, rank, b.shape[-2], hidden, products.transposed(b), out, Matrix(out.dtype, 0))
    up = up._replace(accumulate=int(accumulate), adapters=adapters)
    if isinstance(scale, Buffer):
        return LowRank(down, up._replace(scales=Matrix(scale.dtype, scale.address, 0, 0, *scale.strides)))
    return LowRank(down, up._replace(scale=scale if isinstance(scale, Real) else reals.real("int", scale)))


_LORA = Operator(lora, _check, _formula, _record)
