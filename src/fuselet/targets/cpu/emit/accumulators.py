"""Accumulators that reduce a row in the order of `loops.summation`, with vectors of any width."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen import elementwise
from fuselet.codegen.builder import Value, Variable
from fuselet.ir.dtypes import SIGNED, DType
from fuselet.ir.ops import identity
from fuselet.loops.summation import ROW_LANES, TOTAL_LANES, order_matters, total_dtype
from fuselet.targets.cpu.emit.scope import Scope
from fuselet.targets.cpu.emit.vectors import Lanes, vector_width


def combine(kind: str, a: Value, b: Value) -> Value:
    return elementwise.apply(kind, *a.unify(b))


def fold(kind: str, lanes: Sequence[Value]) -> Value:
    """The result of a run whose lanes are given one by one, each with a value for several rows."""
    dtype = lanes[0].dtype
    while len(lanes) > 1:
        if len(lanes) == TOTAL_LANES:
            lanes = [lane.cast(total_dtype(kind, dtype)) for lane in lanes]
        half = len(lanes) // 2
        lanes = [combine(kind, a, b) for a, b in zip(lanes[:half], lanes[half:], strict=True)]
    return lanes[0].cast(dtype)


class RowAccumulator:
    """Vectors that are narrower than the lanes rotate through several accumulators.

    The extremes of floats are found as integers of the same order: x86 has no quick maximum that keeps NaN.
    """

    def __init__(self, scope: Scope, kind: str, dtype: DType) -> None:
        self._fn, self._kind, self._dtype, self._width = scope.fn, kind, dtype, scope.width
        self._ranks = dtype.is_float and not order_matters(kind, dtype)
        self._held = SIGNED[dtype.bits] if self._ranks else dtype
        self._identity = identity(kind, self._held)
        lanes = ROW_LANES if order_matters(kind, dtype) else 2 * vector_width(scope.fn.module.features)
        self._count = max(lanes // scope.width, 1)
        self.total = Variable(scope.fn.constant(self._identity, total_dtype(kind, self._held), TOTAL_LANES))

    def begin_run(self) -> list[Variable]:
        """The variables that the run's loop must carry."""
        start = self._fn.constant(self._identity, self._held, self._width)
        self._rotating = [Variable(start) for _ in range(self._count)]
        return self._rotating

    def add(self, value: Value) -> None:
        self._before, *others = (each.value for each in self._rotating)
        value = _flip(value.signed_bits()) + self._shift if self._ranks else value
        for each, new in zip(
            self._rotating, [*others, combine(self._kind, self._before, value)], strict=True
        ):
            each.value = new

    def end_run(self, last: Lanes) -> None:
        """Only the last vector can be short, so its spare lanes are undone here, outside the loop."""
        *others, latest = (each.value for each in self._rotating)
        vectors = [*others, last.mask.select(latest, self._before)]
        while half := len(vectors) // 2:  # the same pairs meet, however far the accumulators have rotated
            vectors = [combine(self._kind, a, b) for a, b in zip(vectors[:half], vectors[half:], strict=True)]
        value = self._halve(vectors[0], TOTAL_LANES).cast(self.total.value.dtype)
        self.total.value = combine(self._kind, self.total.value, value)

    def result(self) -> Value:
        value = self._halve(self.total.value, 1)
        return _flip(value - self._shift).bitcast(self._dtype) if self._ranks else value.cast(self._dtype)

    @property
    def _shift(self) -> int:
        """Wraps the NaNs at the losing end of the order around to the winning end."""
        nans = (1 << self._dtype.mantissa_bits) - 1
        return -nans if self._kind == "maximum" else nans

    def _halve(self, value: Value, lanes: int) -> Value:
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(self._kind, value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value


def _flip(bits: Value) -> Value:
    """Between sign and magnitude, and two's complement, either way."""
    return bits ^ ((bits >> (bits.dtype.bits - 1)) & bits.dtype.highest)
