"""`F.linear` with packed weights: a product whose weights are an `unpack` node."""

from __future__ import annotations

from typing import Any

import torch

from fuselet.capture import blas
from fuselet.capture.rules.arguments import same_shape
from fuselet.capture.rules.call import Call
from fuselet.capture.values import strides
from fuselet.capture.values.traced import Traced, to_torch
from fuselet.errors import require
from fuselet.ir import ops, sizes
from fuselet.ir.dtypes import int32, int64
from fuselet.ir.graph import Node
from fuselet.ir.packing import RUN, TILE, Encoding
from fuselet.ir.sizes import Size


def packed_sums(call: Call, x: Node, columns: Size, packing: Any) -> Node:
    """The float32 sums. `columns` and `packing` are the fields of a `PackedWeight`, with traced tensors."""
    shapes, encoding = call.shapes, packing.encoding
    rows, most = sizes.product(x.shape[:-1]), blas.most_packed_rows(call.device, to_torch(x.dtype), encoding)
    require(packing.fingerprint == repr(encoding), "an encoding that no guard covers")
    require(most > 0, "no kernel reads these packed weights")
    require(shapes.at_least(most, rows), f"it has more than {most} rows")
    require(not (x.needs_grad and torch.is_grad_enabled()), "its gradient unpacks the weights in tiles")
    require(shapes.equal(x.shape[-1], packing.in_features), "sizes that do not match")
    matrix = x.detach().reshape((rows, x.shape[-1]))
    if packing.order is not None:
        order = packing.order.node.cast(int64)
        taken = matrix.gather((0, None), (rows, *order.shape), order.reshape((1, *order.shape)))
        matrix = order.is_below(x.shape[-1]).select(taken, taken.like(0))
    # A size, unlike a Python number, can be factored, as a reshape into heads needs.
    columns = 1 if shapes.equal(columns, 1) else shapes.symbol("s", shapes.hint(columns), 2, columns).size
    shape = columns, matrix.shape[-1]
    arrays = [_array(call, encoding, name, getattr(packing.arrays, name), *shape) for name in encoding.arrays]
    weights = Node(ops.UNPACK, arrays, x.dtype, shape, encoding)
    return matrix.product(weights).reshape((*x.shape[:-1], columns))


def _array(call: Call, encoding: Encoding, name: str, array: Traced, columns: Size, depth: Size) -> Node:
    """Kernels trust what this checks."""
    shapes, node = call.shapes, array.node
    shape = sizes.ceil_div(columns, TILE), encoding.count(name, depth), TILE
    is_whole = all(shapes.divisible(depth, n) for n in (RUN, encoding.group, encoding.super_group or 1))
    require(is_whole and same_shape(shapes, node.shape, shape), f"packed {name} of the wrong shape")
    require(name != "codes" or node.dtype is int32, "packed codes of the wrong dtype")
    require(node.op is ops.INPUT, "packed weights that are not in memory")
    pairs = zip(node.shape, node.attr.strides, strides.contiguous(node.shape), strict=True)
    require(all(n == 1 or shapes.equal(a, b) for n, a, b in pairs), "packed weights that are not contiguous")
    return node
