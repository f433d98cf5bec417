"""What joins a product: its x side, its weight side and its epilogue."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fuselet
from cpu_variants import beside_guard_page
from product_checks import fresh_programs as fresh_programs
from product_checks import integers, normal
from product_checks import target as target
from transformer_parts import FORMATS, attention_inputs, feed_forward, rms_norm, rotary

MACHINES = ("avx2", "sm_90")


def copies(args, dtype=None):
    return [x.to(dtype if x.is_floating_point() else None, copy=True) for x in args]


def check(fn, *args, kernels=None, exact=False):
    """As close to float32 as eager is, in its results and in what it writes."""
    outcomes = []
    for run, own in [
        (fuselet.fuse(fn, strict=True), copies(args)),
        (fn, copies(args)),
        (fn, copies(args, torch.float64)),
    ]:
        result = run(*own)
        outcomes.append([*(result if isinstance(result, tuple) else [result]), *own])
    for ours, eager, wide in zip(*outcomes, strict=True):
        assert (ours.dtype, ours.shape, ours.stride()) == (eager.dtype, eager.shape, eager.stride())
        if exact or not ours.is_floating_point():
            assert torch.equal(ours, eager)
        else:
            assert (ours - wide).norm() <= 1.5 * (eager - wide).norm() + 1e-6 * wide.norm()
    for machine in MACHINES if kernels else ():
        names = [kernel.name for kernel in fuselet.explain(fn, target=machine)(*copies(args)).kernels]
        # The CPU looks for bad indices in small kernels of their own.
        checks = args[0].is_cpu and any(x.dtype == torch.int64 for x in args)
        assert len([name for name in names if not checks or name in ("matmul", "lora")]) == kernels, names
        assert "scatter" not in "".join(names)


def attention_case(batch, length, dtype, device):
    make = partial(normal, dtype=dtype, device=device)
    weights = [make(heads * 16, 48) / 7 for heads in (4, 2, 2)]
    angles, caches = [make(batch, 1, length, 16) for _ in range(2)], [make(batch, 2, 9, 16) for _ in range(2)]
    return (
        make(batch, length, 48),
        make(48),
        *weights,
        *angles,
        *caches,
        torch.arange(5, 5 + length, device=device),
    )


@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.bfloat16), (3, torch.float16), (2, torch.float32)])
def test_norm_qkv_rotary_and_cache_writes_are_one_kernel(target, batch, dtype):
    check(attention_inputs, *attention_case(batch, 1, dtype, target), kernels=1)


def test_several_positions_are_written_to_a_cache(target):
    check(attention_inputs, *attention_case(2, 3, torch.bfloat16, target))


def feed_forward_case(rows, width, inner, dtype, device):
    shapes = (rows, width), (width,), (inner, width), (inner, width), (width, inner)
    return [normal(*shape, dtype=dtype, device=device) / (4 if len(shape) > 1 else 1) for shape in shapes]


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.bfloat16), (5, torch.float32), (19, torch.float16)])
def test_a_feed_forward_block_is_two_kernels(target, monkeypatch, rows, dtype):
    monkeypatch.setenv("FUSELET_MATMUL_ROWS", "32")
    check(feed_forward, *feed_forward_case(rows, 264, 72, dtype, target), kernels=2)


def test_a_rows_bits_do_not_depend_on_the_others_through_a_block(target, monkeypatch):
    monkeypatch.setenv("FUSELET_MATMUL_ROWS", "32")
    fused, (x, *weights) = fuselet.fuse(feed_forward), feed_forward_case(32, 2200, 40, torch.bfloat16, target)
    whole = fused(x, *weights)
    for rows in (slice(31, 32), slice(3, 8), slice(4, 18)):
        assert torch.equal(fused(x[rows], *weights), whole[rows])


def test_layers_share_their_kernels(device):
    def model(x, *weights):
        for first in range(0, len(weights), 4):
            x = feed_forward(x, *weights[first : first + 4])
        return x

    x, *weights = feed_forward_case(1, 32, 64, torch.float32, device)
    layers = [each.clone() for _ in range(24) for each in weights]
    for machine in MACHINES:
        kernels = fuselet.explain(model, target=machine)(x, *layers).kernels
        assert len(kernels) == 48 and len({kernel.source for kernel in kernels}) == 2


def with_adapter(x, w, a, b):
    return F.linear(x, w) + (F.linear(F.linear(x.float(), a.float()), b.float()) * 2).to(x.dtype)


def post_norms(x, w, v):
    for _ in range(3):
        x = F.layer_norm(x + F.linear(F.linear(x, w).relu(), v), x.shape[-1:])
    return x


# A function, the shapes of its arguments, and the most kernels.
JOINED = {
    "layer norm": (
        lambda x, g, w: F.linear(F.layer_norm(x, (40,), g, g), w),
        [(2, 3, 40), (40,), (9, 40)],
        1,
    ),
    "chunks of one product": (lambda x, w: torch.mul(*F.linear(x, w).chunk(2, -1)), [(3, 24), (20, 24)], 1),
    "chunks along columns": (lambda x, w: torch.mul(*(x @ w).chunk(2, -1)), [(3, 24), (24, 20)], 1),
    "whole vectors along columns": (lambda x, w: torch.mul(*(x @ w).chunk(2, -1)), [(3, 24), (24, 80)], 1),
    "rotary": (lambda x, w, c: rotary(F.linear(x, w).view(2, 3, 8), c, c), [(2, 16), (24, 16), (8,)], 1),
    "two results": (lambda x, w: (y := x @ w, y.relu()), [(2, 16), (16, 5)], 1),
    "a transposed result": (lambda x, w: (x @ w).T.contiguous(), [(3, 16), (16, 5)], 1),
    "shifted columns": (lambda x, w: (y := x @ w)[:, 1:] - y[:, :-1], [(3, 16), (16, 5)], None),
    "shifted rows": (lambda x, w: (y := x @ w)[1:] - y[:-1], [(3, 16), (16, 5)], None),
    "a reduction after": (lambda x, w: (x @ w).softmax(-1), [(3, 16), (16, 50)], None),
    "a broadcast after": (lambda x, w: (x @ w).unsqueeze(-1) * w[:5], [(3, 16), (16, 5)], None),
    "an adapter": (with_adapter, [(2, 32), (24, 32), (4, 32), (24, 4)], 2),
    "post norms": (post_norms, [(2, 16), (24, 16), (16, 24)], None),
    "in place": (lambda x, w: x.add_(rms_norm(x, w[0]) @ w), [(2, 48), (48, 48)], None),
    "into the weights": (lambda x, w: w[:2].copy_(x @ w) * 1, [(2, 48), (48, 48)], None),
    "weights from a product": (lambda x, w: x @ (w @ w.T), [(2, 6), (6, 16)], None),
    "normed weights": (lambda x, w: F.linear(x, w / w.norm(dim=1, keepdim=True)), [(2, 16), (6, 16)], None),
    "bmm": (torch.bmm, [(3, 2, 40), (3, 40, 17)], 1),
    "broadcast batches": (torch.matmul, [(2, 1, 3, 8), (4, 8, 5)], 1),
    "vectors": (lambda x, w: (x @ w, w.T @ x, x @ x), [(8,), (8, 5)], 1),
    "addmm": (lambda c, x, w: torch.addmm(c, x, w, beta=0.5, alpha=2), [(5,), (3, 8), (8, 5)], 1),
    "einsum": (partial(torch.einsum, "hnk,bhk->bnh"), [(3, 40, 8), (2, 3, 8)], 1),
    "einsum with an ellipsis": (partial(torch.einsum, "...k,nk"), [(2, 3, 8), (40, 8)], 1),
}


@pytest.mark.parametrize("name", JOINED)
def test_what_is_around_a_product(target, name):
    fn, shapes, kernels = JOINED[name]
    args = [normal(*shape, device=target) for shape in shapes]
    check(fn, *args, kernels=None if name == "an adapter" else kernels)


@pytest.mark.parametrize("name", [name for name in JOINED if name not in ("in place", "into the weights")])
def test_gradients(device, name):
    fn, shapes, _ = JOINED[name]
    args = [normal(*shape, dtype=torch.float32, device=device) for shape in shapes]

    def gradients(run, dtype):
        leaves = [x.requires_grad_() for x in copies(args, dtype)]
        result = run(*leaves)
        loss = sum(
            (y * torch.arange(y.numel(), device=device).view(y.shape).remainder(3)).square().sum()
            for y in (result if isinstance(result, tuple) else [result])
        )
        return torch.autograd.grad(loss, leaves)

    for ours, wanted in zip(gradients(fuselet.fuse(fn, strict=True), None), gradients(fn, torch.float64)):
        assert (ours - wanted).norm() <= 2e-5 * wanted.norm()


def test_an_adapters_second_product_joins_its_base():
    args = [normal(*shape) for shape in JOINED["an adapter"][1]]
    _, second = fuselet.explain(with_adapter, target="sm_90")(*args).kernels
    assert second.description.startswith("2 products; epilogue: ")


def test_every_op_rounds_as_eager_would(target):
    def fn(x, w, scale):
        return ((x * scale) @ (w * scale) * scale + x) * scale

    x, w = (integers(*shape, dtype=torch.bfloat16, device=target, most=100) for shape in [(3, 16), (16, 16)])
    check(fn, x, w, x.new_tensor([7.0]), exact=True)


def packed_case(columns, blocks, dtype, device):
    codes = torch.randint(0, 256, (columns, blocks, 16), dtype=torch.uint8, device=device)
    return (
        codes,
        normal(columns, blocks, 1, dtype=dtype, device=device) / 16,
        normal(16, dtype=dtype, device=device),
    )


@pytest.mark.parametrize("unpack", FORMATS)
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.bfloat16), (5, torch.float16)])
def test_packed_weights_are_unpacked_in_registers(target, unpack, rows, dtype):
    def fn(x, *packed):
        return F.linear(x, unpack(*packed))

    packed = packed_case(19, 6, dtype, target)
    x = normal(rows, unpack(*packed).shape[1], dtype=dtype, device=target)
    check(fn, x, *packed)
    for machine in MACHINES:
        (kernel,) = fuselet.explain(fn, target=machine)(x, *packed).kernels
        assert "weights: " in kernel.description


@pytest.mark.parametrize("unpack", FORMATS)
def test_a_gradient_passes_through_packed_weights(device, unpack):
    def fn(x, *packed):
        return F.linear(x, unpack(*packed))

    packed = packed_case(32, 2, torch.float32, device)
    x = normal(3, unpack(*packed).shape[1], dtype=torch.float32, device=device).requires_grad_()
    grad = normal(3, 32, dtype=torch.float32, device=device)
    found = (torch.autograd.grad(run(x, *packed), x, grad) for run in (fuselet.fuse(fn, strict=True), fn))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strides", [(0, 0, 0), (1, 0, 0), (8, 1, 0)])
def test_operands_computed_from_one_element_for_a_whole_run(target, strides):
    def fn(x):
        return (x < 1).float() @ (x > 0).float().mT

    x = integers(32, device=target).as_strided((3, 5, 8), strides)
    assert torch.equal(fuselet.fuse(fn, strict=True)(x), fn(x))


def experts(x, stack, chosen):
    return F.silu(x @ stack[chosen].mT)


def test_experts_are_read_where_they_lie(target):
    x, stack, chosen = (
        normal(1, 40, device=target),
        normal(5, 24, 40, device=target),
        torch.tensor([4, -5, 2]),
    )
    check(experts, x, stack, chosen.to(target), kernels=1)
    assert "weights: pick" in str(fuselet.explain(experts)(x, stack, chosen.to(target)))


@pytest.mark.parametrize("kind", [torch.int8, torch.uint8, torch.int16])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_every_code_is_converted_as_in_eager(device, kind, dtype):
    codes = (torch.arange(256, device=device) * 37).to(kind).view(8, 32)
    x = torch.eye(32, dtype=dtype, device=device)
    check(lambda x, codes: F.linear(x, codes.to(x.dtype) - 3), x, codes, exact=True)


def test_scales_are_gathered_by_a_group_index(target):
    def fn(x, codes, scales, groups):
        return F.linear(x, codes.half() * scales[:, groups])

    codes, groups = (
        integers(9, 64, dtype=torch.int8, device=target),
        torch.randint(0, 20, (64,), device=target),
    )
    check(fn, normal(2, 64, device=target), codes, normal(9, 20, device=target), groups, kernels=1)


def test_a_bad_index_or_shape_raises_before_anything_is_written():
    fused, args = fuselet.fuse(attention_inputs), attention_case(1, 1, torch.float32, "cpu")
    fused(*args)
    args = attention_case(1, 1, torch.float32, "cpu")
    before = args[7].clone()
    with pytest.raises(IndexError):
        fused(*args[:-1], torch.tensor([9]))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fused(*args[:3], args[3][:, 1:], *args[4:])
    assert torch.equal(args[7], before)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("target", ["cpu", "emulated"], indirect=True)
def test_no_access_leaves_a_tensor(target, side):
    cases = [
        (attention_inputs, attention_case(3, 1, torch.float16, "cpu")),
        *(
            (feed_forward, feed_forward_case(*shape, torch.float16, "cpu"))
            for shape in [(3, 40, 9), (1, 37, 8)]
        ),
        (experts, (normal(1, 21), normal(3, 5, 21), torch.tensor([2, 0]))),
    ]
    for unpack, packed in itertools.product(FORMATS, [packed_case(7, 3, torch.float16, "cpu")]):
        x = normal(2, unpack(*packed).shape[1])
        cases.append((lambda x, *packed, unpack=unpack: F.linear(x, unpack(*packed)), (x, *packed)))
    for fn, args in cases:
        guarded = [beside_guard_page(side, x.flatten()).view(x.shape) for x in args]
        assert torch.equal(fuselet.fuse(fn)(*guarded), fuselet.fuse(fn)(*copies(args)))


def test_weights_from_a_table_of_one_value(device):
    x, table, codes = (
        integers(3, 64).to(device),
        torch.tensor([3.0], device=device),
        torch.zeros(9, 64).long(),
    )
    check(lambda x, table, codes: F.linear(x, table[codes]), x.float(), table, codes.to(device), exact=True)
    check(lambda x, table, ids: x @ table[ids], x.float(), x[:1].float(), codes[0].to(device), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_that_computed_indices_gather_by_element(dtype, target):
    def layer(x, w):
        rows = (torch.arange(w.numel(), device=w.device).view(w.shape) * 7) % w.size(0)
        return x @ w.gather(0, rows).T

    x, w = (integers(count, 32, dtype=dtype, device=target) for count in (3, 21))
    check(layer, x, w, exact=True)
