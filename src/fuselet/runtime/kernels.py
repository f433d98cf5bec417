"""Chooses a device's target, and loads kernels for it: from memory, the disk cache or the compiler."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from fuselet import config, counters
from fuselet.errors import DeviceFull
from fuselet.loops.plan import Kernel
from fuselet.runtime import cache
from fuselet.runtime.private import threads
from fuselet.targets.target import Loader, Target

_Result = TypeVar("_Result")


llvm_lock = threading.RLock()
"""Held while compiling or loading. A fork waits for it, or the child would find LLVM locked forever."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=llvm_lock.acquire, after_in_parent=llvm_lock.release, after_in_child=llvm_lock.release
    )

# Each loaded CPU kernel takes a few of the 65,530 memory mappings that Linux allows a process.
MOST_LOADED = 4096

_entries: dict[Loader, dict[str, int]] = {}
_told: dict[str, bool] = {}


@functools.cache
def unsupported(device: torch.device) -> str | None:
    """Why kernels cannot run on `device`, or None if they can."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        here = f"{sys.platform} with {platform.machine()}"
        return _for_all(f"fuselet runs on Linux with x86-64 or AArch64, not {here}")
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"fuselet has no target for {device.type} devices"
    if torch.version.hip:
        return _for_all("fuselet has no target for ROCm devices")
    try:
        target_for(device)
    except (OSError, RuntimeError, ValueError) as error:
        return _for_all(f"fuselet cannot use {device}: {error}")
    return None


def _for_all(reason: str) -> str:
    _told.setdefault(reason, False)
    return reason


def is_news(reason: str) -> bool:
    """What is amiss with this machine holds for every function, so it is news only the first time."""
    if reason not in _told:
        return True
    told, _told[reason] = _told[reason], True
    return not told


def target_for(device: torch.device | str) -> Target:
    """The one place where a target is chosen. A name such as "avx2" or "sm_90" gives one that only lists."""
    if isinstance(device, str) and device.partition(":")[0] not in ("cpu", "cuda"):
        return _named(device)
    device = torch.device(device)
    if device.type == "cuda":
        return _gpu(torch.cuda.current_device() if device.index is None else device.index)
    return _cpu(config.cpu_level())


@functools.cache
def _named(name: str) -> Target:
    from fuselet.targets.cpu.loading import LEVELS
    from fuselet.targets.cpu.target import CpuTarget
    from fuselet.targets.cuda.target import CudaTarget

    if name in LEVELS:
        return CpuTarget(name)
    if re.fullmatch(r"sm_[0-9]+", name):
        return CudaTarget(int(name[3:]))
    raise ValueError(f"the target is {name!r} but must be cpu, cuda, {', '.join(LEVELS)} or like sm_90")


@functools.cache
def _cpu(level: str | None) -> Target:
    with llvm_lock:
        from fuselet.targets.cpu.target import CpuTarget

        found = CpuTarget(level, threads.KERNEL_SYMBOLS)
    if not found.runs_here:
        raise ValueError(f"FUSELET_CPU is {level!r}, which this CPU does not have")
    return found


@functools.cache
def _gpu(index: int) -> Target:
    from fuselet.targets.cuda import driver
    from fuselet.targets.cuda.target import CudaTarget

    torch.cuda.init()
    return CudaTarget(driver.capability(index), index)


def entry_point(kernel: Kernel, target: Loader) -> int:
    """Whoever runs the kernel must hold on to this very object."""
    key = f"{kernel.name} {kernel.key!r}"
    with llvm_lock:
        loaded = _entries.setdefault(target, {})
        if (entry := loaded.pop(key, None)) is None:
            entry, compiled = build(kernel, target)
            counters.count("compiled" if compiled else "loaded")
        loaded[key] = entry
        if target.unloads and len(loaded) > MOST_LOADED:
            del loaded[next(iter(loaded))]
    return entry


def cache_key(kernel: Kernel, target: Loader) -> str:
    return f"{target.identity} {kernel.name} {kernel.key!r}"


def build(kernel: Kernel, target: Loader, compiled: bytes | None = None) -> tuple[int, bool]:
    """The kernel's entry point, and whether the disk cache lacked it. `compiled` is its code, if at hand."""
    key = cache_key(kernel, target)
    with llvm_lock:
        if (code := cache.read(key)) is not None:
            with contextlib.suppress(RuntimeError):  # What will not load is compiled again.
                return target.load(code, kernel.name), False
        code = compiled or _with_room(target.compile, kernel.emit())
        entry = _with_room(target.load, code, kernel.name)
    cache.write(key, code)
    return entry, True


def _with_room(step: Callable[..., _Result], *args: object) -> _Result:
    """The driver needs device memory for code, all of which torch's allocator may be holding."""
    with contextlib.suppress(DeviceFull):
        return step(*args)
    torch.cuda.empty_cache()
    try:
        return step(*args)
    except DeviceFull as error:
        raise torch.OutOfMemoryError(f"CUDA out of memory. {error}") from None
