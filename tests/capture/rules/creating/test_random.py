import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fuselet

COUNT = 40_000
DRAWS = {
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "rand": lambda x: torch.rand(x.shape, device=x.device),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.5),
    "dropout": F.dropout,
}


def fused(fn):
    return fuselet.fuse(fn, strict=True)


def assert_rate(events, rate):
    assert abs(events.float().mean().item() - rate) < 5 * math.sqrt(rate * (1 - rate) / events.numel())


def assert_distributed(values, cdf, slack=0.0):
    """Kolmogorov and Smirnov's test, at a level of one in a million."""
    levels = cdf(values.flatten().double().sort().values.cpu())
    assert (levels - torch.linspace(0, 1, len(levels))).abs().max() < 2.7 / math.sqrt(len(levels)) + slack


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_uniform_and_normal_numbers(dtype, device):
    x = torch.empty(COUNT, dtype=dtype, device=device)
    uniform, normal = fused(lambda x: (torch.rand_like(x), torch.randn_like(x)))(x)
    assert uniform.dtype == normal.dtype == dtype
    assert uniform.min() >= 0 and uniform.max() < 1
    assert_distributed(uniform, lambda u: u, torch.finfo(dtype).eps)
    assert_distributed(normal, torch.special.ndtr, torch.finfo(dtype).eps)
    assert_rate(normal.abs() > 3, 0.0027)
    assert_rate((uniform < 0.5) == (normal < 0), 0.5)


def test_bernoulli_follows_each_probability(device):
    chances = torch.tensor([0, 0.05, 0.5, 0.9, 1], device=device)
    drawn = fused(torch.bernoulli)(chances[:, None].expand(5, COUNT))
    assert not drawn[0].any() and drawn[4].all()
    for row in (1, 2, 3):
        assert_rate(drawn[row], chances[row].item())


def test_dropout_drops_its_share_and_scales_the_rest(device):
    drop, x = fused(F.dropout), torch.rand(COUNT, device=device) + 1
    drop(x, 0.3)
    traces = fuselet.stats().traces
    for p in (0.01, 0.1, 0.5, 0.9):
        y = drop(x, p)
        assert_rate(y == 0, p)
        torch.testing.assert_close(y[y != 0], x[y != 0] / (1 - p))
    assert fuselet.stats().traces == traces
    assert drop(x, 0.0) is x
    assert drop(x, 0.5, False) is x
    assert not drop(x, 1.0).any()


def test_rrelu_draws_slopes_only_in_training(device):
    x, rrelu = torch.tensor([[-2.0], [3.0]], device=device).repeat(1, COUNT), fused(F.rrelu)
    torch.testing.assert_close(rrelu(x, 0.1, 0.5), F.rrelu(x, 0.1, 0.5))
    y = rrelu(x.requires_grad_(), 0.1, 0.5, training=True)
    assert_distributed(y[0].detach() / -2, lambda slope: (slope - 0.1) / 0.4)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)
    assert torch.equal(y[1], x[1])


def test_channel_dropout_drops_whole_channels(device):
    y = fused(F.dropout2d)(torch.ones(60, 50, 3, 2, device=device), 0.25)
    assert torch.equal(y, y[..., :1, :1].expand_as(y))
    assert_rate(y[..., 0, 0] == 0, 0.25)


@pytest.mark.parametrize("name", DRAWS)
def test_a_seed_repeats_the_draws_and_each_call_differs(name, device):
    draw, x = fused(DRAWS[name]), torch.ones(300, device=device)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(torch.stack([draw(x), draw(x)]))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert not torch.equal(*runs[0])


def test_masks_are_independent_across_draws_rows_and_calls(device):
    two_masks = fused(lambda x: (F.dropout(x) == 0, F.dropout(x) == 0))
    x = torch.ones(200, 200, device=device)
    (a, b), (later, _) = two_masks(x), two_masks(x)
    for left, right in [(a, b), (a, later), (b, later), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1]), (a, a.t())]:
        assert_rate((left == right)[torch.ones_like(left).triu(1)], 0.5)


def test_the_thread_count_does_not_change_the_draws():
    draw, x, threads = fused(torch.randn_like), torch.empty(300_001), torch.get_num_threads()
    runs = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            runs.append(draw(x))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*runs)


def test_backward_makes_the_mask_again_and_does_not_store_it(device):
    x, saved = torch.randn(64, 100, device=device, requires_grad=True), []
    drop = fused(lambda x: F.dropout(x.t(), 0.5).t())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = drop(x)
    drop(x)
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert torch.equal(gradient, (y != 0) * 2.0)
    assert all(t.data_ptr() == x.data_ptr() or t.numel() <= 2 for t in saved)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sees_the_same_mask_twice(reentrant, device):
    drop, x = fused(lambda x: F.dropout(x * x, 0.5)), torch.rand(999, device=device).add(1).requires_grad_()
    y = checkpoint(drop, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_rate(y == 0, 0.5)
    torch.testing.assert_close(x.grad, 2 * y / x)


def test_checkpointing_may_stop_a_second_trace_early(device):
    calls, x = [], torch.rand(99, device=device).add(1).requires_grad_()
    y = checkpoint(fused(lambda x: calls.append(0) or F.dropout(x * x)), x, use_reentrant=False)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y / x)


def test_a_generator_of_the_callers_gives_torchs_own_stream(device):
    def fn(x, generator):
        return torch.bernoulli(x / 2, generator=generator) + 1

    x = torch.ones(100, device=device)
    expected, actual = (f(x, torch.Generator(device).manual_seed(3)) for f in (fn, fuselet.fuse(fn)))
    assert torch.equal(actual, expected)


def test_each_replay_of_a_cuda_graph_draws_anew(device):
    if device != "cuda":
        pytest.skip("CUDA graphs")
    drop, x, graph = fused(F.dropout), torch.ones(COUNT, device=device), torch.cuda.CUDAGraph()
    drop(x)
    with torch.cuda.graph(graph):
        y = drop(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert_rate(first == y, 0.5)


@pytest.mark.parametrize("bad", [-0.5, 1.5, math.nan])
@pytest.mark.parametrize("draw", [torch.bernoulli, lambda p: torch.zeros_like(p).bernoulli_(p)])
def test_a_probability_out_of_range_raises_on_the_cpu(draw, bad):
    good, fn = torch.tensor([0.0, 1.0]), fuselet.fuse(lambda p: draw(p * 1) + 1)
    assert fn(good).tolist() == fn(good).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="p_in >= 0"):
        fn(torch.tensor([0.0, bad]))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_probability_out_of_range_asserts_on_cuda(good_calls):
    script = f"""
import torch, fuselet
fn, p = fuselet.fuse(lambda p: torch.bernoulli(p * 2) + 1, strict=True), torch.tensor([0, 0.5]).cuda()
for _ in range({good_calls}):
    assert fn(p).tolist() == [1, 2]
print("good", fuselet.stats().traces, flush=True)
fn(p + 0.25).cpu()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout.startswith(f"good {min(good_calls, 1)}")
    assert "device-side assert" in done.stderr and "p_in >= 0" in done.stderr + done.stdout
