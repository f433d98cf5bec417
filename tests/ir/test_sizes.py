"""Symbolic sizes against Python's integers."""

import operator
import random

import pytest

from fuselet.ir import reals, sizes
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Symbol

SYMBOLS = [Symbol(name, lowest=1) for name in "abc"]
TESTS = {"zero": lambda x: x == 0, "nonzero": lambda x: x != 0, "nonnegative": lambda x: x >= 0}


def formula(draw, depth=3):
    """A function of three positive numbers, symbolic or not."""
    if depth == 0 or draw.random() < 0.15:
        place, number = draw.randrange(4), draw.randint(-3, 8)
        return lambda *xs: (*xs, number)[place]
    left, right = formula(draw, depth - 1), formula(draw, depth - 1)
    op = draw.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
    if op in (operator.floordiv, operator.mod):
        place, scale, offset = draw.randrange(4), draw.randint(1, 4), draw.randint(0, 1)
        return lambda *xs: op(left(*xs), (*xs, 1)[place] * scale + offset)
    return lambda *xs: op(left(*xs), right(*xs))


def points(draw):
    return [{symbol: draw.randint(1, 9) for symbol in SYMBOLS} for _ in range(8)]


@pytest.mark.parametrize("seed", range(4))
def test_values_and_lower_bounds(seed):
    draw = random.Random(seed)
    for fn in (formula(draw) for _ in range(300)):
        size = fn(*(symbol.size for symbol in SYMBOLS))
        bound = sizes.lower_bound(size)
        for point in points(draw):
            assert sizes.evaluate(size, point) == fn(*point.values())
            assert bound is None or bound <= fn(*point.values())


@pytest.mark.parametrize(
    ("question", "answer"), [(Shapes.equal, operator.eq), (Shapes.at_least, operator.ge)]
)
def test_an_answer_holds_wherever_its_guards_do(question, answer):
    draw = random.Random(0)
    for fn in (formula(draw, 2) for _ in range(500)):
        example, *others = points(draw)
        shapes = Shapes(example)
        given = question(shapes, fn(*(symbol.size for symbol in SYMBOLS)), SYMBOLS[0].size)
        for point in (example, *others):
            holds = all(TESTS[guard.test](reals.evaluate(guard.value, point)) for guard in shapes.guards)
            assert holds == (answer(fn(*point.values()), point[SYMBOLS[0]]) == given)


def test_the_index_of_a_contiguous_reshape_cancels():
    index, width = (symbol.size for symbol in SYMBOLS[:2])
    assert index // width * width + index % width == index


def test_a_product_of_many_sizes_is_bounded_without_expanding_it():
    many = sizes.product(Symbol(f"s{index}", 2).size for index in range(64))
    assert sizes.lower_bound(many - 1) == 2**64 - 1
    assert sizes.lower_bound(1 - many) is None


def test_equal_sizes_take_work_in_proportion_to_their_number(monkeypatch):
    calls, substitute = [], sizes.substitute
    monkeypatch.setattr(sizes, "substitute", lambda *args: calls.append(args) or substitute(*args))
    shapes = Shapes()
    oldest, first, *others = (shapes.symbol("s", 4, 2).size for _ in range(1000))
    assert all(shapes.equal(first, other) for other in others)
    assert len(calls) < 3000
    assert shapes.equal(oldest, first)
    assert {shapes.resolve(other) for other in others} == {oldest}
