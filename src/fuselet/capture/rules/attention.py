"""`scaled_dot_product_attention` for a few query rows. Prompts and training are left to torch's kernels."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F

from fuselet.capture.rules import arguments
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.registry import bare_rule
from fuselet.capture.values import strides
from fuselet.capture.values.traced import Traced, to_ir, to_torch
from fuselet.errors import require
from fuselet.ir import ops
from fuselet.ir.dtypes import bool_, float32
from fuselet.ir.graph import Node
from fuselet.loops.attention import MOST_ROWS, WIDEST_HEAD, fits_counters
from fuselet.runtime.private.tensors import attention_backend


@bare_rule("scaled_dot_product_attention")
def attention(
    call: Call,
    query: Traced,
    key: Traced,
    value: Traced,
    attn_mask: Traced | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Traced:
    shapes, tensors, kind = call.shapes, (query, key, value), call.device.type
    require(not any(x.requires_grad for x in call.tensors), "it needs a gradient")
    require(
        2 <= query.ndim == key.ndim == value.ndim <= 4, "tensors of over four dims, or of different ranks"
    )
    require(shapes.at_least(MOST_ROWS, query.shape[-2]), f"it has more than {MOST_ROWS} query rows")
    require(call.compare("eq", dropout_p, 0) and type(is_causal) is type(enable_gqa) is bool, "dropout")
    require(not any(0 in x.shape for x in call.tensors), "an empty tensor")
    is_cast = torch.is_autocast_enabled(kind)
    dtype = to_ir(torch.get_autocast_dtype(kind)) if is_cast else query.dtype
    floats = [x.dtype for x in call.tensors if x is not attn_mask or x.dtype is not bool_]
    require(all(x.is_half or x is float32 for x in floats), "a dtype that has no kernel")
    require(is_cast or all(x is dtype for x in floats), "mixed dtypes")

    q, k, v = (_in_four_dims(call.value(x, dtype)) for x in tensors)
    (batch,), (_, heads, rows, depth) = arguments.broadcast(shapes, [x.shape[:1] for x in (q, k, v)]), q.shape
    _, key_heads, keys, _ = k.shape
    require(arguments.same_shape(shapes, k.shape[1:], (*v.shape[1:3], depth)), "sizes that do not match")
    is_grouped = enable_gqa and query.ndim > 2 and shapes.divisible(heads, key_heads)
    require(
        is_grouped or (not enable_gqa and (key_heads == 1 or shapes.equal(heads, key_heads))), "its heads"
    )
    require(all(shapes.at_least(WIDEST_HEAD, x.shape[3]) for x in (k, v)), f"a head wider than {WIDEST_HEAD}")
    require(fits_counters(shapes, batch * heads * rows, keys), "more work than a kernel counts")
    operands = [call.expand(x, (batch, *x.shape[1:])) for x in (q, k, v)]
    if attn_mask is not None:
        require(not is_causal and 2 <= attn_mask.ndim <= query.ndim, "a mask that torch may refuse")
        mask = attn_mask.node if attn_mask.dtype is bool_ else call.value(attn_mask, dtype)
        operands.append(call.expand(_in_four_dims(mask), (batch, heads, rows, keys)))
    settings = None if scale is None else arguments.as_real(scale), is_causal, None
    node = Node(ops.ATTENTION, operands, dtype, (batch, heads, rows, v.shape[3]), settings)
    node = node.reshape(node.shape[4 - query.ndim :])
    if query.ndim == 4 and batch != 1 and query.strides[0] != 0:
        inner = (step for size, step in zip(query.shape[1:3], query.strides[1:3]) if size != 1)
        require(
            all(shapes.at_least(query.strides[0], step) for step in inner), "a batch that is not outermost"
        )
    if rows == 1 or heads == 1:
        return call.fresh(node)
    require(1 not in (depth, v.shape[3]), "heads of one element, whose strides choose torch's kernel")
    # torch's fused kernels take neither of these, and its plain formula gives a contiguous result.
    is_shared = not all(shapes.equal(x.shape[0], batch) for x in (q, k, v))
    if is_shared or not all(shapes.equal(x.strides[-1], 1) for x in tensors):
        return call.fresh(node)
    is_turned = shapes.less(query.strides[-3], query.strides[-2])
    widths = shapes.pin(depth), shapes.pin(v.shape[3])
    mask_form = attn_mask and (
        torch.bool if attn_mask.dtype is bool_ else to_torch(dtype),
        attn_mask.ndim,
        1 if attn_mask.shape[-1] == 1 or shapes.equal(attn_mask.strides[-1], 1) else 2,
    )
    example = (
        query.ndim,
        widths,
        to_torch(dtype),
        call.device,
        is_turned,
        mask_form,
        not shapes.equal(heads, key_heads),
    )
    if _puts_rows_first(*example):
        return call.fresh(node, strides.dense(node.shape, [node.ndim - k for k in (1, 3, 2, 4)[: node.ndim]]))
    return call.fresh(node)


def _in_four_dims(node: Node) -> Node:
    return node.reshape((*(1,) * (4 - node.ndim), *node.shape))


@functools.cache
def _puts_rows_first(
    ndim: int,
    widths: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
    is_turned: bool,
    mask_form: tuple[torch.dtype, int, int] | None,
    is_grouped: bool,
) -> bool:
    """Whether torch's result has a row's heads side by side. That depends on which of its kernels runs."""
    ones = functools.partial(torch.ones, dtype=dtype, device=device)
    lead = (1,) * (ndim - 3)
    q = ones(*lead, 2, 4, widths[0]).transpose(-2, -3) if is_turned else ones(*lead, 4, 2, widths[0])
    k, v = (ones(*lead, 2 if is_grouped else 4, 16, width) for width in widths)
    mask = None
    if mask_form:
        mask_dtype, mask_ndim, step = mask_form
        mask = ones(*(1,) * (mask_ndim - 2), 2, 16 * step, dtype=mask_dtype)[..., ::step]
    if device.type == "cuda":  # A trial call would have cuDNN compile a kernel.
        backend = attention_backend(q, k, v, mask, enable_gqa=is_grouped)
        return backend == "EFFICIENT_ATTENTION" or (is_turned and backend != "MATH")
    result = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=is_grouped)
    return result.stride(-3) < result.stride(-2)
