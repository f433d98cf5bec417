"""What the tests of list kernels share."""

from contextlib import contextmanager
from unittest import mock

import torch

from fuselet.api.foreach import Foreach
from fuselet.runtime.lists.launches import Queue

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

# Around the ends of a vector, of a block's round and of a piece, on both targets.
SHAPES = [(3,), (5, 7), (1025,), (4, 1, 2, 3), (4096,), (8195,), (2, 8192), (16385,), (3, 11111)]


def randoms(device, shapes=SHAPES, dtypes=(torch.float32,)):
    return [torch.randn(shape).to(device, dtypes[n % len(dtypes)]) for n, shape in enumerate(shapes)]


def clones(tensors):
    return [x.detach().clone() for x in tensors]


def parameters(values, grads=None):
    params = [torch.nn.Parameter(x) for x in clones(values)]
    set_grads(params, grads or [])
    return params


def set_grads(params, grads, scale=1):
    for p, grad in zip(params, grads):
        p.grad = None if grad is None else (grad * scale).to(p.dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextmanager
def launches(*, loops=False):
    """Gives the list stages that the block launches. Unless it `loops`, no item may run on its own."""
    stages, run = [], Queue.run

    def counting(queue, loaded, table, work):
        stages.extend((each.stage.over, work.elements) for each in loaded)
        run(queue, loaded, table, work)

    with (
        mock.patch.object(Queue, "run", counting),
        mock.patch.object(Foreach, "_one", autospec=True, side_effect=Foreach._one) as one,
    ):
        yield stages
    assert one.called if loops else stages and not one.called


def passes_over(stages, tensors):
    """How many times the stages went through as many elements as `tensors` have."""
    return sum(elements for over, elements in stages if over == "pieces") // sum(x.numel() for x in tensors)


@contextmanager
def no_synchronisation(device):
    """On the CPU, nothing may read a tensor's value into Python."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    refuse = mock.Mock(side_effect=AssertionError("the host read a tensor"))
    try:
        with mock.patch.multiple(torch.Tensor, item=refuse, __bool__=refuse, __float__=refuse):
            yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
