import pytest
import torch

import fuselet
from checks import assert_matches_eager

TYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", TYPES)
def test_casts_give_eagers_bits(dtype, device):
    halves = torch.arange(65536, dtype=torch.int32).to(torch.int16).view(torch.float16).float()
    x = torch.cat([halves * scale for scale in (1, 1e4, 1 + 2**-20, 1e-3)]).to(device)
    x = x[~x.isnan()]
    narrow = fuselet.fuse(lambda x: x.to(dtype), strict=True)
    assert torch.equal(narrow(x).view(torch.uint8), x.to(dtype).view(torch.uint8))
    assert narrow(torch.full((3,), torch.nan, device=device)).float().isnan().all()
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(dtype)
    widened = fuselet.fuse(lambda x: x.float(), strict=True)(codes)
    torch.testing.assert_close(widened, codes.float(), rtol=0, atol=0, equal_nan=True)


def test_fake_quantisation_and_its_gradient(device):
    def quantise(x):
        scale = x.detach().abs().amax() / 400
        return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale

    assert_matches_eager(quantise, torch.randn(9, 33, requires_grad=True), device=device)
