"""New tensors that hold one value, or a range."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.arguments import constant, is_number, is_real, new_shape, number
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.creating.conversions import full_device
from fuselet.capture.rules.registry import bare_rule
from fuselet.capture.values.traced import Traced, to_ir
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import DType, bool_, float64, int64
from fuselet.ir.graph import Node, const
from fuselet.ir.sizes import Shape, Size, ceil_div

# Makes a new tensor's values; they may have fewer dims than its shape.
Maker = Callable[[Call, Shape, DType, torch.device], Node]


def _options(
    call: Call,
    default_dtype: DType,
    default_device: torch.device,
    *,
    dtype: Any = None,
    device: Any = None,
    layout: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    generator: Any = None,
) -> tuple[DType, torch.device]:
    require(layout in (None, torch.strided) and not pin_memory, "sparse or pinned memory")
    require(not requires_grad, "a new leaf of the autograd graph")
    require(generator is None, "a generator of its own")
    place = full_device(call, default_device if device is None else device)
    return default_dtype if dtype is None else to_ir(dtype), place


def _default_float() -> DType:
    return to_ir(torch.get_default_dtype())


def _natural_dtype(value: Any) -> DType:
    return bool_ if isinstance(value, bool) else _default_float() if is_real(value) else int64


def _create(call: Call, make: Maker, sizes: Any, dtype: DType, device: torch.device) -> Traced:
    shape = new_shape(call.shapes, sizes)
    return call.fresh(make(call, shape, dtype, device).expand(shape), device=device)


def of_size(make: Maker, call: Call, *sizes: Any, size: Any = None, **options: Any) -> Traced:
    """As `torch.zeros`."""
    chosen = _options(call, _default_float(), call.scope.default_device, **options)
    return _create(call, make, sizes if size is None else size, *chosen)


def _new(make: Maker, call: Call, x: Traced, *sizes: Any, size: Any = None, **options: Any) -> Traced:
    """As `Tensor.new_zeros`."""
    return _create(call, make, sizes if size is None else size, *_options(call, x.dtype, x.device, **options))


def like(make: Maker, call: Call, x: Traced, *, memory_format: Any = None, **options: Any) -> Traced:
    """As `torch.zeros_like`."""
    dtype, device = _options(call, x.dtype, x.device, **options)
    require(device == x.device, "another device")
    return call.like(make(call, x.shape, dtype, device), x, memory_format)


def _constant(value: int) -> Maker:
    return lambda call, shape, dtype, device: const(value, dtype)


def _filled(value: Any) -> Maker:
    return lambda call, shape, dtype, device: call.parameter(value, dtype)


# Empty tensors hold zeros, so that filling one piece by piece can stay in the graph.
for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    bare_rule(_name)(partial(of_size, _constant(_value)))
    bare_rule(f"new_{_name}")(partial(_new, _constant(_value)))
    bare_rule(f"{_name}_like")(partial(like, _constant(_value)))


@bare_rule("Tensor.new")
def new(call: Call, x: Traced, *sizes: Any) -> Traced:
    """As `torch.distributions` uses it. A tuple or a list would be the data."""
    is_shape = len(sizes) == 1 and type(sizes[0]) is torch.Size
    require(is_shape or (bool(sizes) and all(map(is_number, sizes))), "data, and not sizes")
    return _new(_constant(0), call, x, *sizes)


@bare_rule("full")
def full(call: Call, size: Any, fill_value: Any, **options: Any) -> Traced:
    chosen = _options(call, _natural_dtype(fill_value), call.scope.default_device, **options)
    return _create(call, _filled(fill_value), size, *chosen)


@bare_rule("new_full")
def new_full(call: Call, x: Traced, size: Any, fill_value: Any, **options: Any) -> Traced:
    return _new(_filled(fill_value), call, x, size, **options)


@bare_rule("full_like")
def full_like(call: Call, x: Traced, fill_value: Any, **options: Any) -> Traced:
    return like(_filled(fill_value), call, x, **options)


@bare_rule("scalar_tensor")
def scalar_tensor(call: Call, s: Any, **options: Any) -> Traced:
    return of_size(_filled(s), call, (), **options)


@bare_rule("tensor as_tensor")
def tensor(call: Call, data: Any, **options: Any) -> Traced:
    require(is_number(data), "a tensor made from a sequence or another tensor")
    return full(call, (), data, **options)


@bare_rule("new_tensor")
def new_tensor(call: Call, x: Traced, data: Any, **options: Any) -> Traced:
    require(is_number(data), "a tensor made from a sequence or another tensor")
    return new_full(call, x, (), data, **options)


@bare_rule("eye")
def eye(call: Call, n: Any, m: Any = None, **options: Any) -> Traced:
    def make(call: Call, shape: Shape, dtype: DType, device: torch.device) -> Node:
        return graph.iota(shape, 0).eq(graph.iota(shape, 1)).cast(dtype.compute).cast(dtype)

    return of_size(make, call, n, n if m is None else m, **options)


@bare_rule("linspace")
def linspace(call: Call, start: Any, end: Any, steps: Any, **options: Any) -> Traced:
    """Each half counts from its own end, as in torch, so both ends are exact."""

    def make(call: Call, shape: Shape, dtype: DType, device: torch.device) -> Node:
        require(dtype.is_float, "whole numbers, which torch rounds its own way")
        for bound in (start, end):
            call.parameter(bound, dtype)  # for eager's check of its range
        # Bounds that were rounded to a half type would move every value between them.
        first, last = (call.value(bound, dtype.compute).cast(float64) for bound in (start, end))
        if shape[0] in (0, 1):
            return first.cast(dtype.compute).cast(dtype)
        index, gaps = graph.iota(shape, 0).cast(float64), graph.scalar(shape[0] - 1).cast(float64)
        step = (last - first) / gaps
        value = graph.where(index * 2 < gaps, first + step * index, last - step * (gaps - index))
        return value.cast(dtype.compute).cast(dtype)

    require(is_number(start) and is_number(end), "bounds that are tensors")
    return of_size(make, call, steps, **options)


@bare_rule("arange")
def arange(
    call: Call, *bounds: Any, start: Any = 0, end: Any = None, step: Any = 1, **options: Any
) -> Traced:
    if len(bounds) == 1 and end is None:
        end = bounds[0]
    else:
        start, end, step = (*bounds, *(start, end, step)[len(bounds) :])
    start, end, step = map(number, (start, end, step))
    has_reals = any(map(is_real, (start, end, step)))
    dtype, device = _options(
        call, _default_float() if has_reals else int64, call.scope.default_device, **options
    )
    require(dtype is not bool_ and (dtype.is_float or not has_reals), "a range that does not suit its dtype")
    rising = call.compare("lt", 0, step)
    require(rising or call.compare("lt", step, 0), "a step of 0")
    require(call.compare("le", *((start, end) if rising else (end, start))), "a step away from the end")
    if has_reals:
        first, last, stride = (constant(call.shapes, bound) for bound in (start, end, step))
        length: Size = math.ceil((last - first) / stride)
    else:
        length = ceil_div(end - start, step) if rising else ceil_div(start - end, -step)
    wide = float64 if has_reals else int64
    index = graph.iota((call.shapes.dimension(length),), 0).cast(wide)
    if (start, step) != (0, 1):
        index = index * call.value(step, wide) + call.value(start, wide)
    return call.fresh(index.cast(dtype.compute).cast(dtype), device=device)
