"""Runs a graph through torch, for tensors that kernels cannot read: batched, dual, sparse or subclassed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuselet.capture.gradients import indexing
from fuselet.capture.primitives import linear_recurrence
from fuselet.capture.values.traced import to_torch
from fuselet.ir import ops, reals
from fuselet.ir.graph import Node
from fuselet.ir.shapes import Shapes

# The ops that no one function of torch's stands for.
_FORMULAS: dict[str, Callable[..., torch.Tensor]] = {
    "trunc_div": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "copy": lambda x: x,
    "float_bits": lambda x: x.view(torch.int32),
    "double_bits": lambda x: x.view(torch.int64),
}
_REDUCTIONS: dict[str, Any] = {
    "add": torch.sum,
    "mul": torch.prod,
    "maximum": torch.amax,
    "minimum": torch.amin,
}


def evaluate(
    nodes: Sequence[Node], given: Mapping[Node, torch.Tensor], shapes: Shapes, device: torch.device
) -> dict[Node, torch.Tensor]:
    """The value of each of `nodes`, which are in order, and whose other operands are `given`."""
    values = dict(given)
    for node in nodes:
        values[node] = _value(node, [values[arg] for arg in node.args], shapes, device)
    return values


def _value(node: Node, args: list[torch.Tensor], shapes: Shapes, device: torch.device) -> torch.Tensor:
    shape, dtype = shapes.hint_all(node.shape), to_torch(node.dtype)
    match node.op:
        case ops.CONST | ops.SCALAR:
            return torch.full(shape, reals.evaluate(node.attr, shapes.hints), dtype=dtype, device=device)
        case ops.IOTA:
            return torch.arange(shape[0], device=device)
        case ops.CAST:
            return args[0].to(dtype)
        case ops.RESHAPE | ops.EXPAND:
            return getattr(args[0], node.op.name)(shape)  # type: ignore[no-any-return]
        case ops.PERMUTE:
            return args[0].permute(node.attr)
        case ops.CAT:
            return torch.cat(args, node.attr)
        case ops.SLICE:
            dim, start, step = node.attr
            first = shapes.hint(start) if step > 0 else args[0].shape[dim] - 1 - shapes.hint(start)
            source = args[0] if step > 0 else args[0].flip(dim)
            return source[(slice(None),) * dim + (slice(first, None, abs(step)),)].narrow(dim, 0, shape[dim])
        case ops.REDUCE:
            kind, dims = node.attr
            result = args[0]
            for dim in dims:
                result = _REDUCTIONS[kind](result, dim, keepdim=True)
            return result.to(dtype)
        case ops.GATHER:
            return indexing.gather(node.attr, shape, *args)
        case ops.SCATTER:
            return indexing.scatter(*node.attr[:2], *args)
        case ops.CHECK:
            return args[0]
        case ops.PRODUCT | ops.BLAS_PRODUCT:
            return args[0].to(dtype) @ args[1].to(dtype).mT
        case ops.SCAN:
            return scan(node, args)
        case ops.ARGTOPK:
            return args[0].argsort(descending=node.attr[1], stable=True).narrow(-1, 0, shape[-1])
        case ops.ATTENTION:
            scale, is_causal, _ = node.attr
            scale = None if scale is None else reals.evaluate(scale, shapes.hints)
            attend: Any = torch.nn.functional.scaled_dot_product_attention
            return attend(*args, is_causal=is_causal, scale=scale, enable_gqa=True)  # type: ignore[no-any-return]
        case ops.WITH_GRADIENT:
            if torch.is_grad_enabled() and any(arg.requires_grad for arg in args[1:]):
                raise RuntimeError("fuse: this derivative cannot be differentiated for a wrapped tensor")
            return args[0]
    return torch_function(node.op)(*args)


def scan(node: Node, args: list[torch.Tensor]) -> torch.Tensor:
    kind, dim, reverse, exclusive = node.attr
    x, *terms = (arg.flip(dim) if reverse else arg for arg in args)
    if kind == "linear":
        result = linear_recurrence(x, terms[0], dim, False)
    elif kind in ("add", "mul"):
        result = (torch.cumsum if kind == "add" else torch.cumprod)(x, dim, dtype=x.dtype)
    else:
        result = (torch.cummax if kind == "maximum" else torch.cummin)(x, dim)[0]
    if exclusive:
        start = torch.full_like(result.narrow(dim, 0, 1), ops.scan_identity(kind, node.dtype)[-1])
        result = torch.cat([start, result.narrow(dim, 0, result.shape[dim] - 1)], dim)
    return result.flip(dim) if reverse else result


def torch_function(op: ops.OpDef) -> Callable[..., torch.Tensor]:
    return _FORMULAS.get(op.name) or operator.attrgetter(op.torch_name or op.name)(torch)
