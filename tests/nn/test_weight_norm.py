import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import fuselet
from fuselet.nn import remove_weight_norm, weight_norm


def layers(norm, device="cpu", dim=0):
    return nn.Sequential(norm(nn.Conv1d(4, 6, 3), dim=dim)).to(device)


@pytest.mark.parametrize("dim", [0, 2, None])
def test_it_starts_as_the_same_layer_and_trains_as_torchs(dim, device):
    plain, x = nn.Conv1d(4, 6, 3, device=device), torch.randn(2, 4, 9, device=device)
    own = weight_norm(copy.deepcopy(plain), dim=dim)
    theirs = parametrizations.weight_norm(copy.deepcopy(plain), dim=dim)
    torch.testing.assert_close(own.weight, plain.weight)
    before = fuselet.stats()
    for layer in (own, theirs):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            layer(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(own.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)
    assert fuselet.stats().fallbacks == before.fallbacks


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, parametrizations.weight_norm], ids=["old", "new"])
def test_it_loads_both_of_torchs_spellings_and_so_does_a_copy(norm):
    theirs, own = layers(norm, dim=2), layers(weight_norm, dim=2)
    for model in (copy.deepcopy(own), own):
        model.load_state_dict(theirs.state_dict())
        torch.testing.assert_close(model[0].weight, theirs[0].weight)
    layers(parametrizations.weight_norm, dim=2).load_state_dict(own.state_dict())


def test_transformers_loads_a_checkpoint_with_the_old_keys_into_it(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(conv_dim=[4] * 7, num_conv_pos_embeddings=6, **sizes)
    theirs, sound = transformers.Wav2Vec2Model(config).eval(), torch.randn(1, 2000)
    state = theirs.state_dict()
    for number, part in enumerate("gv"):
        conv = "encoder.pos_conv_embed.conv"
        state[f"{conv}.weight_{part}"] = state.pop(f"{conv}.parametrizations.weight.original{number}")
    config.save_pretrained(tmp_path)
    torch.save(state, tmp_path / "pytorch_model.bin")

    monkeypatch.setattr(parametrizations, "weight_norm", weight_norm)
    own = transformers.Wav2Vec2Model.from_pretrained(tmp_path)
    torch.testing.assert_close(own(sound).last_hidden_state, theirs(sound).last_hidden_state)
    assert not parametrize.is_parametrized(remove_weight_norm(own.encoder.pos_conv_embed.conv))


@pytest.mark.parametrize("trainable", [True, False])
def test_removing_bakes_the_weight_into_a_parameter(trainable):
    layer = weight_norm(nn.Linear(3, 2).requires_grad_(trainable))
    layer.parametrizations.weight.original0.data.mul_(2)
    expected = layer.weight
    with torch.no_grad():
        assert remove_weight_norm(layer) is layer
    assert type(layer) is nn.Linear
    assert dict(layer.named_parameters()).keys() == {"weight", "bias"}
    assert layer.weight.requires_grad == trainable
    assert torch.equal(pickle.loads(pickle.dumps(layer)).weight, expected)
    assert b"fuselet" not in pickle.dumps(layer)


@pytest.mark.parametrize("remove", [remove_weight_norm, parametrize.remove_parametrizations])
@pytest.mark.parametrize("chosen", range(3))
def test_removing_from_one_copy_leaves_the_others_whole(chosen, remove):
    family = [weight_norm(nn.Linear(3, 2))]
    for _ in range(2):
        family.append(copy.deepcopy(family[-1]))
    expected = family[0].weight
    remove(family[chosen], "weight")
    for number, layer in enumerate(family):
        assert parametrize.is_parametrized(layer) == (number != chosen)
        assert torch.equal(layer.weight, expected)


def test_a_copy_has_its_own_weight_under_caching():
    layer = weight_norm(nn.Linear(3, 2))
    twin = copy.deepcopy(layer)
    twin.parametrizations.weight.original0.data.mul_(2)
    with parametrize.cached():
        assert layer.weight is layer.weight
        torch.testing.assert_close(twin.weight, 2 * layer.weight)


def test_two_weights_of_a_recurrent_layer():
    lstm, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    expected = lstm(x)
    weight_norm(weight_norm(lstm, "weight_ih_l0"), "weight_hh_l0", dim=1)
    torch.testing.assert_close(lstm(x), expected)
    torch.testing.assert_close(remove_weight_norm(lstm, "weight_ih_l0")(x), expected)


def test_assignment_zero_rows_and_tiny_weights():
    layer = weight_norm(nn.Linear(2, 3), eps=1e-30)
    wanted = torch.tensor([[0, 0], [3e-25, 4e-25], [3e-35, 4e-35]])
    layer.weight = wanted.clone()
    torch.testing.assert_close(layer.weight, wanted, rtol=1e-6, atol=0)


def test_a_fused_module_keeps_the_norm_in_its_kernel(device):
    layer, x = weight_norm(nn.Linear(3, 2, device=device)), torch.randn(4, 3, device=device)
    fused = fuselet.fuse(copy.deepcopy(layer))
    for model in (layer, fused):
        model(x)
        model.parametrizations.weight.original0.data.mul_(2)
    torch.testing.assert_close(fused(x), layer(x))
    report = fuselet.explain(layer)(x)
    assert report.kernels and report.fallback is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: weight_norm(m.weight), TypeError, "module is a Parameter but must be a torch.nn.Module"),
        (
            lambda m: weight_norm(m, "kernel"),
            ValueError,
            r"no parameter 'kernel'; it has \['weight', 'bias'\]",
        ),
        (lambda m: weight_norm(m, dim=2), IndexError, "dim is 2 but weight has 2 dims"),
        (lambda m: weight_norm(m, eps=-1), ValueError, "eps is -1"),
        (lambda m: weight_norm(weight_norm(copy.deepcopy(m))), ValueError, "already parametrized"),
        (lambda m: weight_norm(nn.LazyLinear(2)), ValueError, "has no shape yet"),
        (remove_weight_norm, ValueError, "'weight' of Linear has no parametrization"),
    ],
)
def test_bad_arguments_leave_the_module_as_it_was(call, error, message):
    layer = nn.Linear(3, 2)
    with pytest.raises(error, match=message):
        call(layer)
    assert type(layer) is nn.Linear


def test_a_freed_weight_raises(device):
    layer = torch.nn.Linear(64, 64, device=device)
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of weight has 0 bytes"):
        fuselet.nn.weight_norm(layer)
