"""Result dtypes come from the installed torch: its promotion, its default dtype and its autocast lists."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import fuselet
from checks import assert_call_matches, assert_matches_eager

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64]


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(DTYPES, 2)), ids=str)
def test_promotion_of_tensors_and_single_values(first, second, device):
    def fn(x, y):
        return x + y, x * y[0], x[0] * y, x / y, x < y, torch.where(x > 1, x, y), torch.cat([x, y])

    x, y = torch.arange(7).to(first), torch.arange(3, 10).to(second)
    assert_matches_eager(fn, x, y, device=device, exact=True)


def test_the_default_dtype_is_followed(device):
    def fn(counts):
        return counts / 3, counts.sqrt(), counts + torch.ones(5, device=counts.device)

    fused, counts = fuselet.fuse(fn, strict=True), torch.arange(5)
    try:
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            torch.set_default_dtype(dtype)
            assert_call_matches(fused, fn, (counts,), device=device)
    finally:
        torch.set_default_dtype(torch.float32)


UNDER_AUTOCAST = {
    "pointwise": lambda x, w: (
        x * 2,
        x + w,
        F.gelu(x),
        x.exp(),
        x.pow(2),
        x.abs().rsqrt(),
        1 / x,
        x ** w.round(),
    ),
    "softplus": lambda x, w: (F.softplus(x), torch.square(x), 2**x, F.prelu(x, w)),
    "reductions": lambda x, w: (x.sum(1), x.mean(1), x.prod(1), x.norm(dim=1), x.var(1), x.logsumexp(1)),
    "softmax": lambda x, w: (x.softmax(1), F.log_softmax(x, 1), F.softmin(x, 1)),
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "group_norm": lambda x, w: F.group_norm(x, 2, w, w),
    "normalize": lambda x, w: F.normalize(x),
    "promoting": lambda x, w: (torch.cat([x, w[None]]), torch.addcmul(x, x, w), torch.atan2(x, w)),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_autocast_gives_eagers_dtypes(name, device):
    fn, fused = UNDER_AUTOCAST[name], fuselet.fuse(UNDER_AUTOCAST[name], strict=True)
    x, w = torch.randn(3, 8, device=device, dtype=torch.bfloat16), torch.randn(8, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_call_matches(fused, fn, (x, w), rtol=2e-2, atol=2e-2)
    assert_call_matches(fused, fn, (x.float(), w))
