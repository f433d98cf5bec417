import random

import pytest
import torch

import fuselet
from cpu_variants import beside_guard_page
from embedding_checks import (
    FLOATS,
    among_canaries,
    assert_same_bits,
    check_gradient,
    expected_gradient,
    zipf,
)
from embedding_checks import target as target
from fuselet import embedding_backward
from fuselet.bench.meters import PEAK_MEMORY
from marks import needs_cuda

on_gpu = [pytest.mark.cuda, needs_cuda]


@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_in_a_wide_type_and_rounds_once(target, dtype):
    ids, grad = zipf(50, 1500), torch.randn(1500, 24).to(dtype)
    check_gradient(target, grad, ids, 50)
    exact = torch.zeros(50, 24, dtype=torch.float64).index_add_(0, ids, grad.double())
    got = embedding_backward(grad.to(target), ids.to(target), 50).cpu().double()
    summing = 64 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    torch.testing.assert_close(got, exact, rtol=torch.finfo(dtype).eps / 2, atol=summing)


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 1024), (torch.float16, 4096)])
def test_a_sum_of_ones_does_not_stall(target, dtype, count):
    grad, ids = (
        torch.ones(count, 8, dtype=dtype, device=target),
        torch.ones(count, dtype=torch.long, device=target),
    )
    assert embedding_backward(grad, ids, 3).tolist() == [[0] * 8, [count] * 8, [0] * 8]


def test_runs_of_every_length_at_every_offset(target):
    lengths = torch.tensor(
        [*range(1, 100), 1023, 1024, 1025, 2047, 2048, 2049, 3071, 3072, *range(70, 0, -1)]
    )
    ids = torch.repeat_interleave(lengths)[torch.randperm(int(lengths.sum()))]
    check_gradient(target, torch.randn(len(ids), 4), ids, len(lengths))


@pytest.mark.parametrize("count", [2, 33, 64, 127, 128, 129, 2048, 4095, 4096, 4097, 8193, 70_000, 140_001])
def test_any_number_of_ids(target, count):
    grad = torch.randn(count, 4)
    check_gradient(target, grad, zipf(3000, count), 3000)
    check_gradient(target, grad, torch.full((count,), 2999), 3000)


@pytest.mark.parametrize("rows", [1, 2, 1023, 1024, 1025, 2048, 50_257, 2**20, 2**22 + 1])
def test_any_number_of_rows(target, rows):
    ids = torch.cat([torch.randint(-2, rows + 2, (5000,)), torch.tensor([0, rows - 1, rows])])
    check_gradient(target, torch.randn(len(ids), 4), ids, rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_any_width(target, dtype):
    for width in [*range(1, 35), 255, 1023, 1024, 1025, 2056]:
        check_gradient(target, torch.randn(150, width).to(dtype), zipf(3, 150) * 2, 7)


@pytest.mark.parametrize(("count", "width"), [(100, 256), (3000, 256), (100, 255)])
def test_rows_that_do_not_occur_are_zero_in_a_large_table(target, count, width):
    check_gradient(target, torch.randn(count, width), zipf(22_000, count), 22_000)


@pytest.mark.parametrize("count", [100, 300, 6000])
@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64])
def test_only_a_shards_ids_count(target, ids_dtype, count):
    limits = torch.iinfo(ids_dtype)
    ids = torch.randint(-5, 60, (count,), dtype=ids_dtype)
    ids[:3] = torch.tensor([limits.min, limits.max, 22 + (2**32 if limits.bits == 64 else 0)])
    grad = torch.randn(count, 8)
    grad[(ids < 20) | (ids >= 45) | (ids == 30)] = torch.nan
    check_gradient(target, grad, ids, 25, start_index=20, padding_idx=30)
    check_gradient(target, grad, ids, 25, start_index=2**32 + 40)


def test_a_row_has_the_same_bits_in_any_shard(target):
    grad, ids = torch.randn(9000, 8, device=target), zipf(90, 9000).to(target)
    shards = [embedding_backward(grad, ids, 30, start_index=start) for start in (0, 30, 60)]
    assert_same_bits(torch.cat(shards), embedding_backward(grad, ids, 90))


def test_the_same_bits_on_every_run_and_thread_count(device):
    grad, ids = torch.randn(40_000, 100, device=device), zipf(20, 40_000).to(device)
    wanted, threads = expected_gradient(grad, ids, 20), torch.get_num_threads()
    try:
        for count in (1, 2, 3, 7, 2, 2):
            torch.set_num_threads(count)
            assert_same_bits(embedding_backward(grad, ids, 20), wanted)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("ids", [[], [[], []], [9, -1], [9] * 5000], ids=["none", "2x0", "few", "many"])
def test_no_id_in_the_shard_gives_zeros(target, ids):
    ids = torch.tensor(ids, dtype=torch.long)
    check_gradient(target, torch.randn(*ids.shape, 8), ids, 4, start_index=2)


@pytest.mark.parametrize(("rows", "width"), [(0, 4), (4, 0)])
def test_an_empty_table(target, rows, width):
    grad, ids = torch.ones(2, width, device=target), torch.tensor([0, 1], device=target)
    assert embedding_backward(grad, ids, rows).shape == (rows, width)


LAYOUTS = {
    "scalar": lambda grad, ids: (grad[0, 0], ids[0, 0]),
    "transposed": lambda grad, ids: (grad.transpose(0, 1), ids.T),
    "sliced": lambda grad, ids: (grad[::2, 1:, 1:9], ids[::2, 1:]),
    "column steps": lambda grad, ids: (grad[..., ::2], ids),
    "expanded": lambda grad, ids: (grad[0, 0, 0].expand_as(grad), ids[:1].expand_as(ids)),
    "three dims": lambda grad, ids: (
        grad.view(2, 3, 40, 16).permute(2, 1, 0, 3),
        ids.view(2, 3, 40).permute(2, 1, 0),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_and_grad_of_any_shape_and_strides(target, layout):
    grad, ids = LAYOUTS[layout](torch.randn(6, 40, 16, device=target), zipf(9, 240).view(6, 40).to(target))
    check_gradient(target, grad, ids, 9)


@pytest.mark.parametrize(("strides", "offset"), [((24, 1), 64), ((17, 1), 64), ((1, 20), 64), ((16, 1), 65)])
def test_out_of_any_strides(target, strides, offset):
    grad, ids = torch.randn(200, 16).bfloat16(), zipf(5, 200) * 3
    with among_canaries((20, 16), grad.dtype, target, strides, offset) as out:
        embedding_backward(grad.to(target), ids.to(target), 20, out=out)
    assert_same_bits(out, expected_gradient(grad, ids, 20))


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.float16), (torch.float32, torch.float64)],
)
@pytest.mark.parametrize("count", [90, 700])
def test_accumulate_touches_only_the_rows_that_occur(target, dtype, out_dtype, count):
    grad, ids = torch.randn(count, 40).to(dtype), zipf(30, count) * 2
    with among_canaries((60, 40), out_dtype, target) as out:
        out[1::4] = -0.0  # which adding a zero would change
        out[::2] = torch.randn(30, 40)
        wanted = expected_gradient(grad, ids, 60, padding_idx=4, into=out)
        version = out._version
        embedding_backward(grad.to(target), ids.to(target), 60, padding_idx=4, out=out, accumulate=True)
    assert_same_bits(out, wanted)
    assert out._version > version


@pytest.mark.parametrize("target", ["cpu", "emulated"], indirect=True)
@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_is_read_outside_a_tensor(target, side):
    for count, width in [(3, 1), (70, 17), (333, 8), (4099, 4)]:
        ids = beside_guard_page(side, torch.randint(-1, 8, (count,), dtype=torch.int32))
        grad, table = (beside_guard_page(side, torch.randn(n * width)).view(n, width) for n in (count, 7))
        wanted = expected_gradient(grad, ids, 7, into=table)
        assert_same_bits(embedding_backward(grad, ids, 7, out=table, accumulate=True), wanted)
        padded = torch.cat([table, torch.zeros(1, width)])
        assert_same_bits(fuselet.embedding(ids, table, start_index=0), padded[ids])


def test_infinities_and_nans_stay_in_their_rows(target):
    grad, ids = torch.randn(400, 8), zipf(40, 400)
    grad[0, 0], grad[1, 1], grad[399, 2] = torch.inf, torch.nan, -torch.inf
    got = embedding_backward(grad.to(target), ids.to(target), 40).cpu()
    torch.testing.assert_close(got, expected_gradient(grad, ids, 40), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(torch.bfloat16,) * 2, (torch.bfloat16, torch.float32), (torch.float64,) * 2]
)
def test_deterministic_false_gives_the_same_sums(target, dtype, out_dtype, accumulate):
    grad, ids = torch.randint(-9, 9, (900, 19)).to(dtype), zipf(12, 900)  # whole numbers add up in any order
    with among_canaries((8, 19), out_dtype, target) as out:
        wanted = expected_gradient(
            grad, ids, 8, 2, 5, into=out.fill_(1) if accumulate else None, dtype=out_dtype
        )
        options = {"start_index": 2, "padding_idx": 5, "accumulate": accumulate, "deterministic": False}
        embedding_backward(grad.to(target), ids.to(target), 8, out=out, **options)
    assert_same_bits(out, wanted)


def test_programs_and_plans_serve_only_the_calls_that_fit_them(target):
    choose = random.Random(0).choice

    def strided(*shape):
        step, gap = choose([1, 1, 2]), choose([0, 0, 1, 4])
        memory = torch.randn(*shape[:-1], shape[-1] * step + gap, device=target)
        return memory[..., gap::step]

    for _ in range(60):
        rows, width, shape = (
            choose([2, 9, 1100]),
            choose([4, 6, 8, 132]),
            (choose([2, 7]), choose([3, 50, 700])),
        )
        ids = strided(*shape).mul(rows).long().T.contiguous().T if choose([0, 1]) else zipf(rows, shape[1])
        ids, grad, out = ids.to(target).expand(shape), strided(*shape, width), strided(rows, width)
        start, padding_idx, accumulate = choose([0, 1, 5]), choose([0, 1, 6]), choose([False, True])
        wanted = expected_gradient(grad, ids, rows, start, padding_idx, out if accumulate else None)
        options = {"start_index": start, "padding_idx": padding_idx, "accumulate": accumulate}
        assert_same_bits(embedding_backward(grad, ids, rows, out=out, **options), wanted)
        padded = torch.cat([out, out.new_zeros(1, width)])
        places = torch.where((ids >= start) & (ids < start + rows), ids - start, rows)
        assert_same_bits(fuselet.embedding(ids, out, start_index=start), padded[places])


def test_new_sizes_compile_nothing(device):
    def run(count, rows, width, start):
        check_gradient(device, torch.randn(count, width), zipf(rows, count), rows, start_index=start)

    run(5000, 2000, 128, 0)
    before = fuselet.stats()
    for sizes in [(7001, 2000, 128, 3), (40_000, 70_000, 132, 0), (9999, 5000, 512, 100)]:
        run(*sizes)
    assert (fuselet.stats().compiled, fuselet.stats().loaded) == (before.compiled, before.loaded)


def test_extra_memory_follows_the_ids_and_not_the_table(device):
    grad, ids = torch.randn(2048, 64, device=device).bfloat16(), zipf(1000, 2048).to(device)

    def extra(rows):
        peak = PEAK_MEMORY.sampler(lambda: embedding_backward(grad, ids, rows), torch.device(device))()
        return peak - rows * 64 * 2

    assert 0 < extra(200_000) < grad.nbytes / 4


@pytest.mark.parametrize("count", [pytest.param(count, marks=on_gpu) for count in (500, 20_000)])
def test_runs_in_a_cuda_graph_with_no_synchronisation(count):
    grad, ids = torch.randn(count, 64, device="cuda").bfloat16(), zipf(5000, count).cuda()
    weight, graph = torch.randn(5000, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        table, rows = embedding_backward(grad, ids, 5000), fuselet.embedding(ids, weight)
    for _ in range(3):
        ids.copy_(zipf(5000, count))
        graph.replay()
        assert_same_bits(table, expected_gradient(grad, ids, 5000))
        assert_same_bits(rows, weight[ids])


@pytest.mark.parametrize(
    ("rows", "count"),
    [pytest.param(2**19 + 9, 9000, marks=on_gpu), pytest.param(2000, 2**19 + 9, marks=on_gpu)],
)
def test_offsets_above_two_to_the_31(rows, count):
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GB of GPU memory")
    ids = torch.randint(rows, (count,), device="cuda")
    ids[-99:-9], ids[-9:] = rows - 1, torch.arange(rows - 9, rows)
    grad = torch.empty(count, 4096, dtype=torch.bfloat16, device="cuda").normal_()
    table = torch.full((rows, 4096), torch.nan, dtype=grad.dtype, device="cuda")
    embedding_backward(grad, ids, rows, out=table)
    assert_same_bits(table[:, -8:], expected_gradient(grad[:, -8:], ids, rows))
    del grad
    assert torch.equal(fuselet.embedding(ids, table)[:, -8:], table[:, -8:][ids])
