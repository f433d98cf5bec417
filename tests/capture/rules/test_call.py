import torch

from checks import assert_matches_eager


def test_a_scalar_tensor_made_of_numbers_joins_an_op_on_any_device(device):
    def fn(x):
        scale = torch.tensor(x.shape[-1] ** 0.5, dtype=x.dtype)
        return x * scale, torch.where(x > 0, x, -scale)

    assert_matches_eager(fn, torch.randn(3, 7, requires_grad=True), device=device, kernels=1)
