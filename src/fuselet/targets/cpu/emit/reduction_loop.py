"""The passes of a reducing nest over its rows, and the values that stay on the stack between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from fuselet.codegen.builder import Value
from fuselet.loops.nest import Nest, Store
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit.costs import step_cost
from fuselet.targets.cpu.emit.scope import Scope, Scratch

_MOST_KEPT_VALUES = 4
_WORTH_KEEPING = 8


class Sum(NamedTuple):
    """Step `value`, or its square, to be combined with the op `kind`."""

    kind: str
    value: int
    of_squares: bool = False

    def term(self, vector: Scope) -> Value:
        value = vector.values[self.value]
        return value * value if self.of_squares else value


class Pass(NamedTuple):
    """One loop over a row. Its `sums` are the steps `reduces`, or the partials if there are no such steps."""

    reduces: list[int]
    sums: list[Sum]
    wanted: list[int]
    stores: list[Store]
    is_last: bool
    finds: Mapping[int, Scratch] = {}
    leaves: Mapping[int, Scratch] = {}

    def cost(self, nest: Nest) -> int:
        steps = (nest.steps[number] for number in nest.needed(self.wanted, self.finds))
        return sum(step_cost(step) for step in steps if step.axes & nest.reduced_axes) + len(self.stores)

    def hoist(self, scope: Scope, axes: int) -> None:
        """Evaluates what the pass needs that does not vary along the mask `axes`."""
        steps = scope.nest.steps
        needed = scope.nest.needed(self.wanted, scope.values.keys() | self.finds)
        scope.hoist([number for number in needed if not steps[number].axes & axes], axes)

    def evaluate(self, vector: Scope, position: Value) -> list[Value]:
        """Gives each sum's term. `position` is the vector's place in the scratches."""
        vector.recall(self.wanted, self.finds, position)
        vector.evaluate(self.wanted)
        for number, scratch in self.leaves.items():
            scratch[position] = vector.values[number]
        return [one.term(vector) for one in self.sums]


def passes_of(nest: Nest, kept: Mapping[int, Scratch] = {}) -> Iterator[Pass]:
    stores = nest.stores_of(along_reduced=True)
    written = [store.value for store in stores] + [partial.value for partial in nest.partials]
    reductions = nest.passes
    if not reductions:
        yield Pass([], [Sum(each.kind, each.value) for each in nest.partials], written, stores, True)
        return
    if any(nest.steps[value].stage == len(reductions) for value in written):
        reductions.append([])
    finds: dict[int, Scratch] = {}
    for reduces in reductions:
        sums, is_last = (
            [Sum(nest.steps[n].attr, nest.steps[n].args[0]) for n in reduces],
            reduces is reductions[-1],
        )
        wanted = [one.value for one in sums] + (written if is_last else [])
        leaves = {number: kept[number] for number in nest.needed(wanted, finds) if number in kept}
        yield Pass(reduces, sums, wanted, stores if is_last else [], is_last, finds, leaves)
        finds = finds | leaves


def values_to_keep(nest: Nest, lane_axis: int) -> list[int]:
    """The steps that a later pass should find on the stack rather than compute again."""

    def is_costly(number: int) -> bool:
        steps = (nest.steps[needed] for needed in nest.needed([number], kept))
        return sum(step_cost(step, lane_axis) for step in steps if step.axes & reduced) >= _WORTH_KEEPING

    kept: list[int] = []
    computed: set[int] = set()
    reduced = nest.reduced_axes
    for each in passes_of(nest):
        wanted = set(each.wanted)
        for number in reversed(nest.needed(each.wanted, kept)):
            step = nest.steps[number]
            if number not in wanted or not step.axes & reduced:
                continue
            if number in computed and len(kept) < _MOST_KEPT_VALUES and is_costly(number):
                kept.append(number)
            else:
                wanted.update(step.args)
        computed |= wanted
    return kept


def scratches(scope: Scope, kept_values: Sequence[int], length: Value | int) -> dict[int, Scratch]:
    return {number: Scratch(scope, scope.nest.steps[number].dtype, length) for number in kept_values}
