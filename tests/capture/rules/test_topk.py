import math

import pytest
import torch

import fuselet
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
