"""An embedding lookup in a whole table or in one shard of it, and its deterministic gradient."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fuselet.ir import sizes
from fuselet.ir.sizes import Symbol
from fuselet.loops.embedding import MOST, Gradient, Lookup
from fuselet.loops.plan import Plan
from fuselet.ops import embedding_checks as checks
from fuselet.ops.dispatch import Operator, Recording, dense
from fuselet.runtime.instructions import NO_KEYWORDS
from fuselet.runtime.private.tensors import direct_apply
from fuselet.runtime.program import Handle
from fuselet.targets.target import Target

# CPU kernels count the bad ids that they meet here. It is never reset, so threads can share it.
_faults = ctypes.c_int64()


def embedding(
    ids: Tensor, weight: Tensor, padding_idx: int | None = None, *, start_index: int | None = None
) -> Tensor:
    """The rows of `weight` that `ids` name, with a gradient that is summed by `embedding_backward`.

    With a `start_index`, `weight` holds the rows of the vocabulary from that one on. Ids outside it give
    zeros and no gradient, and `padding_idx` is an id of the whole vocabulary.
    """
    if is_dynamo_compiling():
        checks.lookup(ids, weight, padding_idx, start_index)
        return _lookup_formula(ids, weight, padding_idx, start_index)
    return _EMBEDDING.launcher.call((ids, weight, padding_idx, start_index), NO_KEYWORDS)  # type: ignore[no-any-return]


def shard_embedding(
    ids: Tensor, weight: Tensor, padding_idx: int | None, start_index: int, vocabulary: int
) -> Tensor:
    """`embedding` in a shard, where an id outside the whole vocabulary fails as it does with no shards."""
    args = ids, weight, padding_idx, start_index, vocabulary
    if is_dynamo_compiling():
        checks.lookup(*args)
        return _lookup_formula(*args)
    return _SHARD_EMBEDDING.launcher.call(args, NO_KEYWORDS)  # type: ignore[no-any-return]


def embedding_backward(
    grad: Tensor,
    ids: Tensor,
    num_rows: int,
    *,
    start_index: int = 0,
    padding_idx: int | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    deterministic: bool = True,
) -> Tensor:
    """The gradient of the `num_rows` rows from `start_index` on, summed in float32 or wider and rounded once.

    `accumulate=True` adds it to the rows of `out` that occur in `ids`, and leaves the others alone.
    `deterministic=False` allows atomic additions on CUDA, whose order varies.
    """
    args = grad, ids, num_rows, start_index, padding_idx, out, accumulate, deterministic
    if is_dynamo_compiling():
        checks.gradient(*args)
        return _gradient_formula(*args)
    return _BACKWARD.launcher.call(args, NO_KEYWORDS)  # type: ignore[no-any-return]


# In plain torch


def _lookup_formula(
    ids: Tensor, weight: Tensor, padding_idx: int | None, start: int | None, vocabulary: int | None = None
) -> Tensor:
    if start is None:
        return F.embedding(ids, weight, padding_idx)
    rows = ids.long() - start
    outside = (rows < 0) | (rows >= len(weight))
    rows = rows.masked_fill(outside, 0)
    table = weight if len(weight) else F.pad(weight, (0, 0, 0, 1))
    if vocabulary is not None:
        rows = rows.masked_fill((ids < 0) | (ids.long() >= vocabulary), len(table))  # for torch to refuse
    padding = (
        padding_idx - start if padding_idx is not None and 0 <= padding_idx - start < len(weight) else None
    )
    return F.embedding(rows, table, padding).masked_fill(outside.unsqueeze(-1), 0)


def _gradient_formula(
    grad: Tensor,
    ids: Tensor,
    num_rows: int,
    start: int,
    padding_idx: int | None,
    out: Tensor | None,
    accumulate: bool,
    deterministic: bool,
) -> Tensor:
    rows = ids.long() - start
    skipped = (rows < 0) | (rows >= num_rows)
    if padding_idx is not None:
        skipped = skipped | (rows == padding_idx - start)
    rows = rows.masked_fill(skipped, num_rows)  # one more row takes what is skipped
    wide = torch.promote_types(grad.dtype if out is None else out.dtype, torch.float32)
    sums: Tensor = torch.ops.aten.embedding_dense_backward(grad.to(wide), rows, num_rows + 1, -1, False)[:-1]
    if out is None:
        return sums.to(grad.dtype)
    if accumulate:
        occurs = rows.new_zeros(num_rows + 1, 1, dtype=torch.bool).index_fill(0, rows.flatten(), True)
        sums = torch.where(occurs[:-1], out + sums, out)
    return out.copy_(sums)


# Autograd


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: Operator, *args: Any) -> Any:
        ids, weight, padding_idx, start = args[:4]
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        ctx.rows, ctx.start, ctx.unused = len(weight), start or 0, (None,) * (len(args) - 2)
        ctx.padding_idx = padding_idx + ctx.rows if padding_idx and padding_idx < 0 else padding_idx
        return lookup.launcher.call(args, NO_KEYWORDS)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, *ctx.unused
        (ids,) = ctx.saved_tensors
        table = embedding_backward(grad, ids, ctx.rows, start_index=ctx.start, padding_idx=ctx.padding_idx)
        return None, None, table, *ctx.unused


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        _, ids, _, ctx.start, ctx.padding_idx, *_ = args
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        return _BACKWARD.launcher.call(args, NO_KEYWORDS)

    @staticmethod
    def backward(ctx: Any, table: Tensor | None) -> Any:
        if table is None:
            return (None,) * 8
        (ids,) = ctx.saved_tensors
        grad = embedding(ids, table, start_index=ctx.start)
        if ctx.padding_idx is not None:
            grad = grad.masked_fill((ids.long() == ctx.padding_idx).unsqueeze(-1), 0)
        return grad, *[None] * 7


# Programs


def _record_lookup(call: Recording) -> Handle:
    ids, weight, padding_idx, start, *vocabulary = call.values
    lookup, shapes = _SHARD_EMBEDDING if vocabulary else _EMBEDDING, call.shapes
    if _has_foreign_ints(call.args[2:]):
        return call.delegate(partial(_with_plain_ints, lookup))
    rows, width = weight.shape
    checks.assume_indices(
        shapes, [start, *vocabulary] if start is None else [start, padding_idx, *vocabulary]
    )
    if start is None and padding_idx is not None:
        shapes.less(padding_idx, rows)
        shapes.at_least(padding_idx, -rows)
    if width == 0:
        return call.delegate(_lookup_formula)
    if call.needs_gradient:
        return call.delegate(partial(direct_apply(_Lookup), lookup))

    out, limit = (
        dense(weight.dtype, (*ids.shape, width)),
        rows if start is None else next(iter(vocabulary), None),
    )
    op = Lookup(ids, weight, out, 0 if start is None else start, limit, ctypes.addressof(_faults))
    run = partial(call.launch, partial(_plan, op), [ids, weight, start, limit], [out])
    return _refusing_faults(call, run) if limit is not None and call.args[0].is_cpu else run()[0]


def _refusing_faults(call: Recording, run: Callable[[], list[Handle]]) -> Handle:
    """If the count moves, torch raises its own error, or finds that the bad id was another thread's."""
    builder, before = call.builder, Symbol("faults")
    builder.bind_int(builder.attribute(builder.constant(_faults), "value"), before)
    (out,) = run()
    builder.commit(lambda args, _: _lookup_formula(*args))
    builder.bind_int(builder.attribute(builder.constant(_faults), "value"), before)
    return out


def _record_gradient(call: Recording) -> Handle:
    grad, ids, num_rows, start, padding_idx, out, accumulate, deterministic = call.values
    shapes, width = call.shapes, grad.shape[-1]
    if _has_foreign_ints(call.args[2:5]):
        return call.delegate(partial(_with_plain_ints, _BACKWARD))
    checks.assume_indices(shapes, [num_rows, start, padding_idx])
    rows = shapes.dimension(num_rows)
    for size, wanted in [
        *zip(grad.shape, ids.shape),
        *(() if out is None else zip(out.shape, (rows, width))),
    ]:
        shapes.equal(size, wanted)
    if call.needs_gradient:
        return call.delegate(direct_apply(_Gradient))
    written = None if out is None else call.writes(5)
    if not all(shapes.at_least(MOST, size) for size in (sizes.product(ids.shape), rows, width)):
        return call.delegate(_gradient_formula)

    table = dense(grad.dtype, (rows, width)) if out is None else out
    skipped = -1 if padding_idx is None else padding_idx
    op = Gradient(ids, grad, table, start, skipped, accumulate, deterministic)
    allocated = call.launch(
        partial(_plan, op), [ids, grad, out, start, skipped], [table] if out is None else []
    )
    return allocated[0] if written is None else written


def _has_foreign_ints(numbers: tuple[Any, ...]) -> bool:
    return any(number is not None and type(number) is not int for number in numbers)


def _with_plain_ints(op: Operator, *args: Any) -> Any:
    """NumPy's integers, for one, stand for Python's."""
    plain = (arg if arg is None or isinstance(arg, Tensor | bool) else operator.index(arg) for arg in args)
    return op.launcher.call(tuple(plain), NO_KEYWORDS)


def _plan(op: Lookup | Gradient, hints: dict[Symbol, int], target: Target) -> Plan:
    return target.plan_embedding(op, hints)


_EMBEDDING = Operator(embedding, checks.lookup, _lookup_formula, _record_lookup)
_SHARD_EMBEDDING = Operator(shard_embedding, checks.lookup, _lookup_formula, _record_lookup)
_BACKWARD = Operator(embedding_backward, checks.gradient, _gradient_formula, _record_gradient)
