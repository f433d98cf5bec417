import math
from functools import partial

import numpy as np
import pytest

from accuracy import FUNCTIONS, operands, ulp_errors
from fuselet.codegen.elementwise import apply
from fuselet.ir.ops import ELEMENTWISE
from lanes import HOST_FEATURES, run
from same_bits import assert_same_bits

FLOATS = [np.float32, np.float64]


def evaluate(op, *arrays, **options):
    return run(partial(apply, op), *arrays, **options)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", FUNCTIONS)
def test_within_three_ulp_and_the_same_with_any_instructions(op, dtype):
    arrays = operands(op, dtype, 100_000 if dtype is np.float32 else 1000)
    got = evaluate(op, *arrays)
    errors = ulp_errors(op, got, arrays)
    assert errors.max() <= 3, [array[errors.argmax()] for array in arrays]
    assert_same_bits(evaluate(op, *arrays, lanes=1, features=frozenset()), got, arrays)


@pytest.mark.parametrize("features", [{"neon"}, {"cuda", "sm_80"}], ids=["neon", "cuda"])
@pytest.mark.parametrize("op", ["exp", "exp2", "expm1", "erf", "cosh"])
def test_clamps_of_other_targets_give_the_same_bits(op, features):
    (x,) = operands(op, np.float32, 20_000)
    assert_same_bits(evaluate(op, x, lanes=4, features=frozenset(features)), evaluate(op, x), [x])


@pytest.mark.parametrize("features", [HOST_FEATURES, {"cuda", "sm_80"}], ids=["host", "cuda"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_exp_up_to_one_has_the_bits_of_exp(dtype, features):
    x = -np.abs(np.concatenate([*operands("exp", dtype, 20_000), np.linspace(0, 750, 50_000, dtype=dtype)]))
    got = evaluate("exp_up_to_one", x, lanes=8, features=frozenset(features))
    assert_same_bits(got, evaluate("exp", x), [x])


@pytest.mark.parametrize("lanes", [2, 8, 32, 64])
def test_any_number_of_lanes(lanes):
    (x,) = operands("sin", np.float32, 2000)
    for op in ("exp", "sin"):
        assert_same_bits(evaluate(op, x, lanes=lanes, features=HOST_FEATURES), evaluate(op, x), [x])


@pytest.mark.parametrize("dtype", FLOATS)
def test_results_that_users_expect_to_be_exact(dtype):
    n = np.arange(-10, 11).astype(dtype)
    tens = np.array([10**k for k in range(11)], dtype)
    for op, x, expected in [
        ("exp2", n, np.ldexp(dtype(1), n.astype(int))),
        ("log2", np.ldexp(dtype(1), n.astype(int)), n),
        ("log10", tens, range(11)),
        ("exp", [0, -math.inf, math.inf], [1, 0, math.inf]),
        ("expm1", [-100, -math.inf], [-1, -1]),
        ("sigmoid", [0, 50, math.inf, -1e4, -math.inf], [0.5, 1, 1, 0, 0]),
        ("tanh", [25, math.inf, -math.inf], [1, 1, -1]),
        ("erf", [7, math.inf, -math.inf], [1, 1, -1]),
        ("erfc", [0, math.inf, -math.inf], [1, 0, 2]),
        ("cos", [0], [1]),
        ("cosh", [0], [1]),
        ("lgamma", [1, 2], [0, 0]),
    ]:
        x = np.array(x, dtype)
        assert_same_bits(evaluate(op, x), np.array(expected, dtype), [x])
    bases, exponents = (grid.ravel() for grid in np.meshgrid(np.arange(-10, 11), np.arange(8)))
    got = evaluate("pow", bases.astype(dtype), exponents.astype(dtype))
    assert_same_bits(got, (bases**exponents).astype(dtype), [bases, exponents])


@pytest.mark.parametrize("op", ["sigmoid", "tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(op):
    assert abs(evaluate(op, np.linspace(-30, 30, 1_000_000, dtype=np.float32))).max() == 1


def test_the_angle_nearest_to_a_multiple_of_half_pi():
    x = np.array([math.ldexp(6381956970095103, 797)])
    for op in ("cos", "tan"):
        assert ulp_errors(op, evaluate(op, x), [x]).max() <= 3


@pytest.mark.parametrize("op", [*FUNCTIONS, "fmod", "remainder", "floor_div", "maximum", "nextafter"])
def test_no_op_adds_payload_bits_to_a_nan(op):
    """The cheap rounding to bfloat16 relies on it."""
    x = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    got = evaluate(op, *[x, np.random.default_rng(0).permutation(x)][: ELEMENTWISE[op].arity])
    assert not (got.view(np.uint32)[np.isnan(got)] & 0xFFFF).any()
