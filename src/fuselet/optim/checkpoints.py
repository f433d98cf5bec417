"""Lets `torch.distributed.checkpoint` load into an optimizer whether or not the checkpoint has masters.

It loads just the keys of the state dict that it is given. A key that the checkpoint lacks is an error, and
one that the state dict lacks is passed over. A state dict cannot mark a key as optional, so the default
planner is extended, once one of fuselet's optimizers has given out the state of a half parameter.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fuselet.ops import gradients

MASTER = "master"
_GROUPS = "param_groups."

_optimizers = weakref.WeakSet[Optimizer]()


def expect_load(optimizer: Optimizer) -> None:
    """`optimizer` is giving out a state dict, which a checkpoint may be loaded into."""
    _optimizers.add(optimizer)
    if planners := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        _extend(planners.DefaultLoadPlanner)


@functools.cache
def _extend(planner: Any) -> None:
    set_up = planner.set_up_planner

    @functools.wraps(set_up)
    def set_up_planner(self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> None:
        is_matched = metadata is not None and self.flatten_state_dict
        absent = _match_masters(state_dict, metadata.state_dict_metadata) if is_matched else []
        set_up(self, state_dict, metadata, *args, **kwargs)
        for holder, key in absent:
            if key != MASTER:  # A flattened state must keep all its keys for torch 2.6 to unflatten it.
                holder[key] = None

    planner.set_up_planner = set_up_planner


def _match_masters(state_dict: dict[str, Any], saved: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Takes out each master that was not saved, and gives its place. Refuses to pass over one that was."""
    entries = list(_entries(state_dict, ""))
    asked = {name for name, _, _ in entries}
    ours = {_address(x) for each in _optimizers for state in each.state.values() for x in state.values()}
    ours.discard(0)
    optimizers = {name.partition(_GROUPS)[0] for name in saved if _GROUPS in name}
    states = tuple(f"{prefix}state." for prefix in optimizers)
    absent = []
    for name, holder, key in entries:
        parent, _, last = name.rpartition(".")
        master = f"{parent}.{MASTER}"
        if last == MASTER and name not in saved and name.startswith(states):
            del holder[key]
            absent.append((holder, key))
        elif master in saved and master not in asked and _address(holder[key]) in ours:
            raise ValueError(
                f"the checkpoint has float32 master weights, such as {master}, which would be lost: "
                "make the optimizer with master_weights=True"
            )
    return absent


def _entries(tree: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """Each tensor's name in a checkpoint, the container that holds it, and its key there."""
    for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        if isinstance(value, Mapping | list):
            yield from _entries(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}", tree, key


def _address(x: Any) -> int:
    x = gradients.local(x)
    return x.data_ptr() if type(x) is Tensor and not x.is_sparse else 0
