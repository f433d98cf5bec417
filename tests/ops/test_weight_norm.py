import warnings

import pytest
import torch

import fuselet

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(autouse=True)
def _fused_whole(request):
    """Each test proves that kernels gave its answers, unless it is about leaving them to torch."""
    before = fuselet.stats().fallbacks
    yield
    assert fuselet.stats().fallbacks == before or "through_torch" in request.node.name


def reference(v, g, dim):
    squares = v.double().square()
    others = [d for d in range(v.ndim) if dim in (None, -1) or d != dim % v.ndim]
    return g.double() * v.double() / (squares.sum(others, keepdim=True) if others else squares).sqrt()


def arguments(shape, dim, dtype, device):
    kept = [] if dim in (None, -1) else [n if d == dim % len(shape) else 1 for d, n in enumerate(shape)]
    return [torch.randn(s).to(device, dtype).requires_grad_() for s in (shape, kept)]


def with_gradients(w, v, g, incoming=None):
    return w, *torch.autograd.grad(w, (v, g), torch.ones_like(w) if incoming is None else incoming.to(w))


def assert_right(v, g, dim):
    incoming = torch.randn(v.shape).to(v)
    actual = with_gradients(fuselet.weight_norm(v, g, dim), v, g, incoming)
    wide = [x.detach().double().requires_grad_() for x in (v, g)]
    for got, like, wanted in zip(actual, (v, v, g), with_gradients(reference(*wide, dim), *wide, incoming)):
        torch.testing.assert_close(got, wanted.to(like.dtype))


def test_the_worked_example(device):
    v = torch.tensor([[3.0, 5], [4, 12]], device=device, requires_grad=True)
    g = torch.tensor([[10.0, 26]], device=device, requires_grad=True)
    w, _, g_gradient = with_gradients(fuselet.weight_norm(v, g, dim=1), v, g)
    assert w.tolist() == [[6, 10], [8, 24]]
    assert g_gradient.tolist() == [pytest.approx([1.4, 17 / 13])]


@pytest.mark.parametrize("dim", [0, 1, 2, -2, -1, None])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_dim(dtype, dim, device):
    assert_right(*arguments((5, 19, 7), dim, dtype, device), dim)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_the_other_dtypes(dtype, dim, device):
    assert_right(*arguments((21, 37), dim, dtype, device), dim)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((9,), 0), ((1, 1), 0), ((), None), ((2, 70_001), 0), ((9_001, 5), 1), ((96, 6, 16), 2)],
)
def test_awkward_shapes(shape, dim, device):
    assert_right(*arguments(shape, dim, torch.float32, device), dim)


@pytest.mark.parametrize("view", [torch.t, lambda v: v[::2, ::2], lambda v: v[:1].expand(12, 12)])
def test_any_strides(view, device):
    v = view(torch.randn(12, 12, device=device)).requires_grad_()
    assert_right(v, torch.randn(len(v), 2, device=device)[:, :1].requires_grad_(), 0)


def test_a_float32_g_beside_a_half_v(device):
    v, g = arguments((4, 9), 0, torch.float32, device)
    assert_right(v.detach().bfloat16().requires_grad_(), g, 0)


@pytest.mark.parametrize(("shape", "dim"), [((1, 2), 0), ((2, 1), 1), ((2,), None)])
@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        (torch.float16, [16_000, 2.0**-24]),
        (torch.bfloat16, [2.0**70, 2.0**-90]),
        (torch.float32, [1e20, 1e-25, 8e37, 2.0**-149]),
        (torch.float64, [1e200, 1e-200, 1e307, 4e307, 2.0**-1074]),
    ],
    ids=str,
)
def test_squares_that_overflow_or_underflow(dtype, scales, shape, dim, device):
    for scale in scales:
        v = torch.tensor([3 * scale, 4 * scale], dtype=dtype, device=device).view(shape)
        w = fuselet.weight_norm(v, v.new_tensor(10), dim)
        torch.testing.assert_close(w.flatten(), v.new_tensor([6, 8]))
        plain = fuselet.weight_norm.__wrapped__(v, v.new_tensor(10), dim)
        torch.testing.assert_close(plain.flatten(), v.new_tensor([6, 8]))


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1e20), (torch.float32, 1e-25), (torch.float64, 1e200)], ids=str
)
def test_gradients_at_extreme_scales(dtype, scale, device):
    v = torch.tensor([[3 * scale, 4 * scale]], dtype=dtype, device=device, requires_grad=True)
    g = v.new_full((1, 1), 10).requires_grad_()
    _, v_gradient, g_gradient = with_gradients(fuselet.weight_norm(v, g), v, g)
    torch.testing.assert_close(v_gradient * scale, v.new_tensor([[0.32, -0.24]]))
    torch.testing.assert_close(g_gradient, v.new_tensor([[1.4]]))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty(shape, device):
    v, g = arguments(shape, 0, torch.float32, device)
    w, v_gradient, g_gradient = with_gradients(fuselet.weight_norm(v, g), v, g)
    assert w.shape == v_gradient.shape == shape
    assert torch.equal(g_gradient, torch.zeros_like(g))


def test_eps_is_a_lower_bound_on_the_norm(device):
    v = torch.tensor([[0, 0], [0.03, 0.04], [3, 4]], device=device, requires_grad=True)
    g = torch.full((3, 1), 10.0, device=device, requires_grad=True)
    assert fuselet.weight_norm(v, g).isnan().tolist() == [[True, True], [False, False], [False, False]]
    results = with_gradients(fuselet.weight_norm(v, g, eps=0.5), v, g)
    expected = [[0, 0], [0.6, 0.8], [6, 8]], [[20, 20], [20, 20], [0.32, -0.24]], [[0], [0.14], [1.4]]
    torch.testing.assert_close(results, tuple(map(v.new_tensor, expected)))


@pytest.mark.parametrize("dim", [0, 1])
def test_the_second_derivative(dim, device):
    args = arguments((3, 4), dim, torch.float64, device)
    assert torch.autograd.gradgradcheck(lambda v, g: fuselet.weight_norm(v, g, dim), args, fast_mode=True)


@pytest.mark.parametrize("dim", [0, 1, None])
def test_the_bits_do_not_depend_on_the_thread_count(dim):
    (v, g), threads, runs = arguments((3000, 70), dim, torch.float32, "cpu"), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            runs.append(with_gradients(fuselet.weight_norm(v, g, dim), v, g))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


def test_rows_take_one_kernel_and_new_sizes_no_trace(device):
    v, g = arguments((6, 5, 7), 0, torch.float32, device)
    report = fuselet.explain(fuselet.weight_norm)(v, g)
    assert (len(report.kernels), report.torch_calls, report.fallback) == (1, [], None)
    fuselet.weight_norm(v, g, eps=1e-3)
    traces = fuselet.stats().traces
    fuselet.weight_norm(*arguments((9, 4, 3), 0, torch.float32, device), eps=1e-5)
    assert fuselet.stats().traces == traces


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"g": torch.ones(2, 1)}, ValueError, r"g has shape \(2, 1\) but must have shape \(1, 2\)"),
        ({"g": torch.ones(1, 3)}, ValueError, r"must have shape \(1, 2\) for v of shape \(2, 2\) and dim=1"),
        ({"dim": -1}, ValueError, r"must have shape \(\)"),
        ({"dim": 2}, IndexError, "dim is 2 but v has 2 dims"),
        ({"dim": 1.0}, TypeError, "dim is 1.0 but must be an int or None"),
        ({"eps": -1.0}, ValueError, "eps is -1.0 but must be finite and at least 0"),
        ({"eps": torch.nan}, ValueError, "eps is nan"),
        ({"eps": None}, TypeError, "eps is None but must be a number"),
        ({"g": 10.0}, TypeError, "g is a float but must be a tensor"),
        ({"v": torch.ones(2, 2).long()}, TypeError, "v is torch.int64 but must be float16"),
    ],
)
def test_bad_arguments_are_named_even_after_a_good_call(change, error, message):
    good = {"v": torch.ones(2, 2), "g": torch.ones(1, 2), "dim": 1, "eps": 0.0}
    fuselet.weight_norm(**good)
    with pytest.raises(error, match=f"weight_norm: .*{message}"):
        fuselet.weight_norm(**good | change)


def test_other_devices_and_transforms_go_through_torch_quietly():
    v, g = torch.tensor([[[3e20, 4e20]], [[3e-25, 4e-25]]]), torch.full((2, 1, 1), 10.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fuselet.weight_norm(v.to("meta"), g.to("meta")).shape == v.shape
        torch.testing.assert_close(torch.vmap(fuselet.weight_norm)(v, g), torch.tensor([[[6.0, 8]]] * 2))


@pytest.mark.parametrize("nbytes", [0, 8])
@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_freed_storage_raises_forward_and_backward(nbytes, which, create_graph, device):
    args = arguments((4, 64), 0, torch.float32, device)
    total = fuselet.weight_norm(*args).sum()
    torch.autograd.grad(total, args, retain_graph=True)
    args[which].untyped_storage().resize_(nbytes)
    with pytest.raises(RuntimeError, match=f"storage of a tensor has {nbytes} bytes"):
        torch.autograd.grad(total, args, create_graph=create_graph)
    for _ in range(5):
        with pytest.raises(RuntimeError, match=f"storage of a tensor has {nbytes} bytes"):
            fuselet.weight_norm(*args)
