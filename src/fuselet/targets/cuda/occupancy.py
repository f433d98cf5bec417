"""Asks the driver whether a card can run a cluster, for which a small one or a MIG slice may have no room."""

from __future__ import annotations

from array import array
from ctypes import c_int, c_void_p

from fuselet.targets.cuda import driver

# Values of the enums in cuda.h
_MULTIPROCESSORS, _MOST_SHARED_BYTES = 16, 97
_DYNAMIC_SHARED_BYTES = 8

# With so many multiprocessors, any portable cluster fits. Asking would take a kernel, and time.
_MANY = 100

_EMPTY_KERNEL = ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"


def fits_cluster(index: int, blocks: int) -> bool:
    return driver.attribute(index, _MULTIPROCESSORS) >= _MANY or largest_cluster(index, blocks) >= blocks


def largest_cluster(index: int, blocks: int) -> int:
    """In a grid of `blocks`, each of which fills a multiprocessor."""
    function = c_void_p(driver.load(index, driver.assemble(index, _EMPTY_KERNEL), "empty"))
    nbytes = driver.attribute(index, _MOST_SHARED_BYTES)
    config = array("Q", [*driver.early_config(blocks, 32, 0, 0)[:3], nbytes, 0, 0, 0])
    with driver.current(driver.primary_context(index)):
        driver.call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_BYTES, nbytes)
        return driver.ask(
            "cuOccupancyMaxPotentialClusterSize", c_int, function, c_void_p(config.buffer_info()[0])
        )
