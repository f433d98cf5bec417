"""Block specialization: ranges of one launch's blocks run different jobs, which hides their latencies."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from fuselet.codegen import arguments
from fuselet.codegen.builder import Module
from fuselet.ir.dtypes import int64, uint32
from fuselet.ir.sizes import Size
from fuselet.loops.plan import Kernel, Launch
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads


class BlockJob(NamedTuple):
    """`blocks` blocks run `emit(block, *args, *constants)`, where `block` counts from 0 within the job."""

    emit: Callable[..., None]
    args: tuple[Any, ...]
    blocks: Size
    constants: tuple[object, ...] = ()


class SpecializedLaunch(NamedTuple):
    """One launch, whose blocks start in the order of `jobs`. `resident` must fit a multiprocessor."""

    name: str
    jobs: list[BlockJob]
    resident: int | None = None


def launch(stage: SpecializedLaunch, features: frozenset[str]) -> Launch:
    name, jobs, resident = stage
    stops: list[Any] = [*itertools.accumulate(job.blocks for job in jobs)]
    form, params = arguments.split(tuple(zip((job.args for job in jobs), stops)))
    bodies = [(job.emit, job.constants) for job in jobs]
    directives = {"minctasm": resident} if resident else {}

    def emit() -> Module:
        fn = threads.entry_point(name, features, threads.BLOCK, **directives)
        block, start = threads.block_index(fn), fn.constant(0, uint32)
        values = arguments.replace(form, lambda _: fn.parameter(int64))
        for (body, constants), (args, stop) in zip(bodies, values):
            with fn.when((block >= start) & (block < stop.cast(uint32))):
                body(block - start, *args, *constants)
            start = stop.cast(uint32)
        fn.finish()
        return fn.module

    key = form, [(body.__name__, constants) for body, constants in bodies], directives
    return Launch(Kernel(name, key, emit), params, stops[-1], threads.BLOCK)
