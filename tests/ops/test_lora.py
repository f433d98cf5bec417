"""`lora`, with one adapter and with one for each row."""

import subprocess
import sys

import pytest
import torch

import fuselet
from cpu_variants import beside_guard_page
from marks import needs_cuda
from product_checks import (
    CANARY,
    FLOATS,
    assert_accurate,
    assert_only_view_changed,
    assert_rounded_once,
    exactly,
    framed,
    integers,
    launches,
    normal,
    only_kernels,
)
from product_checks import fresh_programs as fresh_programs
from product_checks import target as target

NAN = float("nan")
DTYPES = [*((dtype, dtype) for dtype in FLOATS), *((dtype, torch.float32) for dtype in FLOATS[:2])]


def formula(x, a, b, scale=1.0):
    return scale * (exactly(x) @ exactly(a).T) @ exactly(b).T


def row_by_row(x, a, b, scales, ids):
    rows = [
        scales[i] * (row @ a[i].T) @ b[i].T if 0 <= i < len(a) else row.new_zeros(b.shape[1])
        for row, i in zip(x.flatten(0, -2), ids.flatten().tolist())
    ]
    return torch.stack(rows).unflatten(0, x.shape[:-1])


def problem(rows, depth, rank, columns, device, dtypes=DTYPES[0], stack=()):
    x = integers(rows, depth, dtype=dtypes[0], device=device, most=2)
    shapes = (*stack, rank, depth), (*stack, columns, rank)
    return x, *(integers(*shape, dtype=dtypes[1], device=device, most=2) for shape in shapes)


@pytest.mark.parametrize(("rank", "expected"), [(1, 2.5), (3, 5.5), (5, 8.5)])
def test_accumulating_with_small_ranks(target, rank, expected):
    x = torch.tensor([[1, 2]], dtype=torch.float16, device=target)
    out = x.new_ones(1, 3)
    with only_kernels():
        assert (
            fuselet.lora(x, x.new_ones(rank, 2), x.new_ones(3, rank), scale=0.5, out=out, accumulate=True)
            is out
        )
    assert out.tolist() == [[expected] * 3]


@pytest.mark.parametrize("rows", [1, 12])
def test_the_hidden_values_are_float32(target, rows):
    x = torch.tensor([[2048, 1]] * rows, dtype=torch.float16, device=target)
    assert (fuselet.lora(x, x.new_tensor([[1, 1], [1, 0]]), x.new_tensor([[1, -1]])) == 1).all()
    assert (fuselet.lora(x, x.new_full((1, 2), 256), x.new_full((1, 1), 2**-10)) == 512).all()


@pytest.mark.parametrize("dtypes", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "depth", "rank"), [(1, 4096, 16), (8, 4096, 16), (8, 576, 8), (3, 1536, 64)]
)
def test_one_launch_at_the_usual_ranks(device, rows, depth, rank, dtypes):
    x, a, b = problem(rows, depth, rank, depth, device, dtypes)
    with launches() as found:
        result = fuselet.lora(x, a, b, scale=2)
    assert found == ["lora"]
    assert result.dtype == x.dtype
    assert_rounded_once(result, formula(x, a, b, 2))


@pytest.mark.parametrize("rank", [0, 1, 2, 7, 16, 17, 32, 33, 64, 65, 255, 256])
@pytest.mark.parametrize(("depth", "columns"), [(257, 97), (1160, 32)])
def test_any_rank_writes_every_column_and_nothing_beyond(target, rank, depth, columns):
    x, a, b = problem(3, depth, rank, columns, target)
    out, frame = framed(x.new_full((3, columns), NAN), CANARY)
    with launches() as found:
        fuselet.lora(*(framed(each, margin=8)[0] for each in (x, a, b)), scale=0.25, out=out)
    assert "blas" not in found and bool(found) == bool(rank)
    assert_rounded_once(out, formula(x, a, b, 0.25))
    assert_only_view_changed(out, frame)


@pytest.mark.parametrize(
    "shape", [(0, 4, 2, 3), (2, 0, 2, 3), (2, 4, 2, 0), (2, 1, 1, 1), (8, 17000, 2, 9000)], ids=str
)
def test_extreme_shapes(target, shape):
    x, a, b = (
        problem(*shape, target) if shape[1] < 100 or target == "cuda" else problem(*shape[:3], 9, target)
    )
    assert_rounded_once(fuselet.lora(x, a, b), formula(x, a, b))


def test_more_columns_than_threads(target):
    x, a, b = problem(8, 16, 24, 4200, target)
    before = integers(8, 4200, device=target)
    assert_rounded_once(
        fuselet.lora(x, a, b, out=before.clone(), accumulate=True), formula(x, a, b) + exactly(before)
    )


@pytest.mark.parametrize("view", [{"step": 2}, {"transposed": True}, {}], ids=str)
@pytest.mark.parametrize("leading", [(2, 3), (4, 3)], ids=str)
def test_views(target, leading, view):
    x, a, b = problem(leading[0] * 3, 40, 8, 24, target)
    x, before = x.unflatten(0, leading), integers(*leading, 24, device=target)
    *inputs, out = (framed(each, **view)[0] for each in (x, a, b, before))
    assert fuselet.lora(*inputs, out=out, accumulate=True) is out
    assert_rounded_once(out, formula(x, a, b) + exactly(before))


@pytest.mark.parametrize("dtypes", DTYPES[::3], ids=str)
@pytest.mark.parametrize("rank", [16, 40, 100])
def test_a_rows_bits_depend_on_nothing_else(target, rank, dtypes):
    x = normal(8, 1160, dtype=dtypes[0], device=target)
    a, b = (normal(2, *shape, dtype=dtypes[1], device=target) for shape in [(rank, 1160), (72, rank)])
    whole = fuselet.lora(x, a[1], b[1], scale=0.1)
    assert_accurate(whole, formula(x, a[1], b[1], 0.1))
    assert torch.equal(fuselet.lora(x[5], a[1], b[1], scale=0.1), whole[5])
    assert torch.equal(fuselet.lora(x, a, b, scale=0.1, adapter_ids=x.new_ones(8).long()), whole)


def test_a_new_scale_compiles_nothing(device):
    x, a, b = problem(2, 16, 4, 8, device)
    fuselet.lora(x, a, b)
    compiled = fuselet.stats().compiled
    for scale in (0.5, 2, 0, -4.0, True):
        assert_rounded_once(fuselet.lora(x, a, b, scale=scale), formula(x, a, b, scale))
    assert fuselet.stats().compiled == compiled


# Many adapters

IDS = [2, -1, 0, 2, 1, -1, -1, 2, 0, 0, 1, -1]
SCALES = [0.5, 2.0, -1.0]
SPELLINGS = {
    "list": lambda device: SCALES,
    "float32": lambda device: torch.tensor(SCALES, device=device),
    "float64": lambda device: torch.tensor(SCALES, device=device).double(),
    "strided half": lambda device: framed(torch.tensor(SCALES, device=device).half(), step=2)[0],
}


@pytest.mark.parametrize("scale", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize(("depth", "rank", "kind"), [(1160, 16, torch.int64), (33, 70, torch.int32)])
def test_each_row_takes_its_own_adapter(target, depth, rank, kind, scale):
    x, a, b = problem(12, depth, rank, 40, target, stack=[3])
    x, ids = x.view(4, 3, -1), torch.tensor(IDS, dtype=kind, device=target).view(4, 3)
    x[0, 1], before = NAN, integers(4, 3, 40, device=target)
    expected = row_by_row(*map(exactly, (x, a, b)), SCALES, ids)
    stacks, (out, frame) = [framed(each, margin=8)[0] for each in (a, b)], framed(before, CANARY)
    with only_kernels():
        assert_rounded_once(
            fuselet.lora(x, *stacks, scale=scale(target), adapter_ids=ids.flatten()), expected
        )
        fuselet.lora(x, *stacks, scale=scale(target), adapter_ids=ids, out=out, accumulate=True)
    assert_rounded_once(out, expected + exactly(before))
    assert_only_view_changed(out, frame)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("target", ["cpu", "emulated"], indirect=True)
def test_a_row_with_no_adapter_reads_nothing(target, side):
    x, a, b = problem(8, 21, 3, 5, target, stack=[3])
    ids = torch.tensor([-1, -1, 0, 2, -1, 1, 2, -1])
    inputs = [
        beside_guard_page(side, each.flatten()).view(each.shape)
        for each in (x, a, b, torch.tensor(SCALES), ids)
    ]
    result = fuselet.lora(*inputs[:3], scale=inputs[3], adapter_ids=inputs[4])
    assert_rounded_once(result, row_by_row(*map(exactly, (x, a, b)), SCALES, ids))


def test_an_empty_stack(target):
    x, a, b = problem(2, 8, 4, 8, target, stack=[0])
    assert not fuselet.lora(x, a, b, adapter_ids=torch.tensor([-1, -1], device=target)).any()


@pytest.mark.parametrize("bad", [3, -2, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("case", ["few rows", "many rows", "float64", "with a gradient"])
def test_an_id_outside_the_stack_raises_before_anything_is_written(bad, case):
    rows, dtype = 70 if case == "many rows" else 2, torch.float64 if case == "float64" else torch.float32
    x, a, b = (torch.ones(shape, dtype=dtype) for shape in [(rows, 4), (3, 1, 4), (3, 5, 1)])
    x.requires_grad_(case == "with a gradient")
    for _ in range(3):
        ids, out = torch.zeros(rows, dtype=torch.int64), torch.zeros(rows, 5, dtype=dtype)
        assert fuselet.lora(x, a, b, adapter_ids=ids, out=out, accumulate=True).eq(4).all()
        ids[-1] = bad
        with pytest.raises(IndexError):
            fuselet.lora(x, a, b, adapter_ids=ids, out=out, accumulate=True)
        assert out.eq(4).all()


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("rank", [4, 100])
def test_an_id_outside_the_stack_is_a_device_side_assertion_on_cuda(rank):
    script = (
        f"import torch, fuselet; a = torch.ones(2, {rank}, {rank}).cuda()\n"
        "fuselet.lora(a[0, :2], a, a, adapter_ids=torch.tensor([-1, 2]).cuda()).cpu()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "device-side assert" in done.stderr and "index out of bounds" in done.stderr


def test_the_formula_agrees_with_the_kernels(device):
    x, a, b = problem(12, 16, 4, 8, device, stack=[3])
    ids, a[1] = torch.tensor(IDS, device=device), NAN
    expected = fuselet.lora(x, a, b, scale=SCALES, adapter_ids=ids)
    result = fuselet.lora(x.double(), a.double(), b.double(), scale=SCALES, adapter_ids=ids)
    torch.testing.assert_close(result.half(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("scale", SPELLINGS.values(), ids=SPELLINGS)
def test_many_adapters_never_synchronise(scale):
    x, a, b = problem(12, 4096, 16, 40, "cuda", stack=[3])
    ids, scale, graph = torch.tensor(IDS, device="cuda"), scale("cuda"), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        fuselet.lora(x, a, b, scale=scale, adapter_ids=ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        result = fuselet.lora(x, a, b, scale=scale, adapter_ids=ids)
    ids.copy_(ids.flip(0))
    graph.replay()
    assert_rounded_once(result, row_by_row(*map(exactly, (x, a, b)), SCALES, ids))


# As a call


@pytest.mark.parametrize("rows", [3, 36])
@pytest.mark.parametrize("stacked", [False, True])
def test_gradients_of_two_orders(device, rows, stacked):
    shapes = [(rows, 7), (3, 2, 7), (3, 5, 2), (3,), (rows, 5)]
    # Small arguments keep the sine's derivatives well conditioned, so the bound measures the products.
    inputs = [normal(*shape, dtype=torch.float32, device=device) / 2 for shape in shapes]
    ids = torch.tensor((IDS * 3)[:rows] if stacked else [1] * rows, device=device)

    def ours(x, a, b, scale, base):
        if not stacked:
            return fuselet.lora(x, a[1], b[1], scale=scale[1], out=base.clone(), accumulate=True)
        return fuselet.lora(x, a, b, scale=scale, out=base.clone(), accumulate=True, adapter_ids=ids)

    def gradients(fn, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        first = torch.autograd.grad(fn(*leaves).sin().sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    expected = gradients(lambda *args: row_by_row(*args[:4], ids) + args[4], torch.float64)
    for found, wanted in zip(gradients(ours, torch.float32), expected, strict=True):
        assert (found - wanted).norm() <= 1e-5 * wanted.norm()


def test_a_float32_adapter_trains_with_half_activations(device):
    x, a, b = (each.requires_grad_() for each in problem(4, 16, 4, 8, device, DTYPES[-1]))
    with launches() as found:
        fuselet.lora(x, a, b, scale=2.0).sum().backward()
    assert found and "blas" not in found[:2]
    wanted = torch.autograd.grad((2 * x.float() @ a.T @ b.T).sum(), (x, a, b))
    torch.testing.assert_close((x.grad, a.grad, b.grad), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("stacked", [False, True])
def test_training_on_many_rows_saves_no_copy_of_x(device, stacked):
    x, a, b = (each.requires_grad_() for each in problem(40, 64, 2, 8, device, DTYPES[-1], stack=(3,)))
    ids = torch.arange(40, device=device) % 4 - 1 if stacked else torch.ones(40, dtype=torch.int64)
    leaves = [each.detach().double().requires_grad_() for each in (x, a, b)]
    wanted = torch.autograd.grad(row_by_row(*leaves, [2.0] * 3, ids).sum(), leaves)
    for _ in range(3):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, saved=saved: saved.append(t) or t, lambda t: t
        ):
            adapter = (a, b) if stacked else (a[1], b[1])
            result = fuselet.lora(x, *adapter, scale=2.0, adapter_ids=ids if stacked else None)
        assert {t.data_ptr() for t in saved if t.numel() >= x.numel()} == {x.data_ptr()}
        for found, exact in zip(torch.autograd.grad(result.sum(), (x, a, b)), wanted, strict=True):
            assert_rounded_once(found, exactly(exact))


def test_many_half_rows_have_higher_gradients_and_take_transforms(device):
    x, a, b = problem(40, 8, 2, 8, device, DTYPES[-1])

    def derivatives(fn):
        def loss(a, x):
            return fn(x, a, b).float().square().sum()

        leaf = a.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf, x), leaf, create_graph=True)
        for_each = torch.func.vmap(torch.func.grad(loss), (None, 0))(a, torch.stack([x, -x]))
        return first, torch.autograd.grad(first.sum(), leaf), for_each, torch.func.hessian(loss)(a, x)

    plain = derivatives(lambda x, a, b: (x.float() @ a.T @ b.T).to(x.dtype))
    torch.testing.assert_close(derivatives(fuselet.lora), plain, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [2, 12])
def test_autocast(device, rows):
    x, a, b = problem(rows, 8, 2, 8, device, DTYPES[2])
    with torch.autocast(device, torch.bfloat16):
        results = (
            fuselet.lora(x, a, b),
            fuselet.lora(x.bfloat16(), a, b),
            fuselet.lora(x, a, b, out=x.clone()),
        )
    assert [result.dtype for result in results] == [torch.bfloat16, torch.bfloat16, torch.float32]
    for result in results:
        assert_rounded_once(result, formula(x, a, b))


def test_inside_a_fused_function(device):
    x, a, b = problem(2, 16, 4, 16, device)
    fused = fuselet.fuse(lambda x, scale: x + fuselet.lora(x.relu(), a, b, scale=scale), strict=True)
    fused(x, 1.0)
    traces = fuselet.stats().traces
    assert_rounded_once(fused(x, 0.5), exactly(x) + formula(x.relu(), a, b, 0.5))
    assert fuselet.stats().traces == traces


MISTAKES = {
    "x has 4 columns but a has 3": lambda x, a, b, ids: {"a": a[..., :3]},
    "a has rank 3 .* but b has 2": lambda x, a, b, ids: {"b": b[..., :2]},
    "a has 3 adapters but b has 2": lambda x, a, b, ids: {"b": b[:2]},
    "a has shape .* but must have 3 dims": lambda x, a, b, ids: {"a": a[0]},
    "a has shape .* but must have 2 dims": lambda x, a, b, ids: {"adapter_ids": None},
    "a is torch.bfloat16 but must be float32 or": lambda x, a, b, ids: {"a": a.bfloat16()},
    "b is torch.float32 but a is torch.float16": lambda x, a, b, ids: {"b": b.float()},
    "b is on meta": lambda x, a, b, ids: {"b": b.to("meta")},
    "adapter_ids is torch.float32": lambda x, a, b, ids: {"adapter_ids": ids.float()},
    "adapter_ids is a list": lambda x, a, b, ids: {"adapter_ids": [0, 1, 2]},
    "adapter_ids has shape": lambda x, a, b, ids: {"adapter_ids": ids[:2]},
    r"scale has shape \(2,\) but must be one number, or": lambda x, a, b, ids: {"scale": x.new_ones(2)},
    r"scale has shape \(4,\)": lambda x, a, b, ids: {"scale": [1, 2, 3, 4]},
    "scale has a str": lambda x, a, b, ids: {"scale": "2"},
    "scale is torch.int64": lambda x, a, b, ids: {"scale": ids},
    "out has shape": lambda x, a, b, ids: {"b": b[:, :2]},
    "out overlaps x": lambda x, a, b, ids: {"out": x},
    "out overlaps a": lambda x, a, b, ids: {"out": a[2]},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_nothing_is_written(device, message):
    x, a, b = problem(3, 4, 3, 4, device, stack=[3])
    ids, out = torch.arange(3, device=device), x.clone()
    good = {"x": x, "a": a, "b": b, "scale": x.new_ones(3), "out": out, "adapter_ids": ids}
    fuselet.lora(**good)  # The guards of this call's program must not let the mistake through.
    out.fill_(CANARY)
    with pytest.raises((TypeError, ValueError), match=f"^lora.*: {message}"):
        fuselet.lora(**{**good, **MISTAKES[message](x, a, b, ids)})
    assert (out == CANARY).all()
