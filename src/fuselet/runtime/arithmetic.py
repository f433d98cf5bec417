"""The part of a program's builder that turns symbolic numbers and guards into instructions."""

from __future__ import annotations

from typing import Any

from fuselet.ir import reals, sizes
from fuselet.ir.reals import Number, Real
from fuselet.ir.shapes import Guard
from fuselet.ir.sizes import Atom, Polynomial, Size, Symbol
from fuselet.runtime.instructions import INT_MAX, INT_MIN, REAL_OPERATORS, Instruction, Op


class ArithmeticBuilder:
    """Each value is computed once, where it is first needed. What 64 bits cannot hold fails as a check."""

    def __init__(self) -> None:
        self._frame: list[Any] = []
        self._bits: list[int] = []
        self._code: list[Instruction] = []
        self._known: dict[object, int] = {}

    def is_bound(self, symbol: Symbol) -> bool:
        return symbol in self._known

    def evaluate(self, number: Number) -> int:
        """Computes `number` here, so that it fails here if it does. Gives its register."""
        if isinstance(number, float):
            return self._integer(reals.to_bits(number))
        if isinstance(number, int):
            return self._integer(number)
        if (register := self._known.get(number)) is None:
            register = self._real(number) if isinstance(number, Real) else self._polynomial(number)
            self._known[number] = register
        return register

    def check(self, guard: Guard) -> None:
        value, offset = guard.value, 0
        lowest, highest = 0, (1 << 128 if guard.test == "nonnegative" else 0)
        if isinstance(value, Polynomial):
            # The constant moves into the bounds, so that `n <= INT_MAX` cannot overflow.
            offset = value.terms.get((), 0)
            value, lowest, highest = value - offset, -offset, highest - offset
            if all(factor < 0 for factor in sizes.terms_of(value).values()):
                value, lowest, highest = -value, -highest, -lowest
        self._check_range(self.evaluate(value), lowest, highest, guard.test != "nonzero")

    def _check_range(self, register: int, lowest: int, highest: int, wanted: bool = True) -> None:
        lowest, highest = max(lowest, INT_MIN), min(highest, INT_MAX)
        if lowest > highest:
            lowest, highest = 1, 0
        operands = (register, lowest, highest, int(wanted))
        if (Op.CHECK_RANGE, operands) not in self._known:
            self._known[Op.CHECK_RANGE, operands] = register
            self._emit(Op.CHECK_RANGE, *operands)

    def _match(self, found: list[tuple[Size, int]]) -> None:
        """Binds each symbol that is still unknown to its register, and checks every other size."""
        checked = []
        for size, register in found:
            symbol = None if isinstance(size, int) else sizes.as_symbol(size)
            if symbol is None or symbol in self._known or symbol.definition is not None:
                checked.append((size, register))
                continue
            self._known[symbol] = self._known[size] = register
            if symbol.lowest is not None:
                self._check_range(register, symbol.lowest, INT_MAX)
        for size, register in checked:
            self._emit(Op.CHECK_SAME, register, self.evaluate(size))

    def _register(self, value: Any = None, bits: int = 0) -> int:
        self._frame.append(value)
        self._bits.append(bits)
        return len(self._frame) - 1

    def _emit(self, op: Op, *operands: int) -> None:
        self._code.append((op, operands))

    def _compute(self, op: Op, *operands: int) -> int:
        if (register := self._known.get((op, operands))) is None:
            register = self._known[op, operands] = self._register()
            self._emit(op, register, *operands)
        return register

    def _integer(self, number: int) -> int:
        if not INT_MIN <= number <= INT_MAX:
            self._check_range(self._integer(0), 1, 0)
            number = 0
        if (register := self._known.get(number)) is None:
            register = self._known[int(number)] = self._register(int(number), int(number))
        return register

    def _atom(self, atom: Atom) -> int:
        if (register := self._known.get(atom)) is None:
            if not isinstance(atom, Symbol):
                halves = self.evaluate(atom.numerator), self.evaluate(atom.denominator)
                register = self._compute(Op.FLOOR_DIVIDE, *halves)
            elif atom.definition is None:
                raise LookupError(f"the symbol {atom} is used before anything binds it")
            else:
                register = self.evaluate(atom.definition)
            self._known[atom] = register
        return register

    def _polynomial(self, size: Polynomial) -> int:
        zero = self._integer(0)
        total = self._integer(size.terms.get((), 0))
        for monomial, factor in size.terms.items():
            if not monomial:
                continue
            factors = [self._atom(atom) for atom in monomial]
            if factor == 1 and len(factors) == 1 and total == zero:
                total = factors[0]
                continue
            if factor != 1 or len(factors) == 1:
                factors.append(self._integer(factor))
            product = factors[0]
            for register in factors[1:-1]:
                product = self._compute(Op.MULTIPLY_ADD, product, register, zero)
            total = self._compute(Op.MULTIPLY_ADD, product, factors[-1], total)
        return total

    def _real(self, number: Real) -> int:
        if number.op == "bits":
            return self.evaluate(number.args[0])
        if number.op == "int":
            return self._float(number.args[0])
        return self._compute(Op.REAL, REAL_OPERATORS.index(number.op), *map(self._float, number.args))

    def _float(self, number: Number) -> int:
        if isinstance(number, Polynomial):
            return self._compute(Op.TO_FLOAT, self.evaluate(number))
        return self.evaluate(number if isinstance(number, Real) else float(number))
