import inspect
import math

import pytest
import torch

import fuselet
from list_checks import FLOATS, assert_equal, launches, no_synchronisation, parameters, passes_over, randoms

torch_clip = torch.nn.utils.clip_grad_norm_


def with_grads(grads):
    return parameters(grads, grads)


def grads_of(params):
    return [p.grad for p in params]


def test_the_signature_is_torchs():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (fuselet.clip_grad_norm_, torch_clip))
    assert [(p.name, p.default, p.kind) for p in ours] == [(p.name, p.default, p.kind) for p in theirs]


@pytest.mark.parametrize("order", [1, 2, 2.5, 9, "inf"])
@pytest.mark.parametrize("max_norm", [0.5, 1e9])
def test_follows_torch_in_float64(device, order, max_norm):
    grads = randoms(device)
    ours, theirs = with_grads(grads), with_grads([grad.double() for grad in grads])
    with launches():
        total = fuselet.clip_grad_norm_(iter(ours), max_norm, order)
    torch.testing.assert_close(total, torch_clip(theirs, max_norm, order).float())
    torch.testing.assert_close(grads_of(ours), [p.grad.float() for p in theirs], rtol=3e-7, atol=0)


@pytest.mark.parametrize("order", [0, -2, -math.inf])
def test_orders_that_are_no_norm_give_torchs_answer(device, order):
    grads = randoms(device)
    ours, theirs = with_grads(grads), with_grads(grads)
    assert_equal(fuselet.clip_grad_norm_(ours, 1, order), torch_clip(theirs, 1, order))
    assert_equal(grads_of(ours), grads_of(theirs))


@pytest.mark.parametrize("dtypes", [*([dtype] for dtype in FLOATS), FLOATS[:2], FLOATS, [torch.complex64]])
def test_the_norm_is_torchs_in_float32_or_wider(device, dtypes):
    grads = randoms(device, [(5,), (7, 3), (), (2, 2)], dtypes)
    ours, theirs = with_grads(grads), with_grads(grads)
    expected = torch_clip(theirs, 1).to(torch.float64 if torch.float64 in dtypes else torch.float32)
    torch.testing.assert_close(fuselet.clip_grad_norm_(ours, 1), expected, rtol=1e-2, atol=0)
    torch.testing.assert_close(grads_of(ours), grads_of(theirs), rtol=2e-2, atol=0)


@pytest.mark.parametrize(
    ("dtype", "unit"), [(torch.float16, 16000), (torch.float32, 1e20), (torch.float64, 1e200)]
)
def test_a_norm_whose_square_overflows(device, dtype, unit):
    (p,) = with_grads([torch.tensor([3 * unit, 4 * unit], dtype=dtype, device=device)])
    total = fuselet.clip_grad_norm_(p, 1, error_if_nonfinite=True)
    torch.testing.assert_close(p.grad, torch.tensor([0.6, 0.8], dtype=dtype, device=device))
    torch.testing.assert_close(
        total, torch.tensor(5.0 * unit, dtype=torch.promote_types(dtype, torch.float32), device=device)
    )


def test_the_largest_value_with_an_empty_gradient(device):
    params = with_grads([torch.tensor(values, device=device) for values in ([], [-4.0, 2.0])])
    assert fuselet.clip_grad_norm_(params, 1, math.inf) == 4
    torch.testing.assert_close(params[1].grad.cpu(), torch.tensor([-1, 0.5]))


def test_missing_and_sparse_gradients(device):
    params = parameters(randoms(device, [(3,)] * 3))
    assert_equal(fuselet.clip_grad_norm_(params, 1), torch.tensor(0.0))
    params[0].grad = torch.tensor([0.0, 3, 0], device=device)
    params[2].grad = torch.sparse_coo_tensor([[1, 1]], [1.0, 3.0], (3,), device=device, check_invariants=True)
    assert fuselet.clip_grad_norm_(params, 1) == 5
    torch.testing.assert_close(params[2].grad.to_dense().cpu(), torch.tensor([0, 0.8, 0]))


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_non_finite_norm(device, bad, dtype):
    grads = [torch.tensor([1, bad], dtype=dtype, device=device), torch.ones(3, dtype=dtype, device=device)]
    ours, theirs = with_grads(grads), with_grads(grads)
    with pytest.raises(RuntimeError, match="non-finite"):
        fuselet.clip_grad_norm_(ours, 1, error_if_nonfinite=True)
    assert_equal(grads_of(ours), grads)
    assert_equal(fuselet.clip_grad_norm_(ours, 1), torch_clip(theirs, 1))
    assert_equal(grads_of(ours), grads_of(theirs))


def test_two_passes_and_no_wait(device):
    params = with_grads(randoms(device))
    fuselet.clip_grad_norm_(params, 2)
    with no_synchronisation(device), launches() as stages:
        fuselet.clip_grad_norm_(params, 1)
    assert passes_over(stages, params) == 2


def test_integer_gradients_are_refused(device):
    params = [torch.ones(2, device=device), torch.ones(2, dtype=torch.int32, device=device)]
    for p in params:
        p.grad = p.clone()
    with pytest.raises(TypeError, match=r"clip_grad_norm_: gradients\[1\] is torch.int32"):
        fuselet.clip_grad_norm_(params, 0.1)
    assert_equal(grads_of(params), params)


@pytest.mark.parametrize("order", [2, 0])
def test_a_freed_gradient_raises(device, order):
    params = with_grads(randoms(device, [(64,), (64,)]))
    params[1].grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"storage of gradients\[1\] has 0 bytes"):
        fuselet.clip_grad_norm_(params, 1, order)
