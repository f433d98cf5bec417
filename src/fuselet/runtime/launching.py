"""Allocating and launching from Python, for the interpreter. `native/launches.py` does the same natively."""

from __future__ import annotations

import ctypes
import mmap
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from fuselet.runtime import private
from fuselet.runtime.instructions import HUGE_ALLOCATION, HUGE_PAGE
from fuselet.runtime.private import threads
from fuselet.runtime.private.tensors import is_plain

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", 0)

CUDA_FUNCTIONS = (
    "cuLaunchKernel",
    "cuLaunchKernelEx",
    "cuCtxGetCurrent",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
)
cuda_functions = (ctypes.c_void_p * len(CUDA_FUNCTIONS))()

_pointer, _unsigned = ctypes.c_void_p, ctypes.c_uint
_Entry = ctypes.CFUNCTYPE(None, _pointer)
_Parallel = ctypes.CFUNCTYPE(None, _pointer, _pointer, _unsigned, _unsigned)
_Advise = ctypes.CFUNCTYPE(ctypes.c_int, _pointer, ctypes.c_size_t, ctypes.c_int)


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Page faults are most of the time that it takes to fill a large new tensor."""
    if nbytes >= HUGE_ALLOCATION:
        start, stop = (address + HUGE_PAGE - 1) & -HUGE_PAGE, (address + nbytes) & -HUGE_PAGE
        _Advise(threads.address_of("madvise"))(start, stop - start, MADV_HUGEPAGE)


def launch_cpu(blocks: int, entry: int, *params: int) -> None:
    run_on_team(entry, array("q", (1, *params)), is_shared=blocks > 1)


def run_on_team(entry: int, words: array[int], *, is_shared: bool = True) -> None:
    # Always torch's whole team: libgomp ends the threads that a smaller one leaves out, and makes them anew.
    words[0] = team = torch.get_num_threads() if is_shared and threads.parallel.value else 1
    if team > 1:
        _Parallel(threads.parallel.value)(entry, words.buffer_info()[0], team, 0)
    else:
        _Entry(entry)(words.buffer_info()[0])


def launch_cuda(
    blocks: int, function: int, block_size: int, early: int, context: int, stream: int, *params: int
) -> None:
    from fuselet.targets.cuda import driver

    words = (ctypes.c_int64 * len(params))(*params)
    driver.launch(
        [(function, blocks, block_size)], bool(early), context, stream, ctypes.addressof(words), len(words)
    )


def prepare_cuda(index: int) -> int:
    """Lets native code find the driver. Gives the context to launch in on this device."""
    from fuselet.targets.cuda import driver

    for position, name in enumerate(CUDA_FUNCTIONS):
        cuda_functions[position] = ctypes.cast(getattr(driver.library(), name, 0), _pointer)
    return driver.primary_context(index)


def raise_launch_error(status: int) -> None:
    from fuselet.targets.cuda import driver

    driver.check(status, "cuLaunchKernel")


def begin_range(name: str) -> Any:
    """Opens a range in the running profiler's trace."""
    profiled = private.profiler_range(name)
    profiled.__enter__()
    return profiled


def end_range(profiled: Any) -> None:
    profiled.__exit__(None, None, None)


def covers(tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the storage holds every element. FSDP frees storages from under their tensors."""
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    return bool(0 in sizes or (last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes())


def require_memory(op: str, name: str, entry: Any) -> None:
    """Refuses a tensor whose storage was freed or shrunk. Torch's own ops may read past its end."""
    if type(entry) not in PLAIN_TYPES or entry.device.type not in ("cpu", "cuda"):
        return
    has_storage = is_plain(entry) or (entry.layout == torch.strided and (entry.is_neg() or entry.is_conj()))
    if has_storage and not covers(entry, entry.shape, entry.stride()):
        raise RuntimeError(
            f"{op}: the storage of {name} has {entry.untyped_storage().nbytes()} bytes, "
            f"too few for its shape {tuple(entry.shape)}"
        )
