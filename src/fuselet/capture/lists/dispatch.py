"""How lists of one signature run: the plan of each item, and the batch that they make up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuselet.capture import trees
from fuselet.capture.lists.arguments import Item, ListCall
from fuselet.capture.lists.item_plans import ItemPlan, ItemWords, Sharing
from fuselet.ir.shapes import span
from fuselet.runtime.lists.batch import Answer, Batch, Column, ItemLayout
from fuselet.runtime.lists.native import walker
from fuselet.runtime.lists.walking import Walk, Words

Finder = Callable[[Item], tuple[ItemPlan, ItemWords] | None]


class NoItemPlan(Exception):
    """None serves the item at `args[0]`."""


class ListDispatch:
    """Each call checks the guards of a few representative items, which hold for all that are like them."""

    def __init__(self, call: ListCall, walk: Walk, find: Finder) -> None:
        self._representatives: list[tuple[int, ItemPlan]] = []
        answers: list[Answer] = []
        spoken_for: dict[object, int] = {}
        seen: dict[object, tuple[ItemLayout, int]] = {}
        found = []
        for index, signature in enumerate(walk.item_signatures()):
            if (known := seen.get(signature)) is None:
                if (served := find(call.item(index))) is None:
                    raise NoItemPlan(index)
                item_plan, reply = served
                choice = spoken_for.setdefault(
                    item_plan if item_plan.sharing is Sharing.ALL else index, len(answers)
                )
                if choice == len(answers):
                    self._representatives.append((index, item_plan))
                    answers.append(Answer(item_plan.kernels, reply.shared, reply.own))
                known = _layout([entries[index] for entries in call.lists], item_plan, reply), choice
                if item_plan.sharing is not Sharing.NONE:
                    seen[signature] = known
            found.append(known)
        layouts, choices = zip(*found, strict=True)

        self.result = self._representatives[0][1].result
        counts = {len(layout.outputs) for layout, _ in found}
        if len(counts) > 1 or any(item_plan.result != self.result for _, item_plan in self._representatives):
            layouts = tuple(layout._replace(dense=False) for layout in layouts)
        self._batch = Batch(walker(), layouts, answers, choices)
        members = self._batch.members
        self.has_members = bool(members)
        self._unbatched = sorted(set(range(call.length)).difference(members))
        self._written: list[tuple[int, list[int] | None]] = []
        versioned = [item_plan.versioned for _, item_plan in self._representatives]
        for position in frozenset().union(*versioned):
            items = [item for item in members if position in versioned[choices[item]]]
            self._written.append((position, None if len(items) == call.length else items))

    def confirm(self, call: ListCall) -> list[Answer] | None:
        """None if something that the function reads has changed, so that this dispatch no longer holds."""
        answers: list[Answer] = []
        for (index, item_plan), leader in zip(self._representatives, self._batch.leaders):
            if (reply := item_plan.launcher.call(*call.item(index))) is None:
                return None
            answers.append(Answer(item_plan.kernels, reply[0], reply[1]))
            if answers[leader].shared != reply[0]:
                return None
        return answers

    def pool(self, walk: Walk, answers: Sequence[Answer]) -> Words | None:
        """None if the items must run one by one."""
        return self._batch.pool(walk.addresses, answers) if self.has_members else None

    def run(self, call: ListCall, pool: Words, one: Callable[[Item], Any], *, stacked: bool) -> Sequence[Any]:
        """The values of each output. `one` runs an item that the batch has no place for."""
        outputs: Sequence[Any] = self._batch.run_stacked(pool) if stacked else self._batch.run(pool)
        for position, items in self._written:
            entries = call.lists[position]
            self._batch.walker.bump_versions(
                entries if items is None else tuple(map(entries.__getitem__, items))
            )
        for index in self._unbatched:
            values = dict(zip(trees.leaves(self.result), trees.leaves(one(call.item(index))), strict=True))
            for position, output in enumerate(outputs):
                value = values.get(Column("output", position))
                if stacked:
                    output[index] = value
                else:
                    output.insert(index, value)
        return outputs

    def assemble(self, call: ListCall, outputs: Sequence[Any], index: int | None = None) -> Any:
        """The function's result with a list in each place, or its result for one item."""
        if self.result is None:
            return None

        def values(column: Column | None) -> Any:
            if column is None:
                return None
            if index is not None:
                return (outputs if column.source == "output" else call.lists)[column.position][index]
            return (
                outputs[column.position] if column.source == "output" else list(call.lists[column.position])
            )

        return trees.map_leaves(values, self.result)


def _layout(entries: Sequence[Any], item_plan: ItemPlan, reply: ItemWords) -> ItemLayout:
    used = item_plan.kernels.read | item_plan.kernels.written
    tensors = {position: x for position, x in enumerate(entries) if position in used}
    extents = tuple(_extent(tensors[n]) if n in tensors else 0 for n in range(len(entries)))
    strided = [*((x.shape, x.stride()) for x in tensors.values()), *(output[:2] for output in reply.outputs)]
    orders = {tuple(dim for dim in zip(strides, shape) if dim[1] > 1) for shape, strides in strided} - {()}
    dense = reply.length == 0 or (len(orders) <= 1 and all(map(_fills_memory, orders)))
    return ItemLayout(reply.length, extents, reply.outputs, dense)


def _extent(x: torch.Tensor) -> int:
    elements = span(x.shape, x.stride())
    assert isinstance(elements, int)
    return elements * x.itemsize


def _fills_memory(dims: Sequence[tuple[int, int]]) -> bool:
    covered = 1
    for stride, size in sorted(dims):
        if stride != covered:
            return False
        covered *= size
    return True
