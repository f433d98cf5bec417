"""`patch` on real checkpoints. These download 2 GB, so they run only when asked for: `--checkpoints`."""

import copy

import pytest
import torch

import fuselet

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif("not config.getoption('checkpoints')", reason="needs --checkpoints")

PROMPT = "translate English to German: The compiler fuses small operations into one kernel."


def load(kind, name, device):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).to(device).eval()
    patched = copy.deepcopy(model)
    return model, patched, fuselet.patch(patched)


def encoded(name, device):
    return transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").to(device)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("AutoModelForCausalLM", "openai-community/gpt2"),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
    ],
)
@torch.no_grad()
def test_greedy_tokens_stay_and_bfloat16_is_no_worse(kind, name, device):
    (*models, report), inputs = load(kind, name, device), encoded(name, device)
    wanted, got = (m.generate(**inputs, max_new_tokens=16, do_sample=False) for m in models)
    assert torch.equal(got, wanted)
    assert sum("own code" in text for text in report.replaced.values()) > 20
    inputs["labels"] = inputs["input_ids"]
    exact = models[0](**inputs).logits.log_softmax(-1)
    theirs, ours = ((m.bfloat16()(**inputs).logits.float().log_softmax(-1) - exact).norm() for m in models)
    assert ours <= 1.25 * theirs


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
        ("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
    ],
)
@torch.no_grad()
def test_an_encoders_logits_stay(kind, name, device):
    *models, report = load(kind, name, device)
    inputs = (
        encoded(name, device) if "bert" in name else {"input_values": torch.randn(1, 8000, device=device)}
    )
    wanted, got = (m(**inputs).logits for m in models)
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=2e-3)
    assert sum("own code" in text for text in report.replaced.values()) > 20
