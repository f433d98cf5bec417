"""Asks the driver whether a card can run a cluster, for which a small one or a MIG slice may have no room."""

from __future__ import annotations

from array import array
from ctypes import byref, c_int, c_void_p

from fuselet.targets.cuda import driver

# Values of the enums in cuda.h
_MULTIPROCESSORS, _MOST_SHARED_BYTES = 16, 97
_DYNAMIC_SHARED_BYTES = 8

# With so many multiprocessors, any portable cluster fits. Asking would take a kernel, and time.
_MANY = 100

_EMPTY_KERNEL = ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"


def fits_cluster(index: int, blocks: int) -> bool:
    return _attribute(index, _MULTIPROCESSORS) >= _MANY or largest_cluster(index, blocks) >= blocks


def largest_cluster(index: int, blocks: int) -> int:
    """In a grid of `blocks`, each of which fills a multiprocessor."""
    function = c_void_p(driver.load(index, driver.assemble(index, _EMPTY_KERNEL), "empty"))
    nbytes, size = _attribute(index, _MOST_SHARED_BYTES), c_int()
    config = array("Q", [*driver.early_config(blocks, 32, 0, 0)[:3], nbytes, 0, 0, 0])
    cuda, pointer = driver.library(), c_void_p(config.buffer_info()[0])
    driver.check(cuda.cuCtxPushCurrent_v2(driver.primary_context(index)), "cuCtxPushCurrent")
    try:
        driver.check(cuda.cuFuncSetAttribute(function, _DYNAMIC_SHARED_BYTES, nbytes), "cuFuncSetAttribute")
        status = cuda.cuOccupancyMaxPotentialClusterSize(byref(size), function, pointer)
        driver.check(status, "cuOccupancyMaxPotentialClusterSize")
    finally:
        cuda.cuCtxPopCurrent_v2(byref(c_void_p()))
    return size.value


def _attribute(index: int, attribute: int) -> int:
    cuda, device, value = driver.library(), c_int(), c_int()
    driver.check(cuda.cuDeviceGet(byref(device), index), "cuDeviceGet")
    driver.check(cuda.cuDeviceGetAttribute(byref(value), attribute, device), "cuDeviceGetAttribute")
    return value.value
