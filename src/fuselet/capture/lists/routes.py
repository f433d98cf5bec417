"""A route is how lists of one signature run: the recipe of each item, and the batch that they make up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuselet.capture import trees
from fuselet.capture.lists.arguments import Item, ListCall
from fuselet.capture.lists.recipes import Recipe, Reply, Sharing
from fuselet.capture.tensors.known import span
from fuselet.runtime.lists.batch import Answer, Batch, Column, Layout
from fuselet.runtime.lists.native import walker
from fuselet.runtime.lists.walking import Walk, Words

Finder = Callable[[Item], tuple[Recipe, Reply] | None]


class NoRecipe(Exception):
    """None serves the item at `args[0]`."""


class Route:
    """Each call runs a recipe's program for a few items, the `witnesses`, which speak for all the others."""

    def __init__(self, call: ListCall, walk: Walk, find: Finder) -> None:
        self._witnesses: list[tuple[int, Recipe]] = []
        answers: list[Answer] = []
        spoken_for: dict[object, int] = {}
        seen: dict[object, tuple[Layout, int]] = {}
        found = []
        for index, signature in enumerate(walk.item_signatures()):
            if (known := seen.get(signature)) is None:
                if (served := find(call.item(index))) is None:
                    raise NoRecipe(index)
                recipe, reply = served
                choice = spoken_for.setdefault(
                    recipe if recipe.sharing is Sharing.ALL else index, len(answers)
                )
                if choice == len(answers):
                    self._witnesses.append((index, recipe))
                    answers.append(Answer(recipe.kernels, reply.shared, reply.own))
                known = _layout([entries[index] for entries in call.lists], recipe, reply), choice
                if recipe.sharing is not Sharing.NONE:
                    seen[signature] = known
            found.append(known)
        layouts, choices = zip(*found, strict=True)

        self.result = self._witnesses[0][1].result
        counts = {len(layout.outputs) for layout, _ in found}
        if len(counts) > 1 or any(recipe.result != self.result for _, recipe in self._witnesses):
            layouts = tuple(layout._replace(dense=False) for layout in layouts)
        self._batch = Batch(walker(), layouts, answers, choices)
        members = self._batch.members
        self.has_members = bool(members)
        self._strays = sorted(set(range(call.length)).difference(members))
        self._written: list[tuple[int, list[int] | None]] = []
        versioned = [recipe.versioned for _, recipe in self._witnesses]
        for position in frozenset().union(*versioned):
            items = [item for item in members if position in versioned[choices[item]]]
            self._written.append((position, None if len(items) == call.length else items))

    def confirm(self, call: ListCall) -> list[Answer] | None:
        """None if something that the function reads has changed, so that this route no longer holds."""
        answers: list[Answer] = []
        for (index, recipe), leader in zip(self._witnesses, self._batch.leaders):
            if (reply := recipe.launcher.call(*call.item(index))) is None:
                return None
            answers.append(Answer(recipe.kernels, reply[0], reply[1]))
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
        for index in self._strays:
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


def _layout(entries: Sequence[Any], recipe: Recipe, reply: Reply) -> Layout:
    used = recipe.kernels.read | recipe.kernels.written
    tensors = {position: x for position, x in enumerate(entries) if position in used}
    extents = tuple(_extent(tensors[n]) if n in tensors else 0 for n in range(len(entries)))
    strided = [*((x.shape, x.stride()) for x in tensors.values()), *(output[:2] for output in reply.outputs)]
    orders = {tuple(dim for dim in zip(strides, shape) if dim[1] > 1) for shape, strides in strided} - {()}
    dense = reply.length == 0 or (len(orders) <= 1 and all(map(_fills_memory, orders)))
    return Layout(reply.length, extents, reply.outputs, dense)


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
