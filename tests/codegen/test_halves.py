import numpy as np
import pytest
import torch

from fuselet.codegen import halves
from fuselet.codegen.elementwise import apply
from fuselet.ir.dtypes import bfloat16, float16
from lanes import HOST_FEATURES, run
from same_bits import assert_same_bits

EVERY_HALF = np.arange(2**16).astype(np.uint16)

pytestmark = pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
every_form = pytest.mark.parametrize(
    "options",
    [{"features": HOST_FEATURES}, {"features": frozenset(), "lanes": 1}, {"features": {"cuda"}, "lanes": 8}],
    ids=["host", "scalar", "cuda"],
)


def as_tensor(raw, dtype):
    return torch.from_numpy(raw.view(np.int16)).view(getattr(torch, dtype.name))


def widened(raw, dtype):
    return as_tensor(raw, dtype).float().numpy()


def rounded(x, dtype):
    return torch.from_numpy(x).to(getattr(torch, dtype.name)).float().numpy()


def around_every_tie(dtype):
    half_step = 1 << (22 - dtype.mantissa_bits)
    offsets = np.uint32([0, 1, half_step - 1, half_step, half_step + 1, 2 * half_step - 1])
    return (widened(EVERY_HALF, dtype).view(np.uint32)[:, None] + offsets).ravel().view(np.float32)


@every_form
def test_widen(dtype, options):
    assert_same_bits(run(lambda v: halves.widen(v, dtype), EVERY_HALF, **options), widened(EVERY_HALF, dtype))


@every_form
def test_rounding_matches_eager(dtype, options):
    x = around_every_tie(dtype)
    assert_same_bits(run(lambda v: halves.round_to(v, dtype), x, **options), rounded(x, dtype), [x])
    for body in (
        lambda v: halves.narrow(v, dtype),
        lambda v: halves.narrow(halves.round_to(v, dtype), dtype),
    ):
        assert_same_bits(widened(run(body, x, **options), dtype), rounded(x, dtype), [x])


def test_tame_nans_stay_nans(dtype):
    x = around_every_tie(dtype)
    x = np.concatenate([x[~np.isnan(x)], widened(EVERY_HALF, dtype)])
    assert_same_bits(run(lambda v: halves.round_to(v, dtype, clean_nans=True), x), rounded(x, dtype), [x])


def test_one_half_type_rounds_to_the_other(dtype):
    other = float16 if dtype is bfloat16 else bfloat16
    got = run(lambda v: halves.narrow(halves.widen(v, dtype), other), EVERY_HALF)
    assert_same_bits(widened(got, other), rounded(widened(EVERY_HALF, dtype), other))


@every_form
@pytest.mark.parametrize("op", ["add", "sub", "mul"])
def test_arithmetic_rounds_only_where_it_is_asked_to(op, dtype, options):
    a, b = EVERY_HALF, np.random.default_rng(0).permutation(EVERY_HALF)
    exact = getattr(torch, op)(-as_tensor(a, dtype).float(), as_tensor(b, dtype).float())

    def body(a, b):
        return apply(op, apply("neg", halves.widen(a, dtype)), halves.widen(b, dtype))

    def twice(a, b):
        return halves.round_to(apply("add", body(a, b), halves.widen(b, dtype)), dtype)

    once = run(lambda a, b: halves.round_to(body(a, b), dtype), a, b, **options)
    assert_same_bits(run(body, a, b, **options), exact.numpy())
    assert_same_bits(once, rounded(exact.numpy(), dtype))
    assert_same_bits(run(twice, a, b, **options), rounded((exact + as_tensor(b, dtype)).numpy(), dtype))
