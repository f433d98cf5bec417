import math

import pytest
import torch

import fuselet
import gpu_emulator
from checks import assert_matches_eager


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("length", "k"), [(1, 1), (8, 2), (61, 8), (40, 40), (700, 9), (3001, 1), (20_011, 64)]
)
def test_it_is_the_start_of_a_stable_sort(dtype, length, k, device):
    x = (torch.randn(3, length) * 20).round()
    if dtype.is_floating_point:
        x[0, ::7], x[0, 1::5], x[1, ::3], x[2] = math.nan, math.inf, -math.inf, x[2] * 0
    x, largest = x.to(dtype), length != 700
    values, indices = fuselet.fuse(lambda x: x.topk(k, largest=largest), strict=True)(x.to(device))
    expected = x.sort(descending=largest, stable=True)
    assert torch.equal(indices.cpu(), expected.indices[:, :k])
    torch.testing.assert_close(values.cpu(), expected.values[:, :k], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("length", "k"), [(16, 2), (500, 20)])
def test_routing_and_its_gradient(length, k, device):
    def route(x):
        weights, experts = x.softmax(-1).topk(k)
        return weights / weights.sum(-1, keepdim=True), experts

    assert_matches_eager(route, torch.randn(2, 5, length, requires_grad=True), device=device)


def after_a_product(x):
    best = (x[:, :4] @ x[:4]).topk(9)
    return best.values * x.gather(1, best.indices), best.values.topk(9, largest=False).indices


def written_afterwards(x):
    values, indices = x.mul_(2).topk(10)
    return values, x.scatter_(1, indices, 0.0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.T.topk(9),
        lambda x: x[::2, 3:70].topk(12),
        lambda x: x[:1].expand(3, -1).topk(12),
        lambda x: x.view(4, 3, -1).transpose(0, 1).topk(9),
        lambda x: (x[0].topk(30), (-x).topk(30, largest=False)),
        after_a_product,
        written_afterwards,
    ],
    ids=["turned", "sliced", "expanded", "three dims", "two", "after a product", "written afterwards"],
)
def test_views_and_neighbours(fn, device):
    assert_matches_eager(fn, torch.randn(12, 100), device=device)


def test_higher_and_batched_gradients(device):
    def results(fn):
        (first,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
        batched = torch.autograd.grad(fn(x), x, grads, is_grads_batched=True)
        return first, torch.autograd.grad(first.sum(), x), batched

    def fn(x):
        return x.sin().topk(12).values.square()

    x, grads = torch.randn(3, 90, device=device, requires_grad=True), torch.randn(2, 3, 12, device=device)
    torch.testing.assert_close(*map(results, (fuselet.fuse(fn, strict=True), fn)))


def test_a_gpu_ranks_by_counting():
    x = torch.randn(2, 700).bfloat16()
    with gpu_emulator.emulated():
        indices = fuselet.fuse(lambda x: x.topk(9).indices, strict=True)(x)
    assert torch.equal(indices, x.argsort(descending=True, stable=True)[:, :9])
