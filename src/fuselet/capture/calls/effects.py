"""What a torch function without a rule may do, besides giving its result."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuselet.capture.tape import Effect
from fuselet.capture.trees import tensors_in
from fuselet.records import NamedTuple
from fuselet.runtime.private import tensors as private

DIFFERENTIATIONS = ("grad", "backward")

# Patterns, which `re` compiles when a call first has no rule.
# These only read their arguments, and their results have memory of their own.
_FRESH = (
    r"linear|bilinear|(__r?)?matmul(__)?|b?mm|addmm|baddbmm|mv|addmv|dot|outer|conv(_transpose)?[123]d|"
    r"scaled_dot_product_attention|embedding|index_select|gather|cumsum|sort|argsort|topk|tril|triu|"
    r"(adaptive_)?(max|avg)_pool[123]d|cross_entropy|nll_loss|masked_select|tensor|new_tensor"
)
_RANDOM = (
    r"dropout|^rand|bernoulli|multinomial|^normal$|poisson$|gumbel|binomial|standard_gamma|dirichlet|"
    r"fractional_max|^(lstm|gru|rnn_tanh|rnn_relu)$|multi_head_attention|lowrank|lobpcg"
)
# These write to tensors, though neither their names nor their schemas say so.
_WRITING = (
    r"(batch|instance)_norm|rrelu|fused_moving_avg|^backward$|^__set__$|^__delete__$|^__setitem__$|"
    r"^__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift|matmul)__$"
)
# These leave no arithmetic to torch, so `strict` allows them.
_BOOKKEEPING = (
    r"__set__|requires_grad_|retain_grad|detach_|record_stream|(un)?squeeze_|t_|transpose_|tensor|new_tensor|"
    r"as_tensor|(new_)?empty(_like|_strided)?"
)
_RESHAPING = r"__set__|set_|resize_(as_)?|as_strided_|(un)?squeeze_|t_|transpose_|swap(axes|dims)_"
_OWN_CODE_MODULES = ("torch.autograd", "torch._ops", "torch._library")


class Behaviour(NamedTuple):
    name: str
    effect: Effect
    is_opaque: bool
    """Whether it may change tensors, even some that it was not given."""
    is_fresh: bool = False
    computes: bool = True
    reshapes: bool = False
    """Whether it may give an argument another shape."""
    runs_python: bool = False
    """Whether it may run a user's Python."""


def name_of(func: Callable[..., Any]) -> str:
    name = str(getattr(func, "__name__", type(func).__name__))
    if name == "__get__":
        descriptor = getattr(func, "__self__", None)
        return str(getattr(getattr(descriptor, "fget", descriptor), "__name__", name))
    return name


def classify(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Behaviour:
    name, module = name_of(func), getattr(func, "__module__", None) or "torch"
    is_library_op = module.startswith("fuselet.")
    computes = not (is_library_op or re.fullmatch(_BOOKKEEPING, name))
    has_out = kwargs.get("out") is not None
    is_in_place = name.endswith("_") and not name.endswith("__")
    renormalizes = name.startswith("embedding") and kwargs.get("max_norm") is not None
    # A collective overwrites its tensors, and leaves their versions alone.
    mutates = True if module.startswith("torch.distributed") else private.mutates(func)
    is_custom = not module.startswith(("torch.distributed", "fuselet.")) and _is_custom(func, module)
    if has_out or is_in_place or kwargs.get("inplace") or renormalizes or mutates or _writes(name, kwargs):
        reshapes = has_out or bool(re.fullmatch(_RESHAPING, name))
        return Behaviour(
            name, Effect.WRITE, True, computes=computes, reshapes=reshapes, runs_python=is_custom
        )
    if is_library_op:
        return Behaviour(name, Effect.NONE, False, is_fresh=True, computes=False)
    if mutates is not None or module.partition(".")[0] != "torch" or module.startswith(_OWN_CODE_MODULES):
        return Behaviour(name, Effect.HIDDEN, True, runs_python=is_custom)
    effect = Effect.HIDDEN if re.search(_RANDOM, name) or _drops_out(name, args, kwargs) else Effect.NONE
    picks = name == "__getitem__" and any(index.ndim for index in tensors_in(args[1:]))
    return Behaviour(name, effect, False, picks or bool(re.fullmatch(_FRESH, name)), computes)


def _is_custom(func: Any, module: str) -> bool:
    """An operator or function of a user's, or a backward pass, which runs their hooks."""
    if module.startswith("torch._ops"):
        return not module.endswith((".aten", ".prims"))
    return module.partition(".")[0] != "torch" or module.startswith(_OWN_CODE_MODULES)


def written(behaviour: Behaviour, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The arguments that the call may overwrite."""
    name = behaviour.name
    if behaviour.effect is not Effect.WRITE or name in DIFFERENTIATIONS:
        return []
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    if not behaviour.computes:
        return tensors_in((args, kwargs))[:1] if behaviour.reshapes else []
    writes_first = args and (name.startswith("__") or (name.endswith("_") and name[0] != "_"))
    return tensors_in(args[0] if writes_first else (args, kwargs))


def _writes(name: str, kwargs: Mapping[str, Any]) -> bool:
    only_reads_statistics = kwargs.get("training") is False
    return bool(re.search(_WRITING, name)) and not only_reads_statistics


def _drops_out(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name != "scaled_dot_product_attention":
        return False
    return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
