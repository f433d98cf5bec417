"""A float32 adapter's products from bfloat16 parts."""

import pytest
import torch

from fuselet.ops import split_products


@pytest.mark.parametrize("create_graph", [False, True])
def test_it_is_as_accurate_as_float32(create_graph, device):
    if device == "cuda" and torch.__version__ < "2.8":
        pytest.skip("this torch has no float32 result for bfloat16 factors")
    x, base, grad = (torch.randn(64, n, device=device).bfloat16() for n in (48, 40, 40))
    a, b = torch.randn(4, 48, device=device), torch.randn(40, 4, device=device)
    # Two ranks that nearly cancel leave nothing of factors that were rounded.
    a[1], b[:, 0] = a[0] * (1 + 2**-12), b[:, 0] * 4096
    b[:, 1] = -b[:, 0]

    def results(add, dtype):
        inputs = [t.detach().to(dtype or t.dtype).requires_grad_() for t in (base, x, a, b)]
        y = add(inputs[0].clone(), *inputs[1:], 0.3)
        return y, *torch.autograd.grad(y, inputs, grad.to(y.dtype), create_graph=create_graph)

    def formula(out, x, a, b, scale):
        return out.add_(x.to(a.dtype) @ a.T @ b.T * scale)

    found = (
        results(split_products.add_low_rank, None),
        results(formula, None),
        results(formula, torch.float64),
    )
    for got, eager, exact in zip(*found, strict=True):
        assert got.dtype == eager.dtype
        assert (got - exact).norm() <= 3 * (eager - exact).norm()
