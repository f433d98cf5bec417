"""A kernel that starts before the last has ended still sees all that came before it, and spoils none."""

import pytest
import torch
import torch.nn.functional as F

import fuselet
from transformer_parts import feed_forward

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

ROUNDS = 40


def shuffle(x, total):
    """Each block reads what other blocks wrote, and there are three launches."""
    y = (x.flip(0) + total) % 7
    return y - y.amax(0), y.sum() % 5


def chain(step, linear, x, weight):
    total = x.new_ones(())
    for _ in range(ROUNDS):
        x, total = step(x, total)
        x[:1] = linear(x[-1:], weight) % 3
    return x


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("rows", [8, 3000])
def test_a_chain_of_dependent_kernels(rows, replayed):
    x, weight = (torch.randint(3, (count, 256), device="cuda").float() for count in (rows, 256))
    step, graph = fuselet.fuse(shuffle, strict=True), torch.cuda.CUDAGraph()
    chain(step, fuselet.linear, x, weight)
    if replayed:
        with torch.cuda.graph(graph):
            result = chain(step, fuselet.linear, x, weight)
        graph.replay()
    else:
        torch.cuda._sleep(10**8)  # so that the launches queue up
        result = chain(step, fuselet.linear, x, weight)
    assert torch.equal(result, chain(shuffle, F.linear, x, weight))


@pytest.mark.parametrize("replayed", [False, True])
def test_a_kernel_waits_for_copies_and_for_other_streams(replayed):
    add = fuselet.fuse(lambda total, x: total.add_(x.flip(0)), strict=True)
    ones, side, graph = torch.ones(2**22).pin_memory(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    total, x = torch.zeros(2, 2**22, device="cuda")

    def work():
        x.zero_()
        add(total, x)
        x.copy_(ones, non_blocking=True)
        add(total, x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**6)
            x.fill_(2)
        torch.cuda.current_stream().wait_stream(side)
        add(total, x)

    work()
    if replayed:
        with torch.cuda.graph(graph):
            work()
    for _ in range(ROUNDS - 1):
        graph.replay() if replayed else work()
    assert total.eq(3 * ROUNDS).all()


@pytest.mark.parametrize("rows", [1, 12])
def test_a_decoding_step_gives_the_same_bits_however_its_kernels_overlap(rows):
    """Each lets the next start at once, even one of BLAS's. The mask and x are written over and over."""

    def layer(x, gain, caches, mask, query, *weights):
        mask.copy_(F.linear(x, weights[0]).view(mask.shape) > 0)
        q = F.linear(x, query).view(len(x), 4, 1, 64)
        x += F.scaled_dot_product_attention(q, *caches, mask, enable_gqa=True).flatten(1)
        return feed_forward(x, gain, *weights[1:])

    def step(pause):
        x = start.clone()
        for _ in range(ROUNDS):
            x = fused(x, *args)
            pause()
            x = torch.addmm(x, x, args[3], alpha=0.1).tanh()
        return x

    def make(*shape):
        return torch.randn(shape, device="cuda").div(16 if len(shape) == 2 else 1).bfloat16()

    start, fused, graph = make(rows, 256), fuselet.fuse(layer, strict=True), torch.cuda.CUDAGraph()
    mask, shapes = (
        torch.ones(rows, 1, 1, 1024, dtype=torch.bool, device="cuda"),
        [(256, 256), (1024, 256), (2048, 256), (2048, 256), (256, 2048)],
    )
    args = make(256), [make(rows, 2, 1024, 64) for _ in range(2)], mask, *(make(*shape) for shape in shapes)
    expected = step(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        result = step(lambda: None)
    for _ in range(5):
        graph.replay()
        assert torch.equal(result, expected)
