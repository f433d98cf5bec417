"""The tensors that a traced function holds for values that are not computed yet."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from fuselet.capture import trees
from fuselet.capture.values.traced import Traced, to_torch
from fuselet.ir.shapes import Shapes
from fuselet.records import NamedTuple
from fuselet.runtime.private import tensors as private

_KEY = "_fuselet"


class _Promise(NamedTuple):
    traced: Traced
    proxies: Proxies


class Proxy(torch.Tensor):
    """Has no memory. It turns into a real tensor, as the same object, once its value is computed."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only where the trace's mode is off, as in another thread."""
        _settle((args, kwargs))
        return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++. Autograd has been passed by now, so a gradient would be lost."""
        if torch.is_grad_enabled() and any(traced(x).requires_grad for x in _proxies_in((args, kwargs))):
            raise RuntimeError(f"fuse: {func} was called from C++, where its gradient cannot be followed")
        _settle((args, kwargs))
        return func(*args, **(kwargs or {}))


Proxy.__name__ = "Tensor"  # For `type(x).__name__`, which is common in messages.


def traced(proxy: torch.Tensor) -> Traced:
    return vars(proxy)[_KEY].traced  # type: ignore[no-any-return]


def _proxies_in(tree: Any) -> list[Proxy]:
    return [leaf for leaf in trees.leaves(tree) if type(leaf) is Proxy]


def _settle(tree: Any) -> None:
    for proxies in {vars(proxy)[_KEY].proxies for proxy in _proxies_in(tree)}:
        proxies.on_escape()
    if _proxies_in(tree):
        raise RuntimeError("fuse: this tensor has no value, because the call that was to compute it failed")


class Proxies:
    """Those of one trace. `on_escape` must make them all real."""

    def __init__(self, shapes: Shapes, on_escape: Callable[[], None]) -> None:
        self._shapes, self.on_escape = shapes, on_escape
        self._issued: list[weakref.ref[torch.Tensor]] = []

    def __contains__(self, tensor: object) -> bool:
        return type(tensor) is Proxy and vars(tensor)[_KEY].proxies is self

    def make(self, value: Traced) -> torch.Tensor:
        proxy = self._blank(value)
        self.point(proxy, value)
        self._issued.append(weakref.ref(proxy))
        return proxy

    def point(self, proxy: torch.Tensor, value: Traced) -> None:
        vars(proxy)[_KEY] = _Promise(value, self)

    def take_over(self, tensor: torch.Tensor, value: Traced) -> torch.Tensor:
        """Makes the object `tensor` a proxy. Gives another object that is what `tensor` was."""
        other = self._blank(value)
        private.exchange(tensor, other)
        self.point(tensor, value)
        self._issued.append(weakref.ref(tensor))
        return other

    def fulfil(self, proxy: torch.Tensor, tensor: torch.Tensor) -> None:
        """Makes the object `proxy` what `tensor` is. Nothing else may refer to `tensor`."""
        del vars(proxy)[_KEY]
        private.exchange(proxy, tensor)

    def alive(self) -> list[torch.Tensor]:
        """In the order of their making."""
        found = {id(x): x for reference in self._issued if (x := reference()) is not None and x in self}
        self._issued = list(map(weakref.ref, found.values()))
        return list(found.values())

    def forget(self) -> None:
        self._issued.clear()

    def _blank(self, value: Traced) -> torch.Tensor:
        shape, strides = map(self._shapes.hint_all, (value.shape, value.strides))
        return private.wrapper(Proxy, shape, strides, dtype=to_torch(value.dtype), device=value.device)  # type: ignore[no-any-return]
