"""More tables like those of `cases`: losses, indexing, scans, sampling, decoding and packed weights."""

import torch
import torch.nn.functional as F

from cases import INF, NAN, G, T, bf16, f16, i8, i32, ramp


def wave(*shape, grad=False):
    return (ramp(*shape) * 1.7 + 0.3).sin().requires_grad_(grad)


def _token_weighted_loss(h, w, labels, weights):
    return (F.cross_entropy(F.linear(h, w), labels, reduction="none") * weights).sum()


def _two_losses(logits, labels):
    return F.cross_entropy(logits, labels) * 3 + logits.logsumexp(-1).square().mean(), logits * 1


def _top_k(logits, k):
    return logits.masked_fill(logits < logits.topk(k).values[..., -1:], -INF)


def _top_p(logits, p):
    ordered, order = logits.sort(dim=-1, descending=True, stable=True)
    probs = ordered.softmax(-1)
    dropped = probs.cumsum(-1) - probs >= p
    return logits.masked_fill(dropped.scatter(-1, order, dropped), -INF)


def _gumbel_picks_live(logits):
    noise = -(-torch.rand_like(logits).clamp_min(1e-20).log()).log()
    return ((logits + noise).argmax(-1) == 5).all()


def _only_fifth_live(dtype):
    logits = torch.full((512, 33), -INF, dtype=dtype)
    logits[:, 5] = -20
    return (logits,)


def _attend(q, k, v, lengths):
    live = torch.arange(k.shape[1], device=k.device) < lengths[:, None]
    scores = (k * q[:, None]).sum(-1).masked_fill(~live, -INF)
    return (scores.softmax(-1)[..., None] * v.masked_fill(~live[..., None], 0)).sum(1)


def _cache_with_nan_tail():
    k, v, lengths = wave(2, 300, 4), wave(2, 300, 4).flip(1), T([1, 130])
    for row, length in enumerate(lengths):
        k[row, length:], v[row, length:] = NAN, INF
    return wave(2, 4), k, v, lengths


def _nibbles(words):
    return (words[..., None] >> torch.arange(0, 32, 4, dtype=i32, device=words.device)) & 15


CASES = {
    # linkedin/Liger-Kernel#968, #1298: every row was scaled by the first row's incoming gradient
    "loss_per_token_weights": (
        _token_weighted_loss,
        lambda: (wave(4, 3, grad=True), wave(7, 3, grad=True), T([-100, 2, 6, 0]), T([0.0, 1, 5, -2])),
    ),
    # variant of huggingface/trl#6006: the mean is NaN, the sum is 0, and the gradients are zeros
    "loss_all_labels_ignored": (
        lambda a, b, y: (F.cross_entropy(a, y), F.cross_entropy(b, y, reduction="sum")),
        lambda: (wave(2, 5, grad=True), wave(2, 5, grad=True), T([-100, -100])),
    ),
    # pytorch#72120, apple/ml-cross-entropy#14
    "loss_shifted_strided_labels": (
        lambda x, y: F.cross_entropy(x[:, :-1].transpose(1, 2), y[:, 1:]),
        lambda: (wave(2, 3, 5, grad=True), T([[0, 1], [4, -100], [2, 3]]).t()),
    ),
    # ml-explore/mlx#4188, pytorch#195829: log 3 in each row
    "loss_large_common_offset": (
        lambda x, y: F.cross_entropy(x, y, reduction="none"),
        lambda: (G([[3e7] * 3, [-3e7] * 3, [1e30] * 3]), T([0, 1, 2])),
    ),
    # unslothai/unsloth#5002: the gradient was written over the logits
    "loss_logits_used_twice": (_two_losses, lambda: (wave(2, 5, grad=True), T([4, 0]))),
    # linkedin/Liger-Kernel#262
    "loss_kl_zero_and_tiny_targets": (
        lambda x, p: F.kl_div(x, p, reduction="none"),
        lambda: (G([[-1.0, -90, -2]]), T([[0, 1e-20, 1]])),
    ),
    # linkedin/Liger-Kernel#1373
    "loss_total_variation_at_ties": (
        lambda p, q: (p - q).abs().sum() / 2,
        lambda: (G([0.5, 0.25, 0.25, 0]), T([0.5, 0.5, 0, 0])),
    ),
    # pytorch#1631
    "grad_gather_repeated_index": (
        lambda x, i, w: x.gather(1, i) * w,
        lambda: (wave(2, 3, grad=True), T([[2, 2, 2, 0]]), T([1.0, 2, 4, 8])),
    ),
    # torch-spyre/torch-spyre#3638
    "index_add_repeated_rows": (
        lambda out, i, x: out.index_add(0, i, x, alpha=2),
        lambda: (ramp(3, 17), T([2, 0, 2, 2]), wave(4, 17, grad=True)),
    ),
    # pytorch#189518
    "scan_dtype_of_constant": (
        lambda x: torch.ones_like(x, dtype=torch.bool).cumsum(1, dtype=f16),
        lambda: (ramp(2, 3),),
    ),
    # pytorch#53358
    "int_scan_widens_unless_in_place": (
        lambda a, b, m: (a.cumsum(0), b.cumsum_(0), m.cumsum(0)),
        lambda: (T([100, 100], i8), T([100, 100], i8), T([True, False, True])),
    ),
    # sgl-project/sglang#33539, flashinfer-ai/flashinfer#3774: by value, as transformers does, so ties stay
    "sample_top_k_ties": (lambda x: _top_k(x, 2), lambda: (T([[1.0, 3, 1, 0, 1], [2, 2, 2, 2, 2]]),)),
    # BlinkDL/ChatRWKV#170: 2, 4 and 1 are kept
    "sample_top_p_on_boundary": (_top_p, lambda: (torch.zeros(3, 4), T([[0.5], [1.0], [1e-9]]))),
    # vllm-project/vllm#43249, sgl-project/sglang#33423: a uniform that rounds to 1 gives inf - inf
    "rng_gumbel_never_picks_masked": (_gumbel_picks_live, lambda: _only_fifth_live(bf16)),
    # vllm-project/vllm#936, Dao-AILab/flash-attention#1745, #2374
    "attend_unused_cache_is_nan": (_attend, _cache_with_nan_tail),
    # ModelCloud/GPTQModel#2350: zero points of 0 and 15, and a word whose sign bit is set
    "int_packed_zero_points": (
        lambda w, z: _nibbles(w) - _nibbles(z),
        lambda: (T([-0x789ABCDF, 0x0F0F0F0F], i32), T([0, -1], i32)),
    ),
}

# Fuse the function once, then make the calls in order; each must equal eager.
SEQUENCES = {
    # variant of huggingface/transformers#30400, #42960: one cache, other lengths, then a smaller batch
    "cache_lengths_and_batch_change": (
        _attend,
        lambda: [
            (wave(len(n), 4), wave(len(n), 70, 4), ramp(len(n), 70, 4), T(n))
            for n in ([70, 3], [2, 65], [33])
        ],
    ),
}

# Eager on the CPU raises; the fused function raises the same type of error.
RAISES = {
    # pytorch#131321
    "scatter_negative_index": (
        lambda x, i: x.scatter_reduce(0, i, x, "sum"),
        lambda: (ramp(3), T([0, -1, 1])),
    ),
    # pytorch#195829, tensorflow/tensorflow#10268
    "label_past_vocabulary": (lambda x, y: F.cross_entropy(x, y), lambda: (ramp(2, 3), T([0, 3]))),
}
