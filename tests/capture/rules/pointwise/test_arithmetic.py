import pytest
import torch

import fuselet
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


@pytest.mark.parametrize(
    ("fn", "at", "slopes"),
    [
        (lambda x: torch.nn.functional.gelu(x, approximate="tanh"), [-1e18, -1e14, 1e14, 1e18], [0, 0, 1, 1]),
        (torch.sinc, [1e-44, -1e-40, 0], [0, 0, 0]),
        (lambda x: x.lerp(torch.ones_like(x), 0.99999), [1, 2], [1e-5, 1e-5]),
    ],
    ids=["gelu", "sinc", "lerp"],
)
def test_gradients_at_the_ends_of_a_range(fn, at, slopes, device):
    x = torch.tensor(at, dtype=torch.float32, device=device, requires_grad=True)
    fuselet.fuse(fn, strict=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.new_tensor(slopes), rtol=1e-6, atol=0)
