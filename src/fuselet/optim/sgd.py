"""Stochastic gradient descent."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fuselet.api.foreach import Foreach
from fuselet.ops import gradients
from fuselet.optim.stepping import STEP, Members, TwoPassOptimizer, Verdict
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
        if group["momentum"] != 0:
            return self._update_with_momentum(members, verdict)
        if not members.found.is_simple and not self.master_weights and _is_zero(group["weight_decay"]):
            members = self._update_sparse_rows(members, verdict)
        self._run(members, None, verdict, 0.0)

    def _update_with_momentum(self, members: Members, verdict: Verdict) -> None:
        """As in torch, a parameter has a buffer only once it has stepped, and that step is not dampened."""
        states, dampening = self._states_of(members), members.group["dampening"]
        buffers = [state.get(_BUFFER) for state in states]
        new = [position for position, buffer in enumerate(buffers) if buffer is None]
        if not new:
            return self._run(members, buffers, verdict, dampening)
        if verdict.skip is not None and verdict.skip.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "SGD: a momentum buffer is missing; before capturing, run a step that succeeds"
            )
        old = [position for position, buffer in enumerate(buffers) if buffer is not None]
        for position in new:
            states[position][_BUFFER] = self._zeros(members.params[position])
        for positions, damping in ((new, 0.0), (old, dampening)):
            if positions:
                self._run(
                    _chosen(members, positions), [states[n][_BUFFER] for n in positions], verdict, damping
                )
        if verdict.skip is not None and verdict.skip:  # The only step that waits for the device.
            for position in new:
                del states[position][_BUFFER]
                if not states[position]:
                    del self.state[members.params[position]]

    def _run(self, members: Members, buffers: list[Any] | None, verdict: Verdict, dampening: Any) -> None:
        group = members.group
        decay = None if _is_zero(group["weight_decay"]) else group["weight_decay"]
        flags = bool(group["nesterov"]), bool(group["maximize"])
        self._apply(
            _sgd, members, [buffers], verdict, group["lr"], group["momentum"], dampening, decay, *flags
        )

    def _restore(self, state_dict: dict[str, Any]) -> None:
        """Release 0.1.0 saved a count of steps beside the buffer, which was 0 if all had overflowed."""
        super()._restore(state_dict)
        for state in self.state.values():
            if state.pop(STEP, None) == 0:
                state.pop(_BUFFER, None)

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
        return _chosen(members, [position for position, grad in enumerate(grads) if not grad.is_sparse])


def _chosen(members: Members, positions: list[int]) -> Members:
    params, grads = ([each[n] for n in positions] for each in (members.params, members.grads))
    return members._replace(params=params, grads=grads)


def _is_zero(value: float | Tensor) -> bool:
    return not isinstance(value, Tensor) and value == 0


@Foreach
def _sgd(
    param: Tensor,
    grad: Tensor,
    master: Tensor | None,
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
        velocity = buffer.to(weight.dtype) * like(weight, momentum) + change * like(weight, 1 - dampening)
        store(skip, (buffer, velocity))
        change = change + velocity * like(weight, momentum) if nesterov else velocity
    weight = weight - change * like(weight, lr)
    store(skip, (param, weight), (master, weight))
