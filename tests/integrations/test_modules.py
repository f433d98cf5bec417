"""A patched or fused module follows its class and its own state, as a plain one does."""

import copy
import functools
import inspect
import io
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fuselet
from tiny_models import llama, patched_copy, tokens

pytestmark = pytest.mark.filterwarnings("error::fuselet.errors.FallbackWarning")


@pytest.fixture(params=["patch", "fuse", "both"])
def speed_up(request):
    steps = {"patch": [fuselet.patch], "fuse": [fuselet.fuse], "both": [fuselet.patch, fuselet.fuse]}

    def apply(module):
        for step in steps[request.param]:
            step(module)
        return module

    return apply


@pytest.fixture
def x(device):
    return torch.tensor([[3.0]], device=device)


def doubler(device):
    module = nn.Linear(1, 1, bias=False, device=device)
    nn.init.constant_(module.weight, 2)
    return module


def results(module, x):
    """Of the first call and of those that replay it."""
    return {module(x).item() for _ in range(3)}


def launches(module, x):
    module(x)
    with torch.profiler.profile() as profile:
        module(x)
    return sum(event.name.startswith("fuse") for event in profile.events())


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return torch.relu(x * self.gain) + 1


def test_the_class_gets_another_forward(speed_up, x, device, monkeypatch):
    module = speed_up(Gate().to(device))
    assert results(module, x) == {7}
    monkeypatch.setattr(Gate, "forward", lambda self, x: x * 10 + 1)
    assert results(module, x) == {31} and launches(module, x)
    monkeypatch.setattr(Gate, "forward", staticmethod(lambda x: x * 5))
    assert results(module, x) == {15}
    monkeypatch.undo()
    assert results(module, x) == {7}


@pytest.mark.parametrize("early", [False, True])
def test_torchs_own_forward_is_wrapped(speed_up, early, x, device, monkeypatch):
    module, plain = doubler(device), nn.Linear.forward
    if not early:
        assert results(speed_up(module), x) == {6}
    monkeypatch.setattr(nn.Linear, "forward", functools.wraps(plain)(lambda self, x: -plain(self, x)))
    assert results(speed_up(module) if early else module, x) == {-6}


def test_the_class_is_swapped(speed_up, x, device):
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    module = speed_up(doubler(device))
    assert results(module, x) == {6}
    module.__class__ = Negated
    assert results(module, x) == {-6}
    module.__class__ = nn.Linear
    parametrize.register_parametrization(module, "weight", Gate().to(device))
    twin = copy.deepcopy(module)
    nn.init.zeros_(twin.parametrizations.weight.original)
    assert (results(module, x), results(twin, x)) == ({15}, {3})


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_uses_its_own_weights(speed_up, duplicate, x, device):
    module = speed_up(Gate().to(device))
    assert results(module, x) == {7}
    twin = duplicate(duplicate(module))
    twin._parameters = {"gain": nn.Parameter(torch.tensor(10.0, device=device))}
    assert (results(module, x), results(twin, x)) == ({7}, {31})
    assert duplicate not in (copy.copy, copy.deepcopy) or launches(twin, x)


def test_a_class_with_a_state_of_its_own_is_copied(speed_up, x, device):
    class Versioned(Gate):
        def __getstate__(self):
            return 1, vars(self)

        def __setstate__(self, state):
            vars(self).update(state[1])

    twin = copy.copy(speed_up(Versioned().to(device)))
    twin._parameters = {"gain": nn.Parameter(torch.tensor(10.0, device=device))}
    assert results(twin, x) == {31}


def test_a_replica_for_data_parallel_uses_its_own_weights(speed_up, x, device):
    module = speed_up(Gate().to(device))
    replica = module._replicate_for_data_parallel()
    replica.gain = torch.tensor(10.0, device=device)
    assert (results(module, x), results(replica, x)) == ({7}, {31})


def test_a_pickle_keeps_fuse_and_names_nothing_of_patch(x, device):
    patched, file = Gate().to(device), io.BytesIO()
    fuselet.patch(patched)
    assert b"fuselet" not in pickle.dumps(patched)
    torch.save(fuselet.fuse(Gate().to(device)), file)
    assert launches(torch.load(io.BytesIO(file.getvalue()), weights_only=False), x)


def test_the_signature_is_the_classs(speed_up):
    assert inspect.signature(speed_up(Gate()).forward) == inspect.signature(Gate().forward)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_compiles_the_models_own_code(speed_up, device):
    class Block(Gate):  # TorchScript remembers each class, so this one is new to it.
        pass

    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), Block(), nn.LayerNorm(4)).to(device)
    ids, outer = torch.tensor([1, 3], device=device), nn.Sequential(model)
    wanted = model(ids)
    speed_up(model)(ids)
    torch.testing.assert_close(torch.jit.script(outer)(ids), wanted, rtol=0, atol=0)
    assert outer[0] is model and launches(model, ids)
    torch.testing.assert_close((model(ids), copy.deepcopy(model)(ids)), (wanted, wanted))
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(outer, backend="eager", fullgraph=True)(ids), wanted)
    fuselet.unpatch(model)
    scripted = torch.jit.script(model)
    torch.testing.assert_close(scripted(ids), wanted, rtol=0, atol=0)
    assert not fuselet.patch(nn.ModuleList([scripted])).replaced


def test_a_rotary_function_that_kernelize_replaces(device):
    pytest.importorskip("transformers"), pytest.importorskip("kernels")
    model, ids = llama(device), tokens(6, device)
    other, report = patched_copy(model)
    before = other(ids).logits
    assert "model.layers.0.self_attn:apply_rotary_pos_emb" in report.replaced
    for each in (model, other):
        (wrapper,) = each.model.layers[0].self_attn._kernel_funcs.values()
        wrapper.forward = types.MethodType(lambda self, q, k, *_: (q * 90, k), wrapper)  # As it does.
    torch.testing.assert_close(other(ids).logits, model(ids).logits)
    assert not torch.allclose(other(ids).logits, before)
