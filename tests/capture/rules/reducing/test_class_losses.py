import math

import pytest
import torch
import torch.nn.functional as F

import fuselet
from checks import assert_matches_eager
from fuselet.bench.meters import PEAK_MEMORY


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("is_soft", [False, True])
def test_cross_entropy_with_every_option(reduction, is_soft, device):
    def loss(x, target, weight):
        ignored = -100 if is_soft else 2
        return F.cross_entropy(
            x, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=0.1
        )

    x = torch.randn(6, 5, 3, requires_grad=True)
    target = torch.rand_like(x).requires_grad_() if is_soft else torch.randint(5, (6, 3))
    assert_matches_eager(loss, x, target, torch.rand(5), device=device)
    wide = x.double(), target.double() if is_soft else target, torch.rand(5).double()
    assert torch.autograd.gradgradcheck(fuselet.fuse(loss, strict=True), wide, fast_mode=True)


def test_cross_entropy_needs_no_memory_but_its_gradient(device):
    x = torch.randn(64, 5000, device=device).bfloat16().requires_grad_()
    labels = torch.randint(5000, (64,), device=device)
    loss = fuselet.fuse(lambda x, labels: F.cross_entropy(x.float(), labels), strict=True)
    peak = PEAK_MEMORY.sampler(lambda: torch.autograd.grad(loss(x, labels), x), torch.device(device))()
    assert peak < 1.05 * x.nbytes


def softmaxes(x, labels):
    return F.cross_entropy(x, labels, reduction="none"), x.logsumexp(1), x.softmax(1)


@pytest.mark.parametrize("length", [2**15 + 8, 2**18 + 1])
def test_a_long_row_takes_an_online_softmax(length, device):
    x = torch.randn(6, length) * 3
    x[1, :9000], x[2], x[3, -1], x[4, 7], x[5] = -math.inf, -math.inf, math.inf, math.nan, 3e7
    labels = torch.randint(9000, length, (6,))
    got = fuselet.fuse(softmaxes, strict=True)(x.to(device), labels.to(device))
    alone = fuselet.fuse(lambda *args: softmaxes(*args)[:2], strict=True)(x.to(device), labels.to(device))
    wanted = softmaxes(x.double(), labels)
    for ours, exact in zip(got + alone, wanted + wanted[:2], strict=True):
        torch.testing.assert_close(ours.cpu(), exact.float(), rtol=1e-5, atol=1e-12, equal_nan=True)
    report = fuselet.explain(lambda x: x.logsumexp(1))(x.to(device))
    assert not any("pieces" in kernel.name for kernel in report.kernels)
