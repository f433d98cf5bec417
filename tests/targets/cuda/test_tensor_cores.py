"""Kernels that use tensor cores, on a GPU and in the emulator, which knows the layout of their fragments."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

import fuselet
import gpu_emulator
from packed_weights import KINDS, packed
from product_checks import ON_GPU, assert_accurate, exactly, framed, normal
from transformer_parts import feed_forward, rms_norm, rotary


@pytest.fixture(params=["emulated", ON_GPU])
def card(request):
    with gpu_emulator.emulated(80) if request.param == "emulated" else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


def attend(*args):
    return F.scaled_dot_product_attention(*args, enable_gqa=True)


def heads(count, rows, keys, depth, value_depth, **like):
    shapes = (count, rows, depth), (1, keys, depth), (1, keys, value_depth)
    return [normal(1, *shape, **like) for shape in shapes]


@pytest.mark.parametrize(
    ("sizes", "dtype", "mask_heads"),
    [
        ((4, 1, 2100, 64, 64), torch.bfloat16, 1),
        ((3, 3, 300, 128, 72), torch.float16, 3),
        ((5, 1, 40, 13, 201), torch.bfloat16, 5),
    ],
    ids=str,
)
def test_attention_rounds_only_its_result(card, sizes, dtype, mask_heads):
    args = heads(*sizes, dtype=dtype, device=card)
    noise = normal(1, mask_heads, *sizes[1:3], dtype=dtype, device=card)
    for mask in (noise > 0, noise.masked_fill(noise > 0, -math.inf)):
        exact = attend(*map(exactly, args), mask.cpu() if mask.dtype == torch.bool else exactly(mask))
        result = fuselet.fuse(attend, strict=True)(*args, mask)
        torch.testing.assert_close(exactly(result), exact, rtol=torch.finfo(dtype).eps * 0.51, atol=3e-5)


@pytest.mark.parametrize("used", [200, 700])
def test_attention_has_the_same_bits_for_any_capacity_and_alignment(card, used):
    q, k, v = heads(2, 1, 8300, 24, 24, dtype=torch.bfloat16, device=card)
    fused = fuselet.fuse(attend, strict=True)
    alone = fused(q, *(framed(x[:, :, :used])[0] for x in (k, v)))
    k[:, :, used:], v[:, :, used:] = math.nan, math.inf
    for capacity in (1024, 4096, 8300):
        mask = torch.arange(capacity, device=card)[None] < used
        assert torch.equal(fused(q, k[:, :, :capacity], v[:, :, :capacity], mask), alone)


def test_an_infinite_value_stays_infinite_and_a_nan_score_shows(card):
    q, k, v = heads(2, 1, 300, 24, 24, dtype=torch.bfloat16, device=card)
    q[0, 1, 0, 3], v[0, 0, 280, :2] = math.nan, torch.tensor([math.inf, -math.inf])
    result = fuselet.fuse(attend, strict=True)(q, k, v)
    torch.testing.assert_close(
        exactly(result), attend(*map(exactly, (q, k, v))), rtol=4e-3, atol=1e-4, equal_nan=True
    )


@pytest.mark.parametrize(("number", "kind"), [*enumerate(KINDS)])
def test_packed_weights_of_every_kind(card, number, kind):
    """Each kind takes its turn with the dtypes and the heights of tiles."""
    dtype, rows = (torch.bfloat16, torch.float16)[number % 3 // 2], (3, 11)[number % 4 // 3]
    depth = 1280 if "super" in KINDS[kind][2] else 1152 + 32 * (KINDS[kind][1] in (32, None))
    (weight, values), x = (
        packed(kind, 37, depth, dtype, card),
        normal(rows, depth, dtype=dtype, device=card) / 8,
    )
    fused = fuselet.fuse(lambda x, weight: F.linear(x, weight), strict=True)
    result = fused(x, weight)
    assert_accurate(result, exactly(x) @ exactly(values).T)
    assert torch.equal(fused(x[-2:], weight), result[-2:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_packed_weights_join_a_norm_and_an_epilogue(card, dtype):
    def block(x, gain, a, b):
        hidden = rms_norm(x, gain)
        return rotary(F.linear(hidden, a).view(len(x), 2, -1), 2, 1), F.linear(hidden, b)[:, 1::2] * 2

    (a, b), values = zip(packed("gptq4", 48, 288, dtype, card, 96), packed("q5_1", 38, 288, dtype, card))
    x, gain = (normal(*shape, dtype=dtype, device=card) for shape in ((2, 288), (288,)))
    results = fuselet.fuse(block, strict=True)(x, gain, a, b)
    for result, exact in zip(results, block(*map(exactly, (x, gain, *values))), strict=True):
        assert (exactly(result) - exact).norm() <= (torch.finfo(dtype).eps + 1e-6) * exact.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_signed_byte_converts_exactly(card, dtype):
    codes = torch.arange(-128, 128, dtype=torch.int8, device=card).view(16, 16)
    x = torch.eye(16, dtype=dtype, device=card)[:8]
    fused = fuselet.fuse(lambda x, codes: F.linear(x, codes.to(x.dtype) * 2), strict=True)
    for rows in (x, x.flip(1)):
        assert torch.equal(fused(rows, codes), rows @ codes.to(dtype).T * 2)


def test_a_norm_of_many_rows_is_stored_once_with_the_same_bits(card, monkeypatch):
    monkeypatch.setenv("FUSELET_MATMUL_ROWS", "16")
    shapes = (9, 72), (72,), (1032, 72), (1032, 72), (72, 1032)
    x, *weights = (normal(*shape, dtype=torch.bfloat16, device=card) / 4 for shape in shapes)
    names = [kernel.name for kernel in fuselet.explain(feed_forward, target="sm_90")(x, *weights).kernels]
    fused = fuselet.fuse(feed_forward, strict=True)
    assert names == ["matmul_rows", "matmul", "matmul"]
    assert torch.equal(fused(x, *weights)[7:], fused(x[7:], *weights))
