"""Draws from other distributions than the uniform and the normal, and `torch.distributions`."""

import pytest
import torch
from torch import distributions as d

import fuselet
from checks import assert_matches_eager

UNCHECKED = {"validate_args": False}
DENSITIES = {
    "normal": lambda x, s: d.Normal(x, s, **UNCHECKED).log_prob(x * 2),
    "entropy": lambda x, s: d.Categorical(logits=x, **UNCHECKED).entropy(),
    "kl": lambda x, s: d.kl_divergence(d.Normal(x, s, **UNCHECKED), d.Normal(s, s * 2, **UNCHECKED)),
    "beta": lambda x, s: d.Beta(s, s + 1, **UNCHECKED).entropy(),
    "independent": lambda x, s: d.Independent(d.Normal(x, s, **UNCHECKED), 1, **UNCHECKED).log_prob(s),
}
DRAWS = {
    "exponential_": lambda x: torch.empty_like(x).exponential_(2.0),
    "uniform_": lambda x: torch.empty_like(x).uniform_(-1, 3),
    "normal": lambda x: torch.normal(x, x * 2),
    "Exponential": lambda x: d.Exponential(x * 2, **UNCHECKED).rsample(),
    "Laplace": lambda x: d.Laplace(x, x, **UNCHECKED).rsample(),
}


@pytest.mark.parametrize("name", DENSITIES)
def test_a_distribution_that_does_not_validate_fuses_whole(name, device):
    x, s = torch.randn(4, 6, requires_grad=True), (torch.rand(4, 6) + 0.5).requires_grad_()
    assert_matches_eager(DENSITIES[name], x, s, device=device, rtol=1e-4, atol=1e-5)


def test_the_warning_for_one_that_validates_names_the_cure():
    with pytest.warns(fuselet.FallbackWarning, match="validate_args=False"):
        fuselet.fuse(lambda x: d.Normal(x, x.exp(), validate_args=True).entropy())(torch.randn(3))


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_eagers_quantiles(name, device):
    x, levels = torch.ones(400_000, device=device), torch.linspace(0.05, 0.95, 10, device=device)
    fused = fuselet.fuse(DRAWS[name], strict=True)
    assert not torch.equal(fused(x), fused(x))
    torch.testing.assert_close(fused(x).quantile(levels), DRAWS[name](x).quantile(levels), rtol=0, atol=0.04)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_one_multinomial_sample_follows_the_weights(dtype, device):
    weights = torch.tensor([1, 0, 5, 2], dtype=dtype, device=device)
    drawn = fuselet.fuse(lambda p: p.multinomial(1), strict=True)(weights.expand(200_000, 4))
    shares = drawn.flatten().bincount(minlength=4) / 200_000
    assert drawn.shape == (200_000, 1) and shares[1] == 0
    torch.testing.assert_close(shares, weights.float() / 8, rtol=0, atol=0.006)


@pytest.mark.parametrize("bad", [[0.0, 0.0], [1.0, -1.0], [1.0, float("nan")], [1.0, float("inf")]])
def test_multinomial_refuses_what_eager_does(bad):
    fused = fuselet.fuse(lambda p: p.multinomial(1))
    fused(torch.ones(2))
    with pytest.raises(RuntimeError, match=r"probabilit|distribution"):
        fused(torch.tensor(bad))
