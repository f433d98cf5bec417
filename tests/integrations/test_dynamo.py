"""fuselet as a back end of `torch.compile`, and fused functions inside compiled and exported code."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuselet
from checks import traces
from fuselet.integrations.dynamo import backend


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(16, 8)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        y = x + self.down(F.silu(gate) * value) * x.shape[1] ** -0.5
        return y.view(x.shape[0] * x.shape[1], -1)


@pytest.mark.parametrize("dynamic", [None, True])
def test_training_with_changing_sizes(dynamic, device):
    plain = Block().to(device, torch.float64)
    model = copy.deepcopy(plain)
    compiled, before = torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True), fuselet.stats()
    with traces() as count:
        for n in (5, 6, 7, 9, 11):
            x = torch.randn(3, n, 8, dtype=torch.float64, device=device)
            got, wanted = compiled(x), plain(x)
            torch.testing.assert_close(got, wanted)
            (got.sin().sum() + wanted.sin().sum()).backward()
    assert 1 <= count() <= 2
    assert fuselet.stats().fallbacks == before.fallbacks
    assert type(got.grad_fn).__name__ == "FusedBackward"
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return -g


def with_modes(x):
    with torch.no_grad():
        scale = x.abs().amax()
    with torch.autocast(x.device.type, torch.bfloat16):
        product = x @ x
    return x / scale + product


def with_a_break(x):
    y = (x + 1).mul_(2).exp()
    return y + 1 if y.sum() > 0 else y


@pytest.mark.parametrize(
    "fn",
    [
        with_modes,
        with_a_break,
        lambda x: Reverse.apply(x.sin()) * 2,
        lambda x: torch.utils.checkpoint.checkpoint(torch.sigmoid, x * 2, use_reentrant=False) + 1,
        lambda x: torch.vmap(torch.sin)(x * 2) + 1,
    ],
)
def test_whatever_dynamo_puts_in_a_graph(fn, device):
    compiled = torch.compile(fn, backend=backend)
    for _ in range(4):
        x = torch.randn(12, 12, device=device, requires_grad=True)
        got, wanted = compiled(x), fn(x)
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, wanted)))


def test_by_name_with_no_compiler_on_the_path():
    if "fuselet" not in torch.compiler.list_backends():
        pytest.skip("the entry point exists only where fuselet is installed")
    script = (
        "import torch; f = torch.compile(lambda x: (x * 2).tanh(), backend='fuselet'); x = torch.randn(9);"
        "torch.testing.assert_close(f(x), (x * 2).tanh());"
        "import fuselet; assert fuselet.stats().compiled + fuselet.stats().loaded == 1"
    )
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "PATH": ""}, check=True)


@fuselet.fuse(strict=True)
def gated(x):
    return x * x.sigmoid()


class UsesFused(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = fuselet.fuse(Block())

    @fuselet.fuse
    def shifted(self, x):
        return x + 1

    def forward(self, x):
        return self.shifted(gated(self.block(x)))


def test_a_fused_function_compiles_as_its_plain_body(device):
    model, x, graphs = UsesFused().to(device), torch.randn(2, 3, 8, device=device), []
    expected = model(x)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.testing.assert_close(compiled(x), expected)
    assert len(graphs) == 1 and "sigmoid" in graphs[0].code


@pytest.mark.filterwarnings("error::fuselet.errors.FallbackWarning")
@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_function_exports_as_its_plain_body(strict, device):
    model, x = UsesFused().to(device), torch.randn(2, 3, 8, device=device)
    expected = model(x + 1)
    torch.testing.assert_close(torch.export.export(model, (x,), strict=strict).module()(x + 1), expected)
