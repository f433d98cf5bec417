import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fuselet
import gpu_emulator
from checks import assert_call_matches, assert_matches_eager, traces
from cpu_variants import beside_guard_page
from fuselet.bench.meters import PEAK_MEMORY
from marks import needs_cuda


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def ids(size, *shape, low=0):
    return torch.randint(low, size, shape)


def assign(x, i, j, v):
    x = x * 2
    x[i, 1:, j] = v.sin()
    return x


def edges(x, source, target, weight):
    return torch.zeros_like(x).index_add_(0, target, x[source] * weight[:, None])


READS = {
    "rows": (lambda x, i: x.exp()[i] * 2, lambda: (floats(7, 24), ids(7, 3, 5, low=-7))),
    "columns": (lambda x, i: x[..., i], lambda: (floats(3, 7), ids(7, 20).int())),
    "apart": (lambda x, i, j: x[i, 1:, None, j], lambda: (floats(4, 5, 6), ids(4, 3, 1), ids(6, 9, low=-6))),
    "adjacent": (lambda x, i, j: x[::2, i, j], lambda: (floats(4, 5, 6, 3), ids(5, 9), ids(6, 9))),
    "beside a number": (lambda x, i: x[1, :, i], lambda: (floats(4, 5, 6), ids(6, 3))),
    "transposed": (lambda x, i: x.permute(2, 0, 1)[:, i.T], lambda: (floats(4, 5, 6), ids(4, 3, 2))),
    "a list": (lambda x: x[:, [1, 0, -1, 1]] * 2, lambda: (floats(9, 4),)),
    "each row": (lambda x, i: x[torch.arange(len(x), device=x.device), i], lambda: (floats(9, 4), ids(4, 9))),
    "twice": (lambda x, i: x[i[i]], lambda: (floats(9, 3), ids(9, 9))),
    "of a cat": (lambda x, i: torch.cat([x, -x])[i], lambda: (floats(4, 8), ids(8, 11))),
    "in a cat": (lambda x, i: torch.cat([x[i - 5], x[i - 6]]).sum(0), lambda: (floats(4, 8), ids(4, 11) + 5)),
    "of a reshape": (lambda x, i: x.T.reshape(6, 4)[i], lambda: (floats(3, 8), ids(6, 11))),
    "bags": (lambda x, i: F.embedding(i, x, 2).mean(1), lambda: (floats(7, 40), ids(7, 6, 5))),
    "of a sum": (lambda x, i: x.sum(1)[i], lambda: (floats(7, 40), ids(7, 30))),
    "at the argmax": (lambda x, y: y.gather(1, x.argmax(1, True)), lambda: (floats(7, 40), floats(7, 40))),
    "labels": (lambda x, i: x.log_softmax(1).gather(1, i), lambda: (floats(7, 40), ids(40, 7, 1))),
    "many labels": (lambda x, i: x.gather(1, i), lambda: (floats(7, 40), ids(40, 5, 50))),
    "along a dim": (lambda x, i: x.take_along_dim(i, 1), lambda: (floats(7, 40), ids(40, 1, 5))),
    "one hot": (lambda x, i: F.one_hot(i, 9) * x, lambda: (floats(9), ids(9, 4, 3))),
    "buckets": (lambda x, b: torch.bucketize(x, b), lambda: (torch.randn(5, 30), torch.linspace(-1, 1, 19))),
    "repeats": (
        lambda x, n: x.repeat_interleave(n, 0, output_size=6),
        lambda: (floats(4, 3), torch.tensor([2, 0, 3, 1])),
    ),
    "padding": (
        lambda x: [F.pad(x, (2, -1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")],
        lambda: (floats(2, 4, 5),),
    ),
}
WRITES = {
    "edges": (edges, lambda: (floats(30, 24), ids(30, 300), ids(30, 300), floats(300))),
    "assignment": (assign, lambda: (floats(9, 4, 6), torch.tensor([3, -1, 0]), ids(6, 3), floats(3))),
    "expanded index": (
        lambda x, i, v: x.scatter_add(0, i[:, None].expand_as(v), v),
        lambda: (floats(5, 8), ids(5, 70), floats(70, 8)),
    ),
    "in each row": (
        lambda x, i, v: x.index_put((torch.arange(len(x), device=x.device)[:, None], i), v, accumulate=True),
        lambda: (floats(9, 4), ids(4, 9, 3), floats(9, 3)),
    ),
    "counts": (lambda i: i.new_zeros(9).scatter_add_(0, i, torch.ones_like(i)), lambda: (ids(9, 200),)),
    "mask": (lambda x, i: (x > 9).scatter(1, i, True), lambda: (floats(5, 9), ids(9, 4, 3))),
    "last stays": (
        lambda x, i, v: x.scatter(1, i, v),
        lambda: (floats(3, 9), ids(9, 3, 150), floats(3, 150)),
    ),
    "middle dim": (
        lambda x, i, v: x.index_add(1, i, v),
        lambda: (floats(3, 9, 4), ids(9, 50), floats(3, 50, 4)),
    ),
    "read again": (lambda x, i: x.clone().scatter_add_(0, i, x[i])[i], lambda: (floats(9), ids(9, 9))),
    **{
        f"{reduce}, {count} values": (
            lambda x, i, v, reduce=reduce: [
                x.scatter_reduce(0, i, v, reduce, include_self=own) for own in (True, False)
            ],
            lambda count=count: (floats(40, 2), ids(40, count, 2), floats(count, 2)),
        )
        for reduce, count in [("amax", 20), ("amin", 140), ("prod", 20), ("mean", 140)]
    },
}
CASES = READS | WRITES


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, device):
    fn, build = CASES[name]
    assert_matches_eager(fn, *build(), device=device)


@pytest.mark.parametrize("name", CASES)
def test_the_gpus_kernels_match_eager_in_the_emulator(name):
    fn, build = CASES[name]
    with gpu_emulator.emulated():
        assert_call_matches(fuselet.fuse(fn, strict=True), fn, build())


@pytest.mark.parametrize(
    "name", ["apart", "labels", "edges", "assignment", "prod, 20 values", "mean, 140 values"]
)
def test_gradients_of_the_second_order(name):
    fn, build = CASES[name]
    args = [x.detach().double().requires_grad_() if x.requires_grad else x for x in build()]
    assert torch.autograd.gradgradcheck(fuselet.fuse(fn, strict=True), args, fast_mode=True)


def write_cache(cache, positions, keys):
    cache.index_copy_(2, positions, keys * 2)


def assign_cache(cache, positions, keys):
    cache[:, :, positions] = keys * 2


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("write", [write_cache, assign_cache])
def test_a_cache_write_is_one_launch_and_copies_nothing(write, count, device):
    cache, keys = torch.randn(2, 3, 5000, 16).bfloat16(), torch.randn(2, 3, count, 16).bfloat16()
    args = cache, torch.randperm(5000)[:count], keys
    assert_matches_eager(write, *args, device=device, exact=True)
    args = [x.to(device) for x in args]
    names = [kernel.name for kernel in fuselet.explain(write)(*args).kernels]
    assert names[device == "cpu" :] == ["scatter_in_order"]  # the CPU checks the positions first
    fused = fuselet.fuse(lambda cache, *rest: (write(cache, *rest), cache[:, :, :9].sum())[1])
    assert PEAK_MEMORY.sampler(lambda: fused(*args), torch.device(device))() < cache.nbytes / 10


def swap_rows(x, i, j):
    before = x[j] + 1
    x[i] = x[j]
    x.mul_(2).index_add_(0, j, before)
    return before


def test_a_write_in_place_sees_memory_as_it_was(device):
    order = torch.randperm(300)
    assert_matches_eager(swap_rows, torch.randn(300, 20), order, order.roll(1), device=device, exact=True)


def test_new_sizes_are_not_traced_again(device):
    fn, _ = CASES["read again"]
    fused = fuselet.fuse(fn, strict=True)
    with traces() as count:
        for size in (5, 9, 200):
            assert_call_matches(fused, fn, (torch.randn(size), ids(size, size)), device=device)
    assert count() == 1


BAD = {
    "index": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "take": lambda x, i: x[:, 0].take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, None], 0),
    "embedding": lambda x, i: F.embedding(i, x),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:2], i),
    "assign": lambda x, i: x.__setitem__(i, 1.0),
    "index_fill_": lambda x, i: x.index_fill_(0, i, 1),
    "index_copy_": lambda x, i: x.index_copy_(0, i, x[:2] + 1),
    "scatter_": lambda x, i: x.scatter_(0, i[:, None], 1),
    **{f"index_select {dim}": lambda x, i, dim=dim: x.index_select(dim, i) for dim in (0, 1)},
    "index_select of a vector": lambda x, i: x[0].index_select(0, i),
    **{
        f"index_add_ {alpha}": lambda x, i, a=alpha: x.index_add_(0, i, x[:2] + 1, alpha=a)
        for alpha in (1, 2)
    },
}


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
@pytest.mark.parametrize("after_a_draw", [False, True])
@pytest.mark.parametrize("name", BAD)
def test_an_index_is_refused_or_wraps_as_in_eager(name, after_a_draw):
    def fn(x, i):
        if after_a_draw:  # from here on a call cannot start over, and leave the error to torch
            torch.randperm(2)
        return BAD[name](x, i)

    fused, x = fuselet.fuse(fn), torch.randn(4, 4)
    for index in (1, -1, 4, -5, 2**40, 2):
        given, wanted, i = x.clone(), x.clone(), torch.tensor([index, 0])
        try:
            result = fn(wanted, i)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                fused(given, i)
            assert torch.equal(given, x)
        else:
            torch.testing.assert_close([fused(given, i), given], [result, wanted])


@pytest.mark.cuda
@needs_cuda
def test_a_bad_index_to_a_scatter_is_a_device_side_assertion():
    script = (
        "import torch, fuselet; i, x = torch.tensor([1, 4]).cuda(), torch.ones(4, 8).cuda()\n"
        "fuselet.fuse(lambda x, i: x.index_fill_(0, i, 2), strict=True)(x, i).cpu()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "device-side assert" in done.stderr and "index out of bounds" in done.stderr


def every_kernel(x, i, v):
    picked = x[i] * v + x.gather(1, i[: len(x), None] % x.shape[1]).amax()
    x.index_copy_(0, i, v[:1].expand_as(v))
    return picked, x.index_add(0, i, v), x.scatter_reduce(0, i[:, None].expand_as(v), v, "amax")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("is_emulated", [False, True])
def test_no_access_leaves_its_tensor(side, dtype, is_emulated):
    def guarded(x):
        return beside_guard_page(side, x.flatten()).view(x.shape)

    fused = fuselet.fuse(every_kernel, strict=True)
    with gpu_emulator.emulated() if is_emulated else torch.no_grad():
        for width in (3, 8) if is_emulated else (*range(2, 35), 65):
            i = torch.cat([ids(7, 9), torch.tensor([0, 6])])
            args = ids(5, 7, width).to(dtype), i, ids(5, 11, width).to(dtype)
            got = fused(*map(guarded, args))
            torch.testing.assert_close(got, every_kernel(*args), rtol=0, atol=0)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_rows_that_no_index_names_get_zeros_in_any_layout(order, device):
    x = torch.randn(5, 6, 7, 1).permute(*order, 3).requires_grad_()
    fn = lambda x, i: x.index_select(2, i) * 2  # noqa: E731
    fused, picks = fuselet.fuse(fn, strict=True), ids(3, 40)
    for _ in range(3):
        for spoilt in [torch.empty_like(x, device=device) for _ in range(8)]:
            spoilt.fill_(torch.nan)  # The gradient will reuse this memory.
        assert_call_matches(fused, fn, (x, picks), device=device, rtol=1e-4, atol=1e-4)


def test_a_scatter_of_sums_that_are_computed_in_pieces(device):
    def fn(base, ids, x):
        return base.index_add(0, ids, x.sum(1))

    x = torch.randint(-2, 3, (12, 150_000)).float()
    assert_matches_eager(fn, torch.ones(5), torch.arange(12) % 5, x, device=device, exact=True)
