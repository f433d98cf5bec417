"""Graph ops that torch has no function for. A trace sees each as one call; elsewhere it is plain torch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.capture.symbolic import is_traced


def linear_recurrence(a: Tensor, b: Tensor, dim: int, reverse: bool) -> Tensor:
    """`h[t] = a[t] * h[t - 1] + b[t]`, for tensors of one shape and dtype."""
    if not torch.compiler.is_compiling() and is_traced():
        return torch.overrides.handle_torch_function(linear_recurrence, (a, b), a, b, dim, reverse)
    if reverse:
        return linear_recurrence(a.flip(dim), b.flip(dim), dim, False).flip(dim)
    # By doubling, so that it takes a logarithmic number of ops.
    length, shift = b.shape[dim], 1
    while shift < length:
        (head, factors), (done, terms) = (x.split([shift, length - shift], dim) for x in (a, b))
        earlier = b.narrow(dim, 0, length - shift)
        has_overflowed = (earlier == 0) & factors.isinf()
        b = torch.cat([done, factors.masked_fill(has_overflowed, 0) * earlier + terms], dim)
        a, shift = torch.cat([head, factors * a.narrow(dim, 0, length - shift)], dim), 2 * shift
    return b.contiguous().clone()


def wide_norm(x: Tensor, dims: list[int] | None) -> Tensor:
    """The Euclidean norm, with `dims` kept. It has float64's range, but is owed only `x`'s precision."""
    if not torch.compiler.is_compiling() and is_traced():
        return torch.overrides.handle_torch_function(wide_norm, (x,), x, dims)
    norm: Tensor = torch.linalg.vector_norm(x, 2, dims, keepdim=dims is not None, dtype=torch.float64)
    return norm


def shard_rows(table: Tensor, ids: Tensor, start: int, padding: int | None, vocabulary: int | None) -> Tensor:
    """`table[ids - start]`, and zeros outside it. The id `padding` gives no gradient.

    With a `vocabulary`, an id outside that is an error.
    """
    if not torch.compiler.is_compiling() and is_traced():
        args = table, ids, start, padding, vocabulary
        return torch.overrides.handle_torch_function(shard_rows, (table, ids), *args)
    rows, count = ids.long() - start, len(table)
    outside = (rows < 0) | (rows >= count)
    rows, table = rows.masked_fill(outside, 0), table if count else F.pad(table, (0, 0, 0, 1))
    if vocabulary is not None:
        rows = rows.masked_fill((ids < 0) | (ids.long() >= vocabulary), len(table))  # for torch to refuse
    own_padding = padding - start if padding is not None and 0 <= padding - start < count else None
    return F.embedding(rows, table, own_padding).masked_fill(outside.unsqueeze(-1), 0)


def pick_checked(stack: Tensor, picks: Tensor) -> Tensor:
    """`stack[picks]`, for a vector of picks that are known to be inside the stack."""
    # On the CPU another check would be another launch. A GPU's costs nothing.
    if stack.is_cpu and not torch.compiler.is_compiling() and is_traced():
        return torch.overrides.handle_torch_function(pick_checked, (stack, picks), stack, picks)
    return stack[picks]


def put_checked(table: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """`table.index_copy_(dim, index, values)`, for an index that is known to be inside the table."""
    if not torch.compiler.is_compiling() and is_traced():
        return torch.overrides.handle_torch_function(put_checked, (table, values), table, dim, index, values)
    return table.index_copy_(dim, index, values)


def add_rows(table: Tensor, rows: Tensor, values: Tensor, ordered: bool) -> Tensor:
    """`table`, with each of `values` added to its row, and rounded once. Rows outside it are skipped.

    Unless it is `ordered`, the order of the additions may vary.
    """
    if not torch.compiler.is_compiling() and is_traced():
        args = table, rows, values, ordered
        return torch.overrides.handle_torch_function(add_rows, (table, rows, values), *args)
    count, wide = len(table), torch.promote_types(table.dtype, torch.float32)
    rows = rows.masked_fill((rows < 0) | (rows >= count), count)  # one more row takes what is skipped
    sums = torch.ops.aten.embedding_dense_backward(values.to(wide), rows, count + 1, -1, False)[:-1]
    occurs = rows.new_zeros(count + 1, 1, dtype=torch.bool).index_fill(0, rows.flatten(), True)
    return torch.where(occurs[:-1], table + sums, table).to(table.dtype)
