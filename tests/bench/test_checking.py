import pytest
import torch

from fuselet.bench.checking import Mismatch, compare


def with_one_element(x, value):
    x = x.clone()
    x[17] = value
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_passes(dtype):
    x = torch.randn(10_000, dtype=torch.float64)
    compare([x.to(dtype), (torch.arange(3), torch.empty(0))], [x, (torch.arange(3), torch.empty(0))])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: with_one_element(x, float("nan")),
        lambda x: with_one_element(x, x[17] + 1),
        lambda x: x * 1.05,
        lambda x: x[1:],
        lambda x: (x, x),
        lambda x: x.long(),
    ],
    ids=["one NaN", "one wrong value", "all a little off", "shape", "count", "integers"],
)
def test_a_wrong_result_is_refused(spoil):
    x = torch.randn(100_000)
    with pytest.raises(Mismatch):
        compare(spoil(x.bfloat16()), x)
