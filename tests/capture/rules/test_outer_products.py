import pytest
import torch

from checks import assert_matches_eager

SHAPES = {
    "i,j->ij": [(5,), (70,)],
    "bi,bj->jbi": [(3, 5), (3, 40)],
    "...d,d->...d": [(2, 50, 6), (6,)],
    "i,j,k": [(2,), (3,), (4,)],
    "bhd,bh->bhd": [(2, 3, 4), (1, 3)],
}


@pytest.mark.parametrize("equation", SHAPES)
def test_an_einsum_that_sums_nothing_is_a_map(equation, device):
    operands = [torch.randn(shape, requires_grad=True) for shape in SHAPES[equation]]
    assert_matches_eager(lambda *xs: torch.einsum(equation, *xs), *operands, device=device, kernels=1)
