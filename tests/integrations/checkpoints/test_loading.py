import copy
import io
import json

import pytest
import torch

import fuselet
from product_checks import only_kernels
from quantized_files import (
    SCHEMES,
    assert_same_bytes,
    assert_same_logits,
    edit_config,
    packed_layers,
    safetensors,
    small,
    write_gguf,
    write_safetensors,
)
from tiny_models import generate


def assert_same_weights(model, reference, count):
    layers = packed_layers(model)
    assert len(layers) == count
    for name, layer in layers.items():
        assert torch.equal(layer.weight.dequantize(torch.float32).cpu(), reference.get_submodule(name).weight)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_loads_packed_and_saves_its_own_bytes(scheme, tmp_path, device):
    reference, tensors = write_safetensors(tmp_path, scheme, shards=3 if scheme == "awq" else 1)
    model = fuselet.load(tmp_path, device=device)
    assert_same_weights(model, reference, 14)
    assert_same_logits(model, reference)
    model.save_pretrained(tmp_path / "again")
    assert_same_bytes(safetensors.load_file(tmp_path / "again" / "model.safetensors"), tensors)
    assert_same_weights(fuselet.load(tmp_path / "again"), reference, 14)


@pytest.mark.parametrize("is_tied", [False, True])
def test_gguf_with_mixed_types(is_tied, tmp_path, device):
    reference = small(tie_word_embeddings=is_tied, attention_bias=True)
    model = fuselet.load(write_gguf(tmp_path / "m.gguf", reference), device=device, dtype=torch.float32)
    assert_same_weights(model, reference, 16)
    assert_same_logits(model, reference)
    assert generate(model, device) == generate(reference.to(device), device)
    assert "one executable" in str(fuselet.patch(model))
    model.tie_weights()
    model.save_pretrained(tmp_path / "again")
    assert_same_logits(again := fuselet.load(tmp_path / "again"), reference)
    for each in (model, again, copy.deepcopy(model).to("cpu")):
        assert (each.lm_head.packed_codes is each.model.embed_tokens.packed_codes) == is_tied


def test_a_half_model_is_as_close_as_its_expansion(tmp_path, device):
    exact = small()
    model = fuselet.load(tmp_path, gguf_file=write_gguf(tmp_path / "m.gguf", exact).name, device=device)
    ids, expanded = torch.randint(100, (8, 4), device=device), copy.deepcopy(exact).bfloat16()
    with torch.no_grad():
        ours, theirs, wanted = (each.to(device)(ids).logits for each in (model, expanded, exact))
        with only_kernels():
            model.model.layers[0].mlp(torch.ones(1, 1, 64, dtype=torch.bfloat16, device=device))
    assert ours.dtype == torch.bfloat16 and (ours - wanted).norm() <= 1.1 * (theirs - wanted).norm()


def test_split_gguf_of_floats(tmp_path):
    reference = small()
    write_gguf(tmp_path / "m.gguf", reference, ["F16", "BF16", "F32"], shard_tensors=8)
    model = fuselet.load(tmp_path, gguf_file="m-00002-of-00003.gguf", dtype=torch.float32)
    assert not packed_layers(model) and not hasattr(model.config, "quantization_config")
    assert_same_logits(model, reference)


def test_what_transformers_leaves_out_of_a_ggufs_config(tmp_path):
    bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    rotary = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, **bounds}
    reference = small(head_dim=32, rope_parameters=rotary, max_position_embeddings=1 << 17)
    factors = 5e5 ** -(torch.arange(16) / 16) / reference.model.rotary_emb.inv_freq
    path = write_gguf(tmp_path / "m.gguf", reference, tensors={"rope_freqs.weight": factors})
    assert_same_logits(fuselet.load(path, dtype=torch.float32), reference)
    write_gguf(path, reference, tensors={"rope_freqs.weight": factors.flip(0).contiguous()})
    with pytest.raises(ValueError, match=r"rope_freqs\.weight scales the rotary frequencies in a way"):
        fuselet.load(path)
    reference = small("Qwen2", rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0})
    factor = {"rope.scaling.factor": 4.0}
    for metadata in ({"rope.scaling.type": "linear", **factor}, factor, {"rope.scale_linear": 4.0}):
        write_gguf(path, reference, metadata=metadata)
        assert_same_logits(fuselet.load(path, dtype=torch.float32), reference)


def test_an_embedding_that_scales_its_rows_is_copied_and_pickled(tmp_path):
    reference = small("Gemma2", head_dim=16, query_pre_attn_scalar=16)
    path = write_gguf(tmp_path / "m.gguf", reference, metadata={"final_logit_softcapping": 30.0})
    model, file = fuselet.load(path, dtype=torch.float32), io.BytesIO()
    torch.save(model, file)
    for each in (model, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert "model.embed_tokens" in packed_layers(each)
        assert_same_logits(each, reference)


def test_experts_stay_packed(tmp_path, device):
    reference = small("Mixtral", num_local_experts=3, num_hidden_layers=1)
    path = write_gguf(tmp_path / "m.gguf", reference, metadata={"expert_count": 3, "expert_used_count": 2})
    model = fuselet.load(path, dtype=torch.float32, device=device)
    assert len(packed_layers(model)) == 2 + 4 + 9
    assert_same_logits(model, reference)
    reference, _ = write_safetensors(tmp_path, "awq", reference)
    model = fuselet.load(tmp_path, device=device)
    assert len(packed_layers(model)) == 4 + 9
    assert_same_logits(model, reference)
    model.save_pretrained(tmp_path / "again")
    assert_same_logits(fuselet.load(tmp_path / "again"), reference)


def test_an_unquantised_checkpoint_is_loaded_and_patched(tmp_path, device):
    reference = small(tie_word_embeddings=True)
    reference.generation_config.max_new_tokens = 7
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    model = fuselet.load(str(tmp_path), device=device)
    assert model.lm_head.weight is model.model.embed_tokens.weight and not model.training
    assert model.generation_config.max_new_tokens == 7
    assert_same_logits(model, reference)
    with torch.no_grad(), only_kernels():
        model.lm_head(torch.ones(1, 64, device=device))


def test_older_gptq_files(tmp_path):
    """They have the config in a file of its own, a bias of zeros on every layer, and rotary frequencies."""
    reference, tensors = write_safetensors(tmp_path, "gptq")
    tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(96)
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    assert_same_logits(fuselet.load(tmp_path), reference)


def test_a_name_on_the_hub_fetches_only_what_it_needs(tmp_path, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    def download(repository, name):
        asked.append(name)
        if repository != "someone/model" or not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        return str(tmp_path / name)

    asked, (reference, _) = [], write_safetensors(tmp_path, "awq", shards=2)
    write_gguf(tmp_path / "m.gguf", small())
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_same_logits(fuselet.load("someone/model"), reference)
    assert "m.gguf" not in asked
    asked.clear()
    assert packed_layers(fuselet.load("someone/model", gguf_file="m.gguf")) and asked == ["m.gguf"]


def test_no_code_runs_and_nothing_is_unpickled(tmp_path):
    reference = small()
    reference.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(tmp_path, auto_map=names, _attn_implementation_internal="own", transformers_weights="own.bin")
    assert_same_logits(fuselet.load(tmp_path), reference)
    edit_config(tmp_path, model_type="own")
    with pytest.raises(ValueError, match="model_type 'own' is not one of transformers' own"):
        fuselet.load(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickled weights are never read"):
        fuselet.load(tmp_path)


def test_casts_and_moves_keep_the_packed_values(tmp_path, device):
    reference, tensors = write_safetensors(tmp_path, "nf4_nested")
    model = fuselet.load(tmp_path).to(device, torch.bfloat16)
    layer = model.model.layers[0].mlp.up_proj
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.bfloat16, device)
    assert model(torch.ones(1, 2, dtype=torch.int64, device=device)).logits.dtype == torch.bfloat16
    assert_same_weights(model.half().cpu(), reference, 14)
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert 0.8 * size < model.float().get_memory_footprint() < 1.25 * size


@pytest.mark.parametrize("scheme", ["gptq", "nf4_nested"])
def test_a_state_dict_loads_into_a_model_that_has_run(scheme, tmp_path, device):
    (first, _), (second, tensors) = (write_safetensors(tmp_path / name, scheme) for name in "ab")
    assert_same_logits(model := fuselet.load(tmp_path / "a", device=device), first)
    model.load_state_dict(tensors)
    assert_same_logits(model, second)
    assert_same_bytes(model.state_dict(), tensors)
    name = next(name for name in tensors if name.endswith(("scales", "absmax")))
    with pytest.raises(RuntimeError, match=f"{name} has shape"):
        model.load_state_dict(tensors | {name: tensors[name][..., :0]})
    with pytest.raises(RuntimeError, match=f"Missing key.*{name}"):
        model.load_state_dict({key: x for key, x in tensors.items() if key != name})
