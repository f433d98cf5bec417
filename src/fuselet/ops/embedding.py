"""An embedding lookup in a whole table or in one shard of it, and its deterministic gradient."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from fuselet.api.fuse import fuse_quietly
from fuselet.capture.primitives import add_rows, shard_rows
from fuselet.ops import embedding_checks as checks


def embedding(
    ids: Tensor, weight: Tensor, padding_idx: int | None = None, *, start_index: int | None = None
) -> Tensor:
    """The rows of `weight` that `ids` name, with a gradient that is summed by `embedding_backward`.

    With a `start_index`, `weight` holds the rows of the vocabulary from that one on. Ids outside it give
    zeros and no gradient, and `padding_idx` is an id of the whole vocabulary.
    """
    # Guards on keywords and their defaults would cost more than this call does.
    return _embedding(ids, weight, padding_idx, start_index)


@fuse_quietly
def _embedding(ids: Tensor, weight: Tensor, padding_idx: int | None, start_index: int | None) -> Tensor:
    checks.lookup(ids, weight, padding_idx, start_index, None)
    if start_index is None:
        return F.embedding(ids, weight, padding_idx)
    return shard_rows(weight, ids, start_index, padding_idx, None)


@fuse_quietly
def shard_embedding(
    ids: Tensor, weight: Tensor, padding_idx: int | None, start_index: int, vocabulary: int
) -> Tensor:
    """`embedding` in a shard, where an id outside the whole vocabulary fails as it does with no shards."""
    checks.lookup(ids, weight, padding_idx, start_index, vocabulary)
    return shard_rows(weight, ids, start_index, padding_idx, vocabulary)


@fuse_quietly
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
    checks.gradient(grad, ids, num_rows, start_index, padding_idx, out, accumulate, deterministic)
    rows = ids.long() - start_index
    if padding_idx is not None:
        rows = rows.masked_fill(ids.long() == padding_idx, -1)
    if out is None:
        return add_rows(grad.new_zeros(num_rows, grad.shape[-1]), rows, grad, deterministic)
    return out.copy_(add_rows(out if accumulate else out.new_zeros(out.shape), rows, grad, deterministic))
