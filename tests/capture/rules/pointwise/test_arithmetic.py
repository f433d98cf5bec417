import pytest
import torch

from checks import assert_matches_eager

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@HALVES
def test_the_neighbours_of_every_half_value(dtype, device):
    directions = torch.tensor([[torch.inf], [-torch.inf], [0.0], [-0.0], [torch.nan]], dtype=dtype)
    assert_matches_eager(torch.nextafter, every_value(dtype), directions, device=device, exact=True)


@HALVES
def test_single_operations_on_halves_give_eagers_bits(dtype, device):
    def fn(x, y):
        return (
            x + y,
            x - y,
            x * y,
            x / y,
            x * 0.1,
            x / 3,
            x + 0.1,
            0.1 - x,
            3 / x,
            x * y + x,
            x * y[7],
            x / y[7],
        )

    x = every_value(dtype)
    assert_matches_eager(fn, x, x[torch.randperm(len(x))], device=device, exact=True)
