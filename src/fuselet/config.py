"""The settings, all read from the environment."""

import os
from pathlib import Path

_DISABLED_DEVICES = {"": (), "0": (), "1": ("cpu", "cuda"), "cpu": ("cpu",), "cuda": ("cuda",)}


def cache_directory() -> Path:
    if chosen := os.environ.get("FUSELET_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fuselet"


def disabled_devices() -> tuple[str, ...]:
    """The device types on which fused functions run as plain torch.

    Every entry point asks this before its first run, so here all the other settings are checked too.
    """
    for read in (debug_level, cpu_level, matmul_rows, native_launcher):
        read()
    setting = os.environ.get("FUSELET_DISABLE", "").strip().lower()
    if setting not in _DISABLED_DEVICES:
        raise ValueError(f"FUSELET_DISABLE is {setting!r} but must be 0, 1, cpu or cuda")
    return _DISABLED_DEVICES[setting]


def is_disabled() -> bool:
    """Whether everything runs as plain torch."""
    return disabled_devices() == _DISABLED_DEVICES["1"]


def debug_level() -> int:
    """1 logs traces and compile times, 2 adds graphs and loop nests, 3 adds LLVM IR."""
    return _whole_number("FUSELET_DEBUG", 0)


def _whole_number(name: str, default: int) -> int:
    setting = os.environ.get(name, "").strip() or str(default)
    if not setting.isdecimal():
        raise ValueError(f"{name} is {setting!r} but must be a whole number")
    return int(setting)


def cpu_level() -> str | None:
    """The instruction set to generate CPU code for, if not all that the host has."""
    setting = os.environ.get("FUSELET_CPU", "").strip().lower()
    if setting not in ("", "avx512", "avx2", "sse2", "neon"):
        raise ValueError(f"FUSELET_CPU is {setting!r} but must be avx512, avx2, sse2 or neon")
    return setting or None


def matmul_rows() -> int | None:
    """The most rows for which products use fuselet's kernels and not torch's BLAS, if the user has chosen."""
    is_set = os.environ.get("FUSELET_MATMUL_ROWS", "").strip()
    return _whole_number("FUSELET_MATMUL_ROWS", 0) if is_set else None


def native_launcher() -> bool:
    """Whether calls may go through native code, which relies on private parts of torch and CPython."""
    setting = os.environ.get("FUSELET_LAUNCHER", "").strip().lower()
    if setting not in ("", "native", "python"):
        raise ValueError(f"FUSELET_LAUNCHER is {setting!r} but must be native or python")
    return setting != "python"
