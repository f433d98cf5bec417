"""Graph ops that torch has no function for. A trace sees each as one call; elsewhere it is plain torch."""

from __future__ import annotations

import torch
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
