"""Writes to inputs, views and intermediates."""

import pytest
import torch

import fuselet
from checks import assert_call_matches, assert_matches_eager, traces


def adam(p, g, m, v):
    m.lerp_(g, 0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    p.addcdiv_(m, v.sqrt() + 1e-8, value=-0.01)


def old_value_survives(x):
    before, view = x * 2, x[0]
    x.zero_()
    return before + 1, view + 1


def swap_rows(x):
    first = x[0].clone()
    x[0] = x[1]
    x[1] = first
    return x


def view_sees_write(x):
    y = x + 1
    row, flat = y[1], (y if y.is_contiguous() else y.t()).view(-1)
    y *= 2
    row.add_(5)
    flat[::3] = 0
    return y, row, flat * 1


def fill_column_by_column(x):
    out = torch.zeros(x.shape[0], 40, device=x.device)
    for k in range(40):
        out[:, k] = x[:, k % 3] * k
    return out


def with_out(x):
    y = torch.empty_like(x)
    torch.mul(x, 2, out=y)
    return torch.add(y, 1, out=x)


def through_data(x):
    x.data.mul_(2)
    x.data += 1
    return x + 1


def changes_shape(x):
    y = x + 1
    x.unsqueeze_(0).mul_(2)
    return x * y, x.shape


def normalize(x):
    x -= x.mean(0)
    x /= x.abs().amax()


def torch_writes(x):
    before = x + 1
    x.index_fill_(0, torch.tensor([1], device=x.device), 7.0)
    return before * x


WRITERS = [old_value_survives, swap_rows, view_sees_write, fill_column_by_column, with_out, normalize]


@pytest.mark.parametrize("fn", [*WRITERS, through_data, changes_shape])
@pytest.mark.parametrize("transposed", [False, True])
def test_writes(fn, transposed, device):
    x = torch.randn(3, 3)
    assert_matches_eager(fn, x.t() if transposed else x, device=device)


def test_a_write_by_torch(device):
    assert_matches_eager(torch_writes, torch.randn(3, 3), device=device, strict=False)


@pytest.mark.parametrize("fn", [old_value_survives, swap_rows, fill_column_by_column, view_sees_write])
def test_writes_that_autograd_tracks(fn, device):
    def on_a_copy(x):
        y = x * 1
        return fn(y), y

    assert_matches_eager(on_a_copy, torch.randn(3, 3, requires_grad=True), device=device)


def test_an_optimizer_step_is_one_kernel(device):
    assert_matches_eager(adam, *(torch.rand(50) for _ in range(4)), device=device, kernels=1)


def test_arguments_that_come_to_overlap(device):
    def fn(a, b):
        a.mul_(2)
        return b + 1

    fused, base = fuselet.fuse(fn, strict=True), torch.arange(12.0)
    pairs = [(base[:4], base[4:8]), (base[:4], base[3:7]), (base[4:8], base[1:5]), (base[:4], base[:4])]
    for args in [(torch.ones(4), torch.ones(4))] * 3 + pairs * 2:
        assert_call_matches(fused, fn, args, device=device, exact=True)


def test_an_operand_that_partly_overlaps_is_refused_as_in_eager(device):
    fused, base = fuselet.fuse(lambda a, b: a.add_(b)), torch.arange(8.0, device=device)
    for _ in range(3):
        fused(base[:4], base[4:])
    with pytest.raises(RuntimeError, match="single memory location"):
        fused(base[:4], base[1:5])


def test_a_write_spoils_what_autograd_saved(device):
    fused, w = (
        fuselet.fuse(lambda x: x.mul_(2), strict=True),
        torch.ones(3, device=device, requires_grad=True),
    )
    for _ in range(4):
        x = torch.ones(3, device=device)
        loss = (w * x).sum()
        fused(x)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_an_input_that_is_overwritten_is_saved_as_a_copy(device):
    def fn(x):
        y = x.sigmoid()
        x.tanh_()
        return y

    fused = fuselet.fuse(fn, strict=True)
    leaf = torch.randn(5, device=device, requires_grad=True)
    for _ in range(4):
        gradients = []
        for f in (fused, fn):
            x = leaf * 1
            gradients.append(torch.autograd.grad((f(x) * x).sum(), leaf)[0])
        torch.testing.assert_close(*gradients)


def test_an_input_that_a_later_region_overwrites_is_saved_as_a_copy(device):
    def fn(x, w):
        h = x * 1 @ w
        y = h.exp().sort(0)[0]
        h[0].zero_()
        return y, h

    args = torch.randn(20, 3, requires_grad=True), torch.randn(3, 3)
    assert_matches_eager(fn, *args, device=device, strict=False, rtol=1e-4, atol=1e-4)


def test_a_write_to_a_torch_calls_result_is_fused(device):
    def fn(x, w, b):
        h = x @ w
        h += b
        return h.relu_() * 2

    args = [torch.randn(shape, requires_grad=True) for shape in [(20, 4), (4, 4), (4,)]]
    assert_matches_eager(fn, *args, device=device, strict=False, kernels=1, rtol=1e-4, atol=1e-4)


def test_a_write_under_no_grad_passes_the_gradient_on(device):
    def fn(x):
        y = x * 3
        with torch.no_grad():
            y.round_()
        y.detach().add_(1)
        return y * 2

    assert_matches_eager(fn, torch.randn(6, requires_grad=True), device=device)


def test_sizes_stay_symbolic_after_a_write(device):
    def fn(x, w):
        x.mul_(2)
        return torch.nn.functional.linear(x, w).relu() + x[:, :1]

    fused = fuselet.fuse(fn)
    with traces() as count:
        for n in (40, 50, 60, 70):
            assert_call_matches(fused, fn, (torch.randn(n, 4), torch.randn(n // 2, 4)), device=device)
    assert count() == 1


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_a_shape_that_depends_on_data_after_a_write(device):
    def fn(x):
        x.sub_(1)
        return x[x > 0] * 2

    fused = fuselet.fuse(fn)
    for n in range(2, 9):
        assert_call_matches(fused, fn, (torch.arange(8.0) + n - 5,), device=device, strict=False)


def test_an_inference_tensor(device):
    fused = fuselet.fuse(lambda x: x.add_(1))
    with torch.inference_mode():
        x = torch.zeros(3, device=device)
        for _ in range(4):
            fused(x)
    assert x.tolist() == [4, 4, 4]
    with pytest.raises(RuntimeError, match=r"[Ii]nference"):
        fused(x)


@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_write_to_one_repeat_of_an_expanded_value(row, needs_grad, device):
    def fn(x):
        y = x * 2
        repeated = y.expand(3, *y.shape)
        return repeated[row].mul_(5) + 1, y, repeated.sum(0)

    assert_matches_eager(fn, torch.randn(2, 4, requires_grad=needs_grad), device=device)
