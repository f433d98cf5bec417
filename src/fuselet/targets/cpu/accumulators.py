"""The order in which a row's values are combined.

Element `i` of a run goes to lane `i % (2 * width)`. A float32 sum moves to float64 after every run of at most
`RUN` elements, so its error does not grow with the row's length.
"""

from __future__ import annotations

from fuselet.codegen import elementwise
from fuselet.codegen.builder import Variable
from fuselet.codegen.terms import storage
from fuselet.codegen.values import Value
from fuselet.ir.dtypes import DType, float64
from fuselet.ir.ops import identity
from fuselet.schedule.nest import Partial
from fuselet.targets.cpu.scope import Scope

RUN = 2048


def combine(kind: str, a: Value, b: Value) -> Value:
    return elementwise.apply(kind, *a.unify(b))


def total_dtype(kind: str, dtype: DType) -> DType:
    """The type in which the results of runs or pieces are combined."""
    return float64 if dtype.is_float and kind in ("add", "mul") else dtype


class RowAccumulator:
    """Two vectors take turns, so that one copy of the loop's body keeps two additions in flight."""

    def __init__(self, scope: Scope, kind: str, dtype: DType) -> None:
        self._kind, self._dtype = kind, dtype
        self._identity = scope.fn.constant(identity(kind, dtype), dtype, scope.width)
        self.total = Variable(
            scope.fn.constant(identity(kind, dtype), total_dtype(kind, dtype), scope.width // 2)
        )
        self.turns = Variable(self._identity), Variable(self._identity)

    def add(self, scope: Scope, value: Value) -> None:
        now, later = self.turns
        combined = scope.lanes.only(combine(self._kind, now.value, value), now.value)
        now.value, later.value = later.value, combined

    def end_run(self) -> None:
        now, later = self.turns
        halved = self._halve(combine(self._kind, now.value, later.value))
        self.total.value = combine(self._kind, self.total.value, halved.cast(self.total.value.dtype))

    def result(self) -> Value:
        value = self.total.value
        while value.lanes > 1:
            value = self._halve(value)
        return value.cast(self._dtype)

    def _halve(self, value: Value) -> Value:
        half = value.lanes // 2
        return combine(self._kind, value.shuffle(range(half)), value.shuffle(range(half, value.lanes)))


def add_to_partial(scope: Scope, partial: Partial, offset: Value, is_first: Value) -> None:
    """Combines a vector into its piece's partials, `offset` elements on, which start out undefined."""
    dtype = partial.access.dtype
    before = is_first.select(identity(partial.kind, dtype), scope.load(partial.access, offset).cast(dtype))
    after = combine(partial.kind, before, scope.values[partial.value])
    scope.write(partial.access, after.cast(storage(dtype)), offset)
