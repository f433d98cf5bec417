"""Past each limit in the guide, the answer is still torch's."""

import pytest
import torch

import fuselet
from fuselet.capture import tracer
from fuselet.capture.python import guards


def test_too_many_torch_calls(device, monkeypatch):
    def count_up(x):
        for _ in range(12):
            x = x.add_(1) * 1
        return x

    monkeypatch.setattr(tracer, "MOST_CALLS", 10)
    fused, inputs = fuselet.fuse(count_up), torch.zeros(3, 2, device=device)
    with pytest.warns(fuselet.FallbackWarning, match="more than 10 torch calls"):
        assert [fused(x).tolist() for x in inputs] == [[12, 12]] * 3
    assert inputs.eq(1).all()
    with pytest.raises(fuselet.NotFusable, match="more than 10 torch calls"):
        fuselet.fuse(count_up, strict=True)(inputs[0])


def test_too_many_values_read(device, monkeypatch):
    monkeypatch.setattr(guards, "MOST_LOADS", 50)
    table = [[0.0] for _ in range(50)]
    fused, x = fuselet.fuse(lambda x: x + sum(row[0] for row in table)), torch.zeros(2, device=device)
    with pytest.warns(fuselet.FallbackWarning, match="more than 50 Python values"):
        for value in (1.0, 1.0, 1.0, 2.0):
            table[-1][0] = value
            assert fused(x).tolist() == [value] * 2


def test_a_result_that_is_nested_past_pythons_recursion_limit(device):
    def wrapped(x):
        result = x + 1
        for _ in range(2000):
            result = [result]
        return result

    fused = fuselet.fuse(wrapped, strict=True)
    for value in (0.0, 1.0, 2.0):
        result = fused(torch.full((2,), value, device=device))
        for _ in range(2000):
            (result,) = result
        assert (type(result), result.tolist()) == (torch.Tensor, [value + 1] * 2)


def test_as_many_dims_as_torch_takes(device):
    most = 64 if device == "cpu" else 25
    order = [(7 * dim + 3) % most for dim in range(most)]

    def shuffled(x, y):
        return (x.permute(order) * y).sum(list(range(0, most, 2)))

    x = torch.randint(9, [2] * 18 + [1] * (most - 18), device=device)
    y = torch.randint(9, x.permute(order).shape, device=device)
    assert torch.equal(fuselet.fuse(shuffled, strict=True)(x, y), shuffled(x, y))


def test_a_thousand_arguments(device):
    fused = fuselet.fuse(lambda *terms: sum(terms), strict=True)
    for _ in range(2):
        terms = torch.randint(9, (1000, 4), device=device)
        assert torch.equal(fused(*terms), terms.sum(0))
