"""Runs small graphs on the CPU's paths for large ones, and between pages that may not be touched."""

import ctypes
import mmap
from functools import partial

import torch

from fuselet import compiler
from fuselet.targets.cpu import planning
from graph_checks import extent, torch_dtype

SPECIAL_KERNELS = {"large": 0}
AS_IF_LARGE = SPECIAL_KERNELS | {
    "limits": planning.LIMITS._replace(
        longest_row=20,
        row_piece=16,
        longest_column=4,
        elements_for_reuse=0,
        column_piece=lambda length, shapes: 3,
        row_partial_piece=lambda length, shapes: 3,
    )
}


def cpu_region(graph, options, place=None):
    """Every launch runs on all of torch's threads. With `place`, it serves only its first sizes."""
    temporaries = []

    def plan_for(hints, features):
        plan = planning.plan(graph, hints, features, **options)
        plan.launches[:] = [launch._replace(blocks=2) for launch in plan.launches]
        for buffer in set(plan.allocations).difference(plain.allocated) if place else ():
            length = extent(buffer, plan.shapes.hints)
            temporaries.append(place(torch.full((length,), 77).to(torch_dtype(buffer.dtype))))
            plan.allocations.pop(buffer).definition = temporaries[-1].data_ptr()
        return plan

    plain = compiler.compile_graph(graph, torch.device("cpu"))
    return compiler.compile_plans(plan_for, [s.size for s in plain.symbols], plain.allocated, plain.device)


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
        example.check(graph, region=cpu_region(graph, options, place), place=place, **settings)


_libc = ctypes.CDLL(None)
