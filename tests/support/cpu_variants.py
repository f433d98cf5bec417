"""Runs small graphs on the CPU's paths for large ones, and between pages that may not be touched."""

import ctypes
import functools
import mmap
from functools import partial

import torch

from fuselet import compiler
from fuselet.runtime.region import Region
from fuselet.targets.cpu import planning
from graph_checks import concrete, extent, torch_dtype

SPECIAL_KERNELS = {"large": 0}
AS_IF_LARGE = SPECIAL_KERNELS | {
    "limits": planning.LIMITS._replace(
        longest_row=20,
        row_piece=16,
        longest_column=4,
        elements_for_reuse=0,
        elements_for_reshapes=100,
        short_row=2,
        column_piece=lambda length, shapes: 3,
        row_partial_piece=lambda length, shapes: 3,
    )
}


def cpu_region(graph, options, adjust=lambda plan: None):
    """Every launch runs on all of torch's threads."""

    def plan_for(hints, target):
        plan = planning.plan(graph, hints, target.features, **options)
        plan.launches[:] = [launch._replace(blocks=2) for launch in plan.launches]
        adjust(plan)
        return plan

    plain = compiler.compile_graph(graph, torch.device("cpu"))
    planner = functools.partial(compiler._plan_and_load, plan_for, plain.device)
    return Region([s.size for s in plain.symbols], plain.allocated, plain.device, planner, "")


class PlacedRegion:
    """For one run, in which `place` gives the memory of every output and temporary."""

    def __init__(self, graph, options, place):
        self._region, self._place, self._tensors = cpu_region(graph, options, self._allocate), place, {}

    def run(self, values):
        self._region.run(values)
        return [self._tensors[buffer] for buffer in self._region.allocated]

    def _allocate(self, plan):
        hints = plan.shapes.hints
        for buffer, address in plan.allocations.items():
            memory = self._place(torch.full((extent(buffer, hints),), 77).to(torch_dtype(buffer.dtype)))
            address.definition = memory.data_ptr()
            self._tensors[buffer] = memory.as_strided(
                concrete(buffer.shape, hints), concrete(buffer.strides, hints)
            )
        plan.allocations.clear()


def beside_guard_page(side, elements):
    """A copy of `elements` whose `side`, "start" or "end", touches a page where any access is a fault."""
    page = mmap.PAGESIZE
    room = -(-elements.nbytes // page) * page
    pages = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for guard in (pages.data_ptr(), pages.data_ptr() + page + room):
        assert _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + room - elements.nbytes
    return pages[start : start + elements.nbytes].view(elements.dtype).copy_(elements)


def check_between_guard_pages(example, graph, options, **settings):
    for side in ("start", "end"):
        place = partial(beside_guard_page, side)
        example.check(graph, region=PlacedRegion(graph, options, place), place=place, **settings)


_libc = ctypes.CDLL(None)
