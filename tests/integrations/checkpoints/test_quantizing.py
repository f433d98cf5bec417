import copy

import pytest
import torch
from torch import nn

import fuselet
from decoders import SIZES
from quantized_files import assert_same_bytes, assert_same_logits, packed_layers, small, transformers

# The error that rounding to nearest leaves, as a share of normally distributed weights.
ERRORS = {"int8": 0.008, "int4": 0.1, "nf4": 0.1}


@pytest.mark.parametrize("format", ERRORS)
def test_a_model_is_rounded_saved_and_loaded(format, tmp_path, device):
    model = small(tie_word_embeddings=True).to(device)
    reference, before = copy.deepcopy(model), dict(model.named_modules())
    assert fuselet.quantize(model, format) is model and len(packed_layers(model)) == 14
    for name, layer in packed_layers(model).items():
        weight, values = reference.get_submodule(name).weight.data, layer.weight.dequantize()
        assert layer is before[name] and 0 < (values - weight).norm() < ERRORS[format] * weight.norm()
        weight.copy_(values)
    assert_same_logits(model, reference)
    model.save_pretrained(tmp_path)
    assert_same_bytes(fuselet.load(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("format", ERRORS)
def test_the_formats_own_libraries_read_it(format, tmp_path):
    pytest.importorskip("bitsandbytes" if format == "nf4" else "compressed_tensors")
    model = fuselet.quantize(small(), format)
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    assert_same_logits(model, theirs.dequantize(torch.float32) if format == "nf4" else theirs)


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_odd_sizes_zeros_and_extremes(format, dtype, device):
    layer = nn.Linear(45, 7, dtype=dtype, device=device)
    layer.weight.data[:3] = 0
    layer.weight.data[5, :2] = torch.tensor([60000, -60000])
    weight = layer.weight.detach().float()
    state = fuselet.quantize(layer, format).state_dict()
    values = layer.weight.dequantize(torch.float32)
    assert not values[:2].any() and (values - weight).norm() < 0.1 * weight.norm()
    other = fuselet.quantize(nn.Linear(45, 7, dtype=dtype, device=device), format)
    other.load_state_dict(state)
    x = torch.randn(3, 45, dtype=dtype, device=device) / 8
    assert torch.equal(other(x), layer(x))


def test_conv1d_layers(tmp_path):
    config = transformers.GPT2Config(vocab_size=100, n_embd=64, n_layer=1, n_head=2)
    reference = copy.deepcopy(model := transformers.GPT2LMHeadModel(config).eval())
    for name, layer in packed_layers(fuselet.quantize(model, "int8")).items():
        reference.get_submodule(name).weight.data.copy_(layer.weight.T)
    model.save_pretrained(tmp_path)
    for each in (model, fuselet.load(tmp_path)):
        assert len(packed_layers(each)) == 4
        assert_same_logits(each, reference)


@pytest.mark.parametrize(("family", "last"), [("Mixtral", "w2"), ("Qwen3Moe", "down_proj")])
def test_experts_are_packed_and_saved_by_their_public_names(family, last, tmp_path):
    kind = getattr(transformers, family + "ForCausalLM")
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    reference = kind(
        kind.config_class(**SIZES | experts | {"initializer_range": 0.1, "num_hidden_layers": 1})
    )
    model = fuselet.quantize(copy.deepcopy(reference), "int8")
    assert not any(each.dim() == 3 for each in model.parameters())
    ids = torch.arange(8)[None]
    wanted = reference(ids).logits
    assert (model(ids).logits - wanted).norm() < 0.03 * wanted.norm()
    model.save_pretrained(tmp_path)
    assert f".experts.1.{last}.weight_packed".encode() in (tmp_path / "model.safetensors").read_bytes()
    assert_same_bytes(fuselet.load(tmp_path).state_dict(), model.state_dict())


def test_a_model_whose_base_alone_was_packed_is_saved(tmp_path):
    fuselet.quantize(
        (model := transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))).model, "int4"
    )
    model.save_pretrained(tmp_path)
    assert_same_bytes(fuselet.load(tmp_path).state_dict(), model.state_dict())


def test_a_model_that_was_patched_and_has_run_sees_its_new_weights():
    fuselet.patch(model := nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)))
    x = torch.randn(2, 64)
    with torch.no_grad():
        before, after = model(x), fuselet.quantize(model, "int4")(x)
        expected = (x @ model[0].weight.T + model[0].bias).relu() @ model[2].weight.T + model[2].bias
    assert not torch.equal(before, after)
    torch.testing.assert_close(after, expected)


def test_refusals_leave_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    with pytest.raises(ValueError, match="format is 'int3' but must be"):
        fuselet.quantize(model, "int3")
    model[1].weight.data[3, 3] = float("nan")
    with pytest.raises(ValueError, match=r"1\.weight has NaN or infinity"):
        fuselet.quantize(model, "nf4")
    assert not packed_layers(model)
    with pytest.raises(ValueError, match="is packed already"):
        fuselet.quantize(fuselet.quantize(model[0], "nf4"), "int8")
    with pytest.raises(ValueError, match="has no plain linear layer"):
        fuselet.quantize(nn.MultiheadAttention(32, 2), "int8")
