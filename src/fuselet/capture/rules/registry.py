"""The table of rules by name, and the decorators that fill it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from fuselet.records import NamedTuple

Function = Callable[..., Any]
_Build = TypeVar("_Build", bound=Function)


class Rule(NamedTuple):
    name: str
    build: Function
    probed: bool
    writable: bool
    # Set for a spelling such as `add_`: the torch function whose result goes into the first argument.
    functional: Function | None = None


RULES: dict[str, Rule] = {}


def rule(names: str, *, probed: bool = True, writable: bool = True) -> Callable[[_Build], _Build]:
    """Registers a rule under each of `names`: a function's `__name__`, in any of torch's namespaces.

    "Tensor.where" or "F.batch_norm" is for one namespace only. A `probed` call is first tried on stand-ins,
    which gives `Call.dtype` and catches bad arguments; that suits no op with sizes among its arguments.
    A `writable` rule also serves `name_`, `inplace=True` and `out=`.
    """

    def register(build: _Build) -> _Build:
        for name in names.split():
            # A family whose import was cut short, as by Ctrl-C, registers the same code again.
            assert name not in RULES or _code(RULES[name].build) == _code(build), f"two rules for {name}"
            RULES[name] = Rule(name.rpartition(".")[2], build, probed, writable)
        return build

    return register


def _code(build: Function) -> object:
    return getattr(build, "__code__", None)


def bare_rule(names: str) -> Callable[[_Build], _Build]:
    """Neither probed nor writable: the op checks its own arguments, and has no `name_` that writes values."""
    return rule(names, probed=False, writable=False)
