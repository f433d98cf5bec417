import pytest

from random_graphs import check_seed


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_kernels_agree_with_the_interpreter(first, device):
    for seed in range(first, first + 20):
        check_seed(seed, device)
