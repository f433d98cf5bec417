"""`linear_cross_entropy`: a language model's head and loss. The compiler runs it in chunks of rows."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from fuselet.api.fuse import fuse_quietly


@fuse_quietly
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, never holding all the logits.

    `input` is (N, features) or (features,), and `linear_weight` is (classes, features). More dims between
    those two give a loss at each of their positions.
    """
    for name, value in (("input", input), ("linear_weight", linear_weight), ("target", target)):
        if not isinstance(value, Tensor):
            raise TypeError(f"linear_cross_entropy: {name} is a {type(value).__name__} but must be a tensor")
    if input.ndim not in (1, 2) or linear_weight.ndim < 2 or input.shape[-1] != linear_weight.shape[-1]:
        raise RuntimeError(
            f"linear_cross_entropy: input has shape {tuple(input.shape)} and linear_weight "
            f"{tuple(linear_weight.shape)}, but they must be (N, features) and (classes, ..., features)"
        )
    classes = linear_weight.shape[:-1]
    if linear_bias is not None and linear_bias.shape != classes:
        raise RuntimeError(
            f"linear_cross_entropy: linear_bias has shape {tuple(linear_bias.shape)} "
            f"but must have {tuple(classes)}"
        )
    if len(classes) > 1 and input.ndim == 1:
        raise RuntimeError("linear_cross_entropy: a linear_weight of more than two dims needs a batch")
    if ignore_index is not None and target.is_floating_point():
        raise RuntimeError("linear_cross_entropy: ignore_index cannot be given with probabilities as target")
    if len(classes) > 1:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = F.linear(input, linear_weight.flatten(0, -2), bias).reshape(input.shape[0], *classes)
    else:
        logits = F.linear(input, linear_weight, linear_bias)
    ignored = -100 if ignore_index is None else ignore_index
    return F.cross_entropy(
        logits, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=label_smoothing
    )
