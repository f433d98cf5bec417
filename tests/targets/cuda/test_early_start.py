"""A kernel that starts before the last has ended still sees all that came before it, and spoils none."""

import pytest
import torch

import fuselet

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
    assert torch.equal(result, chain(shuffle, torch.nn.functional.linear, x, weight))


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
