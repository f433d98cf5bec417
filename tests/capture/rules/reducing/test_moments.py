import itertools

import pytest
import torch
import torch.nn.functional as F

import fuselet


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        (torch.float16, [2.0**-20, 1, 2.0**12]),
        (torch.bfloat16, [2.0**-125, 1, 2.0**120]),
        (torch.float32, [2.0**-145, 2.0**-80, 1, 2.0**80, 2.0**124]),
        (torch.float64, [2.0**-1070, 2.0**-600, 2.0**-482, 1, 2.0**478, 2.0**600, 2.0**1020]),
    ],
)
def test_a_norm_and_its_gradient_hold_at_any_scale(dtype, scales, device):
    scale = torch.tensor(scales, dtype=dtype, device=device)[:, None]
    x = (torch.tensor([3, 0, -4], dtype=dtype, device=device) * scale).requires_grad_()
    norm = fuselet.fuse(lambda x: x.norm(dim=1, keepdim=True), strict=True)(x)
    assert torch.equal(norm, 5 * scale)
    norm.backward(torch.ones_like(norm))
    torch.testing.assert_close(x.grad, x.new_tensor([0.6, 0, -0.8]).expand_as(x))


@pytest.mark.parametrize("length", [5, 300, 200_000])
def test_rows_of_unlike_scales_each_get_their_own_norm(length, device):
    scales = torch.tensor([[1], [1e-30], [0], [1e-12], [1e17], [1e30], [torch.inf], [torch.nan]])
    x, norms = (
        (torch.randn(8, length) * scales).to(device),
        fuselet.fuse(torch.linalg.vector_norm, strict=True),
    )
    expected = x.double().norm(dim=1).float()
    torch.testing.assert_close(norms(x, dim=1), expected, rtol=1e-6, atol=0, equal_nan=True)
    many = x.repeat(1 + 4000 // length, 1)
    torch.testing.assert_close(norms(many, dim=1)[:8], norms(x, dim=1), rtol=0, atol=0, equal_nan=True)


def test_a_float64_norm_keeps_infinities_and_nans(device):
    inf, nan = torch.inf, torch.nan
    x = torch.tensor([[inf, 1], [nan, 1e300], [nan, 1e-300], [inf, nan], [0, 0]], dtype=torch.float64)
    norm = fuselet.fuse(lambda x: x.norm(dim=1), strict=True)(x.to(device))
    torch.testing.assert_close(norm.cpu(), x.norm(dim=1), equal_nan=True)


def test_a_variance_is_not_lost_beside_a_large_mean(device):
    x = torch.randn(4, 1000, device=device) + 1e4
    variance = fuselet.fuse(lambda x: x.var(1), strict=True)(x)
    torch.testing.assert_close(variance, x.double().var(1).float())


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("length", [2, 1000, 300_000])
def test_a_variance_holds_whatever_comes_first(length, dim, device):
    x = torch.randn(7, length) * torch.tensor([[1], [1e-3], [0], [0], [1e18], [1], [1]]) + 1e3
    x[:, 0] = torch.tensor([1e15, 1e3, 1e3, 1000.0001, 0, torch.inf, torch.nan])
    x = x.movedim(1, dim).contiguous()
    got = fuselet.fuse(lambda x: torch.var_mean(x, dim), strict=True)(x.to(device))
    # Beside a large mean, torch's own float64 variance is not good enough.
    expected = (x.double() - 1e3).var(dim).float(), x.double().mean(dim).float()
    torch.testing.assert_close(got, expected, rtol=2e-7, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("fn", [torch.var_mean, torch.std_mean])
def test_a_mean_is_not_lost_beside_a_large_spread(fn, dtype, device):
    x = torch.tensor([*itertools.permutations([1e30, -1e30, 1])], dtype=dtype, device=device)
    _, mean = fuselet.fuse(lambda x: fn(x, 1), strict=True)(x)
    assert torch.equal(mean, torch.full_like(mean, 1 / 3))


def test_a_float64_deviation_holds_at_any_scale(device):
    scale = torch.tensor([2.0**-1000, 0, 1, 2.0**511, 2.0**1000], dtype=torch.float64, device=device)
    x = scale[:, None] * scale.new_tensor([1, -1, 1, -1])
    got = fuselet.fuse(lambda x: (x.std(1, correction=0), x.var(1, correction=0)), strict=True)(x)
    torch.testing.assert_close(got, (scale, scale * scale), rtol=0, atol=0)


def test_float64_moments_hold_where_the_sum_overflows(device):
    top = 2.0**1023
    x = top * torch.tensor([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 0.5, 1, 0.5]], device=device).double()
    got = fuselet.fuse(lambda x: torch.std_mean(x, 1, correction=0), strict=True)(x)
    expected = top * x.new_tensor([0, 0, 0.25]), top * x.new_tensor([1, -1, 0.75])
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_norm_that_is_asked_for_in_float64_has_its_precision(dtype, dim, device):
    x = torch.randn(700, 900, dtype=dtype, device=device, requires_grad=True)
    norm = fuselet.fuse(torch.linalg.vector_norm, strict=True)(x, dim=dim, dtype=torch.float64)
    expected = x.double().norm(dim=dim)
    torch.testing.assert_close(norm, expected, rtol=1e-14, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (norm, expected)))


NORMALISATIONS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "group": lambda x: F.group_norm(x, 4),
    "instance": lambda x: F.instance_norm(x),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("kind", NORMALISATIONS)
def test_equal_values_normalise_to_zeros(kind, dtype, device):
    x = (torch.randn(4, 1, dtype=dtype, device=device) * 1000).expand(6, 4, 777).contiguous()
    x[:, 3] = 1e30
    assert not fuselet.fuse(NORMALISATIONS[kind], strict=True)(x).any()


@pytest.mark.parametrize("kind", NORMALISATIONS)
def test_a_large_mean_costs_a_normalisation_only_its_own_rounding(kind, device):
    x, fn = torch.randn(6, 4, 777, device=device) + 3000, NORMALISATIONS[kind]
    error = fuselet.fuse(fn, strict=True)(x).double() - fn(x.double())
    assert error.abs().max() < 0.6 * 2**-12  # of which a half is that of a mean in float32
