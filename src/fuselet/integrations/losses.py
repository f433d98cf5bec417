"""Fuses a transformers model's `loss_function`, and with it the head if the logits are not wanted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuselet.api.fuse import fuse_quietly, is_tracing
from fuselet.capture import trees
from fuselet.integrations import layers
from fuselet.integrations.methods import only_runs_class_forward

Step = tuple[Callable[..., Tensor], tuple[float, ...]]

# What models do to logits before the loss: soft-capping and scaling.
_FUNCTIONS = (torch.tanh, F.tanh)
_METHODS = ("__mul__", "__rmul__", "__truediv__", "float", "tanh", "contiguous")


def has_loss(module: nn.Module) -> bool:
    return isinstance(getattr(type(module), "loss_function", None), property) and bool(_head_name(module))


def _head_name(model: Any) -> str | None:
    head = model.get_output_embeddings()
    return next((name for name, child in model.named_children() if child is head), None)


def with_fused_loss(forward: Callable[..., Any], keeps_logits: bool) -> Callable[..., Any]:
    """`forward` runs on a shallow twin of the model, so no hook and no other thread sees the stand-ins."""

    def run(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(kwargs.get("labels"), Tensor) or is_tracing():
            return forward(model, *args, **kwargs)
        state = {**vars(model), "_loss_function": functools.partial(_loss, model.loss_function)}
        skips = model.training and not keeps_logits and (name := _head_name(model))
        if skips and _is_plain(head := getattr(model, str(name))):
            state[str(name)] = _Head(head)
        vars(twin := object.__new__(type(model))).update(state)
        try:
            output = forward(twin, *args, **kwargs)
        finally:
            vars(model).update({k: v for k, v in vars(twin).items() if k not in state or state[k] is not v})
        return _without_logits(output) if skips else output

    return run


def _is_plain(head: nn.Module) -> bool:
    return layers.is_linear(head) and only_runs_class_forward(head) and layers.has_plain_weights(head)


def _without_logits(output: Any) -> Any:
    if isinstance(output, dict):
        return type(output)(**{key: _computed(x) for key, x in output.items() if key != "logits"})
    return tuple(None if isinstance(x, _Logits) else x for x in output)


class _Head:
    def __init__(self, head: nn.Module) -> None:
        self._head = head

    def __call__(self, hidden: Tensor) -> _Logits:
        return _Logits((hidden, self._head.weight, self._head.bias), ())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


class _Logits:
    """Logits that have not been computed. Any use but the known steps computes them after all."""

    def __init__(self, operands: tuple[Any, ...], steps: tuple[Step, ...]) -> None:
        self.operands, self.steps = operands, steps
        self._tracks = torch.is_grad_enabled()
        self.computed: Tensor | None = None

    def value(self) -> Tensor:
        if self._tracks != torch.is_grad_enabled():
            raise RuntimeError("patch: this model uses its logits in a way that needs keep_logits=True")
        if self.computed is None:
            self.computed = _logits(self.operands, self.steps)
        return self.computed

    def then(self, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
        if self.computed is None and not kwargs and all(type(x) in (int, float) for x in args):
            return _Logits(self.operands, (*self.steps, (function, args)))
        return function(self.value(), *_computed(args), **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _FUNCTIONS and args:
            return args[0].then(function, *args[1:], **kwargs or {})
        return function(*_computed(args), **_computed(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        return self.operands[0].device if name == "device" else getattr(self.value(), name)


def _forwarded(name: str) -> Callable[..., Any]:
    if name in _METHODS:
        return lambda self, *args, **kwargs: self.then(getattr(Tensor, name), *args, **kwargs)
    return lambda self, *args: getattr(self.value(), name)(*_computed(args))


_OPERATORS = "add radd iadd sub rsub isub imul itruediv neg getitem setitem len"
for _name in (*_METHODS, *(f"__{each}__" for each in _OPERATORS.split())):
    setattr(_Logits, _name, _forwarded(_name))


def _computed(value: Any) -> Any:
    return trees.map_leaves(lambda x: x.value() if isinstance(x, _Logits) else x, value)


def _logits(operands: Sequence[Any], steps: Sequence[Step]) -> Tensor:
    logits = F.linear(*operands)
    for function, args in steps:
        logits = function(logits, *args)
    return logits


def _loss(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_named = "logits" in kwargs
    logits, rest = (kwargs.pop("logits"), args) if is_named else (args[0], args[1:])
    # Backward reads the labels again, and a loader may have refilled them by then.
    rest, kwargs = trees.map_leaves(functools.partial(_own_copy, logits.device), _computed((rest, kwargs)))
    if isinstance(logits, _Logits) and logits.computed is None:
        return _head_and_loss(function, logits.operands, logits.steps, is_named, rest, kwargs)
    return _loss_alone(function, _computed(logits), is_named, rest, kwargs)


def _own_copy(device: torch.device, value: Any) -> Any:
    return (
        value.to(device, copy=True) if isinstance(value, Tensor) and not value.is_floating_point() else value
    )


@fuse_quietly
def _loss_alone(function: Any, logits: Tensor, is_named: bool, args: Any, kwargs: Any) -> Any:
    return function(*args, logits=logits, **kwargs) if is_named else function(logits, *args, **kwargs)


@fuse_quietly
def _head_and_loss(function: Any, operands: Any, steps: Any, is_named: bool, args: Any, kwargs: Any) -> Any:
    return _loss_alone(function, _logits(operands, steps), is_named, args, kwargs)
