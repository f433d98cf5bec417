"""What eager refuses, a fused function refuses: on its first call, and after calls with good arguments."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuselet
from checks import assert_call_matches, assert_matches_eager

HALF, INT8, UINT8 = torch.float16, torch.int8, torch.uint8

# The function, its tensor's dtype, a number that eager takes, and one that it refuses.
REFUSED = {
    "masked_fill": (lambda x, a: x.masked_fill(x > 1, a), HALF, -1e4, -1e9),
    "masked_fill_float32": (lambda x, a: x.masked_fill(x > 1, a), torch.float32, -1e38, -1e39),
    "masked_fill_nan": (lambda x, a: x.masked_fill(x > 1, a), torch.int32, 2.0, math.nan),
    "full_like": (lambda x, a: torch.full_like(x, a), INT8, 127, 128),
    "fill_": (lambda x, a: x.clone().fill_(a), UINT8, 255, 256),
    "pad": (lambda x, a: F.pad(x, (1, 1), value=a), HALF, 6e4, 7e4),
    "clamp": (lambda x, a: x.clamp(max=a), INT8, 100, 300),
    "alpha": (lambda x, a: x.add(x, alpha=a), INT8, 3, 300),
    "negative_power": (lambda x, a: x**a, torch.int64, 2, -2),
    "bounds_out_of_order": (lambda x, a: F.hardtanh(x, a, 1.0), torch.float32, 0.5, 2.0),
    "negative_shrink": (lambda x, a: F.softshrink(x, a), torch.float32, 0.5, -0.5),
    "probability": (lambda x, a: F.dropout(x, a, training=False) + 1, torch.float32, 0.5, 1.5),
    "index": (lambda x, a: x[a] + 1, torch.float32, 2, 3),
    "dim": (lambda x, a: x.sum(a), torch.float32, 1, 2),
    "narrow": (lambda x, a: x.narrow(1, 2, a) + 1, torch.float32, 2, 3),
    "reshape": (lambda x, a: x.reshape(a, -1) + 1, torch.float32, 6, 5),
    "expand": (lambda x, a: x.expand(a, 4) + 1, torch.float32, 3, 4),
    "zeros": (lambda x, a: x.new_zeros(a), torch.float32, 3, -3),
}


def sample(dtype, device):
    return torch.arange(12, device=device).view(3, 4).to(dtype)


def assert_refused_alike(fused, fn, *args):
    with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)) as eager:
        fn(*args)
    with pytest.raises(eager.type) as own:
        fused(*args)
    assert own.type is eager.type


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_number_is_refused_before_and_after_a_good_one(name, device):
    fn, dtype, good, bad = REFUSED[name]
    x, fused = sample(dtype, device), fuselet.fuse(fn)
    if device == "cuda" and name in ("clamp", "alpha"):
        pytest.skip("CUDA eager does not check this range")
    assert_refused_alike(fuselet.fuse(fn), fn, x, bad)
    assert_call_matches(fused, fn, (x, good))
    assert_refused_alike(fused, fn, x, bad)
    assert_call_matches(fused, fn, (x, good))


@pytest.mark.parametrize(
    ("fn", "dtype", "numbers"),
    [
        (lambda x, a: x.masked_fill(x > 1, a), HALF, [-1.0, -math.inf, 65504.0, math.inf]),
        (lambda x, a: x + a, INT8, [3, 300, -(2**40)]),
        (lambda x, a: (x < a, x == a), UINT8, [3, 259, -253]),
        (lambda x, a: (x + a, a - x, x * a, x / a), HALF, [0.1, 1e5, 1e-9, 2049.0]),
        (lambda x, a: (x + a, a - x, x * a, x / a), torch.bfloat16, [0.1, 1e39, 257.0]),
    ],
)
def test_a_number_out_of_range_that_eager_takes_gives_eagers_bits(fn, dtype, numbers, device):
    fused = fuselet.fuse(fn, strict=True)
    for number in numbers:
        assert_call_matches(fused, fn, (sample(dtype, "cpu"), number), device=device, exact=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + x[:2],
        lambda x: x + "1",
        lambda x: x.sum(dims=1),
        lambda x: x.sum((1, 1)),
        lambda x: x.long().add_(0.5),
        lambda x: x[0].add_(x),
        lambda x: x[:1].expand(3, 4).add_(1),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x.t().view(-1),
        lambda x: x.view(),
        lambda x: x.permute(0),
        lambda x: x.movedim((0, 1), 0),
        lambda x: x.roll((1, 2), 0),
        lambda x: x.chunk(0),
        lambda x: x.split([1, 1]),
        lambda x: x[::-1],
        lambda x: x.to("nowhere"),
        lambda x: x.clone(memory_format=torch.channels_last),
        lambda x: x.bool() - x.bool(),
        lambda x: torch.cat([]),
        lambda x: torch.cat([x, x[0]]),
        lambda x: torch.stack([x, x[1:]]),
        lambda x: torch.arange(3, 0),
        lambda x: F.gelu(x, approximate="fast"),
        lambda x: F.layer_norm(x, [3]),
        lambda x: F.layer_norm(x, []),
        lambda x: F.glu(x, 0),
        lambda x: F.glu(x.sum()),
        lambda x: F.pad(x, (1,)),
    ],
)
def test_bad_arguments_raise_eagers_error(fn, device):
    assert_refused_alike(fuselet.fuse(fn), fn, sample(torch.float32, device))


def test_integer_division_by_zero_raises_on_the_cpu():
    x, fused = sample(torch.int64, "cpu"), fuselet.fuse(torch.floor_divide)
    assert_call_matches(fused, torch.floor_divide, (x, x + 1))
    assert_refused_alike(fused, torch.floor_divide, x, x)
    assert_refused_alike(fused, torch.floor_divide, x, 0)


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 4, 5, 3)])
def test_stack_keeps_the_format_of_its_operands(shape, dim, device):
    assert_matches_eager(
        lambda x: torch.stack([x, x * 2], dim), torch.randn(shape).movedim(-1, 1), device=device
    )
