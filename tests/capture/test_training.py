"""Gradients through fused functions, torch calls in the middle, and torch's modes."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fuselet
from checks import assert_call_matches, assert_matches_eager, assert_same_tensor, traces

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def leaf(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def norm(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w.tanh()


def test_gradients_of_the_first_three_orders(device):
    fused = fuselet.fuse(norm, strict=True)
    args = [leaf(*shape, dtype=torch.float64, device=device) for shape in [(2, 3), (3,)]]
    assert torch.autograd.gradcheck(fused, args, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fused, args, check_batched_grad=True)

    def third(fn):
        y = fn(*args)
        for _ in range(3):
            y = torch.autograd.grad(y.square().sum(), args[0], create_graph=True)[0]
        return y

    torch.testing.assert_close(third(fused), third(norm))
    assert type(third(fused).grad_fn).__name__ in ("FusedBackward", "AddBackward0")


def test_only_inputs_and_row_values_are_saved(device):
    fused, x, w = fuselet.fuse(norm, strict=True), leaf(8, 64, device=device), leaf(64, device=device)
    for _ in range(3):
        y = fused(x, w)
        saved = y.grad_fn.saved_tensors
        assert sorted(t.numel() for t in saved) == [8, 64, 512]
        assert {x.data_ptr(), w.data_ptr()} < {t.data_ptr() for t in saved}
    linear = fuselet.fuse(lambda x, w: x * 2 + w)(x, w)
    assert linear.grad_fn.saved_tensors == ()


def test_a_collective_overwrites_what_backward_would_read(device):
    def all_reduce(x):
        if torch.overrides.has_torch_function((x,)):
            return torch.overrides.handle_torch_function(all_reduce, (x,), x)
        x.data.mul_(2)

    def fn(x, shift):
        y = (x + shift).sin()
        all_reduce(shift)
        return y + shift

    all_reduce.__module__ = torch.distributed.__name__
    assert_matches_eager(fn, leaf(5, device=device), torch.randn(5, device=device), strict=False)


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@pytest.mark.filterwarnings("ignore::fuselet.FallbackWarning")
@pytest.mark.parametrize(
    "overwrite",
    [
        DoubleInPlace.apply,
        lambda h: h.mul_(h.sum().item()),
        lambda h: h.data.mul_(h.sum().item()),
        lambda h: h.detach().cpu().numpy().fill(0),
    ],
)
def test_a_write_that_is_not_recorded_leaves_backward_its_inputs(overwrite, device):
    def fn(x):
        h = x.sort(0)[0]
        y = (h + 1).sin().sort(0)[0]
        overwrite(h)
        return y

    assert_matches_eager(fn, leaf(5, device=device), strict=False, **LOOSE)


def test_a_target_from_inference_mode_is_saved_as_a_copy(device):
    fused = fuselet.fuse(lambda student, teacher: (student - teacher).square().sum(), strict=True)
    for _ in range(3):
        with torch.inference_mode():
            teacher = torch.randn(4, 5, device=device)
        student = leaf(4, 5, device=device)
        fused(student, teacher).backward()
        torch.testing.assert_close(student.grad, 2 * (student - teacher))


def test_inference_mode_tracks_nothing_even_with_grad_mode_on(device):
    fused, x = fuselet.fuse(lambda x: x.sin() * 2, strict=True), leaf(3, device=device)
    with torch.inference_mode(), torch.enable_grad():
        for _ in range(3):
            assert_same_tensor(fused(x), x.sin() * 2)


def test_an_unused_output_gives_no_gradient(device):
    fused = fuselet.fuse(lambda x, y: (x * 2, x.sqrt() * y, x > 0), strict=True)
    for _ in range(3):
        x, y = (torch.zeros(3, device=device, requires_grad=True) for _ in range(2))
        fused(x, y)[0].sum().backward()
        assert (x.grad.tolist(), y.grad) == ([2, 2, 2], None)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_saved_input_that_the_caller_changes(checkpointed, device):
    w = leaf(4, device=device)

    def gradient(fn):
        def block(w):
            x = w * 1
            x += fn(x)
            return x.exp()

        y = checkpoint(block, w, use_reentrant=False) if checkpointed else block(w)
        return torch.autograd.grad(y.sum(), w)[0]

    recomputing, copying = fuselet.fuse(torch.sigmoid), fuselet.fuse(torch.sigmoid, recompute=False)
    for _ in range(4):
        with pytest.raises(RuntimeError, match=r"fuse\(fn, recompute=False\)"):
            gradient(recomputing)
        torch.testing.assert_close(gradient(copying), gradient(torch.sigmoid))


@pytest.mark.parametrize("writes", [False, True])
def test_copies_are_made_under_saved_tensor_hooks(writes, device):
    def fn(x):
        y = x.exp()
        return y + x.add_(1) if writes else y

    fused, w = fuselet.fuse(fn, recompute=writes), leaf(4, device=device)
    for _ in range(3):
        x = w * 1
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t):
            y = fused(x)
        x.mul_(2)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), w)[0], w.exp() + writes)


def test_outputs_take_in_place_ops(device):
    fused = fuselet.fuse(lambda x: ((x * 2)[:2], (x + 1).t(), x * 3), strict=True)
    for _ in range(3):
        x = leaf(3, 3, device=device)
        sum(y.mul_(2).sum() for y in fused(x)).backward()
        assert x.grad[:, 0].tolist() == [12, 12, 8]


def test_detach_and_inner_grad_modes(device):
    def fn(x):
        with torch.no_grad():
            scale, row = x.abs().amax(), x[0]
        return x / scale + (x.round() - x).detach() * row, scale

    assert_matches_eager(fn, leaf(3, 4), device=device, kernels=None)

    fused = fuselet.fuse(torch.enable_grad()(lambda x: x * 2), strict=True)
    with torch.no_grad():
        assert all(fused(leaf(3, device=device)).requires_grad for _ in range(4))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g * -ctx.weight, None


def test_a_users_own_gradient(device):
    def fn(x, weight):
        return Reverse.apply(x.tanh(), weight * 2).exp() + x

    fused = fuselet.fuse(fn)
    with traces() as count:
        for n in range(2, 7):
            assert_call_matches(fused, fn, (leaf(n, 3), n / 4), device=device)
    assert count() == 1
    assert fuselet.explain(fn)(leaf(3), 1.0).torch_calls == ["Reverse.apply"]
    with pytest.raises(fuselet.NotFusable, match=r"Reverse.apply"):
        fuselet.fuse(fn, strict=True)(leaf(3), 1.0)


reverse, partial_reverse = Reverse.apply, functools.partial(Reverse.apply)


@pytest.mark.filterwarnings("ignore::fuselet.FallbackWarning")
@pytest.mark.parametrize(
    ("fn", "is_fused"),
    [
        (lambda x, weight: reverse(x.tanh(), weight).exp(), True),
        (lambda x, weight: partial_reverse(x.tanh(), weight).exp(), False),
        (Reverse.apply, False),
    ],
)
def test_a_users_own_gradient_by_another_name(fn, is_fused, device):
    fused, usual = fuselet.fuse(fn), (reverse, vars(torch.autograd.Function)["apply"])
    with traces() as count:
        for n in range(2, 6):
            assert_call_matches(fused, fn, (leaf(n, 3), n / 4), device=device, strict=is_fused)
    assert count() == 1
    assert (reverse, vars(torch.autograd.Function)["apply"]) == usual


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def test_gradients_taken_inside(device):
    def residual(points, w):
        x, t = points[:, :1], points[:, 1:]
        h = x * 2
        u = (torch.cat([h, t], 1) @ w).tanh() * h
        return slope(u, t) - slope(slope(u, x), x) + slope(u, h)

    assert_matches_eager(residual, leaf(20, 2), leaf(2, 1), device=device, strict=False, **LOOSE)


def test_retain_grad_inside(device):
    def fn(x):
        h = x * 2
        y = h.sin()
        h.retain_grad()
        return h, y

    fused = fuselet.fuse(fn)
    for _ in range(4):
        h, y = fused(leaf(3, device=device))
        y.sum().backward()
        torch.testing.assert_close(h.grad, h.detach().cos())


def lstm_cell(x, h, c, w, u, b):
    i, f, g, o = (x @ w + h @ u + b).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def test_a_whole_lstm_cell(device):
    fused = fuselet.fuse(lstm_cell)
    with traces() as count:
        for n in (40, 50, 60, 70):
            args = leaf(n, 3), leaf(n, 5), leaf(n, 5), leaf(3, 20), leaf(5, 20), leaf(20)
            assert_call_matches(fused, lstm_cell, args, device=device, **LOOSE)
    report = fuselet.explain(lstm_cell)(*args)
    assert (count(), len(report.kernels), len(report.torch_calls)) == (1, 1, 2)


MODELS = {
    "convolutions": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.ReLU(True),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 1),
            nn.SiLU(),
        ),
        lambda n: torch.randn(n, 3, 8 + n, 8).contiguous(memory_format=torch.channels_last),
    ),
    "transformer": (
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True),
        lambda n: torch.randn(2, n + 9, 8),
    ),
    "recurrent": (lambda: nn.Sequential(nn.LSTMCell(4, 4)), lambda n: torch.randn(n, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_a_fused_module(name, device):
    build, batch = MODELS[name]
    plain = build().to(device, torch.float64)
    fused, fallbacks = fuselet.fuse(copy.deepcopy(plain)), fuselet.stats().fallbacks
    with traces() as count:
        for n in (3, 4, 5, 6):
            x = batch(n).to(device, torch.float64)
            for model in (plain, fused):
                y = model(x)
                (y[0] if isinstance(y, tuple) else y).sin().sum().backward()
    assert (count(), fuselet.stats().fallbacks) == (1, fallbacks)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())
    torch.testing.assert_close([p.grad for p in fused.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sees_one_mask_twice(reentrant, device):
    fused = fuselet.fuse(lambda x: F.dropout(x.exp(), 0.5), strict=True)
    for _ in range(4):
        x = leaf(200, device=device)
        y = checkpoint(fused, x, use_reentrant=reentrant)
        y.sum().backward()
        assert 0 < y.count_nonzero() < 200
        torch.testing.assert_close(x.grad, y.detach())


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_checkpointing_inside(device):
    def fn(x, w):
        return checkpoint(norm, x.exp(), w, use_reentrant=False) * 2

    assert_matches_eager(fn, leaf(3, 4), leaf(4), device=device, strict=False)


def test_a_seed_repeats_the_first_call_and_later_ones(device):
    fused, x = fuselet.fuse(lambda x: (torch.rand_like(x), torch.rand_like(x))), torch.ones(9, device=device)
    draws = []
    for _ in range(4):
        torch.manual_seed(5)
        draws.append(torch.stack([*fused(x), *fused(x)]))
    assert all(torch.equal(draw, draws[0]) for draw in draws)
    assert len(draws[0].unique()) == 36


def test_autocast(device):
    def fn(x, w):
        h = (x @ w).relu()
        with torch.autocast(x.device.type, enabled=False):
            exact = x @ w + 1
        return h, h.softmax(-1), h + x, h.pow(2).sum(), exact

    fused, args = fuselet.fuse(fn), (leaf(20, 4, device=device), leaf(4, 4, device=device))
    for dtype in (torch.bfloat16, None, torch.float16) * 2:
        with torch.autocast(device, dtype, enabled=dtype is not None):
            assert_call_matches(fused, fn, args, rtol=0.05, atol=0.1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_grad_modes_outside_and_inside(mode, device):
    fused, args = fuselet.fuse(norm, strict=True), (leaf(3, 4, device=device), leaf(4, device=device))
    for outer in (mode, torch.enable_grad) * 3:
        with outer():
            got, wanted = fused(*args), norm(*args)
        assert (got.requires_grad, got.is_inference()) == (wanted.requires_grad, wanted.is_inference())
        torch.testing.assert_close(got, wanted)


def test_the_default_device(device):
    fused = fuselet.fuse(lambda: torch.arange(4) * 2.0, strict=True)
    for place in (device, "cpu") * 3:
        with torch.device(place):
            assert fused().device.type == place


needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")


def with_tangent(fn, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn, x: torch.vmap(fn)(x),
        lambda fn, x: torch.func.grad(lambda x: fn(x).sum())(x),
        lambda fn, x: torch.func.hessian(lambda x: fn(x).sum())(x),
        lambda fn, x: torch.autograd.functional.jacobian(fn, x, vectorize=True),
        lambda fn, x: torch.autograd.functional.hessian(lambda x: fn(x).sum(), x, vectorize=True),
        lambda fn, x: torch.fx.experimental.proxy_tensor.make_fx(fn)(x)(x + 1),
        pytest.param(lambda fn, x: torch.jit.trace(lambda x: fn(x), x)(x + 1), marks=needs_jit),
        with_tangent,
    ],
)
@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning", "ignore::DeprecationWarning")
def test_transforms_give_the_right_answer(transform, device):
    import torch.fx.experimental.proxy_tensor

    def fn(x):
        return x.sin().softmax(-1) * x

    fused, x = fuselet.fuse(fn), torch.randn(2, 3, device=device)
    for _ in range(3):
        fused(x), fused(x[0])
    torch.testing.assert_close(transform(fused, x), transform(fn, x))


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_a_transform_inside(device):
    def fn(x):
        return torch.vmap(torch.func.grad(torch.sin))(x * 2) + 1

    assert_matches_eager(fn, torch.randn(5), device=device, strict=False)


def test_a_sparse_gradient_arrives(device):
    def fn(w):
        return w.tanh()

    w, ids = leaf(5, 3, device=device), torch.tensor([1, 1, 3], device=device)
    got, wanted = (
        torch.autograd.grad(F.embedding(ids, f(w), sparse=sparse).sum(), w)[0]
        for f, sparse in [(fuselet.fuse(fn), True), (fn, False)]
    )
    torch.testing.assert_close(got, wanted)
