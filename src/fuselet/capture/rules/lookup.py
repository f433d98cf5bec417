"""Finds the rule for a torch function, in any of its spellings."""

import importlib
from typing import Any

import torch
from torch.nn import functional

from fuselet.capture import primitives
from fuselet.capture.rules.registry import RULES, Function, Rule

# The modules that register rules, the most used first: a first call imports only as many as it needs.
# All the rules for one name, in any namespace and in place, are in one of them.
_FAMILIES = (
    "pointwise.arithmetic pointwise.functions pointwise.activations creating.conversions shaping.views "
    "shaping.reshapes shaping.indexing reducing.reductions reducing.normalization shaping.joins "
    "pointwise.selection pointwise.comparisons creating.creation creating.random reducing.moments products "
    "reducing.channel_norms reducing.scans indexing.topk indexing.gathers indexing.scatters reducing.losses "
    "reducing.class_losses indexing.searches indexing.resampling attention pointwise.special"
)

# The mode reports `x &= y` and `x **= y` under these names, whatever they go on to call.
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = {f"__i{operator}__": f"__{operator}__" for operator in _OPERATORS.split()}
_PREFIXES = {"special_": torch.special, "linalg_": torch.linalg}
_RENAMED = {
    "pow": torch.Tensor.__pow__,
    "pow_": torch.Tensor.__ipow__,
    "log_sigmoid": functional.logsigmoid,
    "_threshold": functional.threshold,
}


def find(func: Function) -> Rule | None:
    name = getattr(func, "__name__", None)
    if not isinstance(name, str):
        return None
    if name == "__get__":
        return _find_property(getattr(func, "__self__", None))
    namespace = _namespace(func, name)
    if namespace is None:
        return None
    plain = _IN_PLACE_OPERATORS.get(name, name.removesuffix("_"))
    _load(f"{namespace}.{name}", name, f"{namespace}.{plain}", plain)
    if found := _lookup(namespace, name):
        return found
    found = _lookup(namespace, plain)
    if found is None or not found.writable:
        return None
    owners = (torch.Tensor, torch) if namespace == "Tensor" else (torch, functional)
    twin = next((getattr(owner, plain) for owner in owners if hasattr(owner, plain)), None)
    return None if twin is None else found._replace(name=name, functional=twin)


def _load(*names: str) -> None:
    """Imports families until one of `names` has a rule."""
    for family in _FAMILIES.split():
        importlib.import_module(f"{__package__}.{family}")
        if not RULES.keys().isdisjoint(names):
            return


def _lookup(namespace: str, name: str) -> Rule | None:
    return RULES.get(f"{namespace}.{name}") or RULES.get(name)


def _find_property(descriptor: Any) -> Rule | None:
    name = getattr(descriptor, "__name__", "")
    _load(f"Tensor.{name}")
    return RULES.get(f"Tensor.{name}") if getattr(torch.Tensor, name, None) is descriptor else None


def _namespace(func: Function, name: str) -> str | None:
    """Where torch keeps this very function; None for another's function of the same name."""
    if getattr(torch.Tensor, name, None) == func or _RENAMED.get(name) is func:
        return "Tensor"
    if vars(primitives).get(name) is func:
        return "fuselet"
    # Not getattr: an unknown name may make torch import a submodule.
    if vars(torch).get(name) is func:
        return "torch"
    if vars(functional).get(name) is func:
        return "F"
    for prefix, module in _PREFIXES.items():
        if name.startswith(prefix) and vars(module).get(name.removeprefix(prefix)) is func:
            return "torch"
    return None
