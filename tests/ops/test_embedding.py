import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fuselet
from embedding_checks import FLOATS, assert_same_bits, expected_gradient, forget_programs, zipf
from embedding_checks import target as target
from fuselet import embedding, embedding_backward
from marks import needs_cuda


def masked(ids, weight, start):
    rows = ids.long() - start
    inside = (ids >= start) & (rows < len(weight))
    return F.embedding(rows * inside, weight).masked_fill(~inside[..., None], 0)


def test_ids_outside_the_shard_give_zeros(target):
    table, ids = (
        torch.tensor([[10.0], [11], [12], [13]], device=target),
        torch.tensor([-1, 1, 2, 3, 4], device=target),
    )
    assert embedding(ids, table[2:4], start_index=2).flatten().tolist() == [0, 0, 12, 13, 0]
    assert embedding(ids, table[4:], start_index=4).flatten().tolist() == [0] * 5


@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", FLOATS)
def test_copies_the_bits_of_rows_of_any_width(target, dtype, ids_dtype):
    limits = torch.iinfo(ids_dtype)
    for width in (0, 1, 2, 3, 5, 8, 15, 16, 17, 20, 31, 32, 33, 1000):
        weight = torch.randint(256, (40, width * dtype.itemsize), dtype=torch.uint8, device=target)
        weight = weight.view(dtype) if width else weight.to(dtype)
        ids = torch.randint(40, (3, 47), dtype=ids_dtype, device=target)
        assert_same_bits(embedding(ids, weight), F.embedding(ids, weight))
        ids[0, :2] = torch.tensor([limits.min, limits.max])
        assert_same_bits(embedding(ids, weight[:20], start_index=10), masked(ids, weight[:20], 10))


def test_ids_and_weights_of_any_shape_and_strides(target):
    ids, table = torch.randint(20, (4, 5, 6), device=target), torch.randn(40, 36, device=target)
    for some in (ids[0, 0, 0], ids[:0], ids.permute(2, 0, 1), ids[:, ::2, 1:], ids[:1].expand(3, 5, 6)):
        for weight in (table, table.T, table[::2, 1:33], table[:1].expand(20, 36)):
            got, wanted = embedding(some, weight), F.embedding(some, weight)
            assert torch.equal(got, wanted) and got.is_contiguous()


@pytest.mark.parametrize(("rows", "bad"), [(4, 4), (4, -1), (4, 2**32), (0, 0)])
def test_a_bad_id_fails_as_in_torch(rows, bad):
    weight, ids = torch.ones(rows, 3), torch.tensor([0, bad])
    with pytest.raises((IndexError, RuntimeError)) as theirs:
        F.embedding(ids, weight)
    for _ in range(4):
        with pytest.raises(theirs.type) as ours:
            embedding(ids, weight)
        assert str(ours.value) == str(theirs.value)


def test_a_bad_id_fails_only_in_its_own_thread():
    weight, ids = torch.randn(10, 64), torch.randint(10, (4000,))

    def run(bad):
        for _ in range(30):
            if bad:
                with pytest.raises(IndexError):
                    embedding(ids + 1, weight)
            else:
                assert torch.equal(embedding(ids, weight), weight[ids])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [False, True]))


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("call", ["embedding(ids, weight)", "shard_embedding(ids, weight[:2], None, 2, 4)"])
def test_a_bad_id_is_a_device_side_assertion_on_cuda(call):
    script = (
        "import torch; from fuselet.ops.embedding import *\n"
        f"ids, weight = torch.tensor([1, 4]).cuda(), torch.ones(4, 8).cuda(); {call}.cpu()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "device-side assert" in done.stderr and "index out of bounds" in done.stderr


@pytest.mark.parametrize(
    ("padding_idx", "start", "skipped"),
    [(None, None, None), (-2, None, 18), (0, None, 0), (12, 10, 12), (3, 10, 3)],
)
def test_its_gradient_is_embedding_backward(target, padding_idx, start, skipped):
    weight = torch.randn(20, 8, device=target).bfloat16().requires_grad_()
    ids, grad = zipf(20, 900).to(target), torch.randn(900, 8, device=target).bfloat16()
    out = embedding(ids, weight, padding_idx, start_index=start)
    assert torch.equal(out, masked(ids, weight, start or 0))
    out.mul_(1).backward(grad)
    assert_same_bits(weight.grad, expected_gradient(grad, ids, 20, start or 0, skipped))


def test_gradients_of_any_order(device):
    ids = torch.tensor([[2, 0, 3], [9, 3, 4]], device=device)
    weight, grad = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in [(3, 2), (2, 3, 2)]
    )
    for function, x in [
        (lambda w: embedding(ids, w, start_index=2), weight),
        (lambda g: embedding_backward(g, ids, 3, start_index=2, padding_idx=4), grad),
    ]:
        assert torch.autograd.gradcheck(function, x, check_forward_ad=x is weight)
        assert torch.autograd.gradgradcheck(function, x)


def test_ids_that_change_before_backward_are_noticed():
    ids = torch.tensor([0, 1])
    out = embedding(ids, torch.ones(3, 2, requires_grad=True))
    ids.add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        out.sum().backward()


def test_numpy_integers_serve_as_ints(target):
    ids, weight = torch.tensor([1, 2], device=target), torch.randn(2, 2, device=target)
    assert torch.equal(embedding(ids, weight, np.int32(1), start_index=np.int64(1)), weight)
    assert torch.equal(embedding_backward(weight, ids, np.int64(2), start_index=np.int64(1)), weight)


def both_ops(ids, weight, grad, out):
    rows = embedding(ids + 1, weight * 2, 4, start_index=3)
    embedding_backward(grad * 2, ids, len(weight), start_index=3, padding_idx=4, out=out, accumulate=True)
    return rows + 1, embedding_backward(grad, ids, len(weight), padding_idx=4) + 1, out + 1


class Subclass(torch.Tensor):
    pass


def disabled(*args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSELET_DISABLE", "1")
        forget_programs()
        before = fuselet.stats().fallbacks
        results = both_ops(*args)
    assert fuselet.stats().fallbacks == before + 3
    return results


WAYS = {
    "fused": lambda: fuselet.fuse(both_ops),
    "compiled": lambda: torch.compile(both_ops, backend="aot_eager", fullgraph=True),
    "subclass": lambda: lambda ids, *rest: both_ops(ids.as_subclass(Subclass), *rest),
    "disabled": lambda: disabled,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_same_results_where_calls_are_traced_or_left_to_torch(device, way):
    other = WAYS[way]()
    for rows in (6, 6, 9):
        ids, weight = (
            torch.randint(-1, 12, (5, 99), device=device),
            torch.randn(rows, 4, device=device, requires_grad=True),
        )
        grad, out = torch.randint(9, (5, 99, 4), device=device).bfloat16(), torch.ones(rows, 4, device=device)
        found = []
        for function in (other, both_ops):
            results = function(ids, weight, grad, out.clone())
            results += torch.autograd.grad(results[0].sum(), weight)
            found.append([x.tolist() for x in results])
        assert found[0] == found[1]


def test_a_fused_function_replays_the_kernels_at_any_size(device):
    fused = fuselet.fuse(lambda ids, weight: embedding(ids, weight, start_index=2) * 2, strict=True)
    before = fuselet.stats()
    for count in (5, 6, 70):
        ids, weight = torch.randint(9, (count,), device=device), torch.randn(4, 8, device=device)
        assert torch.equal(fused(ids, weight), masked(ids, weight, 2) * 2)
    assert (fuselet.stats().traces, fuselet.stats().fallbacks) == (before.traces + 1, before.fallbacks)


@pytest.mark.parametrize("machine", ["avx512", "sse2", "neon", "sm_70", "sm_120"])
def test_the_kernels_compile_for_other_machines(machine):
    def step(ids, weight):
        return embedding_backward(embedding(ids, weight), ids, 2000)

    report = fuselet.explain(step, target=machine)(zipf(2000, 5000), torch.ones(2000, 8).bfloat16())
    names = {kernel.name for kernel in report.kernels if kernel.name in kernel.assembly}
    assert names >= {"scatter_count", "scatter_place", "scatter_sums"}


def test_a_table_too_large_for_the_kernels_is_left_to_torch(monkeypatch):
    monkeypatch.setattr("fuselet.capture.rules.indexing.indices.MOST", 8)
    forget_programs()
    grad, ids = torch.randn(5, 3), torch.tensor([0, 8, 3, 8, 9])
    assert_same_bits(embedding_backward(grad, ids, 9), expected_gradient(grad, ids, 9))
    forget_programs()


def test_out_may_overlap_grad(device):
    grad, ids = torch.randn(6, 4, device=device), torch.tensor([4, 0, 0, 1, 3, 2], device=device)
    wanted = expected_gradient(grad, ids, 5)
    assert_same_bits(embedding_backward(grad, ids, 5, out=grad[1:]), wanted)


def test_torch_func_transforms(device):
    ids, weight = torch.randint(8, (3, 10), device=device), torch.randn(4, 2, device=device)

    def loss(weight, ids):
        return embedding(ids, weight, 3, start_index=2).sum()

    got = torch.func.vmap(torch.func.grad(loss), (None, 0))(weight, ids)
    ones = torch.ones(10, 2)
    assert torch.equal(got.cpu(), torch.stack([expected_gradient(ones, some, 4, 2, 3) for some in ids]))


IDS, GRAD = torch.zeros(2, 3, dtype=torch.long), torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"ids": IDS.float()},
            TypeError,
            "ids has dtype torch.float32 but must have torch.int32 or torch.int64",
        ),
        ({"ids": IDS.short()}, TypeError, "ids has dtype torch.int16"),
        ({"ids": [0]}, TypeError, "ids is a list but must be a tensor"),
        ({"weight": IDS}, TypeError, "weight has dtype torch.int64"),
        ({"weight": GRAD}, ValueError, r"weight has shape \(2, 3, 4\) but must have two dims"),
        ({"weight": GRAD[0].to("meta")}, ValueError, "weight is on meta but ids is on cpu"),
        ({"padding_idx": 3}, ValueError, "padding_idx is 3 but must be at least -3 and below 3"),
        ({"padding_idx": -4}, ValueError, "padding_idx is -4"),
        ({"padding_idx": -1, "start_index": 0}, ValueError, "padding_idx is -1 but must be at least 0"),
        ({"start_index": -1}, ValueError, "start_index is -1 but must be at least 0"),
        ({"start_index": 2**64}, ValueError, r"below 2\*\*62"),
        ({"start_index": 1.0}, TypeError, "start_index is a float but must be an int"),
    ],
)
def test_bad_arguments_to_the_lookup(change, error, message):
    good = {"ids": IDS, "weight": GRAD[0]}
    embedding(**good, **{name: 1 for name in change if name not in good})  # leaves a program that must miss
    with pytest.raises(error, match=f"^embedding: .*{message}"):
        embedding(**good | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ids": IDS.bool()}, TypeError, "ids has dtype torch.bool"),
        (
            {"ids": IDS.repeat(2, 1)},
            ValueError,
            r"grad has shape \(2, 3, 4\) but must have that of ids, \(4, 3\)",
        ),
        ({"num_rows": -1}, ValueError, "num_rows is -1"),
        ({"num_rows": 6}, ValueError, r"out has shape \(5, 4\) but must have \(6, 4\)"),
        ({"start_index": -1}, ValueError, "start_index is -1"),
        ({"padding_idx": -1}, ValueError, "padding_idx is -1"),
        ({"accumulate": 1}, TypeError, "accumulate is 1 but must be True or False"),
        ({"accumulate": True, "out": None}, ValueError, "accumulate=True needs a tensor"),
        ({"out": torch.ones(5, 5)}, ValueError, r"out has shape \(5, 5\)"),
        (
            {"out": torch.ones(5, 4).half()},
            TypeError,
            "out has dtype torch.float16 but must have torch.float32 or",
        ),
        ({"out": torch.ones(1, 4).expand(5, 4)}, ValueError, "its elements overlap"),
        ({"out": torch.ones(5, 4, requires_grad=True)}, RuntimeError, "out requires a gradient"),
    ],
)
def test_bad_arguments_to_the_gradient(change, error, message):
    good = {"grad": GRAD, "ids": IDS, "num_rows": 5, "padding_idx": 1, "out": torch.ones(5, 4)}
    embedding_backward(**good).fill_(1)
    with pytest.raises(error, match=f"^embedding_backward: .*{message}"):
        embedding_backward(**good | change)
    assert good["out"].eq(1).all() and GRAD.eq(1).all()
