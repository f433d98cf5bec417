"""Weights that are a code times a scale have eager's bits, though they are rounded in another way."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fuselet
from fuselet.ir import dtypes
from fuselet.targets.cpu.kernels.product.scaled_codes import rounded_product
from lanes import HOST_FEATURES, run

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def every_value(dtype):
    return torch.arange(2**16).to(torch.int16).view(dtype)


@pytest.mark.skipif(not HOST_FEATURES, reason="needs FMA")
def test_every_code_and_scale_rounds_as_eager_does_or_is_not_finite(dtype):
    half = getattr(dtypes, str(dtype).removeprefix("torch."))
    # Those of int8, of uint8, and the longest that the type holds.
    most = 2 << half.mantissa_bits
    codes, scales = torch.tensor([*range(-128, 257), most - 3, 1 - most]).to(dtype), every_value(dtype)
    for part, bound in ((codes[:-2], 256), (codes[-2:], most)):
        pairs = [x.float().flatten().numpy() for x in torch.broadcast_tensors(part[:, None], scales)]
        ours = run(lambda c, s, bound=bound: rounded_product(c, s, half, bound), *pairs).reshape(
            len(part), -1
        )
        is_finite = np.isfinite(ours)
        assert ((ours == (part[:, None] * scales).float().numpy()) | ~is_finite).all()
        assert is_finite[:, (scales.abs() < (31 if dtype == torch.float16 else 2.0**100)).numpy()].all()


WEIGHTS = {
    "signed": lambda codes, s: codes.view(torch.int8).to(s.dtype) * s,
    "in float32": lambda codes, s: (s.float() * ((codes & 15).float() - 8)).to(s.dtype),
    "with an offset": lambda codes, s: codes.to(s.dtype) * s - s,
    "clamped": lambda codes, s: (codes.to(s.dtype) * s).clamp(-3, 3),
    "sign of zero": lambda codes, s: (codes.to(s.dtype) * s).reciprocal(),
    "long codes": lambda codes, s: ((codes.float() * 1001 + 1) * s.float()).to(s.dtype),
    "wide scales": lambda codes, s: (codes.float() * (s.float() * 1.001)).to(s.dtype),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_product_has_eagers_weights_for_any_scale(dtype, name):
    """Each column repeats one code, and x picks one weight, so that infinities show."""
    scales = every_value(dtype)[:, None]
    codes = torch.randint(256, (2**16, 1), dtype=torch.uint8).repeat(1, 32)
    x = F.one_hot(torch.tensor([5]), 32).to(dtype) + torch.tensor([[0.0], [2.0**-14]]).to(dtype)

    def fn(x, codes, scales):
        return F.linear(x, WEIGHTS[name](codes, scales))

    (kernel,) = fuselet.explain(fn)(x, codes, scales).kernels
    assert "weights: " in kernel.description
    stored = fuselet.linear(x, WEIGHTS[name](codes, scales))
    torch.testing.assert_close(fuselet.fuse(fn)(x, codes, scales), stored, rtol=0, atol=0, equal_nan=True)
