"""Torch's modes in this thread, which change what its functions do."""

from __future__ import annotations

import torch

from fuselet.records import NamedTuple
from fuselet.runtime import private


class ThreadModes(NamedTuple):
    included_keys: int
    excluded_keys: int
    """The thread's dispatch keys show autocast, inference mode, functorch, dispatch modes and tracing."""
    grad_enabled: bool
    default_dtype: torch.dtype
    forward_ad_level: int
    """-1 outside `dual_level`."""
    autocast: tuple[tuple[str, torch.dtype], ...]
    """The device types for which autocast is on, with its dtype."""
    function_modes: tuple[torch.device | type, ...]
    """The stack of `TorchFunctionMode`s by type, but a device for one that only sets the default device."""

    @staticmethod
    def current() -> ThreadModes:
        namespace, name = private.FORWARD_AD_LEVEL
        modes = map(private.function_mode_at, range(private.function_mode_count()))
        return ThreadModes(
            *private.thread_dispatch_keys(),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            namespace[name],
            tuple((d, torch.get_autocast_dtype(d)) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)),
            tuple(mode.device if type(mode) is private.DeviceContext else type(mode) for mode in modes),
        )

    @property
    def intercepted(self) -> bool:
        """Whether something must see each torch call: a mode, a transform, a tracer or forward-mode AD."""
        return (
            self.forward_ad_level >= 0
            or not all(isinstance(mode, torch.device) for mode in self.function_modes)
            or private.intercepts(self.included_keys)
        )
