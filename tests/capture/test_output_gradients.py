"""Gradients where one output is computed from another, and where outputs have nothing in common."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fuselet
from checks import traces

pytestmark = pytest.mark.filterwarnings("error::fuselet.errors.FallbackWarning")


def leaves(device):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(4, 4, dtype=torch.float64, generator=generator) for _ in range(2))
    return [value.to(device).requires_grad_() for value in values]


def chain(x, w):
    h = x.exp()
    y = (h * w).sin()
    return y * h + x, h, y


def cell(x, w):
    i, o = x.chunk(2, 1)
    c = i.sigmoid() * w[:, :2]
    return o.sigmoid() * c.tanh(), c


def add_and_norm(x, w):
    total = x + w
    return F.layer_norm(total, [4], w[0]), total


def a_slice(x, w):
    h = x.exp()
    part = h[:2]
    return h, part, part.sin() * h[2:] * w[0]


def a_whole_view(x, w):
    turned = (x * w).t()
    return turned, turned.square()


def views_of_an_input(x, w):
    left, right = x.chunk(2)
    return left, right, left.sin() * right * w[0]


def left_lazy_at_a_torch_call(x, w):
    h = x.exp()
    y = h.sin().sort(0)[0]
    return h, y * w + h.cos()


def computed_for_a_torch_call(x, w):
    h = x.exp()
    part = h[1]
    y = h.sin() * part
    return h.sort(0)[0], y * w, h, part


def a_view_held_over_a_torch_call(x, w):
    part = (x * w)[:, 1:]
    return part.sin().sort(0)[0], part


def changed_after_use(x, w):
    h = x.exp()
    y = h + w
    z = (h + 1).sort(0)[0]
    h = h + 0
    z += y
    return z, y, h.mul_(y)


def changed_unseen_after_use(x, w):
    h = x + w
    y, z = -h, h.sort(0)[0]
    h.detach().mul_(2)
    return h, y, z + h


def behind_a_zero_slope(x, w):
    h = x.round()
    return h, h * w


FUNCTIONS = [
    chain,
    cell,
    add_and_norm,
    a_slice,
    a_whole_view,
    views_of_an_input,
    left_lazy_at_a_torch_call,
    computed_for_a_torch_call,
    a_view_held_over_a_torch_call,
    changed_after_use,
    changed_unseen_after_use,
    behind_a_zero_slope,
]


def observe(fn, device):
    """What `grad`, `retain_grad` and a hook that changes the gradient see, at the first two orders."""
    inputs = leaves(device)
    outputs = fn(*inputs)
    options = {"allow_unused": True, "retain_graph": True}
    seen = [torch.autograd.grad(y.sum(), [*outputs, *inputs], **options) for y in outputs]
    for y in outputs:
        y.retain_grad()
        y.register_hook(lambda g: None if g is None else g * 1.5)
    sum(y.sin().sum() for y in outputs).backward()
    return seen, [tensor.grad for tensor in (*outputs, *inputs)]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_the_path_from_one_output_into_another_is_seen(fn, device):
    fused, wanted = fuselet.fuse(fn), observe(fn, device)
    with traces() as count:
        for _ in range(3):
            torch.testing.assert_close(observe(fused, device), wanted)
    assert count() == 1


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_it_is_seen_under_checkpointing_from_the_first_call(fn, device):
    fused, wanted = fuselet.fuse(fn), observe(fn, device)
    for _ in range(2):
        got = observe(lambda *args: checkpoint(fused, *args, use_reentrant=False), device)
        torch.testing.assert_close(got, wanted)


def test_it_is_seen_at_higher_orders(device):
    def fn(x, w):
        h = x * x + w
        part = h[0]
        return h, part, h.sin() * part.cos() * w

    def slopes(fn):
        inputs = leaves(device)
        *targets, y = fn(*inputs)
        found = []
        for _ in range(3):
            found.append(torch.autograd.grad(y.square().sum(), [*targets, *inputs], create_graph=True))
            y = found[-1][0] * found[-1][2] + found[-1][3]
        return found

    fused = fuselet.fuse(fn, strict=True)
    for _ in range(2):
        torch.testing.assert_close(slopes(fused), slopes(fn))
    assert torch.autograd.gradcheck(fused, leaves(device), check_batched_grad=True)


def test_one_forward_kernel_serves(device):
    for fn in (chain, cell, add_and_norm):
        assert len(fuselet.explain(fn)(*leaves(device)).kernels) == 1
    assert len(fuselet.explain(left_lazy_at_a_torch_call)(*leaves(device)).kernels) == 3


def test_an_output_that_another_came_from_may_be_changed(device):
    def fn(x, w):
        h = x * w
        return h, (h + 1).sin()

    def gradients(fn):
        inputs = leaves(device)
        h, y = fn(*inputs)
        return torch.autograd.grad((h.mul_(3) + y).sum(), inputs)

    fused = fuselet.fuse(fn, strict=True)
    for _ in range(3):
        torch.testing.assert_close(gradients(fused), gradients(fn))


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_a_value_that_is_stored_rather_than_returned(device):
    kept = []

    def fn(x, w):
        kept.append(h := x.exp())
        return (h * 3).sort(1)[0][:, 0] + w[0]

    fused = fuselet.fuse(fn)
    for _ in range(3):
        y = fused(*leaves(device))
        assert torch.autograd.grad(y.sum(), kept[-1])[0][0].tolist() == [3, 0, 0, 0]


def test_values_that_are_not_returned_cost_a_replay_nothing(device):
    def fn(x, w):
        h = x.exp()
        left, right = w.chunk(2, 1)
        return (h.sin() * torch.cat([right, left], 1)).sort(0)[0]

    fused, inputs = fuselet.fuse(fn), leaves(device)
    first = torch.autograd.grad(fused(*inputs).sum(), inputs)
    with torch.profiler.profile() as profile:
        y = fused(*inputs)
    names = [event.name for event in profile.events() if event.cpu_parent is None]
    assert not [name for name in names if "Link" in name or "chunk" in name]
    node = y.grad_fn.next_functions[0][0]
    assert {edge.variable for edge, _ in node.next_functions} == set(inputs)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), first, rtol=0, atol=0)


def thirds(x, w):
    return x * x, w * w * w, x.sin() * w


def halves(x, w):
    left, right = (x + 1).chunk(2)
    return left.sin(), right * right, w.exp()


def built_on_a_sum(x, w):
    total = x + w
    return total, total * total, total.sin()


@pytest.mark.parametrize("fn", [thirds, halves, built_on_a_sum])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_outputs_are_differentiated_one_after_another(fn, checkpointed, device):
    def gradients(fn, order):
        inputs, found = leaves(device), []
        outputs = checkpoint(fn, *inputs, use_reentrant=False) if checkpointed else fn(*inputs)
        for position in order:
            outputs[position].sum().backward()
            found.append([x.grad if x.grad is None else x.grad.clone() for x in inputs])
        return found

    fused = fuselet.fuse(fn, strict=True)
    for order in itertools.permutations(range(3)):
        torch.testing.assert_close(gradients(fused, order), gradients(fn, order))


def test_unrelated_outputs_leave_each_others_history_alone(device):
    fused = fuselet.fuse(lambda a, b: (a * a, b * b * b), strict=True)
    for _ in range(3):
        x, w = (torch.zeros(2, device=device, requires_grad=True) for _ in range(2))
        p, q = fused(a := x.exp(), w.exp())
        p.sum().backward()
        a.detach().zero_()
        assert w.grad is None
        q.sum().backward()
        assert (x.grad.tolist(), w.grad.tolist()) == ([2, 2], [3, 3])


@pytest.mark.parametrize("fn", [chain, halves])
def test_backward_frees_what_was_saved(fn, device):
    fused = fuselet.fuse(fn, strict=True)
    fused(*leaves(device))
    gc.disable()
    try:
        x, w = (value * 1 for value in leaves(device))
        outputs, memory = fused(x, w), weakref.ref(x.untyped_storage())
        del x
        outputs[0].sum().backward(retain_graph=True)
        assert memory() is not None
        sum(y.sum() for y in outputs).backward()
        assert memory() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="second time"):
        outputs[0].sum().backward()


def test_a_hook_set_through_a_computed_name_sees_earlier_uses(device):
    def fn(x, w):
        h = x * 2
        y = h.sin().sort(0)[0]
        getattr(h, "_".join(["retain", "grad"]))()
        return h, y

    h, y = fuselet.fuse(fn)(*leaves(device))
    y.sum().backward()
    torch.testing.assert_close(h.grad, h.detach().cos())


@pytest.mark.parametrize("hooks", ["identity", "checkpoint"])
def test_a_later_region_overwrites_an_input_on_the_first_call_under_hooks(hooks, device):
    def fn(x):
        y = x.exp().sort(0)[0]
        return y + x.add_(1)

    fused, (w, _) = fuselet.fuse(fn), leaves(device)
    for _ in range(3):
        if hooks == "checkpoint":
            y = checkpoint(lambda w: fused(w * 1), w, use_reentrant=False)
        else:
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t):
                y = fused(w * 1)
        torch.testing.assert_close(*(torch.autograd.grad(z.sum(), w) for z in (y, fn(w * 1))))
