"""Every private name of torch and CPython that fuselet uses.

This file has those that Python calls. `threads.py` has torch's thread pool, and `abi.py` the C symbols and
struct offsets of the native launcher, which is used only after `native/selftest.py` has passed.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad, profiler
from torch.utils._device import DeviceContext as DeviceContext

_C: Any = torch._C

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

# Module globals, as the dict and the key that a program reads.
FORWARD_AD_LEVEL = vars(forward_ad), "_current_level"
PROFILING = vars(profiler), "_is_profiler_enabled"

without_function_modes = _C.DisableTorchFunction
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
function_mode_at: Callable[[int], Any] = _C._get_function_stack_at
profiler_range: Callable[[str], Any] = getattr(_C._profiler, "_RecordFunctionFast", profiler.record_function)


def _key_bits(keys: Any) -> int:
    return ctypes.c_int64(keys.raw_repr()).value


def dispatch_keys(tensor: torch.Tensor) -> int:
    """Bits that tell the device type, the layout, lazy negation, wrappers and inference tensors apart."""
    return _key_bits(_C._dispatch_keys(tensor))


# Where torch has named tensors, backward runs without their key. That changes nothing for plain tensors.
_NAMED = _C._parse_dispatch_key("Named")
IGNORED_KEYS = 0 if _NAMED is None else _key_bits(_C.DispatchKeySet(_NAMED))


def thread_dispatch_keys() -> tuple[int, int]:
    """The keys that this thread adds to each call, and those that it takes away."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return _key_bits(included) & ~IGNORED_KEYS, _key_bits(excluded) & ~IGNORED_KEYS


@functools.cache
def _usual_keys() -> int:
    usual = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)
    return _key_bits(usual)


def intercepts(included_keys: int) -> bool:
    return bool(included_keys & ~_usual_keys())


def _allocate(
    device: torch.device, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    with without_function_modes():
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def public_allocator(device: torch.device) -> Allocator:
    return functools.partial(_allocate, device)


@functools.cache
def allocator(device: torch.device) -> Allocator:
    """`empty_strided` without the dispatcher. On CUDA, `device` must be the current one."""
    try:
        direct: Allocator = getattr(_C._dynamo.guards, f"_empty_strided_{device.type}")
        with without_function_modes():
            probe = direct((0, 3), (1, 2), torch.int16)
            found = probe.shape, probe.stride(), probe.dtype, probe.device.type
        if found == ((0, 3), (1, 2), torch.int16, device.type):
            return direct
    except (AttributeError, TypeError):
        pass
    return public_allocator(device)


def _public_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", _public_stream)
