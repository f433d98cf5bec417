"""`F.linear` and row lookups on packed weights, of every kind of encoding."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import fuselet
from cpu_variants import beside_guard_page
from fuselet.capture import blas, trees
from fuselet.ops.packed import tiles
from fuselet.ops.packed.layout import Groups, deinterleave, interleave
from fuselet.ops.packed.weight import PackedWeight
from fuselet.targets.cpu.loading import LEVELS, CpuLoader
from packed_weights import KINDS, packed, random_groups
from product_checks import exactly, launches, normal, only_kernels


def on_kernels(weight, dtype):
    has_kernel = blas.most_packed_rows(weight.device, dtype, weight.packing.encoding)
    return only_kernels() if has_kernel else contextlib.nullcontext()


def assert_as_close_as_expansion(result, x, values):
    """As close to the exact product as one with the weights rounded to x's dtype, summed in float32."""
    exact = exactly(x) @ exactly(values).T
    expanded = (x.cpu().float() @ values.cpu().to(x.dtype).float().T).to(x.dtype)
    floor = 5e-7 * exact.norm()
    assert (exactly(result) - exact).norm() <= 1.1 * (exactly(expanded) - exact).norm() + floor


@pytest.mark.parametrize("kind", KINDS)
def test_values_rows_and_products(kind, device):
    weight, values = packed(kind, 70, 512, device=device)
    assert torch.equal(weight.dequantize(torch.float32), values)
    ids = torch.tensor([[69, 0], [33, 33]], device=device)
    assert torch.equal(weight.rows(ids), values[ids].bfloat16())
    x = normal(7, 512, dtype=torch.bfloat16, device=device)
    with on_kernels(weight, x.dtype):
        result, alone = F.linear(x, weight), F.linear(x[5:6], weight)
    assert_as_close_as_expansion(result, x, values)
    assert torch.equal(alone, result[5:6])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["gptq4", "q2_k", "nf4"])
def test_other_dtypes_and_several_pieces_of_k(kind, dtype, device):
    weight, values = packed(kind, 33, 4608, dtype, device)
    x = normal(2, 4608, dtype=dtype, device=device) / 16
    with on_kernels(weight, dtype):
        result = F.linear(x, weight)
    assert_as_close_as_expansion(result, x, values)


@pytest.mark.parametrize(("depth", "group"), [(200, 128), (50, 50), (96, 16), (192, 96), (36, 4)])
def test_depths_that_are_padded_and_groups_of_any_length(depth, group, device):
    weight, values = packed("gptq4", 5, depth, device=device, group=group)
    x = normal(depth, 3, dtype=torch.bfloat16, device=device).T
    assert_as_close_as_expansion(F.linear(x, weight), x, values)
    assert torch.equal(weight.dequantize(torch.float32), values)


@pytest.mark.parametrize("kind", ["gptq4_act_order", "q4_k", "q3_k"])
def test_the_layout_loses_nothing(kind, device):
    groups = random_groups(kind, 70, 256)
    chunks = [
        groups._make(x[at : at + 64] if getattr(x, "ndim", 0) == 2 else x for x in groups) for at in (0, 64)
    ]
    back = deinterleave(interleave(chunks, 70, torch.float16, torch.device(device)), 70)
    torch.testing.assert_close(
        back.arrays().present(), groups.arrays().present(), rtol=0, atol=0, check_device=False
    )


def test_the_code_around_joins_the_kernel(device):
    (gate, gates), (up, ups) = (packed(kind, 64, 256, device=device) for kind in ("q4_k", "q6_k"))
    if not blas.most_packed_rows(gate.device, gate.dtype, gate.packing.encoding):
        pytest.skip("needs kernels for packed weights")

    def block(x, gate, up, bias):
        hidden = F.rms_norm(x, x.shape[-1:])
        return F.silu(F.linear(hidden, gate, bias)) * F.linear(hidden, up)

    x, bias = (normal(*shape, dtype=torch.bfloat16, device=device) for shape in [(32, 256), (64,)])
    report = fuselet.explain(block)(x, gate, up, bias)
    assert not report.torch_calls and len(report.kernels) == 1 + (device == "cuda")  # which stores x first
    assert "4-bit codes, 6-bit codes" in report.kernels[-1].description
    exact = block(x.float(), gates, ups, bias.float())
    assert (fuselet.fuse(block)(x, gate, up, bias) - exact).norm() < 0.01 * exact.norm()


def test_a_lookup_copies_no_table(device):
    weight, values = packed("q4_k", 4096, 256, device=device)
    ids = torch.tensor([[4095, 7, 64]] * 2, dtype=torch.int32, device=device)
    assert len(fuselet.explain(weight.rows)(ids).kernels) == 1 + (
        device == "cpu"
    )  # which checks the ids first
    for each in (ids, ids[:1, :1], ids[0, 0], ids[:0]):
        assert torch.equal(fuselet.fuse(weight.rows)(each), values[each.long()].bfloat16())


def test_activations_keep_their_bits_at_any_size():
    """Whole numbers of 15 bits' range within a run, times whole weights, have one right answer."""
    groups = Groups(torch.randint(16, (40, 64), dtype=torch.uint8), 4, torch.ones(40, 2), zero=8)
    weight = PackedWeight(40, interleave([groups], 40, torch.bfloat16, torch.device("cpu")))
    x = (torch.randint(-255, 256, (5, 64)) << torch.randint(8, (5, 64))).double()
    x *= torch.tensor([2.0**-100, 2.0**-20, 0, 1, 2.0**100], dtype=torch.float64)[:, None]
    with only_kernels():
        result = F.linear(x.bfloat16(), weight)
    assert torch.equal(result, (x @ (groups.codes.double() - 8).T).float().bfloat16())


def test_a_row_that_is_not_finite_spoils_only_itself(device):
    weight, _ = packed("q4_0", 40, 64, device=device)
    x = normal(3, 64, dtype=torch.bfloat16, device=device)
    clean = F.linear(x, weight)
    x[0, 5], x[2, 40] = float("nan"), float("inf")
    result = F.linear(x, weight)
    assert not result[::2].isfinite().any() and torch.equal(result[1], clean[1])


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("kind", ["gptq4_act_order", "q6_k", "nf4"])
def test_nothing_is_read_outside_the_tensors(kind, side):
    def place(leaf):
        return beside_guard_page(side, leaf.flatten()).view(leaf.shape) if torch.is_tensor(leaf) else leaf

    weight, _ = packed(kind, 37, 256)
    x, ids = normal(7, 256, dtype=torch.bfloat16), torch.tensor([0, 36])
    placed = trees.map_leaves(place, weight)
    with only_kernels():
        assert torch.equal(F.linear(place(x), placed), F.linear(x, weight))
    assert torch.equal(placed.dequantize(), weight.dequantize())
    assert torch.equal(fuselet.fuse(placed.rows)(ids), weight.rows(ids))


def test_arrays_of_the_wrong_size_reach_no_kernel():
    weight, _ = packed("q4_0", 64, 64)
    short = weight.packing.arrays._replace(scales=weight.packing.arrays.scales[:1])
    with launches() as found, pytest.raises(RuntimeError):
        F.linear(
            normal(1, 64), weight._replace(packing=weight.packing._replace(arrays=short), out_features=99)
        )
    assert "matmul" not in found


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("kind", ["iq4_nl", "q2_k", "nf4"])
def test_other_processors(kind, level, monkeypatch):
    """Their code runs where the host can, and is otherwise compiled."""
    (weight, values), x = packed(kind, 64, 256), normal(1, 256, dtype=torch.bfloat16)
    if CpuLoader(level).runs_here:
        usual = F.linear(x, weight)
        monkeypatch.setenv("FUSELET_CPU", level)
        assert_as_close_as_expansion(result := fuselet.fuse(lambda x: F.linear(x, weight))(x), x, values)
        assert level == "sse2" or torch.equal(result, usual)
    else:
        (kernel,) = fuselet.explain(lambda x: F.linear(x, weight), target=level)(x).kernels
        assert {"avx512": "zmm", "avx2": "ymm", "sse2": "xmm", "neon": ".4s"}[level] in kernel.assembly


def test_weights_that_differ_only_in_their_encoding_share_no_trace(device):
    groups, x = random_groups("q4_0", 32, 64), normal(1, 64, dtype=torch.bfloat16, device=device)
    linear = fuselet.fuse(lambda x, w: F.linear(x, w))
    for each in (groups, groups._replace(zero=3), groups._replace(zero=0, table=range(0, 32, 2))):
        weight = PackedWeight(32, interleave([each], 32, x.dtype, x.device))
        assert_as_close_as_expansion(linear(x, weight), x, weight.dequantize(torch.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_many_rows_and_gradients_take_a_tile_at_a_time(dtype, device, monkeypatch):
    for name in ("_CPU_TILE", "_GPU_TILE", "_LEAST_COLUMNS"):
        monkeypatch.setattr(tiles, name, 64)
    weight, values = packed("nf4", 150, 128, dtype, device)
    x, bias = (
        normal(*shape, dtype=dtype, device=device).requires_grad_() for shape in [(2, 150, 128), (150,)]
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        result = F.linear(x, weight, bias)
    grad, expected = torch.randn_like(result), F.linear(x.double(), values.double(), bias.double())
    ours, theirs = (torch.autograd.grad(y, (x, bias), grad.to(y.dtype)) for y in (result, expected))
    assert not saved
    for a, b in zip((result, *ours), (expected, *theirs)):
        assert (a - b).norm() <= 2 * torch.finfo(dtype).eps * b.norm()
    assert F.linear(x[:0], weight, bias).shape == (0, 150, 150)


def test_any_number_of_rows(device):
    weight, values = packed("q4_0", 40, 64, device=device)
    x = normal(3, 201, 64, dtype=torch.bfloat16, device=device)
    assert_as_close_as_expansion(fuselet.fuse(lambda x: F.linear(x, weight))(x), x, values)


@pytest.mark.parametrize("shape", [(64,), (2, 64), (140, 64), (2, 70, 64)])
def test_a_result_may_be_changed_in_place(shape, device):
    weight, values = packed("q4_0", 40, 64, torch.float32, device)
    x = normal(*shape, dtype=torch.float32, device=device).requires_grad_()
    for bias in (None, torch.ones(40, device=device)):
        ours, theirs = (torch.autograd.grad(F.linear(x, w, bias).sin_().sum(), x) for w in (weight, values))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_gradients_of_the_second_order(device):
    weight, _ = packed("q4_0", 3, 32, torch.float64, device)
    x = normal(2, 32, dtype=torch.float64, device=device).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: F.linear(x, weight).sin(), x, fast_mode=True)


def test_autocast_and_a_mode_that_stops_fusing(device):
    weight, values = packed("q4_0", 40, 64, torch.float32, device)
    x = normal(2, 64, dtype=torch.float32, device=device)
    for linear in (F.linear, fuselet.fuse(lambda x, w: F.linear(x, w))):
        with torch.autocast(device, torch.bfloat16):
            assert_as_close_as_expansion(linear(x, weight), x.bfloat16(), values)
    with FlopCounterMode(display=False):
        assert_as_close_as_expansion(F.linear(x, weight), x, values)


@pytest.mark.parametrize("fuses", [False, True])
def test_bad_arguments(fuses):
    weight, _ = packed("q4_0", 40, 64)
    wrap = fuselet.fuse if fuses else partial
    linear, rows = wrap(lambda *args: F.linear(*args)), wrap(weight.rows)
    with pytest.raises(ValueError, match=r"x has shape \(2, 32\) but weight has 64 columns"):
        linear(normal(2, 32), weight)
    with pytest.raises(ValueError, match=r"bias has shape \(3,\) but weight has 40 rows"):
        linear(normal(2, 64), weight, normal(3))
    with pytest.raises(TypeError, match=r"x is torch\.int64"):
        linear(torch.ones(2, 64, dtype=torch.int64), weight)
    for outside in (-1, 40):
        with pytest.raises(IndexError):
            rows(torch.tensor([1, outside]))


def test_other_uses_read_the_expansion_and_writes_are_refused():
    weight, values = packed("q4_0", 40, 64, torch.float32)
    assert torch.equal(weight.T, values.T) and torch.equal(torch.cat([weight, values])[:40], values)
    for fn in (
        lambda w: w * 2,
        lambda w: 1 + w,
        lambda w: w[3],
        lambda w: w @ values.T,
        lambda w: values + w,
    ):
        assert torch.equal(fn(weight), fn(values))
    for write in (lambda: weight.data, lambda: weight.zero_(), lambda: torch.nn.init.normal_(weight)):
        with pytest.raises((AttributeError, RuntimeError), match="cannot be changed in place"):
            write()


@pytest.mark.parametrize("columns", [1, 2])
def test_a_layer_of_very_few_outputs(columns, device):
    weight, values = packed("q4_0", columns, 32, torch.float32, device)
    x, bias = (normal(*shape, dtype=torch.float32, device=device) for shape in [(3, 32), (columns,)])
    fused = fuselet.fuse(lambda x, w, b: (F.linear(x, w, b) + x[:, :columns]).squeeze(1).sum(0))
    torch.testing.assert_close(
        fused(x, weight, bias), (x @ values.T + bias + x[:, :columns]).squeeze(1).sum(0)
    )


def test_the_largest_sums_do_not_overflow():
    x = torch.full((1, 64), -65504, dtype=torch.float16)
    for bits, table in [(8, None), (4, [-1.5] * 16)]:
        codes = torch.full((1, 64), (1 << bits) - 1, dtype=torch.uint8)
        groups = Groups(codes, bits, torch.full((1, 1), 2.0**-16), table=table)
        weight = PackedWeight(1, interleave([groups], 1, x.dtype, x.device))
        assert torch.equal(F.linear(x, weight), (x.float() @ weight.dequantize(torch.float32).T).half())
