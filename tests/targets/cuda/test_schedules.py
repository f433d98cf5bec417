"""Sizes on both sides of every threshold of the CUDA schedules."""

import pytest
import torch
from checks import assert_matches_eager

import fuselet

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

DEVICE = "cuda"
DTYPES = [torch.float32, torch.bfloat16, torch.float64]
ROW_LENGTHS = [2, 4, 5, 16, 24, 77, 512, 520, 1504, 4099, 8192, 8200, 32768, 32776, 50257, 131080, 140001]
COLUMN_SHAPES = [(2, 64), (9, 3), (37, 24), (300, 7), (1024, 72), (1025, 40), (270000, 3), (270000, 8)]


def whole_numbers(*shape, dtype=torch.float32):
    """Small enough for their sums to be exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def check(fn, *args):
    assert_matches_eager(fn, *args, device=DEVICE, exact=True)


def centred(dims):
    def fn(x):
        wide = x if x.dtype is torch.float64 else x.float()
        shifted = wide - wide.amax(dims, keepdim=True)
        total = shifted.sum(dims, keepdim=True)
        return (shifted - total + 0.5).to(x.dtype), total - 0.5

    return fn


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8, torch.bool])
def test_flat_maps_write_every_element_and_no_other(dtype):
    fused = fuselet.fuse(lambda x, y: x.copy_(x * y), strict=True)
    for length in [*range(2, 18), 2047, 2048, 2049, 4095, 4096, 4107]:
        for start in (16, 17):
            padded, y = whole_numbers(length + 40, dtype=dtype), whole_numbers(length, dtype=dtype)
            on_device = padded.to(DEVICE, copy=True)
            fused(on_device[start : start + length], y.to(DEVICE))
            padded[start : start + length] *= y
            assert torch.equal(on_device.cpu(), padded)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(37, 64), (37, 65), (5, 3), (3, 5, 7, 8)])
def test_broadcasting_maps(dtype, shape):
    x, row = whole_numbers(*shape, dtype=dtype), whole_numbers(shape[-1], dtype=dtype)
    column = whole_numbers(shape[-2], 1, dtype=dtype)
    check(lambda x, row, column: x * row + column, x, row, column)
    check(lambda x, row, column: x * row + column, misaligned(x), row, column)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(24, 24), (70, 136), (3, 65, 133), (5, 200)])
def test_transposed_inputs(dtype, shape):
    x, y = whole_numbers(*shape, dtype=dtype), whole_numbers(*shape, dtype=dtype).mT.contiguous().mT
    check(lambda x, y: x - y, x, y)
    check(lambda x, y: x.sub_(y), x, y)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", ROW_LENGTHS)
def test_rows(dtype, length):
    check(centred(1), whole_numbers(3 if length > 2000 else 131, length, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", COLUMN_SHAPES)
def test_columns(dtype, shape):
    check(centred(0), whole_numbers(*shape, dtype=dtype))


@pytest.mark.parametrize("dims", [(0, 2), (1,), (0, 1), (1, 2)])
@pytest.mark.parametrize("shape", [(5, 6, 24), (40, 50, 7)])
def test_several_axes(dims, shape):
    check(centred(dims), whole_numbers(*shape))
    check(centred(dims), whole_numbers(*shape).transpose(0, 1))


@pytest.mark.parametrize("dim", [0, 1])
def test_integer_and_boolean_reductions(dim):
    def fn(k):
        return k.sum(dim), k.amax(dim), k.to(torch.int8).amin(dim), (k > 2).any(dim), (k > -3).all(dim)

    check(fn, whole_numbers(70, 600, dtype=torch.int64) * 3**30)


@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_in_place(dim):
    def fn(x, running):
        x.sub_(x.amax(dim, keepdim=True) + running)
        running.add_(x.sum(dim, keepdim=True))

    x = whole_numbers(600, 600)
    check(fn, x, x.amin(dim, keepdim=True))


@pytest.mark.parametrize("shape", [(5, 8), (37, 64), (3000, 24), (9, 1504), (70, 1001), (6, 8192), (3, 8200)])
def test_column_sums_beside_rows(shape):
    def fn(x, y):
        scaled = x * (x * y).amax(1, keepdim=True)
        return scaled + 0.5, (scaled * y).sum(0) + 0.5, y.sum(0) + 0.5

    check(fn, whole_numbers(*shape), whole_numbers(*shape))


@pytest.mark.parametrize("length", [4, 24, 77, 4096, 20000, 40000, 140000])
def test_a_row_has_the_same_bits_in_any_batch_and_at_any_address(length):
    fused = fuselet.fuse(lambda x: x.sum(1), strict=True)
    x = torch.randn(9, length, device=DEVICE)
    sums = fused(x)
    assert torch.equal(fused(misaligned(x)), sums)
    assert torch.equal(fused(x[3:5]), sums[3:5])
    assert torch.equal(fused(x[8:]), sums[8:])


@pytest.mark.parametrize("length", [5, 300, 5000, 270000])
def test_a_column_has_the_same_bits_beside_any_others(length):
    fused = fuselet.fuse(lambda x: x.sum(0), strict=True)
    x = torch.randn(length, 12, device=DEVICE)
    sums = fused(x)
    assert torch.equal(fused(misaligned(x)), sums)
    assert torch.equal(fused(x[:, 3:8]), sums[3:8])
    assert torch.equal(fused(x[:, 11:]), sums[11:])


@pytest.mark.parametrize("shape", [(2**32 + 11,), (3, 2**31 + 8), (2**28 + 1, 24)])
def test_more_than_two_billion_elements(shape):
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GB of free GPU memory")
    x = torch.zeros(shape, dtype=torch.int8, device=DEVICE)
    x.view(-1)[-1] = 5
    step = torch.ones((*shape[:-1], 1), dtype=torch.int8, device=DEVICE)
    y = fuselet.fuse(lambda x, step: x + step, strict=True)(x, step)
    assert (y.view(-1)[-1], y.view(-1)[:-1].amin(), y.view(-1)[:-1].amax()) == (6, 1, 1)
    del x
    for dim in (0, -1) if shape[0] != 3 else (-1,):
        assert torch.equal(fuselet.fuse(lambda y, dim: y.amax(dim), strict=True)(y, dim), y.amax(dim))
