"""Turns a scatter into a store that an epilogue makes itself, as a write into a cache needs."""

from __future__ import annotations

from fuselet.ir import graph, ops
from fuselet.ir.graph import Buffer, Node
from fuselet.schedule.indexing import dense_strides


def as_store(node: Node, buffer: Buffer) -> tuple[Node, Buffer]:
    """A `store_at` with a buffer that is never written, if `node` replaces distinct elements of `buffer`."""
    if node.op is not ops.SCATTER or node.attr.kind != "set" or buffer.address is None:
        return node, buffer
    base, values, *indices = node.args
    followed = {axis for size, axis in zip(base.shape, node.attr.axes, strict=True) if size != 1}
    may_collide = any(size != 1 and dim not in followed for dim, size in enumerate(values.shape))
    if may_collide or base.op is not ops.INPUT or not _is_same(base.attr, buffer):
        return node, buffer
    picks, address, valid = (
        iter(indices),
        graph.scalar(buffer.address),
        graph.const(0, indices[0].dtype).eq(0),
    )
    for size, stride, axis in zip(base.shape, buffer.strides, node.attr.axes, strict=True):
        index = next(picks) if axis is None else graph.iota(values.shape, axis)
        valid = valid & index.is_below(size) if axis is None else valid
        address = address if size == 1 else address + index * graph.scalar(stride * node.dtype.itemsize)
    operands = values.cast(node.dtype), valid.select(address, 0)
    unused = Buffer(node.dtype, values.shape, dense_strides(values.shape, [1] * values.ndim), 0)
    return Node(ops.STORE_AT, operands, node.dtype, values.shape), unused


def _is_same(a: Buffer, b: Buffer) -> bool:
    strides = zip(a.shape, a.strides, b.strides, strict=True)
    return a.address == b.address and all(size == 1 or ours == theirs for size, ours, theirs in strides)
