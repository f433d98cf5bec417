"""An adapter's thin products for many rows, on the skinny kernels."""

import pytest
import torch
import torch.nn.functional as F

from fuselet.ops.adapted import adapted_linear
from product_checks import exactly, integers, launches

SHAPES = {"x": (3, 401, 70), "weight": (50, 70), "bias": (50,), "a": (5, 70), "b": (50, 5)}


def kernels(x, weight, bias, a, b, kept):
    return adapted_linear(x, weight, bias, (a, b, 0.5, None if kept is None else x * kept, None))


def formula(x, weight, bias, a, b, kept):
    return F.linear(x, weight, bias) + (x if kept is None else x * kept) @ a.T @ b.T * 0.5


def leaves(trained=SHAPES):
    found = [integers(*shape, dtype=torch.float32, most=1) for shape in SHAPES.values()]
    return [x.requires_grad_(name in trained) for name, x in zip(SHAPES, found)]


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize(("trained", "count"), [(SHAPES, 4), (["a", "b"], 4), (["x", "a"], 3), (["b"], 0)])
def test_results_and_gradients(trained, count, drops):
    def results(fn, tensors):
        y = fn(*tensors, kept)
        return y, *torch.autograd.grad(y, [x for x in tensors if x.requires_grad], grad.to(y.dtype))

    tensors, grad = leaves(trained), integers(3, 401, 50, most=1)
    kept = torch.rand(SHAPES["x"]) < 0.5 if drops else None
    with launches() as found:
        got = results(kernels, tensors)
    assert found.count("matmul") == count
    wanted = results(formula, [exactly(x).requires_grad_(x.requires_grad) for x in tensors])
    assert all(torch.equal(mine.double(), exact) for mine, exact in zip(got, wanted, strict=True))


def test_second_and_batched_gradients():
    def results(fn, tensors):
        y = fn(*tensors, None).relu_()
        batched = torch.autograd.grad(y, tensors, grads.to(y.dtype), retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y, tensors, grads[0].to(y.dtype), create_graph=True)
        return *batched, *torch.autograd.grad(sum(x.sum() for x in first), tensors, materialize_grads=True)

    tensors, grads = leaves(), integers(2, 3, 401, 50, most=1)
    wanted = results(formula, [exactly(x).requires_grad_() for x in tensors])
    for mine, exact in zip(results(kernels, tensors), wanted, strict=True):
        assert torch.equal(mine.double(), exact)
