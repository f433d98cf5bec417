import pytest
import torch
import torch.nn.functional as F

from checks import assert_matches_eager

OPTIONS = [
    {"scale_factor": 2},
    {"scale_factor": (3.0, 1.0), "mode": "nearest-exact"},
    {"scale_factor": 0.5},
    {"scale_factor": 1.7},
    {"size": (11, 4)},
    {"size": 1},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_nearest_interpolation(options, memory_format, device):
    x = torch.randn(2, 3, 7, 10).contiguous(memory_format=memory_format).requires_grad_()
    assert_matches_eager(lambda x: F.interpolate(x, **options), x, device=device, exact=True)
