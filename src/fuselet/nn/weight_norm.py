"""Weight normalisation of a module's parameter, as a parametrization with the state-dict keys of torch's."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import fuselet.ops.weight_norm as op
from fuselet.runtime.launching import require_memory

_Module = TypeVar("_Module", bound=nn.Module)


class WeightNorm(nn.Module):
    """From the magnitudes (`original0`) and the directions (`original1`) to the weight."""

    def __init__(self, dim: int | None, eps: float) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, g: Tensor, v: Tensor) -> Tensor:
        return op.weight_norm(v, g, self.dim, eps=self.eps)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return op.norms(weight, self.dim, self.eps).to(weight.dtype), weight

    def extra_repr(self) -> str:
        return f"dim={self.dim}, eps={self.eps}"


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0, *, eps: float = 0.0) -> _Module:
    """Makes `module.<name>` the `fuselet.weight_norm` of two new parameters, and returns `module`."""
    _check_module("weight_norm", module)
    if parametrize.is_parametrized(module, name):
        raise ValueError(f"weight_norm: {name!r} of {type(module).__name__} is already parametrized")
    own: dict[str, Tensor] = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    own.update(module.named_buffers(recurse=False, remove_duplicate=False))
    if name not in own:
        raise ValueError(f"weight_norm: {type(module).__name__} has no parameter {name!r}; it has {[*own]}")
    if nn.parameter.is_lazy(own[name]):
        raise ValueError(f"weight_norm: {name!r} has no shape yet; run the lazy module once first")
    op.check(name, own[name], dim, eps)
    require_memory("weight_norm", name, own[name])

    if parametrize.is_parametrized(module):
        _give_own_class(module)
    parametrize.register_parametrization(module, name, WeightNorm(dim, eps), unsafe=True)
    # Torch has given the module a class of its own, which goes away with its last parametrization.
    cls: Any = type(module)
    cls._load_from_state_dict = _load_either_spelling
    _separate_copies(cls)
    return module


def remove_weight_norm(module: _Module, name: str = "weight") -> _Module:
    """Makes `module.<name>` a plain parameter that holds its present value, and returns `module`."""
    _check_module("remove_weight_norm", module)
    chains: Any = getattr(module, "parametrizations", {})
    chain: Any = chains[name] if parametrize.is_parametrized(module, name) else []
    if [type(link) for link in chain] != [WeightNorm]:
        found = ", ".join(type(link).__name__ for link in chain) or "no parametrization"
        raise ValueError(
            f"remove_weight_norm: {name!r} of {type(module).__name__} has {found}, "
            "but must have fuselet's weight norm alone"
        )
    with torch.no_grad():
        weight = chain()
        parametrize.remove_parametrizations(module, name)
    # Torch leaves a buffer whenever the value needs no gradient, as under `no_grad` or in a frozen layer.
    if isinstance(chain.original1, nn.Parameter):
        weight = nn.Parameter(weight, chain.original0.requires_grad or chain.original1.requires_grad)
    setattr(module, name, weight)
    return module


def _check_module(caller: str, module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{caller}: module is a {type(module).__name__} but must be a torch.nn.Module")


def _load_either_spelling(module: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
    """Renames the keys that `torch.nn.utils.weight_norm` wrote, and loads as the plain module does."""
    for name, chain in module.parametrizations.items():
        keys = [f"{prefix}{name}_{part}" for part in "gv"]
        if isinstance(chain[0], WeightNorm) and all(key in state for key in keys):
            for number, key in enumerate(keys):
                state[f"{prefix}parametrizations.{name}.original{number}"] = state.pop(key)
    first: Any = parametrize.type_before_parametrizations(module)
    first._load_from_state_dict(module, state, prefix, *args, **kwargs)


def _separate_copies(cls: Any) -> None:
    """Torch's deep copies share one class: each weight's property, and its entry under `cached()`."""
    copy_sharing_class = cls.__deepcopy__

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        replica: nn.Module = copy_sharing_class(self, memo)
        if type(replica) is type(self):
            _give_own_class(replica)
        return replica

    cls.__deepcopy__ = deepcopy


def _give_own_class(module: nn.Module) -> None:
    cls = type(module)
    members = {
        name: _new_property(name) if isinstance(member, property) else member
        for name, member in vars(cls).items()
    }
    module.__class__ = type(cls.__name__, cls.__bases__, members)


def _new_property(name: str) -> property:
    """Torch's property serves any parametrized module; only its cache key comes from its first owner."""
    owner = nn.Module()
    owner.register_buffer(name, torch.empty(0))
    parametrize.register_parametrization(owner, name, nn.Identity(), unsafe=True)
    made: property = vars(type(owner))[name]
    return made
