"""Gradients through the graph's structure, to the second order, against finite differences."""

import pytest
import torch
import torch.nn.functional as F

import fuselet
from checks import assert_matches_eager


def _overwrites_a_slice(x, y):
    z = x * y
    z[:, 1:3] = x[:, :2].sin()
    z[0].mul_(2)
    return z * z[1]


FUNCTIONS = {
    "broadcasts": lambda x, y: (x[:, None] * y).sin() / y.sum().exp(),
    "chunks_with_one_unused": lambda x, y: torch.mul(*x.chunk(3, 1)[::2]) * y[:2],
    "overlapping_slices": lambda x, y: x[:, 1:] * x[:, :-1] * y[-1],
    "steps_and_flips": lambda x, y: x[:, 1::2] * x.flip(1)[:, ::2] * y[::2],
    "joins": lambda x, y: torch.cat([x * y, F.pad(y[None, 1:], (0, 1)), x]).t().reshape(-1) ** 3,
    "writes": _overwrites_a_slice,
    "norms": lambda x, y: F.layer_norm(x, [6], y, y).softmax(0),
    "product_with_zeros": lambda x, y: (x * y).prod(1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_two_orders(name, device):
    x, y = (torch.randn(shape, dtype=torch.float64, device=device) for shape in [(3, 6), (6,)])
    x[0, 1] = x[1, 2] = x[1, 3] = 0
    fused, args = fuselet.fuse(FUNCTIONS[name], strict=True), (x.requires_grad_(), y.requires_grad_())
    fallbacks = fuselet.stats().fallbacks
    assert torch.autograd.gradcheck(fused, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(fused, args, fast_mode=True)
    assert fuselet.stats().fallbacks == fallbacks


def test_the_fourth_derivative(device):
    x = torch.linspace(-2, 2, 9, dtype=torch.float64, device=device, requires_grad=True)
    y = fuselet.fuse(lambda x: x.sin() + F.silu(x), strict=True)(x)
    expected = x.sin() + x * x.sigmoid()
    for _ in range(4):
        y, expected = (torch.autograd.grad(z.sum(), x, create_graph=True)[0] for z in (y, expected))
    torch.testing.assert_close(y, expected)


def test_an_unused_output_with_an_infinite_slope_adds_nothing(device):
    x = torch.zeros(4, device=device, requires_grad=True)
    used, _ = fuselet.fuse(lambda x: (x * 2, x.sqrt()), strict=True)(x)
    used.sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_detach_and_integer_casts_stop_a_gradient(device):
    def fn(x):
        return x + (x.round() - x).detach(), x.long() * x, x.detach().exp()

    assert_matches_eager(fn, (3 * torch.randn(9)).requires_grad_(), device=device)


def test_a_half_gradient_is_summed_in_float32(device):
    bias = torch.zeros(3, dtype=torch.bfloat16, device=device, requires_grad=True)
    x = torch.ones(1024, 3, dtype=torch.bfloat16, device=device)
    fuselet.fuse(torch.add, strict=True)(x, bias).backward(x)
    assert bias.grad.tolist() == [1024] * 3
