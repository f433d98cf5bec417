"""PEFT's LoRA on packed layers, against the same on their expansion."""

import pytest
import torch

import fuselet
from product_checks import only_kernels
from quantized_files import assert_same_logits, packed_layers, small, write_gguf, write_safetensors
from tiny_models import generate

peft = pytest.importorskip("peft")


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def gradients(model, ids):
    model(input_ids=ids, labels=ids).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(("patches", "length"), [(False, 40), (True, 3), (True, 40)])
def test_training_gives_the_expansions_gradients(patches, length, tmp_path, device):
    reference = small(tie_word_embeddings=True, num_hidden_layers=1)
    model = fuselet.load(write_gguf(tmp_path / "m.gguf", reference), dtype=torch.float32)
    model, reference = (adapted(each).to(device).train() for each in (model, reference))
    if patches:
        fuselet.patch(model, keep_logits=False)
    ids = torch.randint(100, (2, length), device=device)
    ours = gradients(model, ids)
    assert len(ours) == 14
    torch.testing.assert_close(ours, gradients(reference, ids), rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_modules_to_save_are_trained(tmp_path):
    reference = small(tie_word_embeddings=True, num_hidden_layers=1)
    model = fuselet.load(write_gguf(tmp_path / "m.gguf", reference), dtype=torch.float32)
    ids, options = torch.randint(1, 100, (2, 40)), {"modules_to_save": ["embed_tokens", "lm_head"]}
    ours, theirs = (gradients(adapted(each, **options), ids) for each in (model, reference))
    assert len(ours) == 16
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def test_qloras_usual_recipe_learns(device):
    model = peft.prepare_model_for_kbit_training(fuselet.quantize(small().bfloat16(), "nf4").to(device))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    fuselet.patch(model := adapted(model, lora_dropout=0.1).train())
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    ids = torch.randint(100, (2, 24), device=device)
    for _ in range(6):
        with torch.autocast(device, torch.bfloat16):
            losses.append(model(input_ids=ids, labels=ids, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0]


def test_dropout_in_a_trace_compiles_nothing_for_a_new_length(device):
    fuselet.patch(model := adapted(fuselet.quantize(small(), "nf4"), lora_dropout=0.1).to(device).train())
    counts = []
    for length in (40, 41, 43, 45):
        gradients(model, torch.randint(100, (2, length), device=device))
        counts.append(fuselet.stats().traces)
    assert counts[-1] == counts[-2]


def test_a_saved_adapter_is_served(tmp_path, device):
    reference, _ = write_safetensors(tmp_path, "gptq")
    (reference := adapted(reference).eval()).save_pretrained(
        tmp_path / "adapter", save_embedding_layers=False
    )
    model = peft.PeftModel.from_pretrained(fuselet.load(tmp_path, device=device), tmp_path / "adapter")
    assert_same_logits(model, reference)
    report = fuselet.patch(model)
    assert generate(model, device) == generate(reference.to(device), device)
    assert "one executable" in str(report)
    with torch.no_grad(), only_kernels():
        model.model.model.layers[0].mlp(torch.ones(1, 1, 64, device=device))
    with pytest.raises(AttributeError, match="cannot be changed in place, as merging an adapter"):
        model.merge_and_unload()
    assert_same_logits(model, reference)


def test_quantizing_leaves_adapters_alone():
    model = fuselet.quantize(adapted(small()), "int8")
    assert [name.rpartition(".")[2] for name in packed_layers(model)] == ["base_layer"] * 14
