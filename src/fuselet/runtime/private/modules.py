"""The private names of `nn.Module`. Unlike the rest of the runtime, this code is traced like a user's."""

from __future__ import annotations

import copyreg
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as registry

from fuselet.records import NamedTuple

_NEW: Any = copyreg.__newobj__  # type: ignore[attr-defined]
_OVERRIDE = "__fuselet_override__"
_REPLICATE = "_replicate_for_data_parallel"

Bind = Callable[[nn.Module], Callable[..., Any]]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it runs more than its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )


def forward_hooks(module: nn.Module) -> list[Any]:
    tables = module._forward_pre_hooks, module._forward_hooks
    tables += registry._global_forward_pre_hooks, registry._global_forward_hooks  # type: ignore[assignment]
    return [hook for table in tables for hook in table.values()]


def pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def class_forward(module: nn.Module) -> Any:
    """The `forward` of its class as it was defined: a `staticmethod`, say, is not unwrapped."""
    for kind in type(module).__mro__:
        if "forward" in kind.__dict__:
            return kind.__dict__["forward"]


def bound_class_forward(module: nn.Module) -> Any:
    """What `module.forward` would be if the instance had none of its own."""
    forward = class_forward(module)
    return forward.__get__(module, type(module)) if hasattr(forward, "__get__") else forward


def call_class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = class_forward(module)
    if forward is type(module).forward and isinstance(forward, types.FunctionType):
        return forward(module, *args, **kwargs)
    return bound_class_forward(module)(*args, **kwargs)


class Method:
    """Calls the `forward` that the module's class has at the time, with today's name and signature.

    While that is today's, `function` is called in its place.
    """

    def __init__(self, function: Callable[..., Any] | None, module: nn.Module) -> None:
        functools.update_wrapper(self, bound_class_forward(module), updated=())
        forward = class_forward(module)
        self._original = forward if isinstance(forward, types.FunctionType) else None
        self._function, self._module = function or forward, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if module.__class__.forward is self._original:
            return self._function(module, *args, **kwargs)
        return call_class_forward(module, *args, **kwargs)


class Override(NamedTuple):
    """One instance's own `forward`. `bind` makes the same for a copy of the instance."""

    forward: Callable[..., Any]
    bind: Bind
    is_pickled: bool
    attributes: dict[str, Any]
    """What else it was given: the result of `bind.attributes(module)`, if there is such a method."""


def override_of(module: nn.Module) -> Override | None:
    """What `set_forward` gave it, unless other code has since replaced that."""
    override: Override | None = module.__dict__.get(_OVERRIDE)
    return override if override is not None and override.forward is module.__dict__.get("forward") else None


def set_forward(module: nn.Module, bind: Bind, *, is_pickled: bool = False) -> None:
    """Gives one instance `bind(module)` as its `forward`, in a way that survives copying and scripting.

    Unless `is_pickled`, a pickle holds the plain module, and loads without fuselet.
    """
    forward, attributes = bind(module), bind.attributes(module) if hasattr(bind, "attributes") else {}
    for name in set(_added_names(module)) - {"forward", _OVERRIDE, *_PROTOCOLS, *attributes}:
        del vars(module)[name]
    vars(module).update({name: functools.partial(hook, module) for name, hook in _PROTOCOLS.items()})
    vars(module).update(
        {**attributes, "forward": forward, _OVERRIDE: Override(forward, bind, is_pickled, attributes)}
    )


def reset_forward(module: nn.Module) -> None:
    """Undoes `set_forward`. A `forward` that other code has set since then stays."""
    for name in _added_names(module):
        vars(module).pop(name, None)


def _added_names(module: nn.Module) -> list[str]:
    if _OVERRIDE not in vars(module):
        return []
    given = {"forward": vars(module)[_OVERRIDE].forward, **vars(module)[_OVERRIDE].attributes}
    return [_OVERRIDE, *_PROTOCOLS, *(name for name, x in given.items() if vars(module).get(name) is x)]


def _replicate(module: nn.Module) -> nn.Module:
    """`DataParallel` makes shallow copies, whose `forward` would still use the original's parameters."""
    replica: nn.Module = getattr(type(module), _REPLICATE)(module)
    if _OVERRIDE not in vars(replica):  # A module that 0.1.0 pickled has only this hook and a `forward`.
        vars(replica).pop("forward", None)
    reset_forward(replica)
    return replica


def _reduce(module: nn.Module, protocol: int) -> Any:
    """For `copy` and `pickle`: the state leaves out all that is bound to this instance."""
    added, override = _added_names(module), override_of(module)
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    if reduced[0] is not _NEW or not isinstance(reduced[2], dict):
        # The class has a format of its own, so it is asked to describe a plain twin.
        twin = object.__new__(type(module))
        vars(twin).update({name: value for name, value in vars(module).items() if name not in added})
        return type(module).__reduce_ex__(twin, protocol)
    new, args, state, *rest = reduced
    if override:
        new = functools.partial(_new_with_forward, override.bind, override.is_pickled)
        if not override.is_pickled:
            # `pickle` writes an opcode in place of a callable of this name.
            vars(new)["__name__"] = _NEW.__name__
    return new, args, {name: value for name, value in state.items() if name not in added}, *rest


def _new_with_forward(bind: Bind, is_pickled: bool, *args: Any) -> nn.Module:
    module: nn.Module = _NEW(*args)
    set_forward(module, bind, is_pickled=is_pickled)
    return module


def _prepare_scriptable(module: nn.Module) -> nn.Module:
    """`torch.jit.script` calls this first. It compiles the source of whatever `module.forward` is."""
    if hasattr(type(module), "__prepare_scriptable__"):
        module = type(module).__prepare_scriptable__(module)  # type: ignore[attr-defined]
    if (override := override_of(module)) and type(override.forward) is not _Scriptable:
        forward = _Scriptable(module, override.forward)
        vars(module).update({"forward": forward, _OVERRIDE: override._replace(forward=forward)})
    return module


class _Scriptable:
    """Calls `forward`, but to `inspect` and TorchScript it is the method of the module's class."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._module, self._forward = module, forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(bound_class_forward(self._module), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(bound_class_forward(self._module))

    def __reduce__(self) -> Any:
        return _Scriptable, (self._module, self._forward)


# Python and torch look each of these up on the instance, so the class need not be touched.
_PROTOCOLS: dict[str, Callable[..., Any]] = {
    _REPLICATE: _replicate,
    "__reduce_ex__": _reduce,
    "__prepare_scriptable__": _prepare_scriptable,
}
