"""Scans: against eager, or a float64 loop, through every kernel's teams and tails."""

import math

import pytest
import torch

import fuselet
from checks import assert_matches_eager, traces

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def recurrence(a, b, dim, initial=0.0, reverse=False):
    a, b = torch.broadcast_tensors(torch.as_tensor(a).double(), b.double())
    steps, states = list(zip(a.unbind(dim), b.unbind(dim)))[:: -1 if reverse else 1], []
    for factor, term in steps:
        states.append(factor * (states[-1] if states else initial) + term)
    return torch.stack(states[:: -1 if reverse else 1], dim)


SHAPES = [(5, 3), (3, 17), (2, 60), (3, 260), (2, 1101), (2, 2052), (130, 12), (300, 5)]


@pytest.mark.parametrize("dim", [0, 1])
def test_every_team_and_tail_is_exact_on_whole_numbers(dim, place):
    fused = fuselet.fuse(lambda x: (x * 2).cumsum(dim) + x, strict=True)
    for shape in SHAPES:
        x = torch.randint(-9, 9, shape, device=place).float().requires_grad_()
        g, y = torch.randint(-9, 9, shape, device=place).float(), fused(x)
        assert torch.equal(y, (x * 2).cumsum(dim) + x), shape
        assert torch.equal(torch.autograd.grad(y, x, g)[0], g.flip(dim).cumsum(dim).flip(dim) * 2 + g), shape


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_linear_scan_and_its_gradients(dim, reverse, place):
    for shape in [(3, 18), (140, 8), (2, 1100)]:
        a, b, g = torch.rand(shape) + 0.3, torch.randn(shape), torch.randn(shape)
        operands = [x.requires_grad_() for x in (a, b, torch.randn(shape[1 - dim]))]
        expected = recurrence(a, b, dim, operands[2].double(), reverse)
        moved = [x.detach().to(place).requires_grad_() for x in operands]
        actual = fuselet.linear_scan(*moved[:2], dim, initial=moved[2], reverse=reverse)
        torch.testing.assert_close(actual.cpu(), expected.float(), **LOOSE)
        gradients = torch.autograd.grad(actual, moved, g.to(place))
        torch.testing.assert_close(
            [x.cpu() for x in gradients], torch.autograd.grad(expected, operands, g.double()), **LOOSE
        )


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"])
@pytest.mark.parametrize("dim", [0, -1])
def test_each_scan_is_one_kernel_with_its_maps(name, dim, place):
    def fn(x, w):
        result = getattr(torch, name)(x.round() * w, dim)
        return (result[0] + x, result[1]) if isinstance(result, tuple) else result + x

    x, w = torch.randn(7, 21, requires_grad=True), torch.rand(21, requires_grad=True)
    assert_matches_eager(fn, x, w, device=place, kernels=1, **LOOSE)


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"])
def test_infinities_nans_and_ties(name, place):
    inf = math.inf
    x = torch.tensor([[-inf, -inf, 1, 1, 0, inf, 2, inf], [2, 2, math.nan, 3, math.nan, 1, 0, 0]])
    for operand, dim in ((x, 1), (x.t().contiguous(), 0)):
        assert_matches_eager(lambda x, dim=dim: getattr(torch, name)(x, dim), operand, device=place)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.cumsum(1).square(),
        lambda x: (x * (x > -1)).cumprod(1),
        lambda x: x.cummax(0).values.square(),
        lambda x: x.logcumsumexp(1),
        lambda x: fuselet.linear_scan(x.sin(), x, 1, reverse=True),
    ],
)
def test_gradients_of_second_order_and_batched(fn, device):
    x = torch.randn(3, 5, dtype=torch.float64, device=device, requires_grad=True)
    fused = fuselet.fuse(fn, strict=True)
    assert torch.autograd.gradcheck(fused, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fused, x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.cumsum(1).cumsum(2),
        lambda x: x.softmax(-1).cumsum(-1)[..., 1:] / x.cumsum(1).sum(),
        lambda x: x.flip(1).cumsum(1).flip(1),
        lambda x: x.flatten().cumsum(0).view_as(x) * x,
        lambda x: torch.cat([x, x.exp()], 2).cumsum(2)[..., -1],
        lambda x: x.transpose(0, 2).cumsum(1).transpose(0, 2) + x.cumsum(1),
        lambda x: x[:, :1].expand(3, 4, 6).cumsum(1),
        lambda x: (x * 1).cumsum_(2),
        lambda x: (x > 0).cumsum(1) + x.to(torch.int8).cumsum(0, dtype=torch.int8),
        lambda x: x.bfloat16().cumsum(2).float().round(),
        lambda x: x[:, :1].cumprod(1) + x[:0].cumsum(0).sum() + x.sum().cumsum(0),
    ],
)
def test_scans_among_other_ops(fn, place):
    x = torch.randint(-3, 4, (3, 4, 6)).float().add(0.5).requires_grad_()
    assert_matches_eager(fn, x, device=place, **LOOSE)


@pytest.mark.parametrize("length", [2**17 + 1, 2**17 + 4096])
def test_a_scan_that_is_cut_into_pieces(length, place):
    x = torch.randint(-2, 3, (length,), device=place).float().requires_grad_()
    y = fuselet.fuse(lambda x: x.cumsum(0), strict=True)(x)
    assert torch.equal(y, x.cumsum(0))
    assert torch.equal(torch.autograd.grad(y, x, x)[0], x.flip(0).cumsum(0).flip(0))
    signs = torch.randint(2, (length,), device=place) * 2.0 - 1
    flips = signs.cumprod(0)
    assert torch.equal(fuselet.linear_scan(signs, x, 0), (x * flips).cumsum(0) * flips)


def test_a_rows_bits_do_not_depend_on_the_batch_and_sizes_trace_once(device):
    fused, x = fuselet.fuse(lambda x: x.exp().cumsum(1), strict=True), torch.randn(40, 3000, device=device)
    with traces() as count:
        assert torch.equal(fused(x)[7:9], fused(x[7:9].clone()))
    assert count() == 1


def test_a_state_of_zero_survives_factors_whose_product_overflows(place):
    a, b = torch.full((2, 64), 1e30, device=place), torch.zeros(2, 64, device=place)
    b[:, -1] = 1
    assert torch.equal(fuselet.linear_scan(a, b, 1), b)


def test_linear_scan_broadcasts_and_keeps_half_types(device):
    b = torch.randn(4, 9, 3, device=device).bfloat16()
    actual = fuselet.linear_scan(0.5, b, -2, initial=2.0)
    torch.testing.assert_close(actual.cpu(), recurrence(0.5, b.cpu(), 1, 2.0).bfloat16())
    assert len(fuselet.explain(fuselet.linear_scan)(0.5, b, -2, initial=2.0).kernels) == 1
    by_transform = torch.vmap(lambda row: fuselet.linear_scan(0.5, row, 0, initial=2.0, reverse=True))(b)
    torch.testing.assert_close(by_transform.cpu(), recurrence(0.5, b.cpu(), 1, 2.0, True).bfloat16())


@pytest.mark.parametrize(
    ("error", "message", "args", "kwargs"),
    [
        (TypeError, "b is a float", (torch.ones(2), 1.0, 0), {}),
        (TypeError, "must give float16", (1, torch.ones(2).long(), 0), {}),
        (IndexError, "dim is 2", (0.5, torch.ones(2, 3), 2), {}),
        (ValueError, r"initial has shape \(3,\)", (0.5, torch.ones(2, 3), 1), {"initial": torch.ones(3)}),
    ],
)
def test_linear_scan_names_a_bad_argument(error, message, args, kwargs):
    with pytest.raises(error, match=message):
        fuselet.linear_scan(*args, **kwargs)
