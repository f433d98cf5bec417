"""Stochastic gradient descent."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fuselet.capture.foreach import Foreach
from fuselet.ops import gradients
from fuselet.optim.stepping import STEP, Members, TwoPassOptimizer, Verdict, new_step
from fuselet.optim.updates import gradient_of, like, store, weight_of

_BUFFER = "momentum_buffer"


class SGD(TwoPassOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` in one pass. `max_grad_norm` and `master_weights` are as in `fuselet.optim.AdamW`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
    ) -> None:
        self._set_options(max_grad_norm, master_weights)
        ways: dict[str, Any] = {"foreach": foreach, "differentiable": differentiable, "fused": fused}
        arguments: tuple[Any, ...] = params, lr, momentum, dampening, weight_decay, nesterov
        torch.optim.SGD.__init__(self, *arguments, maximize=maximize, **ways)

    def _update(self, members: Members, verdict: Verdict) -> None:
        group = members.group
        state: list[Any] = [None, None]
        if group["momentum"] != 0:
            state = self._steps_and_buffers(members)
        elif not members.found.is_simple and not self.master_weights and _is_zero(group["weight_decay"]):
            members = self._update_sparse_rows(members, verdict)
        decay = None if _is_zero(group["weight_decay"]) else group["weight_decay"]
        flags = bool(group["nesterov"]), bool(group["maximize"])
        self._apply(
            _sgd, members, state, verdict, group["lr"], group["momentum"], group["dampening"], decay, *flags
        )

    def _steps_and_buffers(self, members: Members) -> list[Any]:
        for state in self._states_of(members):
            if state.get(_BUFFER) is None:  # As in torch, clearing the buffer starts the momentum anew.
                state.pop(_BUFFER, None)
                state.pop(STEP, None)
        if members.group["dampening"] == 0:
            return [None, *self._state(members, {_BUFFER: self._zeros})]
        # The first step is not dampened, and only the device knows whether overflows have put it off.
        return self._state(members, {STEP: self._steps_so_far, _BUFFER: self._zeros})

    def _steps_so_far(self, p: Tensor) -> Tensor:
        return new_step(p) + (_BUFFER in self.state[p])

    def _update_sparse_rows(self, members: Members, verdict: Verdict) -> Members:
        """Touches only the rows that a sparse gradient has. Gives the members that are left."""
        group, params, grads = members.group, members.params, members.grads
        for p, grad in zip(params, grads, strict=True):
            if grad.is_sparse:
                factor, skip = (gradients.moved(value, p.device) for value in verdict)
                change = gradient_of(gradients.stored_values(grad), factor, group["maximize"]) * -group["lr"]
                change = change if skip is None else torch.where(skip != 0, -0.0, change)
                rows = tuple(grad.indices())
                p[rows] = (p[rows] + change).to(p.dtype)
        dense = [position for position, grad in enumerate(grads) if not grad.is_sparse]
        return members._replace(params=[params[n] for n in dense], grads=[grads[n] for n in dense])


def _is_zero(value: float | Tensor) -> bool:
    return not isinstance(value, Tensor) and value == 0


@Foreach
def _sgd(
    param: Tensor,
    grad: Tensor,
    master: Tensor | None,
    step: Tensor | None,
    buffer: Tensor | None,
    factor: Tensor | None,
    skip: Tensor | None,
    lr: Any,
    momentum: Any,
    dampening: Any,
    weight_decay: Any,
    nesterov: bool,
    maximize: bool,
) -> None:
    weight = weight_of(param, master)
    change = gradient_of(grad, factor, maximize).to(weight.dtype)
    if weight_decay is not None:
        change = change + weight * like(weight, weight_decay)
    if buffer is not None:
        velocity = buffer.to(weight.dtype) * like(weight, momentum)
        if step is None:
            velocity = velocity + change
        else:
            velocity = torch.where(step == 0, change, velocity + change * like(weight, 1 - dampening))
            store(skip, (step, step + 1))
        store(skip, (buffer, velocity))
        change = change + velocity * like(weight, momentum) if nesterov else velocity
    weight = weight - change * like(weight, lr)
    store(skip, (param, weight), (master, weight))
