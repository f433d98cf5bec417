"""Copies: to another dtype or layout, or over an existing tensor."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.arguments import constant
from fuselet.capture.rules.call import Call, layout, store
from fuselet.capture.rules.registry import bare_rule
from fuselet.capture.values import strides
from fuselet.capture.values.traced import Traced, to_ir, to_torch
from fuselet.errors import require
from fuselet.ir.graph import Node
from fuselet.passes.autodiff import with_zero_gradient


def full_device(call: Call, device: Any) -> torch.device:
    """With its index, as a tensor on it would report it."""
    parsed = torch.device(device)
    require(
        parsed.type == "cpu" or (parsed.type == "cuda" and torch.cuda.is_initialized()), f"device {parsed}"
    )
    if parsed.type == "cpu":
        return torch.device("cpu")
    index = call.scope.current_gpu() if parsed.index is None else parsed.index
    require(index < torch.cuda.device_count(), f"device {parsed}")
    return torch.device("cuda", index)


def _convert(
    dtype: torch.dtype, call: Call, x: Traced, memory_format: Any = None, copy: bool = False
) -> Traced:
    keeps_layout = memory_format in (None, torch.preserve_format)
    same_layout = keeps_layout or strides.suggested_format(call.shapes, layout(x)) == memory_format
    if to_ir(dtype) is x.dtype and same_layout and not copy:
        return x
    return call.like(call.value(x, to_ir(dtype)), x, memory_format)


for _name in ("bool", "short", "int", "long", "half", "bfloat16", "float", "double"):
    bare_rule(f"Tensor.{_name}")(partial(_convert, getattr(torch, _name)))
bare_rule("Tensor.byte")(partial(_convert, torch.uint8))
bare_rule("Tensor.char")(partial(_convert, torch.int8))


@bare_rule("Tensor.to")
def to(
    call: Call,
    x: Traced,
    *targets: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Traced:
    flags = [target for target in targets if isinstance(target, bool)]
    for target in targets:
        if isinstance(target, Traced):
            device, dtype = target.device, to_torch(target.dtype)
        elif isinstance(target, torch.dtype):
            dtype = target
        elif target is not None and not isinstance(target, bool):
            device = target
    require(device is None or full_device(call, device) == x.device, "a copy to another device")
    return _convert(dtype or to_torch(x.dtype), call, x, memory_format, copy or flags[1:] == [True])


@bare_rule("Tensor.type_as")
def type_as(call: Call, x: Traced, other: Traced) -> Traced:
    return to(call, x, other)


@bare_rule("Tensor.type")
def type_(call: Call, x: Traced, dtype: Any, non_blocking: bool = False) -> Traced:
    require(isinstance(dtype, torch.dtype), "a legacy tensor type")
    return _convert(dtype, call, x)


@bare_rule("Tensor.cpu")
def cpu(call: Call, x: Traced, memory_format: Any = None) -> Traced:
    return to(call, x, "cpu", memory_format=memory_format)


@bare_rule("sym_float")
def sym_float(call: Call, a: Any) -> float:
    return float(constant(call.shapes, a))


@bare_rule("clone")
def clone(call: Call, x: Traced, *, memory_format: Any = None) -> Traced:
    return call.like(x.node, x, memory_format)


@bare_rule("contiguous")
def contiguous(call: Call, x: Traced, memory_format: Any = torch.contiguous_format) -> Traced:
    return (
        x
        if strides.has_format(call.shapes, layout(x), memory_format)
        else call.like(x.node, x, memory_format)
    )


def fill_with(call: Call, target: Traced, node: Node) -> Traced:
    """What `target` held before gets a gradient of zeros."""
    if target.requires_grad:
        node = with_zero_gradient(call.expand(node.cast(target.dtype.compute), target.shape), target.node)
    return store(call, target, node)


@bare_rule("copy_")
def copy_(call: Call, x: Traced, other: Traced, non_blocking: bool = False) -> Traced:
    require(other.device == x.device, "a copy to another device")
    return fill_with(call, x, other.node)


def _fill_value(call: Call, x: Traced, value: Any) -> Node:
    if not isinstance(value, Traced):
        return call.parameter(value, x.dtype)
    require(value.ndim == 0 and value.device == x.device, "a value with dims, or on another device")
    return call.value(value, x.dtype)


@bare_rule("fill_")
def fill_(call: Call, x: Traced, value: Any) -> Traced:
    return fill_with(call, x, _fill_value(call, x, value))


@bare_rule("zero_")
def zero_(call: Call, x: Traced) -> Traced:
    return fill_(call, x, 0)


@bare_rule("fill")
def fill(call: Call, x: Traced, value: Any) -> Traced:
    return call.like(with_zero_gradient(call.expand(_fill_value(call, x, value), x.shape), x.node), x)
