"""Runs a graph through torch, for tensors that kernels cannot read: batched, dual, sparse or subclassed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuselet.capture.tensors.traced import to_torch
from fuselet.ir import reals
from fuselet.ir.graph import Node
from fuselet.ir.shapes import Shapes

_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "not": torch.bitwise_not,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "floor_div": torch.floor_divide,
    "trunc_div": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "exp_up_to_one": torch.exp,
    "erfcx": torch.special.erfcx,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "accumulate": torch.add,
    "copy": lambda x: x,
    "detach": torch.detach,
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
        case "const" | "scalar":
            return torch.full(shape, reals.evaluate(node.attr, shapes.hints), dtype=dtype, device=device)
        case "iota":
            return torch.arange(shape[0], device=device)
        case "cast":
            return args[0].to(dtype)
        case "reshape" | "expand":
            return getattr(args[0], node.op)(shape)  # type: ignore[no-any-return]
        case "permute":
            return args[0].permute(node.attr)
        case "cat":
            return torch.cat(args, node.attr)
        case "slice":
            dim, start, step = node.attr
            first = shapes.hint(start) if step > 0 else args[0].shape[dim] - 1 - shapes.hint(start)
            source = args[0] if step > 0 else args[0].flip(dim)
            return source[(slice(None),) * dim + (slice(first, None, abs(step)),)].narrow(dim, 0, shape[dim])
        case "reduce":
            kind, dims = node.attr
            result = args[0]
            for dim in dims:
                result = _REDUCTIONS[kind](result, dim, keepdim=True)
            return result.to(dtype)
        case "with_gradient":
            if torch.is_grad_enabled() and any(arg.requires_grad for arg in args[1:]):
                raise RuntimeError("fuse: this derivative cannot be differentiated for a wrapped tensor")
            return args[0]
    return (_FUNCTIONS.get(node.op) or getattr(torch, node.op))(*args)
