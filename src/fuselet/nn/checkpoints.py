"""Makes every state dict that holds a sharded table's rows hold them as a DTensor.

`torch.distributed.checkpoint` takes a plain tensor to be the same on every rank, and saves one rank's. The
table's parameter is plain, and so are an optimizer's state for it and a tied layer's weight. Their owners get
state-dict hooks. Torch's global hooks find them, and are registered only once a table has several ranks.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fuselet.ops import shards
from fuselet.ops.gradients import is_sharded
from fuselet.ops.shards import Table
from fuselet.optim.stepping import IGNORE_GRADIENTS

_hooked = weakref.WeakSet[Optimizer | nn.Module]()


def register(table: Table) -> None:
    _register_global_hooks()
    shards.tables.add(table)


def find_owners() -> None:
    """Searches all objects, for owners that no global hook saw: a layer that had the parameter before the
    table did, or an optimizer that has not stepped."""
    tables = shards.by_parameter()
    for owner in gc.get_objects():
        if issubclass(type(owner), Optimizer):
            if any(id(p) in tables for group in vars(owner).get("param_groups", ()) for p in group["params"]):
                _hook_optimizer(owner)
        elif issubclass(type(owner), nn.Module) and any(_tied(owner, tables)):
            _hook_module(owner)


@functools.cache
def _register_global_hooks() -> None:
    IGNORE_GRADIENTS.add(_before_step)
    register_optimizer_step_pre_hook(_before_step)
    register_module_parameter_registration_hook(_on_parameter)


# Tied layers


def _on_parameter(module: nn.Module, name: str, param: Tensor) -> None:
    if id(param) in shards.by_parameter():
        _hook_module(module)


def _hook_module(module: nn.Module) -> None:
    tables: list[object] = [*shards.tables]
    if module not in _hooked and not any(module is table for table in tables):
        _hooked.add(module)
        module.register_state_dict_post_hook(_save_tied)
        module.register_load_state_dict_pre_hook(_load_tied)


def _tied(module: nn.Module, tables: dict[int, Table]) -> Iterator[tuple[str, Table]]:
    for name, p in vars(module).get("_parameters", {}).items():
        if id(p) in tables:
            yield name, tables[id(p)]


def _save_tied(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, table in _tied(module, shards.by_parameter()):
        if prefix + name in state:
            state[prefix + name] = table.sharded(state[prefix + name])


def _load_tied(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, table in _tied(module, shards.by_parameter()):
        if prefix + name in state:
            state[prefix + name] = _as_rows(table, state[prefix + name])


# Optimizers


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if shards.tables:
        _hook_optimizer(optimizer)


def _hook_optimizer(optimizer: Optimizer) -> None:
    if optimizer not in _hooked:
        _hooked.add(optimizer)
        optimizer.register_state_dict_post_hook(_save_state, prepend=True)
        optimizer.register_load_state_dict_post_hook(_localize_state, prepend=True)
        _localize_state(optimizer)  # It may have loaded a state before it had the hook.


def _save_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    tables, states = shards.by_parameter(), saved["state"]
    for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for p, key in zip(group["params"], packed["params"], strict=True):
            if id(p) in tables and key in states:
                states[key] = dict(_saved_entry(tables[id(p)], p, *entry) for entry in states[key].items())


def _localize_state(optimizer: Optimizer) -> None:
    tables = shards.by_parameter()
    for p, state in optimizer.state.items():
        if id(p) in tables:
            table = tables[id(p)]
            for name in list(state):
                state[name.removesuffix(_suffix(table))] = _as_rows(table, state.pop(name))


def _saved_entry(table: Table, p: Tensor, name: str, value: Any) -> tuple[str, Any]:
    """State of another shape, such as Adafactor's, belongs to this rank alone, and is named after it."""
    if not isinstance(value, Tensor) or value.ndim == 0 or is_sharded(value):
        return name, value
    return (name, table.sharded(value)) if value.shape == p.shape else (name + _suffix(table), value)


def _suffix(table: Table) -> str:
    return f"_rank_{table.process_group.rank()}_of_{table.process_group.size()}"


def _as_rows(table: Table, value: Any) -> Any:
    return table.own_rows(value) if isinstance(value, Tensor) and value.shape == table.whole_shape else value
