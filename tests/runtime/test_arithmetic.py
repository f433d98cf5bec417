"""A program's arithmetic gives what Python's does, or misses."""

import itertools
import math
import random

import pytest

from fuselet.ir import reals, sizes
from fuselet.ir.shapes import Guard
from fuselet.ir.sizes import Symbol
from fuselet.runtime.instructions import INT_MAX, INT_MIN
from fuselet.runtime.program import MISSING, ProgramBuilder

M, N = Symbol("m"), Symbol("n")
m, n = M.size, N.size
INTEGERS = [0, 1, -1, 2, -7, 12, 2**31, -(2**40), INT_MAX, INT_MIN]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, -3.0, 1e300, 5e-324, math.inf, -math.inf, math.nan]


def of_two(build, bind, finish):
    def body(b, x, y):
        bind(b, x, M)
        bind(b, y, N)
        return finish(b)

    return build(body)


@pytest.mark.parametrize("size", [m + n, m * n, m // n, m + 5, -m], ids=str)
def test_one_operation_is_exact_or_misses(build, size):
    compute = of_two(build, ProgramBuilder.bind_int, lambda b: b.box(size))
    for x, y in itertools.product(INTEGERS, repeat=2):
        try:
            exact = sizes.evaluate(size, {M: x, N: y})
        except ZeroDivisionError:
            exact = math.inf
        assert compute(x, y) == (exact if INT_MIN <= exact <= INT_MAX else MISSING), (x, y)


def test_polynomials_and_definitions(build):
    half = Symbol("half", definition=m // 2)
    size = 3 * m * m * n - (m + 1) % n + half.size * half.size - 4
    compute = of_two(build, ProgramBuilder.bind_int, lambda b: b.box(size))
    for x, y in itertools.product(range(-5, 6), [1, 3, 10]):
        assert compute(x, y) == 3 * x * x * y - (x + 1) % y + (x // 2) ** 2 - 4


@pytest.mark.parametrize("op", reals.OPERATORS)
def test_floats_follow_python(build, op):
    number = reals.real(op, reals.real("bits", m), reals.real("bits", n))
    compute = of_two(build, ProgramBuilder.bind_float, lambda b: b.box(number))
    for x, y in itertools.product(FLOATS, repeat=2):
        try:
            expected = reals.OPERATORS[op](x, y)
        except ArithmeticError:
            expected = MISSING
        assert repr(compute(x, y)) == repr(MISSING if isinstance(expected, complex) else expected), (x, y)


def test_sizes_become_floats(build):
    number = reals.real("div", reals.real("int", m + 1), reals.real("mul", n, 0.5))
    assert of_two(build, ProgramBuilder.bind_int, lambda b: b.box(number))(2, 4) == 1.5


@pytest.mark.parametrize("test", ["zero", "nonzero", "nonnegative"])
@pytest.mark.parametrize("value", [m - 2, INT_MAX - m, m - INT_MIN, m - 2**70, 2**70 + m, 0, -1], ids=str)
def test_guards_hold_to_the_ends_of_the_range(build, test, value):
    holds = of_two(build, ProgramBuilder.bind_int, lambda b: b.check(Guard(test, value)))
    for x in INTEGERS:
        found = sizes.evaluate(value, {M: x})
        expected = {"zero": found == 0, "nonzero": found != 0, "nonnegative": found >= 0}[test]
        assert (holds(x, 0) is True) == expected, x


def test_binding_wants_an_exact_int_in_range(build):
    size = Symbol("size", lowest=2)

    def body(b, x, y):
        b.bind_int(x, size)
        b.bind_int(y, size)

    same = build(body)
    assert same(2, 2) is True
    assert all(same(*pair) is MISSING for pair in [(1, 1), (2, 3), (2.0, 2), (True, True), (2**63, 2**63)])


def test_check_apart_agrees_with_comparing_every_pair(build):
    ends = [Symbol(f"end{index}") for index in range(8)]
    spans = [(start.size, stop.size) for start, stop in zip(ends[::2], ends[1::2])]

    def body(b, numbers):
        for index, end in enumerate(ends):
            b.bind_int(b.item(numbers, index), end)
        b.check_apart(written=spans[:2], read=spans[2:])

    apart, generator, outcomes = build(body), random.Random(0), set()
    for _ in range(500):
        ranges = [range(start, start + generator.randrange(5)) for start in generator.choices(range(12), k=4)]
        expected = not any(set(ranges[i]) & set(ranges[j]) for i in range(2) for j in range(i + 1, 4))
        assert (apart([end for span in ranges for end in (span.start, span.stop)]) is True) == expected
        outcomes.add(expected)
    assert outcomes == {True, False}


def test_an_unbound_symbol_is_named():
    with pytest.raises(LookupError, match="symbol m"):
        ProgramBuilder().box(m + 1)
