"""A large product and a row-wise loss: eager's values and gradients, without all the logits at once."""

import pytest
import torch
import torch.nn.functional as F

import fuselet
from checks import assert_call_matches, assert_matches_eager, traces
from fuselet.capture.losses import deferral, matmuls

B, T, H, V = 3, 67, 8, 300
LOOSE = {"rtol": 2e-4, "atol": 2e-5}


@pytest.fixture(autouse=True)
def _small_products_count(monkeypatch):
    monkeypatch.setattr(deferral, "FEWEST_LOGITS", 1 << 14)


def operands(dtype=torch.float32, length=T, device="cpu"):
    h, w = torch.randn(B, length, H), torch.randn(V, H) / 2
    h, w = (x.to(device, dtype).requires_grad_() for x in (h, w))
    return (
        h,
        w,
        torch.randint(V, (B, length), device=device),
        torch.rand(B, length, device=device, dtype=dtype),
    )


def chosen(logits, ids):
    return logits.log_softmax(-1).gather(-1, ids[..., None]).squeeze(-1)


def plain(h, w, ids, k):
    return F.cross_entropy(F.linear(h, w).float().flatten(0, 1), ids.flatten().where(k.flatten() > 0.2, -100))


def shifted(h, w, ids, k):
    return F.cross_entropy((h @ w.T)[:, :-1].reshape(-1, V), ids[:, 1:].reshape(-1), label_smoothing=0.1)


def dpo(h, w, ids, k):
    totals = (chosen(F.linear(h, w), ids) * k).sum(-1)
    return -F.logsigmoid(0.1 * (totals[0] - totals[1:])).mean()


def distilled(h, w, ids, k):
    with torch.no_grad():
        teacher = F.linear(h.flip(-1), w).softmax(-1)
    return F.kl_div(F.linear(h, w).log_softmax(-1), teacher, reduction="batchmean")


def with_z_loss(h, w, ids, k):
    logits = F.linear(h, w, w[:, 0])
    return -chosen(logits, ids).mean() + 0.01 * logits.logsumexp(-1).square().mean(), logits.argmax(-1)


def by_arange(h, w, ids, k):
    logp = F.linear(h.flatten(0, 1), w).log_softmax(-1)
    return logp[torch.arange(len(logp), device=h.device), ids.flatten()].mean()


def total_and_parts(h, w, ids, k):
    parts = chosen(F.linear(h, w), ids)
    return parts.sum(), parts


def written_in_part(h, w, ids, k):
    logits = F.linear(h, w)[:, :-1]
    logits.div_(0.7)
    logits[..., 0], logits[..., -3:] = 0, -9
    return chosen(logits, ids[:, 1:]).mean()


CHUNKED = {
    "written in part": written_in_part,
    "one more class": lambda h, w, ids, k: chosen(torch.cat([F.linear(h, w), h[..., :1]], -1), ids + 1),
    **{fn.__name__: fn for fn in (plain, shifted, dpo, distilled, with_z_loss, by_arange, total_and_parts)},
    "per token": lambda h, w, ids, k: chosen(F.linear(h, w), ids),
    "soft-capped": lambda h, w, ids, k: (chosen(3 * (F.linear(h, w) / 3).tanh(), ids) * k).sum().exp2(),
    "classes first": lambda h, w, ids, k: F.cross_entropy(
        F.linear(h, w).transpose(1, 2), ids, w.detach()[:, 0].abs()
    ),
    "time first": lambda h, w, ids, k: chosen(F.linear(h, w).transpose(0, 1), ids.T),
    "learned temperature": lambda h, w, ids, k: chosen(F.linear(h, w) * w[0, 0] * h[..., :1], ids).mean(),
    "padded vocabulary": lambda h, w, ids, k: F.linear(h, w)[..., :290].logsumexp(-1).sum(),
    "one-hot": lambda h, w, ids, k: (F.one_hot(ids, V) * F.linear(h, w).log_softmax(-1)).sum(),
    "two halves": lambda h, w, ids, k: ((y := F.linear(h, w))[:2].amax(-1).sum(), y[2].var(-1).sum()),
    "both learn": lambda h, w, ids, k: F.mse_loss(F.linear(h, w), F.linear(h.tanh(), w.sin())),
    "einsum": lambda h, w, ids, k: chosen(torch.einsum("...td,vd->...tv", h, w), ids).mean(),
    "frozen": lambda h, w, ids, k: chosen(F.linear(h, w.detach()), ids).mean(),
    "no gradient": lambda h, w, ids, k: F.linear(h.detach(), w.detach()).topk(3).indices,
    "the best logits": lambda h, w, ids, k: F.linear(h, w).topk(12).values.logsumexp(-1).mean(),
}
WHOLE = {
    "returned": lambda h, w, ids, k: ((y := F.linear(h, w)), chosen(y, ids).sum()),
    "across rows": lambda h, w, ids, k: F.linear(h, w).softmax(1).amax(-1),
    "centred": lambda h, w, ids, k: ((y := F.linear(h, w)) - y.mean()).square().sum(-1),
    "rows picked": lambda h, w, ids, k: F.linear(h, w).flatten(0, 1)[ids[0] % 100, ids[1]],
    "given to torch": lambda h, w, ids, k: F.linear(h, w).sort().values[..., 0],
    "rows that meet": lambda h, w, ids, k: ((y := F.linear(h, w)) * y[:1]).sum(-1),
}


def runs_in_chunks(fn, args):
    reasons = fuselet.explain(fn)(*args).reasons
    return bool(reasons) and all("chunks" in reason for reason in reasons)


@pytest.mark.parametrize("name", CHUNKED)
def test_a_row_wise_loss_runs_in_chunks(name, device):
    assert_matches_eager(CHUNKED[name], *operands(), device=device, **LOOSE)
    assert runs_in_chunks(CHUNKED[name], operands(device=device))


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_gets_all_the_logits(name, device):
    assert_matches_eager(WHOLE[name], *operands(), device=device, strict=False, rtol=1e-3, atol=1e-3)
    assert not runs_in_chunks(WHOLE[name], operands(device=device))
    with pytest.raises(fuselet.NotFusable):
        fuselet.fuse(WHOLE[name], strict=True)(*operands(device=device))


def test_a_batch_whose_labels_are_all_ignored_has_zero_gradients(device):
    h, w, ids, k = operands(device=device)
    loss = fuselet.fuse(plain)(h, w, ids, k * 0)
    assert loss.isnan() and not any(g.any() for g in torch.autograd.grad(loss, (h, w)))


def test_labels_picked_by_a_mask_after_the_product_leave_it_in_chunks(device):
    def supervised(h, w, ids, k):
        return F.cross_entropy(F.linear(h[k > 0.1], w), ids[k > 0.1])

    assert_matches_eager(supervised, *operands(), device=device, strict=False, **LOOSE)
    assert "chunks" in fuselet.explain(supervised)(*operands(device=device)).reasons[-1]


def test_no_product_has_all_the_rows_whatever_came_first(monkeypatch, device):
    rows, linear, fused = [], matmuls.linear, fuselet.fuse(plain)
    monkeypatch.setattr(matmuls, "linear", lambda out, *args: (rows.append(len(out)), linear(out, *args))[1])
    fused(*operands(length=12, device=device))
    with traces() as count:
        for length in (67, 86, 43, 171, 1500):
            rows.clear()
            assert_call_matches(fused, plain, operands(length=length), device=device, **LOOSE)
            assert 2 <= min(rows) <= max(rows) < B * length
    assert count() == 1


@pytest.mark.parametrize("fn", [plain, dpo])
def test_a_second_backward_and_a_second_order(fn, device):
    def gradients(fn, h, w, *rest):
        loss = fn(h, w, *rest)
        first = [torch.autograd.grad(loss * scale, (h, w), retain_graph=True) for scale in (2, 3)]
        dh, dw = torch.autograd.grad(loss, (h, w), create_graph=True)
        return first, torch.autograd.grad(dh.square().sum() + dw.square().sum(), (h, w))

    args = operands(device=device)
    torch.testing.assert_close(gradients(fuselet.fuse(fn), *args), gradients(fn, *args), **LOOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_weights_gradient_is_as_accurate_as_eagers_over_many_chunks(dtype, autocast, device):
    h, w, ids, k = operands(dtype, 4000, device)

    def gradient(fn, kind):
        wide = [x.detach().to(kind).requires_grad_() for x in (h, w)]
        with torch.autocast(device, dtype, enabled=autocast and kind is torch.float32):
            loss = fn(*wide, ids, k)
        return torch.autograd.grad(loss * 1024, wide[1])[0].double()

    kind, exact = torch.float32 if autocast else dtype, gradient(plain, torch.float64)
    ours, eagers = ((gradient(fn, kind) - exact).norm() for fn in (fuselet.fuse(plain), plain))
    assert ours <= 1.2 * eagers


def test_checkpointing_and_a_later_write_to_the_input(device):
    def overwritten(h, w, ids, k):
        loss = plain(h, w, ids, k)
        h.mul_(2)
        return loss

    h, w, ids, k = operands(device=device)
    assert_matches_eager(overwritten, h.detach(), w.detach(), ids, k, **LOOSE)
    loss = torch.utils.checkpoint.checkpoint(fuselet.fuse(dpo), h, w, ids, k, use_reentrant=False)
    found, expected = (torch.autograd.grad(y, (h, w)) for y in (loss, dpo(h, w, ids, k)))
    torch.testing.assert_close(found, expected, **LOOSE)


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none", "ignore_index": 5}, {"reduction": "sum", "label_smoothing": 0.2}],
)
def test_linear_cross_entropy(options, device):
    h, w, ids, _ = operands(device=device)
    h, ids, classes = h.flatten(0, 1), ids.flatten(), torch.rand(V, device=device)
    bias = torch.randn(V, device=device, requires_grad=True)

    def fused(h, w, ids):
        return fuselet.linear_cross_entropy(h, w, ids, linear_bias=bias, weight=classes, **options)

    losses = fused(h, w, ids), F.cross_entropy(F.linear(h, w, bias), ids, classes, **options)
    found, expected = ((y, torch.autograd.grad(y.sin().sum(), (h, w, bias))) for y in losses)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)
    assert runs_in_chunks(fused, (h, w, ids))


def test_linear_cross_entropy_of_one_row_of_positions_and_of_bad_input():
    h, w, ids = torch.randn(4, H), torch.randn(6, 3, H), torch.randint(6, (4, 3))
    loss = fuselet.linear_cross_entropy
    torch.testing.assert_close(loss(h, w, ids), F.cross_entropy(torch.einsum("nh,ckh->nck", h, w), ids))
    torch.testing.assert_close(loss(h[0], w[:, 0], ids[0, 0]), F.cross_entropy(w[:, 0] @ h[0], ids[0, 0]))
    with pytest.raises(RuntimeError, match="input has shape"):
        loss(h[:, 1:], w, ids)
    h, w, ids, _ = operands()
    loss(h.flatten(0, 1), w, ids.flatten())
    with pytest.raises(IndexError):
        loss(h.flatten(0, 1), w, ids.flatten() + V)
