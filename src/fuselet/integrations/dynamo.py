"""`torch.compile(model, backend="fuselet")`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuselet.api.fuse import fuse_quietly


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Dynamo's graph is a function of torch calls like any other, and its dynamic sizes are int arguments."""
    graph = copy.deepcopy(module.graph)
    unwrapped = _unwrap_numbers(graph)
    fused = fuse_quietly(fx.GraphModule(module, graph).forward)
    if not unwrapped:
        return fused
    return lambda *args: fused(*(arg.item() if k in unwrapped else arg for k, arg in enumerate(args)))


def _unwrap_numbers(graph: fx.Graph) -> set[int]:
    """A dynamic float comes as a tensor that the graph calls `item` on. Has it take the float instead."""
    positions = set()
    for position, argument in enumerate(graph.find_nodes(op="placeholder")):
        example, uses = argument.meta.get("example_value"), list(argument.users)
        is_item = (use.op == "call_method" and use.target == "item" for use in uses)
        if isinstance(example, torch.Tensor) and uses and all(is_item):
            positions.add(position)
            for use in uses:
                use.replace_all_uses_with(argument)
                graph.erase_node(use)
    return positions
