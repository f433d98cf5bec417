"""What `matmul`, `linear` and `lora` share: their checks, and the way from tensors to a target's plan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fuselet import config
from fuselet.ir import sizes
from fuselet.ir.graph import Buffer
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Size, Symbol
from fuselet.loops.plan import Plan
from fuselet.loops.product import LowRank, Matrix, Product
from fuselet.ops.dispatch import Recording, dense
from fuselet.ops.dtypes import FLOATS, HALVES
from fuselet.runtime.program import Handle
from fuselet.targets.target import Target

KERNEL_DTYPES = (*HALVES, torch.float32)

# Checks


def check_tensors(op: str, required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
    """That each is a tensor on the device of x, which has floats and at least one dim."""
    given = {**required, **{name: value for name, value in optional.items() if value is not None}}
    x = given["x"]
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} is a {type(value).__name__} but must be a tensor")
        if value.device != x.device:
            raise ValueError(f"{op}: {name} is on {value.device} but x is on {x.device}")
    if x.dtype not in FLOATS:
        raise TypeError(f"{op}: x is {x.dtype} but must be float16, bfloat16, float32 or float64")
    if x.dim() == 0:
        raise ValueError(f"{op}: x is a scalar but must have at least one dim")


def check_dims(op: str, name: str, value: Tensor, dims: int) -> None:
    if value.dim() != dims:
        raise ValueError(f"{op}: {name} has shape {tuple(value.shape)} but must have {dims} dims")


def check_dtype(op: str, name: str, value: Tensor, x: Tensor) -> None:
    if value.dtype != x.dtype:
        raise TypeError(f"{op}: {name} is {value.dtype} but x is {x.dtype}")


def check_out(op: str, x: Tensor, columns: int, out: Tensor | None, accumulate: bool) -> None:
    if not isinstance(accumulate, bool):
        raise TypeError(f"{op}: accumulate is {accumulate!r} but must be True or False")
    if out is None:
        if accumulate:
            raise ValueError(f"{op}: accumulate is True but there is no out to add into")
        return
    check_dtype(op, "out", out, x)
    if out.shape != (wanted := (*x.shape[:-1], columns)):
        raise ValueError(f"{op}: out has shape {tuple(out.shape)} but the result has shape {wanted}")


def is_autocast(x: Tensor, out: Tensor | None = None) -> bool:
    """As with torch's own ops, autocast leaves a call with `out` alone."""
    return out is None and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def autocast_converts(out: Tensor | None, x: Tensor, *others: Tensor | None) -> bool:
    if not is_autocast(x, out):
        return False
    dtype = torch.get_autocast_dtype(x.device.type)
    return any(value is not None and value.dtype != dtype for value in (x, *others))


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)


# Recording


def assume_shape(call: Recording, buffer: Buffer | None, shape: Shape) -> None:
    if buffer is not None:
        for found, wanted in zip(buffer.shape, shape, strict=True):
            call.shapes.equal(found, wanted)


def has_few_rows(call: Recording, x: Buffer) -> bool:
    return call.shapes.at_least(config.matmul_rows(), sizes.product(x.shape[:-1]))


def is_too_large(call: Recording, shape: Shape) -> bool:
    """CUDA kernels count a result's rows and columns in 32 bits."""
    return call.shapes.at_least(sizes.product(shape[:-1]) + shape[-1], 2**30)


def common_stride(shapes: Shapes, shape: Shape, strides: Shape) -> Size | None:
    """The one stride that steps through all these dims in order, if there is one."""
    dims = [(size, stride) for size, stride in zip(shape, strides) if size != 1]
    if not dims or 0 in shape:
        return 0
    if all(shapes.equal(outer, size * inner) for (_, outer), (size, inner) in itertools.pairwise(dims)):
        return dims[-1][1]
    return None


def rows_of(shapes: Shapes, buffer: Buffer) -> Matrix | None:
    """A tensor of shape [..., n] as a matrix, unless that takes a copy."""
    stride = common_stride(shapes, buffer.shape[:-1], buffer.strides[:-1])
    return None if stride is None else Matrix(buffer.dtype, buffer.address, stride, buffer.strides[-1])


def transposed(buffer: Buffer) -> Matrix:
    """The weights that a tensor of shape [n, k], or a stack of such, holds."""
    return Matrix(buffer.dtype, buffer.address, *reversed(buffer.strides))


def launch(
    call: Recording, shape: Shape, out: Matrix | None, describe: Callable[[Matrix], Product | LowRank]
) -> list[Handle]:
    """Runs what `describe` makes of the result's memory. Without `out`, gives a new tensor of this shape."""
    allocations: dict[Buffer, Symbol] = {}
    if out is None:
        result = dense(call.values[0].dtype, shape)
        allocations[result] = address = Symbol("result")
        out = Matrix(result.dtype, address.size, shape[-1], 1)
    work = describe(out)

    def plan_for(hints: dict[Symbol, int], target: Target) -> Plan:
        plan = Plan(Shapes(hints), dict(allocations))
        if 0 not in shape:
            target.plan_product(plan, work)
        return plan

    uses = [value for value in call.values if not isinstance(value, bool)]
    return call.launch(plan_for, uses, [*allocations])
