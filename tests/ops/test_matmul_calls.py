"""`matmul` and `linear` as calls: errors, many rows, gradients, torch's modes, streams and `fuse`."""

import pytest
import torch
import torch.nn.functional as F

import fuselet
from fuselet.capture import blas
from marks import needs_cuda
from product_checks import (
    CANARY,
    assert_only_view_changed,
    assert_rounded_once,
    exactly,
    framed,
    integers,
    launches,
    only_kernels,
)
from product_checks import fresh_programs as fresh_programs

MANY = 35
few_and_many = pytest.mark.parametrize("rows", [2, MANY])


def on_gpu(test):
    return pytest.mark.cuda(needs_cuda(test))


MISTAKES = {
    "x has 4 columns but w has 3 rows": lambda x, w, out: {"w": w[:3]},
    r"w has shape \(1, 4, 4\) but must have 2 dims": lambda x, w, out: {"w": w[None]},
    "w is torch.float32 but x is torch.float16": lambda x, w, out: {"w": w.float()},
    "w is on meta but x is on": lambda x, w, out: {"w": w.to("meta")},
    "w is a list but must be a tensor": lambda x, w, out: {"w": [1]},
    "x is torch.int64 but must be": lambda x, w, out: {"x": x.long(), "w": w.long()},
    "x is a scalar": lambda x, w, out: {"x": x[0, 0]},
    "out has shape .* but the result has shape": lambda x, w, out: {"out": out[:, :3]},
    "out is torch.float32 but x": lambda x, w, out: {"out": out.float()},
    "out is on meta": lambda x, w, out: {"out": out.to("meta")},
    "out overlaps x": lambda x, w, out: {"x": out},
    "out overlaps w": lambda x, w, out: {"w": out[:1].expand(4, 4)},
    "out has .* its elements overlap": lambda x, w, out: {"out": out[:1].expand_as(out)},
    "accumulate is True but there is no out": lambda x, w, out: {"out": None, "accumulate": True},
    "accumulate is 'yes'": lambda x, w, out: {"accumulate": "yes"},
    "stream is a int": lambda x, w, out: {"stream": 0},
}


@few_and_many
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_nothing_is_written(device, rows, message):
    x, w, out = (integers(*shape, device=device) for shape in [(rows, 4), (4, 4), (rows, 4)])
    fuselet.matmul(x, w, out=out)  # The guards of this call's program must not let the mistake through.
    out.fill_(CANARY)
    with pytest.raises((TypeError, ValueError), match=f"^matmul: {message}"):
        fuselet.matmul(**{"x": x, "w": w, "out": out, **MISTAKES[message](x, w, out)})
    assert (out == CANARY).all()


@pytest.mark.parametrize(
    ("weight", "bias", "message"),
    [
        ((3, 5), (3,), "x has 4 columns but weight has 5"),
        ((3, 4), (2,), r"bias has shape \(2,\) but weight has 3 rows"),
    ],
)
def test_linear_names_its_own_arguments(device, weight, bias, message):
    x = integers(2, 4, device=device)
    fuselet.linear(x, x.new_ones(3, 4), x.new_ones(3))
    with pytest.raises(ValueError, match=f"^linear: {message}"):
        fuselet.linear(x, x.new_ones(weight), x.new_ones(bias))


def test_weights_whose_storage_was_freed(device):
    x, w = integers(2, 4, device=device), integers(4, 4, device=device)
    fuselet.matmul(x, w)
    w.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="matmul: the storage of w has 0 bytes"):
        fuselet.matmul(x, w)


def test_out_may_interleave_with_an_input(device):
    both, w = integers(3, 16, device=device), integers(8, 8, device=device)
    fuselet.matmul(both[:, :8], w, out=both[:, 8:])
    assert_rounded_once(both[:, 8:], exactly(both[:, :8]) @ exactly(w))
    with pytest.raises(ValueError, match="out overlaps x"):
        fuselet.matmul(both[:, :8], w, out=both[:, 7:15])


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("margin", [0, 1])
def test_many_rows_keep_the_contract_for_out(device, margin, accumulate):
    x, w, before = (integers(*shape, device=device) for shape in [(7, 5, 40), (40, 24), (7, 5, 24)])
    out, frame = framed(before if accumulate else before * float("nan"), CANARY, margin=margin)
    with launches() as found:
        assert fuselet.matmul(x, w, out=out, accumulate=accumulate) is out
    assert found == ["blas"]
    assert_rounded_once(out, exactly(x) @ exactly(w) + exactly(before) * accumulate)
    assert_only_view_changed(out, frame)


def test_autograd_sees_that_out_was_written(device):
    x, w, out = (integers(4, 4, device=device) for _ in range(3))
    loss = (w.clone().requires_grad_() * out).sum()
    fuselet.matmul(x, w, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def accumulated(matmul):
    return lambda x, weight, bias: matmul(x, weight.T, bias.expand(*x.shape[:-1], -1).clone())


PAIRS = {
    "linear": (fuselet.linear, F.linear),
    "matmul": (lambda x, w, b: fuselet.matmul(x, w.T) + b, F.linear),
    "accumulate": (accumulated(lambda x, w, out: fuselet.matmul(x, w, out=out, accumulate=True)), F.linear),
    "out": (
        accumulated(lambda x, w, out: fuselet.matmul(x, w, out=out)),
        lambda x, w, b: F.linear(x, w, b * 0),
    ),
}


@pytest.mark.parametrize("leading", [(), (2, 3), (MANY,)], ids=str)
@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_gradients_of_two_orders(device, pair, leading):
    inputs = [integers(*s, dtype=torch.float32, device=device, most=2) for s in [(*leading, 7), (5, 7), (5,)]]

    def gradients(fn):
        leaves = [x.clone().requires_grad_() for x in inputs]
        first = torch.autograd.grad(
            fn(*leaves).square().sum(), leaves, create_graph=True, materialize_grads=True
        )
        return first, torch.autograd.grad(
            sum(g.square().sum() for g in first), leaves, materialize_grads=True
        )

    torch.testing.assert_close(*map(gradients, pair))


@pytest.mark.parametrize("fn", [fuselet.matmul, fuselet.linear])
def test_the_inputs_gradient_uses_the_kernels(device, fn):
    x, w = integers(3, 16, device=device).requires_grad_(), integers(16, 16, device=device)
    with launches() as found:
        fn(x, w).sum().backward()
    assert found == ["matmul", "matmul"]
    assert_rounded_once(x.grad, exactly(w).sum(int(fn is fuselet.matmul)).expand(3, 16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_half_rows_use_float32_blas_where_the_cpu_lacks_the_instructions(
    fresh_programs, monkeypatch, dtype
):
    monkeypatch.setattr(blas, "_has_any", lambda features: False)
    monkeypatch.setattr(blas, "_TILE", 1)
    monkeypatch.setattr(blas, "_MOST_ROWS_AT_ONCE", 32)
    leaves = [integers(*s, dtype=dtype, most=2).requires_grad_() for s in [(5, 9, 20), (600, 20), (600,)]]
    wide, grad = [exactly(x).requires_grad_() for x in leaves], integers(5, 9, 600, dtype=dtype, most=1)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        results = fuselet.linear(*leaves), fuselet.matmul(leaves[0], leaves[1].T)
        gradients = torch.autograd.grad(results[0], leaves, grad)
    products = [
        event for event in profile.kineto_results.events() if event.name() in ("aten::mm", "aten::addmm")
    ]
    assert {event.dtypes()[0] for event in products} == {"float"}
    wanted = F.linear(*wide), F.linear(*wide[:2]), *torch.autograd.grad(F.linear(*wide), wide, grad.double())
    for result, exact in zip((*results, *gradients), wanted, strict=True):
        assert_rounded_once(result, exact)


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_large_results_of_blas_ask_for_huge_pages(fresh_programs, monkeypatch, is_turned, has_bias):
    def results(linear):
        y = linear(*leaves).relu_()
        first = torch.autograd.grad(y, leaves, grad, create_graph=True)
        return y, *first, *torch.autograd.grad(first[0].sum() + first[1].sum(), leaves[:2])

    monkeypatch.setattr(blas, "HUGE_ALLOCATION", 1 << 15)
    monkeypatch.setattr(blas, "advise_huge_pages", lambda address, _: advised.append(address))
    shapes, advised = [(5, 9, 20), (600, 20), (600,), (5, 9, 600)], []
    x, w, bias, grad = (integers(*shape, dtype=torch.float32, most=2) for shape in shapes)
    leaves = [each.requires_grad_() for each in (x, w.T.contiguous().T if is_turned else w, bias)][
        : 2 + has_bias
    ]
    got = results(fuselet.linear)
    assert got[0].data_ptr() in advised and got[2].data_ptr() in advised
    for mine, eager in zip(got, results(F.linear), strict=True):
        assert torch.equal(mine, eager)
    assert got[2].stride() == leaves[1].stride()


def overwritten_after_a_copy(linear, w):
    x = integers(9, 5, 20, dtype=torch.float32, most=2)
    y = linear(x.transpose(0, 1), w)
    x.zero_()
    return torch.autograd.grad(y.sum(), w)


def with_a_sparse_gradient(linear, w):
    x = integers(45, 20, dtype=torch.float32, most=2).requires_grad_()
    picked = linear(x, w).gather(1, torch.randint(600, (45, 1)), sparse_grad=True)
    return torch.autograd.grad(picked.sum(), (x, w))


def with_turned_rows(linear, w):
    xs = [integers(20, *rows, dtype=torch.float32, most=2).movedim(0, -1) for rows in ([45], [5, 9])]
    return torch.autograd.grad(sum(linear(x.requires_grad_(), w).square().sum() for x in xs), xs)


@pytest.mark.parametrize("gradients", [overwritten_after_a_copy, with_a_sparse_gradient, with_turned_rows])
def test_the_gradients_of_a_large_result_are_eagers(monkeypatch, gradients):
    def results(linear):
        torch.manual_seed(0)
        return gradients(linear, integers(600, 20, dtype=torch.float32, most=2).requires_grad_())

    monkeypatch.setattr(blas, "HUGE_ALLOCATION", 1 << 15)
    fused = fuselet.fuse(lambda x, w: F.linear(x, w))
    torch.testing.assert_close(results(fused), results(F.linear), rtol=0, atol=0, check_stride=True)


class Tagged(torch.Tensor):
    pass


def test_what_kernels_cannot_serve_goes_to_torch(device, fresh_programs, monkeypatch):
    x, w = (
        integers(2, 8, dtype=torch.float32, device=device),
        integers(8, 8, dtype=torch.float32, device=device),
    )
    expected = x @ w
    assert torch.equal(fuselet.matmul(x.double(), w.double()), expected.double())
    assert torch.equal(fuselet.matmul(torch._neg_view(x), w), -expected)
    assert torch.equal(torch.vmap(fuselet.matmul, (0, None))(x, w), expected)
    assert torch.equal(torch.func.jvp(lambda x: fuselet.linear(x, w.T), (x,), (x,))[1], expected)
    assert type(fuselet.matmul(x, w.as_subclass(Tagged))) is Tagged
    assert fuselet.matmul(x.to("meta"), w.to("meta"), out=x.to("meta")).shape == (2, 8)
    monkeypatch.setenv("FUSELET_DISABLE", "1")
    with launches() as found:
        assert torch.equal(fuselet.matmul(x, w), expected)
    assert found == ["blas"]
    with pytest.raises(ValueError, match="out overlaps x"):
        fuselet.matmul(x, w, out=x)


def test_autocast(device):
    x, w = (
        integers(2, 8, dtype=torch.bfloat16, device=device),
        integers(8, 8, dtype=torch.float32, device=device),
    )
    with torch.autocast(device, torch.bfloat16):
        expected = F.linear(x, w)
        torch.testing.assert_close(fuselet.linear(x.float(), w), expected)
        torch.testing.assert_close(fuselet.matmul(x, w.T), expected)
        with only_kernels():
            torch.testing.assert_close(fuselet.linear(x, w.bfloat16()), expected)
            torch.testing.assert_close(fuselet.matmul(x.float(), w.T, out=x.float()), expected.float())


def test_torch_compile_traces_the_formulas(device):
    def fn(x, w, out):
        fuselet.matmul(fuselet.linear(x, w), w, out=out)
        return fuselet.lora(x, w, w, scale=0.5, out=out, accumulate=True)

    x, w = (
        integers(2, 8, dtype=torch.float32, device=device),
        integers(8, 8, dtype=torch.float32, device=device),
    )
    compiled = torch.compile(fn, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x, w, x * float("nan")), fn(x, w, x.clone()))


# Inside a fused function


def layer(x, w, bias):
    return torch.matmul(F.linear(x, w, bias=bias).relu() @ w, other=w.T) + fuselet.matmul(x, w.T)


def test_a_fused_function_uses_the_kernels_for_few_rows(device):
    fused = fuselet.fuse(layer)
    w, bias = (integers(*shape, dtype=torch.float32, device=device) for shape in [(6, 16), (6,)])
    for rows in (3, MANY, 8):
        x = integers(rows, 16, dtype=torch.float32, device=device)
        with launches() as found:
            result = fused(x, w, bias)
        assert found == ["blas"] * 4 if rows == MANY else "blas" not in found
        assert torch.equal(result, layer(x, w, bias))
    report = fuselet.explain(layer)(x, w, bias)
    assert len(report.kernels) <= 3
    assert (report.torch_calls, report.fallback) == ([], None)


def test_strict_allows_few_rows_only(device):
    fused, w = fuselet.fuse(lambda x, w: (x @ w).relu(), strict=True), integers(8, 8, device=device)
    assert torch.equal(fused(w, w), (w @ w).relu())
    with pytest.raises(fuselet.NotFusable, match=r"more than \d+ rows"):
        fused(integers(MANY, 8, device=device), w)


def test_a_fused_product_keeps_eagers_errors_and_gradients(device):
    def fn(x, w):
        return (x @ w).square()

    fused, x = fuselet.fuse(fn), integers(4, 4, dtype=torch.float32, device=device).requires_grad_()
    for _ in range(2):
        torch.testing.assert_close(*(torch.autograd.grad(f(x, x.T).sum(), x) for f in (fused, fn)))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fused(x, x.T[:3])


def test_out_inside_a_fused_function(device):
    def fn(x, w):
        out = x * 2
        before = out + 1
        return fuselet.matmul(x, w, out=out, accumulate=True) - before

    fused = fuselet.fuse(fn, strict=True)
    for _ in range(3):
        x, w = integers(2, 8, device=device), integers(8, 8, device=device)
        assert torch.equal(fused(x, w), fn(x, w))


# Streams and graphs


@on_gpu
@few_and_many
def test_a_side_stream_runs_while_the_default_one_is_busy(rows):
    x, w, side = integers(rows, 17000, device="cuda"), integers(17000, 24, device="cuda"), torch.cuda.Stream()
    expected, out = fuselet.matmul(x, w), x.new_zeros(rows, 24)
    side.wait_stream(torch.cuda.current_stream())
    fuselet.matmul(x, w, out=out, accumulate=True, stream=side)  # Loading a kernel waits for every stream.
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    fuselet.matmul(x, w, out=out, accumulate=True, stream=side)
    side.synchronize()
    assert not torch.cuda.current_stream().query()
    torch.testing.assert_close(out, 2 * expected)


@on_gpu
@few_and_many
def test_temporaries_outlive_the_call_on_a_side_stream(rows):
    x, w, side = integers(rows, 64, device="cuda"), integers(64, 64, device="cuda"), torch.cuda.Stream()
    temporaries = [x.clone(), w.clone()]
    torch.cuda.synchronize()
    fuselet.matmul(x, w, stream=side)
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
    result = fuselet.matmul(*temporaries, stream=side)
    temporaries.clear()
    temporaries += [torch.zeros_like(each) for each in (x, w) * 8]
    side.synchronize()
    assert_rounded_once(result, exactly(x) @ exactly(w))


@on_gpu
def test_a_stream_needs_cuda_tensors():
    with pytest.raises(ValueError, match="stream must be a CUDA stream on the device of x, which is cpu"):
        fuselet.matmul(integers(2, 2), integers(2, 2), stream=torch.cuda.Stream())


@on_gpu
@pytest.mark.parametrize("depth", [64, 4096, 17000])
def test_cuda_graphs(depth):
    x, w, graph = (
        integers(3, depth, device="cuda"),
        integers(depth, 24, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        result = fuselet.matmul(x, w)
    for _ in range(2):
        x.copy_(integers(3, depth))
        graph.replay()
        assert_rounded_once(result, exactly(x) @ exactly(w))


@on_gpu
def test_offsets_past_32_bits():
    frame = torch.empty(3, 2**31 + 64, dtype=torch.float16, device="cuda")
    for view in (frame[:, :64], frame.view(192, -1)[:, :64]):
        w, x = view.copy_(integers(*view.shape)), integers(2, len(view), device="cuda")
        assert_rounded_once(fuselet.matmul(x, w), exactly(x) @ exactly(w))
        assert_rounded_once(fuselet.linear(w[:3], w), exactly(w[:3]) @ exactly(w).T)
