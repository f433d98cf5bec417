"""Sizes on both sides of every threshold of the CUDA schedules, on a GPU and in the emulator."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

import fuselet
from checks import assert_call_matches
from fuselet.targets.cuda.emit import layout
from gpu_emulator import emulated
from random_graphs import RandomGraph

DTYPES = [torch.float32, torch.bfloat16]
SHORT_ROWS = [2, 4, 5, 8, 9, 12, 16, 17, 24, 77, 136, 257, 264, 768, 1504, 4095, 4096]
LONG_ROWS = [4097, 4104, 8191, 8193, 16383, 16384, 16385, 16392, 32768, 32776, 65535, 65537]
LONGEST_ROWS = [131071, 131072, 131073, 131080, 262144, 262145, 262152]
SHORT_COLUMNS = [(2, 64), (5, 8), (9, 3), (16, 8), (21, 40), (37, 24), (300, 7), (513, 6), (1024, 72)]
LONG_COLUMNS = [(1025, 40), (1300, 264), (270000, 3)]


@pytest.fixture
def gpu(device):
    """A device whose kernels are CUDA's."""
    with emulated() if device == "cpu" else contextlib.nullcontext():
        yield device


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """Gives small tensors the schedules of large ones too."""
    if request.param == "large":
        monkeypatch.setattr(layout, "MANY_ELEMENTS", 0)


@pytest.fixture
def check(gpu):
    fuse = functools.cache(lambda fn: fuselet.fuse(fn, strict=True))
    return lambda fn, *args: assert_call_matches(fuse(fn), fn, args, device=gpu, exact=True)


def whole_numbers(*shape, dtype=torch.float32):
    """Small enough for their sums to be exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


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
def test_flat_maps_write_every_element_and_no_other(dtype, gpu):
    fused = fuselet.fuse(lambda x, y: x.copy_(x * y), strict=True)
    for length in [*range(2, 18), 2047, 2048, 2049, 4095, 4096, 4107]:
        for start in (16, 17):
            padded, y = whole_numbers(length + 40, dtype=dtype), whole_numbers(length, dtype=dtype)
            on_device = padded.to(gpu, copy=True)
            fused(on_device[start : start + length], y.to(gpu))
            padded[start : start + length] *= y
            assert torch.equal(on_device.cpu(), padded)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(37, 64), (37, 65), (5, 3), (700, 7), (3, 5, 7, 8)])
def test_broadcasting_maps(dtype, shape, check):
    x, row = whole_numbers(*shape, dtype=dtype), whole_numbers(shape[-1], dtype=dtype)
    column = whole_numbers(shape[-2], 1, dtype=dtype)
    check(lambda x, row, column: x * row + column, x, row, column)
    check(lambda x, row, column: x * row + column, misaligned(x), row, column)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(24, 24), (70, 136), (3, 65, 133), (5, 200), (1096, 40), (1027, 72)])
def test_transposed_inputs(dtype, shape, check, either_size):
    x, y = whole_numbers(*shape, dtype=dtype), whole_numbers(*shape, dtype=dtype).mT.contiguous().mT
    check(lambda x, y: x - y, x, y)
    check(lambda x, y: x.sub_(y), x, y)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(300, 64), (37, 65), (5, 6, 3), (9000, 512)])
def test_maps_with_costly_columns(dtype, shape, check):
    scale = 4.0 ** whole_numbers(shape[-1], dtype=dtype)
    check(lambda x, scale: x.mul_(scale.sqrt()), whole_numbers(*shape, dtype=dtype), scale)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("lengths", [SHORT_ROWS, LONG_ROWS, LONGEST_ROWS], ids=["short", "long", "longest"])
def test_rows(dtype, lengths, check):
    fn = centred(1)
    for length in lengths[:: 3 if dtype is torch.float64 else 1]:
        check(fn, whole_numbers(3 if length > 2000 else 131, length, dtype=dtype))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.int8])
@pytest.mark.parametrize("length", [2, 3, 7, 15])
def test_short_rows_that_go_through_shared_memory(dtype, length, check):
    def fn(x):
        shifted = x - x.amax(-1, keepdim=True)
        return shifted, shifted < 0, shifted.double(), shifted.float(), torch.cat([shifted, x], -1)

    for rows in [(2,), (256,), (3, 187)]:
        check(fn, whole_numbers(*rows, length + 1, dtype=dtype)[..., 1:])
    check(lambda x: x - x.amax((1, 2), keepdim=True), whole_numbers(301, 3, 4, dtype=dtype)[..., 1:])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_short_columns(dtype, check, either_size):
    fn = centred(0)
    for shape in SHORT_COLUMNS:
        check(fn, whole_numbers(*shape, dtype=dtype))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_long_columns(dtype, check):
    fn = centred(0)
    for shape in LONG_COLUMNS:
        check(fn, whole_numbers(*shape, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_columns_that_are_written_as_rows(dtype, check, either_size):
    def fn(x, weight):
        return ((x - x.amax(1, keepdim=True)) * weight).contiguous(), x.amin(1)

    for rows, length in [(70, 96), (33, 1024), (70, 97), (72, 4), (72, 20), (16, 516)]:
        check(fn, whole_numbers(length, rows, dtype=dtype).T, whole_numbers(length, dtype=dtype))


def test_transposed_inputs_of_many_types(check, either_size):
    dtypes = [
        torch.int8,
        torch.float64,
        torch.bfloat16,
        torch.bool,
        torch.int64,
        torch.float32,
        torch.float64,
    ]
    transposed = [whole_numbers(72, 80, dtype=dtype).T for dtype in dtypes]
    check(lambda x, *others: sum(others, x), whole_numbers(80, 72), *transposed)


@pytest.mark.parametrize("dims", [(0, 2), (1,), (0, 1), (1, 2)])
@pytest.mark.parametrize("shape", [(5, 6, 24), (40, 50, 7), (9, 6, 196)])
def test_several_axes(dims, shape, check, either_size):
    check(centred(dims), whole_numbers(*shape))
    check(centred(dims), whole_numbers(*shape).transpose(0, 1))


@pytest.mark.parametrize("dim", [0, 1])
def test_integer_and_boolean_reductions(dim, check):
    def fn(k):
        return k.sum(dim), k.amax(dim), k.to(torch.int8).amin(dim), (k > 2).any(dim), (k > -3).all(dim)

    check(fn, whole_numbers(70, 600, dtype=torch.int64) * 3**30)


@pytest.mark.parametrize(("dim", "shape"), [(0, (600, 600)), (1, (600, 600)), (1, (5, 40000))])
def test_reductions_in_place(dim, shape, check, either_size):
    def fn(x, running):
        x.sub_(x.amax(dim, keepdim=True) + running)
        running.add_(x.sum(dim, keepdim=True))

    x = whole_numbers(*shape)
    check(fn, x, x.amin(dim, keepdim=True))


@pytest.mark.parametrize(("dim", "shape"), [(0, (600, 72)), (1, (70, 600)), (1, (2, 140001))])
def test_results_that_wait_for_no_sum_beside_one(dim, shape, check):
    def fn(x, y):
        total = (x * y).sum(dim)
        return x.add_(y), y * 2, total

    check(fn, whole_numbers(*shape), whole_numbers(*shape))


@pytest.mark.parametrize("length", [8193, 16392, 65537, 131080])
def test_long_rows_of_two_inputs(length, check):
    def fn(x, y):
        return x.sub_(y * (x * y).sum(1, keepdim=True))

    check(fn, whole_numbers(3, length), whole_numbers(3, length))


@pytest.mark.parametrize("length", [3, 16, 600, 20000])
def test_rows_of_a_stepped_view(length, check, either_size):
    fn = centred(1)
    check(lambda x: fn(x[:, ::2]), whole_numbers(37, 2 * length))


@pytest.mark.parametrize("shape", [(5, 8), (37, 64), (3000, 24), (9, 1504), (70, 1001), (6, 8192), (3, 8200)])
def test_column_sums_beside_rows(shape, check):
    def fn(x, y):
        scaled = x * (x * y).amax(1, keepdim=True)
        return scaled + 0.5, (scaled * y).sum(0) + 0.5, y.sum(0) + 0.5

    check(fn, whole_numbers(*shape), whole_numbers(*shape))


@pytest.mark.parametrize("length", [4, 24, 77, 4096, 20000, 40001, 270000])
def test_a_row_has_the_same_bits_in_any_batch_and_at_any_address(length, gpu):
    fused = fuselet.fuse(lambda x: x.sum(1), strict=True)
    x = torch.randn(9, length, device=gpu)
    sums = fused(x)
    assert torch.equal(fused(misaligned(x)), sums)
    assert torch.equal(fused(x[3:5]), sums[3:5])
    assert torch.equal(fused(x[8:]), sums[8:])


@pytest.mark.parametrize("length", [5, 300, 5000, 270000])
def test_a_column_has_the_same_bits_beside_any_others(length, gpu):
    fused = fuselet.fuse(lambda x: x.sum(0), strict=True)
    x = torch.randn(length, 12, device=gpu)
    sums = fused(x)
    assert torch.equal(fused(misaligned(x)), sums)
    assert torch.equal(fused(x[:, 3:8]), sums[3:8])
    assert torch.equal(fused(x[:, 11:]), sums[11:])


@pytest.mark.parametrize("length", [21, 96, 1000])
def test_a_column_has_the_same_bits_in_registers_as_in_a_loop(length, gpu):
    fused = fuselet.fuse(lambda x: x.softmax(0), strict=True)
    x = torch.randn(length, (layout.MANY_ELEMENTS // length + 8) // 8 * 8, device=gpu)
    assert torch.equal(fused(x[:, :8]), fused(x)[:, :8])


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("length", [3, 100, 1500, 40_000])
def test_a_norm_has_the_same_bits_beside_others_that_leave_the_range_of_float32(
    length, dim, gpu, either_size
):
    scales = torch.tensor([[1], [1e-30], [0], [1e-12], [1e17], [1e30], [1], [1]])
    x = torch.randn(8, length) * scales
    x[6, length // 2] = 1e25
    norms = fuselet.fuse(lambda x: x.norm(dim=dim), strict=True)
    together = norms(x.movedim(1, dim).contiguous().to(gpu)).cpu()
    torch.testing.assert_close(together, x.double().norm(dim=1).float(), rtol=1e-6, atol=0)
    assert torch.equal(norms(x[[0, 7, 7]].movedim(1, dim).contiguous().to(gpu)).cpu(), together[[0, 7, 7]])


@pytest.mark.parametrize("shape", [(2**32 + 11,), (3, 2**31 + 8), (2**28 + 1, 24)])
def test_more_than_two_billion_elements(shape, gpu):
    if gpu == "cpu" or torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GB of free GPU memory")
    x = torch.zeros(shape, dtype=torch.int8, device=gpu)
    x.view(-1)[-1] = 5
    step = torch.ones((*shape[:-1], 1), dtype=torch.int8, device=gpu)
    y = fuselet.fuse(lambda x, step: x + step, strict=True)(x, step)
    assert (y.view(-1)[-1], y.view(-1)[:-1].amin(), y.view(-1)[:-1].amax()) == (6, 1, 1)
    del x
    for dim in (0, -1) if shape[0] != 3 else (-1,):
        assert torch.equal(fuselet.fuse(lambda y, dim: y.amax(dim), strict=True)(y, dim), y.amax(dim))


def test_strides_of_more_than_two_gigabytes(gpu):
    x = torch.empty(2**32 + 64, dtype=torch.int8, device=gpu).as_strided((3, 64), (2**31, 1))
    x.copy_(whole_numbers(3, 64))
    for fn in (lambda x: x.flip(0) + 1, lambda x: x.amax(0), lambda x: x.amax(1)):
        assert torch.equal(fuselet.fuse(fn, strict=True)(x), fn(x.clone()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exp_below_a_maximum_has_the_bits_of_any_exp(dtype, gpu):
    x = -torch.cat([torch.rand(40, 64, dtype=dtype) * reach for reach in (1, 110, 800)]).to(gpu)
    x[:, 0], x[0, 1], x[1, 1], x[2, 1] = 0, -torch.inf, torch.nan, torch.inf
    got = fuselet.fuse(lambda x: (x - x.amax(1, keepdim=True)).exp(), strict=True)(x)
    wanted = fuselet.fuse(torch.exp, strict=True)(x - x.amax(1, keepdim=True))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(6, 64), (6, 63), (7, 3)])
def test_a_dropout_mask_is_the_same_in_every_schedule(shape, gpu, either_size):
    def masks(fn, x):
        torch.manual_seed(1)
        return fuselet.fuse(fn, strict=True)(x)[0] > 0

    x = torch.ones(shape, device=gpu)
    wanted = masks(lambda x: (F.dropout(x),), x)
    assert 0 < wanted.sum() < wanted.numel()
    assert torch.equal(masks(lambda x: (F.dropout(x),), x.T.contiguous().T), wanted)
    for dim in (0, 1):
        assert torch.equal(masks(lambda x, dim=dim: ((y := F.dropout(x)), y.sum(dim)), x), wanted)


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_graphs(first, gpu, either_size):
    for seed in range(first, first + 10):
        drawn = RandomGraph(seed)
        drawn.example.check(drawn.graph, gpu, tolerance=0)


def test_a_graph_captured_on_a_side_stream_replays_on_new_values(device):
    if device == "cpu":
        pytest.skip("needs CUDA graphs")
    fn, x = centred(0), whole_numbers(3000, 40).to(device)
    fused, side, graph = fuselet.fuse(fn, strict=True), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**7)
        x.neg_()
        torch.testing.assert_close(fused(x), fn(x), rtol=0, atol=0)
    with torch.cuda.graph(graph, stream=side):
        results = fused(x)
    x.copy_(whole_numbers(3000, 40))
    graph.replay()
    torch.testing.assert_close(results, fn(x), rtol=0, atol=0)
