"""Numbers of twice the precision, each the unevaluated sum of two floats."""

from __future__ import annotations

from fuselet.codegen.builder import Operand, Value
from fuselet.codegen.math.floats import words
from fuselet.records import NamedTuple


class Pair(NamedTuple):
    high: Value
    low: Value

    @staticmethod
    def constant(name: str, like: Value) -> Pair:
        high, low, _ = words(name, like)
        return Pair(like.like(high), like.like(low))

    @staticmethod
    def sum(a: Value, b: Operand) -> Pair:
        high = a + b
        from_b = high - a
        return Pair(high, (a - (high - from_b)) + (b - from_b))

    @staticmethod
    def ordered_sum(larger: Value, smaller: Value) -> Pair:
        """`sum`, for when `larger` is zero or has no lower an exponent than `smaller`."""
        high = larger + smaller
        return Pair(high, (larger - high) + smaller)

    @staticmethod
    def product(a: Value, b: Operand) -> Pair:
        high = a * b
        return Pair(high, a.fma(b, -high))

    def plus(self, other: Pair | Value) -> Pair:
        high, low = Pair.sum(self.high, other.high if isinstance(other, Pair) else other)
        return Pair(high, low + (self.low + other.low if isinstance(other, Pair) else self.low))

    def times(self, other: Pair | Value) -> Pair:
        factor = other.high if isinstance(other, Pair) else other
        high, low = Pair.product(self.high, factor)
        low = self.low.fma(factor, low)
        return Pair(high, self.high.fma(other.low, low) if isinstance(other, Pair) else low)

    def over(self, divisor: Pair) -> Pair:
        inverse = 1 / divisor.high
        high = self.high * inverse
        left = (-high).fma(divisor.low, (-high).fma(divisor.high, self.high) + self.low)
        return Pair(high, left * inverse)

    def scaled(self, power_of_two: Operand) -> Pair:
        return Pair(self.high * power_of_two, self.low * power_of_two)

    def where(self, condition: Value, otherwise: Pair) -> Pair:
        return Pair(condition.select(self.high, otherwise.high), condition.select(self.low, otherwise.low))

    def rounded(self) -> Value:
        return self.high + self.low
