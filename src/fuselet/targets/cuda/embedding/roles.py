"""Launches whose blocks play different roles, so that work which waits on latency hides behind the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fuselet.codegen import arguments
from fuselet.codegen.builder import Module
from fuselet.codegen.values import Value
from fuselet.ir.dtypes import int64, uint32
from fuselet.ir.sizes import Size
from fuselet.schedule.plan import Kernel, Launch
from fuselet.targets.cuda import threads


class Role(NamedTuple):
    """`blocks` blocks run `emit(block, args, *constants)`, where `block` counts from 0 within the role."""

    emit: Callable[..., None]
    args: Any
    blocks: Size
    constants: tuple[object, ...] = ()


def launch(name: str, roles: Sequence[Role], features: frozenset[str]) -> Launch:
    """Blocks start in the order of `roles`."""
    stops: list[Size] = [0]
    for role in roles:
        stops.append(stops[-1] + role.blocks)
    form, params = arguments.split(tuple((role.args, stop) for role, stop in zip(roles, stops[1:])))
    bodies = [(role.emit, role.constants) for role in roles]

    def emit() -> Module:
        fn = threads.entry_point(name, features, threads.BLOCK)
        block = threads.block_index(fn)
        start: Value = block.like(0)
        for (body, constants), (args, stop) in zip(
            bodies, arguments.replace(form, lambda _: fn.parameter(int64))
        ):
            end = stop.cast(uint32)  # type: ignore[union-attr]
            with fn.when((block >= start) & (block < end)):
                body(block - start, args, *constants)
            start = end
        fn.finish()
        return fn.module

    key = form, [(body.__name__, constants) for body, constants in bodies]
    return Launch(Kernel(name, key, emit), params, stops[-1], threads.BLOCK)
