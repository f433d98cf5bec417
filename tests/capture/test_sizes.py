"""Sizes and Python numbers are parameters: new ones add no trace, and pinned ones compile nothing."""

import json
import math
import statistics

import numpy as np
import pytest
import torch

import fuselet
from checks import assert_call_matches, traces


def count_traces(fn, calls, device, **options):
    fused = fuselet.fuse(fn, **options)
    with traces() as count:
        for args in calls:
            assert_call_matches(fused, fn, args, device=device)
    return count()


def test_a_thousand_learning_rates(device):
    step = fuselet.fuse(lambda p, g, lr, t: p - lr / (1 - 0.9**t) * g, strict=True)
    p, g = torch.randn(2, 7, device=device)
    with traces() as count:
        for t in range(1, 1001):
            torch.testing.assert_close(step(p, g, 1 / t, t), p - 1 / t / (1 - 0.9**t) * g)
    assert count() == 1


def test_a_thousand_lengths_through_the_rotary_code_of_transformers(device):
    rotary = pytest.importorskip("transformers.models.llama.modeling_llama").apply_rotary_pos_emb
    # It may be a module, which `fuse` would change for every other test.
    fused = fuselet.fuse(getattr(rotary, "forward", rotary), strict=True)
    with traces() as count:
        for n in range(2, 1002):
            q, k = (torch.randn(1, n, heads, 8, device=device).transpose(1, 2) for heads in (3, 2))
            cos, sin = torch.randn(2, 1, n, 8, device=device)
            for got, wanted in zip(fused(q, k, cos, sin), rotary(q, k, cos, sin)):
                assert torch.equal(got, wanted)
    assert count() == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.view(x.size(0) * 2, -1) + 1,
        lambda x: x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2).sum(-2),
        lambda x: x[:, : x.shape[1] // 2] * x[:, x.shape[1] // 2 :],
        lambda x: x.sum() / x.numel(),
        lambda x: x * x.shape[-1] ** -0.5,
        lambda x: (x + torch.arange(x.shape[1], device=x.device), x.shape, x.shape[0] + 1, x.stride(0) / 2),
        lambda x: x * 2 if x.shape[0] > 1 and x.dim() == 2 and x.is_contiguous() else x,
    ],
)
def test_arithmetic_on_sizes_stays_symbolic(fn, device):
    assert count_traces(fn, [(torch.randn(n, 2 * n + 4),) for n in (3, 4, 9, 5)], device, strict=True) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / math.sqrt(x.shape[0]),
        lambda x: x * len(x),
        lambda x: x * sum(range(x.size(0))),
        lambda x: x * len(str(x.shape[0] ** 2)),
        lambda x: x * {3: 1.0}.get(x.shape[0], 2.0),
        lambda x: x * x.shape.numel(),
        lambda x: x * (3 if type(x.shape[0]) is int else 4) * x.shape[0],
    ],
)
def test_a_size_that_python_has_seen_is_pinned_but_compiles_nothing(fn, device):
    fused = fuselet.fuse(fn, strict=True)
    assert_call_matches(fused, fn, (torch.randn(3, 8),), device=device)
    compiled = fuselet.stats().compiled
    for n in (4, 5, 3):
        assert_call_matches(fused, fn, (torch.randn(n, 8),), device=device)
    assert fuselet.stats().compiled == compiled


def test_a_branch_on_a_size_or_a_number_is_guarded(device):
    def fn(x, k):
        return x * k if x.shape[0] % 2 and k > 0 else x - k

    calls = [(torch.randn(n, 3), k) for n in (3, 4, 5, 6) for k in (1.0, -1.0, 2.0, math.nan)]
    assert count_traces(fn, calls, device, strict=True) == 3


@pytest.mark.parametrize("kind", [int, float, bool, np.float64, np.float32, np.int64])
def test_numbers_keep_their_types(kind, device):
    def fn(x, k):
        return x * k, isinstance(k, float), isinstance(k, int), type(k) is int, float(k + 1)

    count_traces(fn, [(torch.arange(4), kind(k)) for k in (1, 2, 0, 2)], device)


def test_python_raises_what_it_would_for_a_number(device):
    fused = fuselet.fuse(lambda x, k: x * (1 / k), strict=True)
    x = torch.ones(3, device=device)
    for _ in range(3):
        fused(x, 2.0)
    with pytest.raises(ZeroDivisionError):
        fused(x, 0.0)


def test_integers_beyond_64_bits(device):
    calls = [(torch.ones(3, dtype=torch.float64), n) for n in (3, 2**31, 2**40, 2**70)]
    count_traces(lambda x, n: x * float(n * n), calls, device, strict=True)


def test_a_number_that_eager_range_checks(device):
    fused = fuselet.fuse(lambda x, v: x.masked_fill(x > 0, v))
    x = torch.randn(4, device=device).half()
    for _ in range(3):
        fused(x, -1e4)
    with pytest.raises(RuntimeError, match="overflow"):
        fused(x, -1e9)


def test_an_attribute_that_keeps_changing_becomes_a_parameter(device):
    class Schedule:
        def __call__(self, x):
            return x * self.rate

    schedule, x = Schedule(), torch.randn(5, device=device)
    fused = fuselet.fuse(schedule, strict=True)
    with traces() as count:
        for schedule.rate in np.linspace(0, 1, 50).tolist():
            assert torch.equal(fused(x), x * schedule.rate)
            assert type(schedule.rate) is float
    assert count() == 2


def test_sizes_that_no_longer_broadcast_give_eagers_error(device):
    fused = fuselet.fuse(lambda a, b: a + b)
    for _ in range(3):
        fused(torch.ones(4, device=device), torch.ones(4, device=device))
    with pytest.raises(RuntimeError, match="must match"):
        fused(torch.ones(4, device=device), torch.ones(5, device=device))


def test_code_that_tests_types_sees_plain_ones(device):
    def describe(value):
        return 1 if type(value) in (int, torch.Tensor) else 2

    def fn(x, n):
        y = x + 1
        return y * describe(n) * describe(y * 2) * describe(x.shape[0]) if type(y) is torch.Tensor else x

    count_traces(fn, [(torch.randn(n), n) for n in (2, 3, 2)], device, strict=True)


@pytest.mark.parametrize("use", [lambda n: statistics.mean([n, 2]), lambda n: len(json.dumps({"n": n}))])
def test_code_that_refuses_symbolic_numbers_gets_plain_ones(use, device):
    def fn(x, n):
        return x * use(n) + use(x.shape[0])

    fused = fuselet.fuse(fn, strict=True)
    for n in (3, 44, 3, 44):
        assert_call_matches(fused, fn, (torch.randn(n, device=device), n))
    assert fuselet.explain(fn)(torch.randn(3, device=device), 3).fallback is None


def test_a_type_error_repeats_no_effect_and_pins_no_number(device):
    log, x = [], torch.zeros(3, device=device)
    for fn in (lambda x, n: x.add_(n) + len(n), lambda x, n: log.append(n) or len(n)):
        with pytest.raises(TypeError):
            fuselet.fuse(fn)(x, 1)
    assert (x.tolist(), log) == ([1, 1, 1], [1])

    fused = fuselet.fuse(lambda x, n, sizes: x * n * len(sizes), strict=True)
    with pytest.raises(TypeError):
        fused(x, 2, None)
    with traces() as count:
        assert [fused(x, n, "ab")[0] for n in (2, 3, 4)] == [4, 6, 8]
    assert count() == 1


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int32])
def test_numpy_numbers_keep_their_types(kind, device):
    def fn(x, s):
        twice = s + s
        return x * s, torch.tensor(twice), torch.tensor([s, s]), twice, isinstance(s, np.generic)

    fused = fuselet.fuse(fn)
    for value in (2, 3, 2, 3):
        assert_call_matches(fused, fn, (torch.randn(3, device=device), kind(value)))


def test_a_type_in_a_message_pins_nothing(device):
    def fn(x, n):
        if n < 0:
            raise ValueError(f"{type(n).__name__} or {type(x)}")
        return x * n

    assert count_traces(fn, [(torch.randn(n), n) for n in (2, 3, 4)], device, strict=True) == 1


@pytest.mark.parametrize(
    "step",
    [lambda n, k: n // 2 + k, lambda n, k: n // 2 + n % 3 + k, lambda n, k: (n - k) * (n - k) % 7 + k],
    ids=["deep", "branching", "squaring"],
)
def test_a_long_loop_over_ints_stays_quick(step, device):
    def fn(x, n, k):
        for _ in range(400):
            n = step(n, k)
        return x * n

    fused, x = fuselet.fuse(fn, strict=True), torch.ones(2, device=device)
    for numbers in [(7, 5), (9, 5), (11, 4), (11, 4)]:
        assert torch.equal(fused(x, *numbers), fn(x, *numbers))


def test_very_many_lengths_are_joined_by_torch(device):
    def joined(pieces):
        return torch.cat(pieces) * 2

    pieces = [torch.randn(3, device=device) for _ in range(300)]
    assert "more than 256 tensors whose lengths may differ" in str(fuselet.explain(joined)(pieces))
    assert torch.equal(fuselet.fuse(joined)(pieces), joined(pieces))
    with pytest.raises(fuselet.NotFusable, match="more than 256 tensors"):
        fuselet.fuse(joined, strict=True)(pieces)
    stacked = fuselet.fuse(lambda pieces: torch.stack(pieces) * 2, strict=True)(pieces)
    assert torch.equal(stacked.flatten(), joined(pieces))
