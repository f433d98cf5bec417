"""What the optimizers share: the order of a step, master weights, and their saved state."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselet.api.foreach import Foreach
from fuselet.ops import gradients
from fuselet.ops.dtypes import FLOATS, HALVES
from fuselet.ops.gradients import Survey
from fuselet.optim import checkpoints
from fuselet.optim.checkpoints import MASTER
from fuselet.optim.inspection import factor_and_norm
from fuselet.optim.underflow import Unrounded
from fuselet.runtime.private import optimizers as private

STEP = "step"
_OPTIONS = ("max_grad_norm", "master_weights")

IGNORE_GRADIENTS: set[Callable[..., Any]] = set()
"""Step hooks of fuselet's own, for which nothing need be unscaled."""

State = dict[str, Any]
Maker = Callable[[Tensor], Tensor | None]


class Verdict(NamedTuple):
    """Gradients are multiplied by `factor`, and nothing changes if `skip` is not zero. None does neither."""

    factor: Tensor | None
    skip: Tensor | None


class Members(NamedTuple):
    """The parameters of one group that have gradients. Earlier groups have `start` such parameters."""

    group: dict[str, Any]
    params: list[Tensor]
    grads: list[Tensor]
    found: Survey
    start: int


class TwoPassOptimizer(torch.optim.Optimizer):
    """Goes before one of torch's optimizers among a class's bases, and replaces its step."""

    max_grad_norm: float | None
    master_weights: bool
    grad_norm: Tensor | None = None
    """With `max_grad_norm`, the last step's unscaled gradient norm before clipping, as a float64 tensor."""

    unrounded: Unrounded | None = None
    """Set by the scaler between unscaling float16 gradients in place and the end of the step."""

    _unchecked: tuple[Tensor, Tensor] | None = None
    _has_spare_masters = False

    def _set_options(self, max_grad_norm: float | None, master_weights: bool) -> None:
        if max_grad_norm is not None and not max_grad_norm >= 0:
            raise ValueError(
                f"{type(self).__name__}: max_grad_norm is {max_grad_norm} but must be at least 0"
            )
        self.max_grad_norm, self.master_weights = max_grad_norm, master_weights

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            name: getattr(self, name) for name in (*_OPTIONS, "_has_spare_masters")
        }

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        name = type(self).__name__
        if isinstance(param_group, dict):
            # ZeroRedundancyOptimizer repeats the options in each group, and gives each rank some parameters.
            if param_group.get("max_grad_norm") is not None:
                raise ValueError(
                    f"{name}: max_grad_norm is in a param group but must be given to the optimizer, which "
                    "must hold all the parameters; under ZeroRedundancyOptimizer use clip_grad_norm_"
                )
            if param_group.get("master_weights", self.master_weights) != self.master_weights:
                raise ValueError(f"{name}: master_weights is in a param group but must be the optimizer's")
            if param_group.get("differentiable", self.defaults["differentiable"]):
                raise ValueError(f"{name}: differentiable is True but must be False; torch's {name} has it")
        super().add_param_group(param_group)

    # Stepping

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, a scaler leaves the unscaling and the skipping to the step, and does not wait for the flag.

        `ShardedGradScaler` all-reduces its flag only when it unscales itself. Torch does not tell an
        optimizer which scaler steps it, so this looks at the one that is asking.
        """
        ranks = private.sharded_scaler_ranks(sys._getframe(1).f_locals.get("self"))
        if ranks > 1:
            self._refuse_to_clip_shards()
        return not ranks and not self.shows_gradients()

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """Torch sets it for `fused=True`, which changes nothing here."""

    def shows_gradients(self) -> bool:
        """Whether a step runs other code, such as a hook or a subclass's, which must see true gradients."""
        is_overridden = private.step_function(self) is not TwoPassOptimizer.step
        return is_overridden or any(hook not in IGNORE_GRADIENTS for hook in private.step_hooks(self))

    def _refuse_to_clip_shards(self) -> None:
        if self.max_grad_norm is not None:
            raise ValueError(
                f"{type(self).__name__}: max_grad_norm would clip each of FSDP1's ranks by its own norm; "
                "call scaler.unscale_ and the FSDP model's clip_grad_norm_ instead"
            )

    @contextmanager
    def checking(self, scale: Tensor, found_inf: Tensor) -> Iterator[None]:
        """A step in this block unscales by `scale`, looks for overflow itself, and sets `found_inf`."""
        self._unchecked = scale, found_inf
        try:
            yield
        finally:
            del self._unchecked

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if members := self._members():
                verdict = self._first_pass(members)
                if self._has_spare_masters:
                    self._absorb_spare_masters()
                for each in members:
                    if self.unrounded:
                        each = each._replace(grads=self.unrounded.restored(each.params, each.grads))
                    self._update(each, verdict)
        return loss

    def _members(self) -> list[Members]:
        members, start = [], 0
        for group in self.param_groups:
            params = group["params"]
            if grads := [grad for p in params if (grad := p.grad) is not None]:
                if len(grads) < len(params):
                    params = [p for p in params if p.grad is not None]
                found = gradients.survey(type(self).__name__, "gradients", grads)
                members.append(Members(group, params, grads, found, start))
                start += len(params)
        for each in members:
            self._check_targets(each, with_state=each.start > 0 and each.found.is_simple)
        return members

    def _check_targets(self, members: Members, *, with_state: bool) -> None:
        """Before anything is written. The first group's state is checked in time by its own launch."""
        name = type(self).__name__
        gradients.require_writable(name, "params", gradients.survey(name, "params", members.params))
        if with_state and self.state:
            states = self._states_of(members)
            for key in states[0]:
                with suppress(KeyError, TypeError):  # Not every parameter has a tensor of this name.
                    gradients.survey(name, key, list(map(operator.itemgetter(key), states)))

    def _first_pass(self, members: Sequence[Members]) -> Verdict:
        given = self._unchecked or (getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        scale, skip = map(_single, given)
        if not isinstance(scale, Tensor | None):
            scale = torch.full((), scale, dtype=torch.float64, device=members[0].found.devices[0])
        if self._unchecked is None and self.max_grad_norm is None:
            return Verdict(None if scale is None else scale.double().reciprocal(), skip)
        if self.max_grad_norm is not None and private.has_fsdp1_shards(self.param_groups):
            self._refuse_to_clip_shards()
        grads, found = members[0].grads, members[0].found
        if len(members) > 1:
            grads = [grad for each in members for grad in each.grads]
            found = gradients.survey(type(self).__name__, "gradients", grads)
        limit = None if self.max_grad_norm is None else float(self.max_grad_norm)
        factor, self.grad_norm = factor_and_norm(grads, found, scale, skip, limit)
        return Verdict(factor, skip)

    def _update(self, members: Members, verdict: Verdict) -> None:
        raise NotImplementedError

    def _apply(
        self,
        fn: Foreach,
        members: Members,
        state: Sequence[list[Any] | None],
        verdict: Verdict,
        *options: Any,
    ) -> None:
        """Calls `fn(param, grad, master, *state, factor, skip, *options)` on each device."""
        lists = [members.params, members.grads, self._masters(members), *state]
        for device, local in _by_device(lists, members.found):
            fn(*local, *[_option(value, device) for value in (*verdict, *options)])

    def _masters(self, members: Members) -> list[Tensor | None] | None:
        if not self.master_weights:
            return None
        # The gradients' dtypes do not tell: a half parameter's `grad_dtype` may be float32.
        if gradients.survey(type(self).__name__, "params", members.params).dtypes.isdisjoint(HALVES):
            return None
        return self._state(members, {MASTER: _new_master})[0]

    def _state(self, members: Members, wanted: Mapping[str, Maker]) -> list[list[Any]]:
        """A list for each name. What a parameter lacks is made from it."""
        states, lists = self._states_of(members), []
        for name, make in wanted.items():
            try:
                lists.append(list(map(operator.itemgetter(name), states)))
            except KeyError:
                for p, state in zip(members.params, states, strict=True):
                    if name not in state and (made := make(p)) is not None:
                        state[name] = made
                lists.append([state.get(name) for state in states])
        return lists

    def _states_of(self, members: Members) -> list[State]:
        """Hashing a tensor runs Python. That is needless while the state is in the parameters' order."""
        params, start, stop = members.params, members.start, members.start + len(members.params)
        keys = itertools.islice(self.state, start, stop)
        if stop <= len(self.state) and all(map(operator.is_, keys, params)):
            return list(itertools.islice(self.state.values(), start, stop))
        return [self.state[p] for p in params]

    def _zeros(self, p: Tensor) -> Tensor:
        return torch.zeros_like(p, dtype=torch.float32 if self._has_master(p) else p.dtype)

    def _has_master(self, p: Tensor) -> bool:
        return self.master_weights and p.dtype in HALVES

    # Saved state

    def state_dict(self) -> dict[str, Any]:
        if any(p.dtype in HALVES for group in self.param_groups for p in group["params"]):
            checkpoints.expect_load(self)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Between the user's own hooks, which may change what is loaded and may look at the result.
        loaded: list[dict[str, Any]] = []
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: loaded.append(final)),
            self.register_load_state_dict_post_hook(lambda _: self._restore(loaded[0]), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restore(self, state_dict: dict[str, Any]) -> None:
        """Undoes torch's rounding of all state to its parameter's dtype."""
        keys, params = (
            itertools.chain.from_iterable(group["params"] for group in groups)
            for groups in (state_dict["param_groups"], self.param_groups)
        )
        states = [
            (p, saved) for key, p in zip(keys, params, strict=True) if (saved := state_dict["state"].get(key))
        ]
        # Like the learning rate, the use of masters comes with the state.
        mastered = [p for p, saved in states if _is_master(saved.get(MASTER))]
        self.master_weights = self.master_weights or any(p.dtype in HALVES for p in mastered)
        self._has_spare_masters = any(p.dtype not in HALVES for p in mastered)
        for p, saved in states:
            kept = {name: self._restored(p, name, saved[name], now) for name, now in self.state[p].items()}
            self.state[p] = {name: value for name, value in kept.items() if value is not None}

    def _restored(self, p: Tensor, name: str, saved: Any, now: Any) -> Any:
        if name == STEP:
            return torch.as_tensor(saved, dtype=torch.float32, device=p.device)
        if name == MASTER:
            return saved.to(p.device, torch.float32) if _is_master(saved) else None
        if not isinstance(saved, Tensor):
            return now
        value = (
            saved.to(p.device, torch.float32) if self._has_master(p) and saved.is_floating_point() else now
        )
        return value.to_dense() if value.is_sparse else value

    def _absorb_spare_masters(self) -> None:
        """A model that resumes in a wider dtype takes its masters' values. By now it has been loaded."""
        self._has_spare_masters = False
        for p, state in self.state.items():
            if MASTER in state and p.dtype not in HALVES:
                master = state.pop(MASTER)
                p.copy_(torch.where((master.half() == p) | (master.bfloat16() == p), master, p))


def _is_master(saved: Any) -> bool:
    """One that has been through torch's optimizer is rounded, and no longer follows its parameter."""
    return isinstance(saved, Tensor) and saved.dtype not in HALVES


def new_step(p: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=p.device)


def _new_master(p: Tensor) -> Tensor | None:
    return p.detach().float() if p.dtype in HALVES else None


def _single(x: Any) -> Any:
    return x.view(()) if isinstance(x, Tensor) and x.dim() else x


def _option(value: Any, device: torch.device) -> Any:
    """Numbers are floats, so that a schedule that starts at the int 0 needs no second kernel."""
    if value is None or type(value) in (float, bool):
        return value
    if not isinstance(value, Tensor):
        return float(value)
    if value.device == device:
        return _single(value)
    return float(value) if value.is_cpu else _single(gradients.moved(value, device))


def _by_device(lists: Sequence[list[Any] | None], found: Survey) -> list[tuple[torch.device, Sequence[Any]]]:
    """The lists as real, dense, local tensors. The first two are the parameters and their gradients."""
    if found.is_simple and found.dtypes.issubset(FLOATS):
        return [(found.devices[0], lists)]
    split: dict[torch.device, list[Any]] = {}
    for position, p in enumerate(lists[0] or ()):
        columns = split.setdefault(p.device, [None if each is None else [] for each in lists])
        for column, each in zip(columns, lists, strict=True):
            if each is not None:
                column.append(_in_memory(each[position], p))
    return list(split.items())


def _in_memory(x: Any, p: Any) -> Any:
    if gradients.is_sharded(x) and x.placements != p.placements:
        x = x.redistribute(placements=p.placements)
    x = gradients.local(x)
    if x is None:
        return None
    x = x if x.layout == torch.strided else x.to_dense()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
