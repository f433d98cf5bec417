import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch

from accuracy import random_floats, special_values
from fuselet.codegen.elementwise import apply, convert
from fuselet.ir import dtypes
from fuselet.ir.ops import ELEMENTWISE
from lanes import HOST_FEATURES, run
from same_bits import assert_same_bits

FLOATS = [np.float32, np.float64]
INTEGERS = [np.uint8, np.int8, np.int16, np.int32, np.int64]
ARITHMETIC = ["neg", "abs", "signbit", "add", "sub", "mul"]
ROUNDINGS = ["floor", "ceil", "trunc", "round"]
BITWISE = ["not", "and", "or", "xor"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
DIVISIONS = ["floor_div", "trunc_div", "remainder", "fmod"]
EAGER = {
    "floor_div": partial(torch.div, rounding_mode="floor"),
    "trunc_div": partial(torch.div, rounding_mode="trunc"),
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    **{op: getattr(torch, f"bitwise_{op}") for op in ("not", "and", "or", "xor")},
}


def eager(op, *arrays):
    """On strided tensors, which take torch's scalar loops: its vector fmod fails for huge ratios."""
    tensors = [torch.from_numpy(np.repeat(array, 2))[::2] for array in arrays]
    return (EAGER.get(op) or getattr(torch, op))(*tensors).numpy()


def operands(dtype, arity, count=2000):
    rng = np.random.default_rng(0)
    if dtype is np.bool_:
        return list(np.array(list(itertools.product([False, True], repeat=arity))).T)
    if dtype in FLOATS:
        specials = np.concatenate([special_values(dtype), np.array([2.5, -2.5, 0.1, 7], dtype)])
    else:
        info = np.iinfo(dtype)
        edges = [info.min, info.min + 1, info.max, -2, -1, 0, 1, 2, 7, info.bits - 1, info.bits]
        specials = np.array(edges).astype(dtype)
    columns = np.array(list(itertools.product(specials, repeat=arity))).T
    moderate = (rng.normal(0, 40, (arity, count)).astype(int if dtype in INTEGERS else dtype)).astype(dtype)
    return [np.concatenate([c, m, random_floats(rng, dtype, count)]) for c, m in zip(columns, moderate)]


def check(op, arrays, expected):
    for lanes, features in [(16, HOST_FEATURES), (1, frozenset())]:
        assert_same_bits(run(partial(apply, op), *arrays, lanes=lanes, features=features), expected, arrays)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "op", [*ARITHMETIC, *ROUNDINGS, *COMPARISONS, *DIVISIONS, "div", "copysign", "nextafter"]
)
def test_float_op_matches_eager(op, dtype):
    arrays = operands(dtype, ELEMENTWISE[op].arity)
    check(op, arrays, eager(op, *arrays))


@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(invalid="ignore")
def test_sqrt_is_correctly_rounded(dtype):
    arrays = operands(dtype, 1)
    check("sqrt", arrays, np.sqrt(*arrays))


def test_fma_rounds_once():
    x = np.float32([1 + 2**-12])
    check("fma", [x, x, np.float32([-1])], np.float32([2**-11 + 2**-24]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["maximum", "minimum"])
def test_extrema_pass_nan_on_and_order_zeros(op, dtype):
    def expected(a, b):
        pick = np.logical_and if op == "maximum" else np.logical_or
        zero = np.where(pick(np.signbit(a), np.signbit(b)), dtype(-0.0), dtype(0))
        return np.where((a == 0) & (b == 0), zero, eager(op, a, b))

    a, b = operands(dtype, 2)
    check(op, [a, b], expected(a, b))
    for number in (0.0, -0.0, 1.5, -math.inf, math.nan):
        wanted = expected(a, np.full_like(a, number))
        assert_same_bits(run(lambda x, n=number: apply(op, x, x.like(n)), a), wanted, [a])
        assert_same_bits(run(lambda x, n=number: apply(op, x.like(n), x), a), wanted, [a])


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("op", [*ARITHMETIC, *BITWISE, "maximum", "minimum", "shl", "shr", "pow", "lt", "ge"])
def test_integer_op_matches_eager(op, dtype):
    arrays = operands(dtype, ELEMENTWISE[op].arity)
    check(op, arrays, eager(op, *arrays))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_gcd_matches_eager(dtype):
    a, b = operands(dtype, 2)
    lowest = np.iinfo(dtype).min
    traps = (lowest < 0) & ((a == lowest) | (b == lowest))  # eager may divide the lowest value by -1
    assert_same_bits(run(partial(apply, "gcd"), a, b)[~traps], eager("gcd", a[~traps], b[~traps]))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("op", DIVISIONS)
def test_integer_division_never_traps(op, dtype):
    def exact(a, b):
        if b == 0:
            return 0
        whole = a // b if op in ("floor_div", "remainder") else abs(a) // abs(b) * (1 if a * b > 0 else -1)
        return (whole if op.endswith("div") else a - whole * b) % 2**64

    a, b = operands(dtype, 2)
    check(op, [a, b], np.array(list(map(exact, a.tolist(), b.tolist())), np.uint64).astype(dtype))
    by_seven = run(lambda x: apply(op, x, x.like(7)), a)
    assert_same_bits(by_seven, eager(op, a, np.full_like(a, 7)))


@pytest.mark.parametrize("op", [*BITWISE, *COMPARISONS, "add", "mul", "maximum", "minimum", "signbit"])
def test_bool_op_matches_eager(op):
    arrays = operands(np.bool_, ELEMENTWISE[op].arity)
    check(op, arrays, eager(op, *arrays))


def test_operands_of_one_lane_are_broadcast():
    x = np.arange(16, dtype=np.float32)
    got = run(lambda v: apply("where", apply("lt", v.lane(3), v), v.lane(1), apply("pow", v.lane(2), v)), x)
    assert_same_bits(got, np.where(x > 3, 1, 2**x))


def test_an_op_names_the_type_that_it_lacks():
    with pytest.raises(TypeError, match="exp: not defined for int32"):
        run(partial(apply, "exp"), np.zeros(1, np.int32))


@pytest.mark.parametrize("source", [np.bool_, *INTEGERS, *FLOATS])
def test_casts_match_eager(source):
    (x,) = operands(source, 1)
    for target in dtypes.TENSOR_DTYPES:
        got = run(lambda v, t=target: convert(v, v.dtype, t), x)
        expected = torch.from_numpy(x).to(getattr(torch, target.name))
        expected = (expected.float() if target.is_half else expected).numpy()
        defined = np.ones(len(x), bool)
        if source in FLOATS and target.kind in ("signed", "unsigned"):
            defined = (x >= target.lowest) & (x < float(target.highest))
        assert_same_bits(got[defined], expected[defined], [x[defined]])


def test_floats_out_of_range_convert_as_on_x86():
    x = np.float32([math.nan, math.inf, -1e30, 300.5, -1.5])
    assert run(lambda v: convert(v, v.dtype, dtypes.int32), x).tolist() == [-(2**31)] * 3 + [300, -1]
    assert run(lambda v: convert(v, v.dtype, dtypes.uint8), x).tolist() == [0, 0, 0, 44, 255]
