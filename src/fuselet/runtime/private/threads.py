"""Torch's OpenMP pool, which CPU kernels share with torch's own ops."""

from __future__ import annotations

import ctypes
import os

import torch

# A handle to the extension module also finds the symbols of every library that it links.
torch_library = ctypes.CDLL(torch._C.__file__)


def address_of(name: str) -> int:
    """Raises AttributeError if there is no such symbol."""
    return ctypes.cast(torch_library[name], ctypes.c_void_p).value or 0


def _openmp_address(name: str) -> int:
    """As the loader bound torch's own calls: a runtime in `LD_PRELOAD` comes before the one that it links."""
    return ctypes.cast(getattr(ctypes.CDLL(None), name, 0), ctypes.c_void_p).value or address_of(name)


def _openmp() -> tuple[int, dict[str, int]]:
    queries = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
    try:
        return _openmp_address("GOMP_parallel"), {name: _openmp_address(name) for name in queries}
    except AttributeError:
        # A kernel that is given one thread never asks, but it must still link.
        return 0, dict.fromkeys(queries, 1)


_parallel, KERNEL_SYMBOLS = _openmp()

parallel = ctypes.c_int64(_parallel)
"""The address of `GOMP_parallel`, or 0 if kernels must run on the calling thread."""


def _forget_pool() -> None:
    # A forked child has none of the pool's threads, and OpenMP would wait for them forever.
    parallel.value = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)
