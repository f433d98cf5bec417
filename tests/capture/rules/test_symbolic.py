"""A rule keeps sizes and Python numbers as symbols: new values of them add no trace."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuselet
from checks import assert_call_matches

OF_SIZES = {
    "chunks": lambda x: math.prod(x.chunk(4, -1)),
    "split": lambda x: torch.sub(*x.split(x.shape[1] // 2, 1)),
    "rotate_half": lambda x: torch.cat([-x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1),
    "interleave": lambda x: torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(-2),
    "differences": lambda x: x[1:] - x[:-1],
    "last_row": lambda x: x[-1] * 2,
    "heads": lambda x: x.view(x.shape[0], 4, -1).transpose(0, 1).contiguous(),
    "flat": lambda x: x.t().reshape(-1) * 2,
    "scaled_by_width": lambda x: x * x.size(-1) ** -0.5 / x.numel(),
    "positions": lambda x: x + torch.arange(x.shape[1], device=x.device),
    "causal": lambda x: x.masked_fill(x.new_ones(x.shape, dtype=torch.bool).triu(1), -math.inf).softmax(-1),
    "norms": lambda x: F.layer_norm(x, x.shape[-1:]) + F.rms_norm(x, [x.shape[-1]]) + F.normalize(x),
    "moments": lambda x: x.var(1) + x.mean(1) + x.logsumexp(1) + x.argmax(1),
    "pad_flip_roll": lambda x: F.pad(x, (1, 2)).flip(0).roll(1, 1),
    "repeats": lambda x: x.repeat_interleave(2, 0) + x.repeat(2, 1),
    "leading_size": lambda x: x[:1].expand(x.shape[0], -1) + x.new_ones(x.shape[0], 1),
    "glu": lambda x: F.glu(x),
}

OF_NUMBERS = {
    "arithmetic": lambda x, a: (a - x) * a / (a + 1) + x.add(x, alpha=-a),
    "adam": lambda x, a: x.lerp(x * x, 1 - a).addcdiv(x, x.abs() + a, value=-a).addcmul(x, x, value=a),
    "bounds": lambda x, a: x.clamp(-a, a) + F.hardtanh(x, -a, a) + F.softshrink(x, a),
    "choices": lambda x, a: torch.where(x > a, a, x).masked_fill(x < -a, -a),
    "slopes": lambda x, a: F.leaky_relu(x, a) + F.elu(x, a) + F.softplus(x, a),
    "fills": lambda x, a: torch.full_like(x, a) * F.pad(x[:, 1:], (1, 0), value=a),
    "eps": lambda x, a: F.layer_norm(x, x.shape[-1:], eps=a) + F.normalize(x, eps=a),
}


def traces_after_the_first_call(fn, calls, device):
    fused = fuselet.fuse(fn, strict=True)
    counts = []
    for args in calls:
        assert_call_matches(fused, fn, args, device=device, rtol=1e-4, atol=1e-5)
        counts.append(fuselet.stats().traces)
    return counts[-1] - counts[0]


@pytest.mark.parametrize("name", OF_SIZES)
def test_new_sizes_add_no_trace(name, device):
    calls = [(torch.randn(shape, requires_grad=True),) for shape in [(5, 24), (7, 16), (6, 28), (12, 12)]]
    assert traces_after_the_first_call(OF_SIZES[name], calls, device) == 0


@pytest.mark.parametrize("name", OF_NUMBERS)
def test_new_numbers_add_no_trace(name, device):
    calls = [(torch.randn(4, 9, requires_grad=True), number) for number in (0.3, 0.01, 0.75, 1.0, 2.5)]
    assert traces_after_the_first_call(OF_NUMBERS[name], calls, device) == 0


def test_new_offsets_add_no_trace(device):
    def fn(table, start, length):
        return table[start : start + length] + table.narrow(0, start + 1, length) * table[start]

    calls = [(torch.randn(20, 3), start, length) for start, length in [(2, 5), (7, 3), (4, 9)]]
    assert traces_after_the_first_call(fn, calls, device) == 0


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (lambda x, n: x[:, :n] * 2, [3, 6, 9, 1, 0, -2, -9]),
        (lambda x, n: x[:, n:] * 2, [3, 0, 6, 9, -1, -9]),
        (lambda x, n: [piece * 2 for piece in x.split(n, 1)], [2, 3, 4, 6, 7]),
        (lambda x, n: x.roll(n, 1), [2, 0, -2, 6, 15, -15]),
        (lambda x, n: F.pad(x, (n, 1)), [2, 1, 0, -2]),
        (lambda x, n: x.sum(n), [1, 0, -1]),
        (lambda x, n: x.abs() ** n, [2.0, 0.5, 3.0, 0.0, 1.5, 2]),
        (lambda x, n: x.clamp(min=n), [0.5, math.nan, math.inf]),
    ],
)
def test_a_number_that_changes_the_meaning_is_guarded(fn, values, device):
    fused = fuselet.fuse(fn)
    for value in values:
        assert_call_matches(fused, fn, (torch.randn(4, 6), value), device=device, strict=False)
