"""Inputs, references and canaries for the tests of the embedding."""

import contextlib

import pytest
import torch

import fuselet
import gpu_emulator
from fuselet.ops import embedding as ops
from marks import needs_cuda

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CANARY = 77.0


def forget_programs():
    for function in (ops._embedding, ops.shard_embedding, ops.embedding_backward):
        function._fuselet_launcher.clear()


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=[pytest.mark.cuda, needs_cuda])])
def target(request):
    """A device on which only kernels may run. "emulated" runs the GPU's kernels on CPU tensors."""
    fallbacks = fuselet.stats().fallbacks
    forget_programs()
    with gpu_emulator.emulated() if request.param == "emulated" else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"
    forget_programs()
    assert fuselet.stats().fallbacks == fallbacks


def zipf(rows, count):
    return torch.randperm(rows)[torch.multinomial(1 / torch.arange(1.0, rows + 1), count, replacement=True)]


def grouped_sum(terms):
    """The documented order: groups of 32, the last with the remainder, then their sums in the same way."""
    while True:
        whole = max(len(terms) // 32, 1) - 1
        parts = terms[: 32 * whole].unflatten(0, (whole, 32)), terms[32 * whole :][None]
        terms = torch.cat([sum(part.unbind(1), torch.zeros_like(part[:, 0])) for part in parts])
        if len(terms) == 1:
            return terms[0]


def expected_gradient(grad, ids, num_rows, start_index=0, padding_idx=None, into=None, dtype=None):
    dtype = grad.dtype if into is None and dtype is None else dtype or into.dtype
    wide = torch.promote_types(dtype, torch.float32)
    ids, grad = ids.cpu().long().flatten(), grad.cpu().to(wide).reshape(ids.numel(), grad.shape[-1])
    own = (
        (ids >= start_index)
        & (ids < start_index + num_rows)
        & (ids != (-1 if padding_idx is None else padding_idx))
    )
    rows, grad = ids[own] - start_index, grad[own]
    occurring, places, counts = rows.unique(return_inverse=True, return_counts=True)
    sums = grad.new_zeros(len(occurring), grad.shape[1]).index_add_(0, places, grad)  # one term after another
    for place in (counts >= 64).nonzero().flatten().tolist():
        sums[place] = grouped_sum(grad[places == place])
    table = torch.zeros(num_rows, grad.shape[1], dtype=dtype) if into is None else into.cpu().clone()
    table[occurring] = (table[occurring].to(wide) + sums).to(dtype)
    return table


def assert_same_bits(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[got.itemsize]
    torch.testing.assert_close(
        got.detach().cpu().view(bits), wanted.detach().cpu().view(bits), rtol=0, atol=0
    )


@contextlib.contextmanager
def among_canaries(shape, dtype, device, strides=None, offset=64):
    """A tensor of NaNs, around and between whose elements nothing may be written."""
    strides = strides or (shape[1], 1)
    extent = sum(size * stride for size, stride in zip(shape, strides))
    memory = torch.full((offset + extent + 64,), CANARY, dtype=dtype, device=device)
    tensor = memory.as_strided(shape, strides, offset).fill_(torch.nan)
    yield tensor
    rest = memory.clone()
    rest.as_strided(shape, strides, offset).fill_(CANARY)
    assert (rest == CANARY).all()


def check_gradient(device, grad, ids, num_rows, **options):
    """Bit for bit, into a poisoned table."""
    with among_canaries((num_rows, grad.shape[-1]), grad.dtype, device) as out:
        assert (
            fuselet.embedding_backward(grad.to(device), ids.to(device), num_rows, out=out, **options) is out
        )
    assert_same_bits(out, expected_gradient(grad, ids, num_rows, **options))
