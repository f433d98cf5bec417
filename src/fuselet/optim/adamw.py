"""AdamW."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fuselet.api.foreach import Foreach
from fuselet.optim.stepping import STEP, Maker, Members, TwoPassOptimizer, Verdict, new_step
from fuselet.optim.updates import gradient_of, like, store, weight_of


class AdamW(TwoPassOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW` in one pass. `foreach`, `fused` and `capturable` are kept but change nothing.

    `max_grad_norm` clips by the 2-norm of all gradients together, and leaves `.grad` as it is.
    `master_weights` keeps a float32 copy, and float32 moments, for each float16 or bfloat16 parameter.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
    ) -> None:
        self._set_options(max_grad_norm, master_weights)
        ways: dict[str, Any] = {"foreach": foreach, "capturable": capturable, "fused": fused}
        arguments = params, lr, betas, eps, weight_decay, amsgrad
        torch.optim.AdamW.__init__(self, *arguments, maximize=maximize, differentiable=differentiable, **ways)

    def _members(self) -> list[Members]:
        members = super()._members()
        if any(
            grad.layout != torch.strided
            for each in members
            if not each.found.is_simple
            for grad in each.grads
        ):
            raise RuntimeError("AdamW does not support sparse gradients: use SGD, or torch's SparseAdam")
        return members

    def _update(self, members: Members, verdict: Verdict) -> None:
        group = members.group
        wanted: dict[str, Maker] = {STEP: new_step, "exp_avg": self._zeros, "exp_avg_sq": self._zeros}
        if group["amsgrad"]:
            state: list[Any] = self._state(members, wanted | {"max_exp_avg_sq": self._zeros})
        else:
            state = [*self._state(members, wanted), None]
        options = group["lr"], *group["betas"], group["eps"], group["weight_decay"], bool(group["maximize"])
        self._apply(_adamw, members, state, verdict, *options)


@Foreach
def _adamw(
    param: Tensor,
    grad: Tensor,
    master: Tensor | None,
    step: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None,
    factor: Tensor | None,
    skip: Tensor | None,
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    weight_decay: Any,
    maximize: bool,
) -> None:
    weight = weight_of(param, master)
    grad = gradient_of(grad, factor, maximize).to(weight.dtype)
    mean, square = exp_avg.to(weight.dtype), exp_avg_sq.to(weight.dtype)
    mean = mean + (grad - mean) * like(weight, 1 - beta1)
    square = square * like(weight, beta2) + grad * like(weight, 1 - beta2) * grad
    largest = square if max_exp_avg_sq is None else torch.maximum(max_exp_avg_sq.to(weight.dtype), square)

    count = step + 1
    step_size = lr / (1 - beta1 ** count.double())
    correction = (1 - beta2 ** count.double()).rsqrt()
    denominator = largest.sqrt() * like(weight, correction) + like(weight, eps)
    weight = weight * like(weight, 1 - lr * weight_decay) - mean * like(weight, step_size) / denominator

    moments = (exp_avg, mean), (exp_avg_sq, square), (max_exp_avg_sq, largest)
    store(skip, (param, weight), (master, weight), (step, count), *moments)
