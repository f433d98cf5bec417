"""A chain of launches as a CUDA graph.

It is built node by node. Capturing a stream would make other threads' calls fail for as long as it lasts.
"""

from __future__ import annotations

import ctypes
import weakref
from array import array
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p

from fuselet.targets.cuda import driver

# A `CUgraphEdgeData` whose port and type are both "programmatic": the next kernel starts early.
_EARLY_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])


class CudaGraph:
    """Each launch is the operands of `launching.launch_cuda`. They share a context and a stream."""

    def __init__(self, launches: Sequence[Sequence[int]]) -> None:
        early, self._context, self._stream = launches[0][3:6]
        with driver.current(self._context):
            graph = c_void_p(driver.ask("cuGraphCreate", c_void_p, 0))
            try:
                nodes = [_add_node(graph, *launch) for launch in launches]
                _chain(graph, nodes, bool(early))
                self._handle = c_void_p(_instantiate(graph))
            finally:
                driver.library().cuGraphDestroy(graph)
        weakref.finalize(self, driver.library().cuGraphExecDestroy, self._handle).atexit = False

    def launch(self) -> None:
        with driver.current(self._context):
            driver.call("cuGraphLaunch", self._handle, c_void_p(self._stream))


def _add_node(graph: c_void_p, blocks: int, function: int, threads: int, *rest: int) -> int:
    params = rest[3:]
    words, size = array("q", params), c_size_t(8 * len(params))
    buffer = driver.LAUNCH_BUFFER, words.buffer_info()[0], driver.LAUNCH_BUFFER_SIZE, ctypes.addressof(size)
    extra = (c_void_p * 5)(*buffer, driver.LAUNCH_END)
    # A `CUDA_KERNEL_NODE_PARAMS_v1`: the function, the extents and shared bytes of a launch, and parameters.
    node = function, *driver.early_config(blocks, threads, 0, 0)[:4], 0, ctypes.addressof(extra)
    return driver.ask("cuGraphAddKernelNode", c_void_p, graph, None, c_size_t(0), (c_void_p * 7)(*node))


def _chain(graph: c_void_p, nodes: Sequence[int], early: bool) -> None:
    if count := len(nodes) - 1:
        ends = (c_void_p * count)(*nodes[:-1]), (c_void_p * count)(*nodes[1:])
        if early:
            driver.call("cuGraphAddDependencies_v2", graph, *ends, _EARLY_EDGE * count, c_size_t(count))
        else:
            driver.call("cuGraphAddDependencies", graph, *ends, c_size_t(count))


def _instantiate(graph: c_void_p) -> int:
    return driver.ask("cuGraphInstantiate_v2", c_void_p, graph, None, None, c_size_t(0))
