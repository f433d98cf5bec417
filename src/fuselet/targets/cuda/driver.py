"""The few calls of NVIDIA's driver API that compile, load and launch a kernel."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from fuselet.errors import DeviceFull

# Values of the enums in cuda.h
_OUT_OF_MEMORY = 2
_DEVICE_MAJOR, _DEVICE_MINOR = 75, 76
_JIT_ERROR_LOG, _JIT_ERROR_LOG_SIZE, _JIT_INPUT_PTX = 5, 6, 1
LAUNCH_END, LAUNCH_BUFFER, LAUNCH_BUFFER_SIZE = 0, 1, 2
_PROGRAMMATIC_STREAM_SERIALIZATION = 6

EARLY_ATTRIBUTE = (_PROGRAMMATIC_STREAM_SERIALIZATION, 1, *[0] * 7)
"""The 64-bit words of the `CUlaunchAttribute` that lets a kernel start before the last has ended."""
_early_attribute = array("Q", EARLY_ATTRIBUTE)

_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, c_void_p],
    "cuGetErrorString": [c_int, c_void_p],
    "cuDriverGetVersion": [c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDeviceGetAttribute": [c_void_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuCtxGetCurrent": [c_void_p],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuLinkCreate_v2": [c_uint, c_void_p, c_void_p, c_void_p],
    "cuLinkAddData_v2": [c_void_p, c_int, c_char_p, c_size_t, c_char_p, c_uint, c_void_p, c_void_p],
    "cuLinkComplete": [c_void_p, c_void_p, c_void_p],
    "cuLinkDestroy": [c_void_p],
    "cuModuleLoadData": [c_void_p, c_char_p],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuLaunchKernelEx": [c_void_p] * 4,
}


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


@functools.cache
def library() -> Any:
    driver = ctypes.CDLL("libcuda.so.1")
    for name, parameters in _SIGNATURES.items():
        if hasattr(driver, name):  # `cuLaunchKernelEx` came with CUDA 11.8
            getattr(driver, name).argtypes = parameters
    if status := driver.cuInit(0):
        raise DriverError(f"fuselet: cuInit failed with error {status}")
    return driver


def check(status: int, call: str) -> None:
    if status:
        name, meaning = c_char_p(), c_char_p()
        library().cuGetErrorName(status, byref(name))
        library().cuGetErrorString(status, byref(meaning))
        reason = (
            f"{name.value.decode()}: {meaning.value.decode()}" if name.value and meaning.value else status
        )
        error = DeviceFull if status == _OUT_OF_MEMORY else DriverError
        raise error(f"fuselet: {call} failed with CUDA error {reason}")


def call(name: str, *args: Any) -> None:
    check(getattr(library(), name)(*args), name)


def ask(name: str, kind: type[c_int] | type[c_void_p], *args: Any) -> int:
    answer = kind()
    call(name, byref(answer), *args)
    return answer.value or 0


def version() -> int:
    """The newest CUDA that the driver supports: 12040 for 12.4."""
    return ask("cuDriverGetVersion", c_int)


def attribute(index: int, number: int) -> int:
    return ask("cuDeviceGetAttribute", c_int, number, ask("cuDeviceGet", c_int, index))


def capability(index: int) -> int:
    """90 for compute capability 9.0."""
    return 10 * attribute(index, _DEVICE_MAJOR) + attribute(index, _DEVICE_MINOR)


@functools.cache
def primary_context(index: int) -> int:
    """The context that torch uses for this device."""
    return ask("cuDevicePrimaryCtxRetain", c_void_p, ask("cuDeviceGet", c_int, index))


@contextmanager
def current(context: int) -> Iterator[None]:
    """A new thread has no current context, and any thread may have another device's."""
    if ask("cuCtxGetCurrent", c_void_p) == context:
        yield
        return
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        ask("cuCtxPopCurrent_v2", c_void_p)


def assemble(index: int, ptx: str) -> bytes:
    """The cubin that the driver makes of `ptx` for this device."""
    log, text = ctypes.create_string_buffer(8192), ptx.encode()
    options = (c_int * 2)(_JIT_ERROR_LOG, _JIT_ERROR_LOG_SIZE)
    values = (c_void_p * 2)(ctypes.addressof(log), len(log))
    linker, cubin, size = c_void_p(), c_void_p(), c_size_t()
    with current(primary_context(index)):
        call("cuLinkCreate_v2", len(options), options, values, byref(linker))
        try:
            call("cuLinkAddData_v2", linker, _JIT_INPUT_PTX, text, len(text) + 1, b"fuselet", 0, None, None)
            call("cuLinkComplete", linker, byref(cubin), byref(size))
            return ctypes.string_at(cubin, size.value)
        except DriverError as error:
            raise DriverError(f"{error}\n{log.value.decode(errors='replace')}".strip()) from None
        finally:
            library().cuLinkDestroy(linker)


def load(index: int, cubin: bytes, name: str) -> int:
    """The handle of the kernel `name`."""
    with current(primary_context(index)):
        module = ask("cuModuleLoadData", c_void_p, cubin)
        return ask("cuModuleGetFunction", c_void_p, module, name.encode())


def early_config(blocks: Any, threads: Any, stream: Any, attribute: Any) -> list[Any]:
    """The 64-bit words of a `CUlaunchConfig` with one attribute. Its extents have 32 bits each."""
    return [blocks | 1 << 32, threads << 32 | 1, 1 | 1 << 32, 0, stream, attribute, 1]


def launch(
    launches: Sequence[tuple[int, int, int]], early: bool, context: int, stream: int, address: int, words: int
) -> None:
    """Each launch is a function, its blocks and their threads. All take the `words` at `address`.

    Those go as one buffer, so a kernel may take them singly or as an array. Only a kernel that waits for
    the one before it may start `early`.
    """
    size = c_size_t(8 * words)
    buffer = (c_void_p * 5)(LAUNCH_BUFFER, address, LAUNCH_BUFFER_SIZE, ctypes.addressof(size), LAUNCH_END)
    extra = buffer if words else None
    with current(context):
        for function, blocks, threads in launches:
            if early:
                config = array("Q", early_config(blocks, threads, stream, _early_attribute.buffer_info()[0]))
                call("cuLaunchKernelEx", config.buffer_info()[0], function, None, extra)
            else:
                call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, None, extra)
