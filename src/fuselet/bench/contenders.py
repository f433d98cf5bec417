"""Helpers for writing a workload's contenders."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle, starmap
from typing import Any

import torch

import fuselet
from fuselet.bench.meters import Call
from fuselet.bench.suite import COMPILE, EAGER, FUSELET

Function = Callable[..., Any]


def compiled(fn: Function, *, dynamic: bool = False) -> Function:
    """`torch.compile` at its best: one graph, static sizes, and no guards left over from other cases."""
    torch.compiler.reset()
    # Kernels that were compiled ahead in busy workers must be tuned again here, where it is quiet.
    options: dict[str, Any] = {"autotune_local_cache": False, "compile_threads": 1}
    return torch.compile(fn, fullgraph=True, dynamic=dynamic, options=options)


def three_ways(
    fn: Function, use: Callable[[Function], Call], *, dynamic: bool = False
) -> dict[str, Callable[[], Call]]:
    """`fn` as it is, under `torch.compile` and fused, each turned into a call by `use`."""
    return {
        EAGER: lambda: use(fn),
        COMPILE: lambda: use(compiled(fn, dynamic=dynamic)),
        FUSELET: lambda: use(fuselet.fuse(fn, strict=True)),
    }


def rotating(fn: Function, argument_sets: Iterable[Sequence[Any]]) -> Call:
    """Calls `fn` on each set of arguments in turn, with no Python of its own in between."""
    return partial(next, starmap(fn, cycle(argument_sets)))


def with_backward(fn: Function, args: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]) -> Call:
    """A call that returns the outputs, and the gradients of the arguments that require them."""
    leaves = [x for x in args if x.requires_grad]

    def step() -> Any:
        outputs = fn(*args)
        return outputs, torch.autograd.grad(outputs, leaves, incoming)

    return step
