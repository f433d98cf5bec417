"""The library's own layer code, unchanged, forward and backward."""

import pytest
import torch

import fuselet
from checks import assert_call_matches, assert_matches_eager

activations = pytest.importorskip("transformers.activations")
llama = pytest.importorskip("transformers.models.llama.modeling_llama")
gemma = pytest.importorskip("transformers.models.gemma.modeling_gemma")

# Eager rounds each step of its backward pass to bfloat16, and fuselet only the last.
PRECISIONS = [(torch.float32, {}), (torch.bfloat16, {"rtol": 2e-2, "atol": 4e-2})]


def with_gradients(forward, layer, x):
    y = forward(x)
    incoming = torch.linspace(-1, 1, y.numel()).view_as(y).to(y.detach())
    return y, torch.autograd.grad(y, (x, *layer.parameters()), incoming)


@pytest.mark.parametrize("name", activations.ACT2FN)
def test_activation(name, device):
    layer = activations.ACT2FN[name].to(device, torch.float32)
    x = (4 * torch.randn(5, 33, device=device)).requires_grad_()
    fused = fuselet.fuse(layer.forward, strict=True)
    for _ in range(2):
        torch.testing.assert_close(with_gradients(fused, layer, x), with_gradients(layer.forward, layer, x))
    assert len(fuselet.explain(layer.forward)(x).kernels) == (name != "linear")


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS, ids=["float32", "bfloat16"])
@pytest.mark.parametrize("norm", [llama.LlamaRMSNorm, gemma.GemmaRMSNorm])
def test_norm(norm, dtype, tolerance, device):
    layer = norm(48).to(device, dtype)
    x = torch.randn(2, 5, 48, device=device, dtype=dtype, requires_grad=True)
    torch.nn.init.normal_(layer.weight)
    results = [with_gradients(f, layer, x) for f in (fuselet.fuse(layer.forward, strict=True), layer.forward)]
    torch.testing.assert_close(*results, **tolerance)
    assert len(fuselet.explain(layer.forward)(x).kernels) == 1


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS, ids=["float32", "bfloat16"])
@pytest.mark.parametrize("model", [llama, gemma], ids=["llama", "gemma"])
def test_rotary_is_one_kernel_and_one_trace(model, dtype, tolerance, device):
    def arguments(length):
        q, k = (torch.randn(2, length, heads, 16, dtype=dtype).transpose(1, 2) for heads in (6, 2))
        return q.requires_grad_(), k.requires_grad_(), *torch.randn(2, 2, length, 16, dtype=dtype)

    def fn(*args):
        return model.apply_rotary_pos_emb(*args)

    fused, traces = fuselet.fuse(fn, strict=True), []
    for length in (5, 9, 30):
        assert_call_matches(fused, fn, arguments(length), device=device, **tolerance)
        traces.append(fuselet.stats().traces)
    assert traces[0] == traces[-1]
    assert_matches_eager(fn, *(x.detach() for x in arguments(7)), device=device, exact=True, kernels=1)
