"""Attention for a few query rows: against float64, and bit for bit against itself."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuselet
from checks import assert_matches_eager, traces
from cpu_variants import beside_guard_page

attend = F.scaled_dot_product_attention
TOLERANCE = {torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def grouped(q, k, v, mask=None, **options):
    return attend(q, k, v, mask, enable_gqa=True, **options)


def operands(heads, key_heads, rows, keys, depth, value_depth=None, batch=2, **like):
    shapes = (heads, rows, depth), (key_heads, keys, depth), (key_heads, keys, value_depth or depth)
    return [torch.randn(batch, *shape, **like) for shape in shapes]


def assert_right(result, *args, **options):
    wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in args]
    tolerance = TOLERANCE[result.dtype]
    torch.testing.assert_close(
        result.cpu().double(), grouped(*wide, **options), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((4, 1, 1, 300, 64), torch.bfloat16),
        ((2, 2, 1, 17, 128), torch.float16),
        ((2, 1, 1, 257, 256), torch.float32),
        ((3, 1, 3, 40, 80, 24), torch.bfloat16),
        ((2, 1, 8, 270, 13, 33), torch.float32),
        ((1, 1, 2, 1, 1), torch.float16),
    ],
    ids=str,
)
@pytest.mark.parametrize("masking", ["none", "bool", "additive", "causal"])
def test_every_mask_and_head_size(sizes, dtype, masking, place):
    args, options = operands(*sizes, dtype=dtype, device=place), {"is_causal": masking == "causal"}
    noise = torch.randn(2, 1, *sizes[2:4], dtype=dtype, device=place)
    noise[0, 0, 0] = -math.inf  # a row with no key
    args += {"bool": [noise > 0], "additive": [noise]}.get(masking, [])
    options |= {"scale": 0.3} if masking == "bool" else {}
    assert_right(fuselet.fuse(grouped, strict=True)(*args, **options), *args, **options)


@pytest.mark.parametrize("used", [100, 600])
def test_bits_depend_on_neither_the_batch_nor_the_rest_of_the_cache(used, place):
    q, k, v = operands(2, 1, 2, 1100, 16, device=place)
    fused = fuselet.fuse(grouped, strict=True)
    alone = fused(q[1:, :1, :1], k[1:, :, :used].clone(), v[1:, :, :used].clone())
    k[:, :, used:], v[:, :, used:] = math.nan, math.inf
    together = fused(q, k, v, (torch.arange(1100, device=place) < used).expand(2, -1))
    assert torch.equal(together[1:, :1, :1], alone)


def test_a_nan_score_shows_and_many_pieces_merge(place):
    q, k, v = operands(2, 2, 1, 70 * 256 + 3, 8, batch=1, device=place)
    k[0, 1, 300] = math.nan
    result = fuselet.fuse(grouped, strict=True)(q, k, v)
    assert result[0, 1].isnan().all()
    assert_right(result[:, :1], q[:, :1], k[:, :1], v[:, :1])


@pytest.mark.parametrize("side", ["start", "end"])
def test_no_access_leaves_a_tensor(side, place):
    for sizes in [(2, 1, 1, 17, 24), (3, 1, 1, 259, 13, 5)]:
        args = [*operands(*sizes, batch=1, dtype=torch.bfloat16), torch.rand(1, sizes[3]) < 0.9]
        args = [beside_guard_page(side, x.flatten()).view(x.shape).to(place) for x in args]
        assert_right(fuselet.fuse(grouped, strict=True)(*args), *args)


LAYOUTS = {
    "rows first": lambda q, k, v: grouped(
        *(x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    ),
    "unaligned": lambda q, k, v: grouped(q[..., 1:9], k[..., 3:11], v[..., 1:9]),
    "keys across": lambda q, k, v: grouped(q[..., :4], k.mT[..., :4], v.mT[..., ::2]) + 0,
    "repeated": lambda q, k, v: attend(q, *(x.repeat_interleave(2, 1) for x in (k, v))),
    "shared batch": lambda q, k, v: grouped(q * 2, k[:1], v[:1].flip(2)).transpose(1, 2).flatten(2).tanh(),
    "three dims": lambda q, k, v: attend(q[0], k[0, :1], v[0, :1], k[0, 0, :3, :1] > 0),
    "twice": lambda q, k, v: grouped(grouped(q, k, v) + q, v, k),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_views_and_neighbours(name, device):
    assert_matches_eager(LAYOUTS[name], *operands(4, 2, 3, 20, 16, device=device), rtol=1e-4, atol=1e-5)


def rows_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


OTHER_KERNELS = {
    "stepped keys": lambda q, k, v: grouped(rows_first(q), k.mT.contiguous().mT, v),
    "shared keys": lambda q, k, v: grouped(rows_first(q), k[:1], v[:1]),
    "a mask for each head": lambda q, k, v: grouped(rows_first(q), k, v, q[0, :, :, :1].repeat(1, 1, 20)),
    "a stepped mask": lambda q, k, v: grouped(rows_first(q), k, v, k[0, 0, :, :3].T),
    "heads first": lambda q, k, v: grouped(q.transpose(0, 1).contiguous().transpose(0, 1), k, v),
    "one element": lambda q, k, v: grouped(rows_first(q)[..., ::16], k[..., ::16], v[..., ::16]),
}


@pytest.mark.parametrize("name", OTHER_KERNELS)
def test_the_strides_are_those_of_the_kernel_that_torch_would_choose(name, device):
    args, fuses = operands(4, 2, 3, 20, 16, device=device), name not in ("heads first", "one element")
    assert_matches_eager(OTHER_KERNELS[name], *args, strict=fuses, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["rows first", "repeated", "three dims"])
def test_half_precision_results_have_the_strides_of_torchs_kernels(name, device):
    args = operands(4, 2, 3, 20, 64, dtype=torch.bfloat16, device=device)
    assert_matches_eager(LAYOUTS[name], *args, rtol=2e-2, atol=2e-2)


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def soft_capped(q, k, v, mask):
    scores = torch.tanh(q @ repeated(k).transpose(2, 3) * 0.5 / 3.0) * 3.0
    weights = F.softmax(scores + mask, -1, dtype=torch.float32).to(q.dtype)
    return weights @ repeated(v)


def with_sinks(q, k, v, mask):
    scores = (q @ repeated(k).mT / math.sqrt(q.shape[-1])).masked_fill(mask.isinf(), -math.inf)
    logits = torch.cat([scores, (q[:1, :, :1, :1] + 3).expand(*q.shape[:3], 1)], -1)
    return F.softmax(logits - logits.max(-1, keepdim=True).values, -1)[..., :-1] @ repeated(v)


def with_a_finite_fill(q, k, v, mask):
    scores = torch.einsum("hld,hsd->hls", q[0, :2], k[0])
    return torch.bmm(torch.where(mask[0] > 0, scores, -1e4).softmax(-1), v[0])


@pytest.mark.parametrize("fn", [soft_capped, with_sinks, with_a_finite_fill])
@pytest.mark.parametrize(("keys", "dtype"), [(40, torch.bfloat16), (300, torch.float32)])
def test_written_out_it_takes_the_same_kernels(fn, keys, dtype, place):
    args = operands(4, 2, 3, keys, 16, dtype=dtype, device=place)
    mask = torch.randn(2, 1, 3, keys, dtype=dtype, device=place)
    mask[..., 25:], mask[0, 0, 0] = -math.inf, -math.inf
    tolerance = 2 * TOLERANCE[dtype]
    result = fuselet.fuse(fn, strict=True)(*args, mask)
    torch.testing.assert_close(result, fn(*args, mask), rtol=tolerance, atol=tolerance, equal_nan=True)
    names = [kernel.name for kernel in fuselet.explain(fn)(*args, mask).kernels]
    assert "attention" in names and not any(name.startswith("matmul") for name in names)


def test_weights_that_are_used_again_keep_their_products(device):
    def both(q, k, v):
        return (weights := (q @ k.mT).softmax(-1)) @ v, weights

    assert_matches_eager(both, *operands(2, 2, 2, 20, 8, device=device), rtol=1e-4, atol=1e-5)
    args = operands(2, 2, 2, 20, 8, device=device, requires_grad=True)
    assert_matches_eager(lambda *args: both(*args)[0], *args, rtol=1e-4, atol=1e-5)


def layer(x, weights, keys, values, position, cos, sin):
    norm, wq, wk, wv, wo, gate, up, down = weights

    def heads(y, turns=True):
        y = y.view(len(x), 1, -1, keys.shape[-1]).transpose(1, 2)
        first, second = y.chunk(2, -1)
        return y * cos + torch.cat([-second, first], -1) * sin if turns else y

    h = F.rms_norm(x, x.shape[-1:], norm)
    keys.index_copy_(2, position, heads(F.linear(h, wk)))
    values.index_copy_(2, position, heads(F.linear(h, wv), False))
    mask = torch.arange(keys.shape[2], device=x.device)[None] <= position
    x = x + F.linear(grouped(heads(F.linear(h, wq)), keys, values, mask).transpose(1, 2).flatten(1), wo)
    h = F.rms_norm(x, x.shape[-1:], norm)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def test_a_llama_layer_is_six_kernels_and_a_longer_cache_needs_no_trace(device):
    def arguments(capacity):
        shapes = (64,), (64, 64), (32, 64), (32, 64), (64, 64), (96, 64), (96, 64), (64, 96)
        weights, caches = [torch.randn(shape) / 8 for shape in shapes], torch.randn(2, 1, 2, capacity, 16)
        tensors = [torch.randn(1, 64), *map(torch.clone, caches), torch.tensor([7]), *torch.randn(2, 16)]
        return tensors[0].to(device), [w.to(device) for w in weights], *(x.to(device) for x in tensors[1:])

    assert_matches_eager(layer, *arguments(128), rtol=1e-4, atol=1e-5)
    # On the CPU, each write's index is checked first.
    assert len(fuselet.explain(layer)(*arguments(128)).kernels) == 6 + 2 * (device == "cpu")
    fused = fuselet.fuse(layer, strict=True)
    with traces() as count:
        for capacity in (100, 300, 900):
            args = arguments(capacity)
            torch.testing.assert_close(fused(*args), layer(*args), rtol=1e-4, atol=1e-5)
    assert count() == 1


@pytest.mark.parametrize("shapes", [[(3, 1, 8), (2, 5, 8), (2, 5, 8)], [(2, 1, 8), (2, 5, 4), (2, 5, 8)]])
def test_bad_shapes_get_torchs_error(shapes):
    with pytest.raises(RuntimeError):
        fuselet.fuse(grouped)(*(torch.randn(1, *shape) for shape in shapes))
