"""Reads through index tensors: advanced indexing, gather, index_select, embedding and their kin."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from fuselet.capture.rules import arguments
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.indexing.indices import advanced, in_range, index_values, placed, take
from fuselet.capture.rules.registry import bare_rule, rule
from fuselet.capture.values import strides
from fuselet.capture.values.strides import TensorLayout
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph, ops
from fuselet.ir.dtypes import int32, int64
from fuselet.ir.graph import Node, resized
from fuselet.ir.sizes import Shape, product
from fuselet.passes.autodiff import with_gradient

_Rule = TypeVar("_Rule", bound=Callable[..., Traced])

# Older torch takes only int64 in `gather` and `scatter`.
ALONG_DIM_DTYPES = (int64, int32) if torch.__version__ >= "2.8" else (int64,)


def index(call: Call, x: Traced, picks: dict[int, Traced]) -> Traced:
    """`x[...]` with index tensors. The result is laid out as an elementwise op on `x` and them would be."""
    axes, shape, indices, block = advanced(call, x, picks)
    steps = dict(zip(axes, x.strides, strict=True))
    layouts = [TensorLayout(shape, tuple(steps.get(dim, 0) for dim in range(len(shape))))]
    are_copied = x.device.type != "cpu" and len(picks) > 1
    for pick in picks.values():
        require(
            not are_copied or pick.strides == strides.contiguous(pick.shape) or pick.ndim < 2,
            "its layout varies by device",
        )
        after = len(shape) - block.stop
        layouts.append(TensorLayout((*pick.shape, *(1,) * after), (*pick.strides, *(0,) * after)))
    return call.fresh(
        take(call, x.node, axes, shape, *indices), strides.by_operands(call.shapes, shape, layouts)
    )


def also_without_dims(build: _Rule) -> _Rule:
    """Tensors that all have no dims count as having one element along one."""

    @functools.wraps(build)
    def lifted(call: Call, x: Traced, *args: Any, **kwargs: Any) -> Any:
        if x.ndim > 0:
            return build(call, x, *args, **kwargs)

        def lift(value: Any) -> Any:
            return value.view([1], [1]) if isinstance(value, Traced) and value.ndim == 0 else value

        vectors = [each.shape for each in call.tensors if each.ndim]
        takes_a_vector = build.__name__.startswith("index_") and call.tensors[1].ndim == 1
        require(vectors == [(1,)] * takes_a_vector, "a tensor with no dims, beside others")
        result = build(call, lift(x), *map(lift, args), **{name: lift(v) for name, v in kwargs.items()})
        return call.fresh(result.node.reshape(()))

    return cast(_Rule, lifted)


def lines_of(call: Call, x: Traced, dim: int, shape: Shape) -> Node:
    """The part of `x` that an index of `shape` reaches, which may be smaller in the other dims."""
    require(x.ndim == len(shape) > 0 and 0 not in shape, "an index that is empty, or of another rank")
    node = x.node
    for axis, size in enumerate(shape):
        if axis != dim and not call.shapes.equal(size, x.shape[axis]):
            require(call.shapes.less(size, x.shape[axis]), "an index that is larger than its tensor")
            node = node.slice(axis, 0, size)
    return node


def axes_along(dim: int, ndim: int) -> list[int | None]:
    return [None if axis == dim else axis for axis in range(ndim)]


@rule("gather", probed=False)
@also_without_dims
def gather(call: Call, x: Traced, dim: Any, index: Traced, *, sparse_grad: bool = False) -> Traced:
    require(not sparse_grad, "a sparse gradient")
    at = call.dim(dim, x.ndim)
    source = lines_of(call, x, at, index.shape)
    picked = in_range(call, index_values(call, index, ALONG_DIM_DTYPES), x.shape[at], RuntimeError)
    return call.fresh(take(call, source, axes_along(at, x.ndim), index.shape, picked))


@rule("take_along_dim", probed=False)
def take_along_dim(call: Call, x: Traced, indices: Traced, dim: Any = None) -> Traced:
    source, picked, shape = x.node, index_values(call, indices, [int64]), indices.shape
    if dim is None:
        require(
            all(t.strides == strides.contiguous(t.shape) for t in (x, indices)), "eager may refuse to flatten"
        )
        source, shape = source.reshape([product(x.shape)]), (product(shape),)
        picked = picked.expand(indices.shape).reshape(shape)
    at = call.dim(0 if dim is None else dim, source.ndim)
    require(source.ndim == len(shape) > 0 and 0 not in shape, "an index that is empty, or of another rank")
    shape = arguments.broadcast(call.shapes, [shape, resized(source.shape, at, 1)])
    picked, size = call.respell(picked, shape), source.shape[at]
    if dim is not None and _wraps_along_dim():
        picked = picked.apply("remainder", graph.scalar(size))
    picked = in_range(call, picked, size, RuntimeError)
    return call.fresh(take(call, source, axes_along(at, source.ndim), shape, picked))


def _wraps_along_dim() -> bool:
    """Newer torch takes the remainder of each index."""
    try:
        torch.zeros(1, device="cpu").take_along_dim(torch.tensor([-1], device="cpu"), 0)
    except RuntimeError:
        return False
    return True


@rule("take", probed=False)
def take_flat(call: Call, x: Traced, index: Traced) -> Traced:
    count = product(x.shape)
    picked = in_range(call, index_values(call, index, [int64]), count, IndexError, wraps=True)
    return call.fresh(take(call, x.node.reshape([count]), [None], index.shape, picked))


def along_one_dim(
    call: Call, x: Traced, dim: Any, index: Traced, dtypes: Any = (int64, int32)
) -> tuple[int, Shape, Node]:
    """For a vector of indices: the dim, the shape of the positions, and the indices among their dims."""
    require(x.ndim > 0 and index.ndim <= 1, "a tensor with no dims, or an index with several")
    at, picked = call.dim(dim, x.ndim), index_values(call, index, dtypes)
    shape = resized(x.shape, at, product(index.shape))
    require(0 not in shape, "an empty index or tensor")
    return at, shape, placed(picked, at, x.ndim)


@rule("index_select", probed=False)
@also_without_dims
def index_select(call: Call, x: Traced, dim: Any, index: Traced) -> Traced:
    at, shape, picked = along_one_dim(call, x, dim, index)
    # Eager has a kernel for a contiguous result along dim 1, which raises another type.
    picked = in_range(call, picked, x.shape[at], RuntimeError if at == 1 else IndexError)
    return call.fresh(take(call, x.node, axes_along(at, x.ndim), shape, picked))


def rows_of(call: Call, table: Node, rows: Node, shape: Shape, skipped: Node | None = None) -> Node:
    """`table[rows]` for `rows` with a last dim of 1. Where they are `skipped`, the table gets no gradient."""
    axes = (None, len(shape) - 1)
    value = take(call, table, axes, shape, rows)
    if skipped is None:
        return value
    plain = rows.args[0] if rows.op is ops.CHECK else rows
    return with_gradient(
        value,
        lambda g, y, table, keys: [g.like(0, table.shape).scatter("add", axes, g, keys)],
        table,
        skipped.select(-1, plain),
    )


@bare_rule("F.embedding")
def embedding(
    call: Call,
    x: Traced,
    weight: Traced,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Traced:
    require(max_norm is None, "max_norm writes to the table")
    require(not (weight.requires_grad and (scale_grad_by_freq or sparse)), "a sparse or scaled gradient")
    require(weight.ndim == 2 and weight.device == x.device, "a table that is no matrix on the ids' device")
    (count, width), skipped = weight.shape, None
    ids = placed(index_values(call, x), 0, x.ndim + 1)
    if padding_idx is not None:
        at_least, padding = call.shapes.at_least, arguments.integer(padding_idx)
        require(at_least(padding, -count) and not at_least(padding, count), "padding_idx outside the table")
        skipped = ids.eq(graph.scalar(padding if at_least(padding, 0) else padding + count))
    rows = in_range(call, ids, count, IndexError)
    return call.fresh(rows_of(call, weight.node, rows, (*x.shape, width), skipped))


@bare_rule("torch.embedding")
def embedding_by_table(
    call: Call,
    weight: Traced,
    indices: Traced,
    padding_idx: Any = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Traced:
    padding = None if call.compare("lt", padding_idx, 0) else padding_idx
    return embedding(call, indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)


@bare_rule("one_hot")
def one_hot(call: Call, x: Traced, num_classes: Any = -1) -> Traced:
    require(call.compare("lt", 0, num_classes), "the number of classes depends on data")
    shape = (*x.shape, arguments.dimension(call.shapes, num_classes))
    labels = in_range(call, placed(index_values(call, x, [int64]), 0, x.ndim + 1), shape[-1], RuntimeError)
    return call.fresh(labels.eq(graph.iota(shape, x.ndim)).cast(int64).expand(shape))


@bare_rule("fuselet.shard_rows")
def shard_rows(call: Call, table: Traced, ids: Traced, start: Any, padding: Any, vocabulary: Any) -> Traced:
    tokens, shape = placed(index_values(call, ids), 0, ids.ndim + 1), (*ids.shape, table.shape[1])
    skipped = None if padding is None else tokens.eq(graph.scalar(padding))
    if vocabulary is not None:
        tokens = in_range(call, tokens, vocabulary, IndexError)
    rows = tokens - graph.scalar(start)
    found = rows_of(call, table.node, rows, shape, skipped)
    return call.fresh(rows.is_below(table.shape[0]).select(found, found.like(0)))
