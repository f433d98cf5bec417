"""Nearest-neighbour `interpolate`."""

from __future__ import annotations

import math
from typing import Any

import torch

from fuselet.capture.rules import arguments
from fuselet.capture.rules.call import Call, layout
from fuselet.capture.rules.indexing.indices import take
from fuselet.capture.rules.registry import bare_rule
from fuselet.capture.values import strides
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import float32, float64, int64
from fuselet.ir.graph import Node, resized
from fuselet.ir.sizes import Size

# Up to this factor, torch's float32 arithmetic on positions is exact for lengths up to this.
_LARGEST_REPEAT, _LONGEST = 8, 1 << 21


@bare_rule("F.interpolate")
def interpolate(
    call: Call, x: Traced, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Traced:
    require(mode in ("nearest", "nearest-exact"), "a mode that is not nearest")
    require(options.get("align_corners") is None and not any(options.values()), "an option")
    require((size is None) != (scale_factor is None), "both a size and a scale, or neither")
    require(3 <= x.ndim <= 5 and x.dtype.is_float and not x.dtype.is_float8 and 0 not in x.shape, "its input")
    require(
        x.dtype.compute is x.dtype or not torch.is_autocast_enabled(x.device.type), "autocast converts it"
    )
    given = size if scale_factor is None else scale_factor
    amounts = list(given) if isinstance(given, list | tuple) else [given] * (x.ndim - 2)
    require(len(amounts) == x.ndim - 2, "not one size for each dim")
    node = x.node.widen()
    for dim, amount in enumerate(amounts, 2):
        scale = None if scale_factor is None else arguments.constant(call.shapes, amount)
        length = arguments.integer(amount) if scale is None else _scaled(call, x.shape[dim], scale)
        require(call.shapes.at_least(length, 1) and call.shapes.at_least(_LONGEST, length), "its size")
        node = _resampled(call, node, dim, call.shapes.dimension(length), scale, mode)
    return call.fresh(
        node.cast(x.dtype), strides.in_format(node.shape, strides.suggested_format(call.shapes, layout(x)))
    )


def _scaled(call: Call, length: Size, scale: float) -> Size:
    require(0 < scale < _LONGEST, "its scale")
    numerator, denominator = float(scale).as_integer_ratio()
    if denominator <= _LARGEST_REPEAT:
        return call.shapes.resolve(length * numerator // denominator)
    return math.floor(call.shapes.pin(length) * scale)


def _resampled(call: Call, node: Node, dim: int, length: Size, scale: float | None, mode: str) -> Node:
    shapes, old, shape = call.shapes, node.shape[dim], resized(node.shape, dim, length)
    times = shapes.hint(length) // shapes.hint(old)
    if 1 <= times <= _LARGEST_REPEAT and scale in (None, times) and shapes.equal(length, old * times):
        before, after = node.shape[: dim + 1], node.shape[dim + 1 :]
        return node.reshape((*before, 1, *after)).expand((*before, times, *after)).reshape(shape)
    # In these cases torch's kernels do not all round alike.
    is_special = scale is not None and any(shapes.equal(length, old * k) for k in (1, 2))
    require(
        mode == "nearest" and node.dtype is not float64 and not is_special, "positions that vary by device"
    )
    if scale is None:
        step = graph.scalar(old).cast(float32) / graph.scalar(length).cast(float32)
    else:
        step = graph.scalar(1 / scale).cast(float32)
    index = (graph.iota(shape, dim).cast(float32) * step).cast(int64).apply("minimum", graph.scalar(old - 1))
    return take(call, node, [None if axis == dim else axis for axis in range(node.ndim)], shape, index)
