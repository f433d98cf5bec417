"""`patch` fuses a language model's loss, with or without its logits."""

import copy

import pytest
import torch

import fuselet
from fuselet.capture.losses import chunks, deferral
from tiny_models import ARCHITECTURES, same_gradients, tokens, transformers


@pytest.fixture
def chunked_runs(monkeypatch):
    runs, run = [], chunks.ChunkedLoss.run
    monkeypatch.setattr(deferral, "FEWEST_LOGITS", 1 << 14)
    monkeypatch.setattr(chunks.ChunkedLoss, "run", lambda *args: (runs.append(1), run(*args))[1])
    return runs


def language_model(name, device):
    kind, settings, *_ = ARCHITECTURES[name]
    model_class, quiet = (
        getattr(transformers, kind),
        dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0),
    )
    config = model_class.config_class(**{**settings, "vocab_size": 320, **(quiet if name == "gpt2" else {})})
    return model_class(config).to(device).train()


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("keep_logits", [True, False])
def test_the_loss_and_gradients_are_the_plain_models(name, keep_logits, chunked_runs, device):
    plain = language_model(name, device)
    report = fuselet.patch(model := copy.deepcopy(plain), keep_logits=keep_logits)
    fallbacks = None
    for length, extra in [(70, {}), (81, {"num_items_in_batch": torch.tensor(99)}), (75, {})]:
        ids, fallbacks = tokens(length, device, 2), fuselet.stats().fallbacks
        got, wanted = (m(input_ids=ids, labels=ids.where(ids > 9, -100), **extra) for m in (model, plain))
        (got.loss + wanted.loss).backward()
        torch.testing.assert_close(got.loss, wanted.loss)
        torch.testing.assert_close(got.logits, wanted.logits if keep_logits else None, rtol=1e-3, atol=1e-4)
        same_gradients(model, plain)
    assert fuselet.stats().fallbacks == fallbacks and len(chunked_runs) == (0 if keep_logits else 3)
    assert ":loss_function" in report.replaced and "_loss_function" not in vars(model)
    assert model(input_ids=ids).logits is not None and model.eval()(ids, labels=ids).logits is not None


def test_a_hook_on_the_head_still_sees_the_logits(chunked_runs):
    model, seen, ids = language_model("llama", "cpu"), [], tokens(70, "cpu", 2)
    expected = model(ids, labels=ids).loss
    fuselet.patch(model, keep_logits=False)
    model.lm_head.register_forward_hook(lambda module, args, logits: seen.append(logits.shape))
    torch.testing.assert_close(model(ids, labels=ids).loss, expected)
    assert seen == [(2, 70, 320)]


def test_under_the_trainer_with_accumulation_adapters_and_checkpointing(chunked_runs, tmp_path, device):
    peft = pytest.importorskip("peft")
    pytest.importorskip("accelerate")
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(language_model("llama", device), lora)
    fuselet.patch(model := copy.deepcopy(plain), keep_logits=False)
    data = [
        {"input_ids": ids, "labels": ids.where(ids > 5 * k, -100)}
        for k, ids in enumerate(tokens(70, "cpu", 8))
    ]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.1}
    settings |= {"gradient_checkpointing": True, "use_cpu": device == "cpu", "optim": "sgd", "max_steps": 2}
    settings["gradient_checkpointing_kwargs"] = {"use_reentrant": False}  # the default from transformers 5 on
    arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", report_to=[], **settings)
    got, wanted = (transformers.Trainer(m, arguments, train_dataset=data).train() for m in (model, plain))
    assert got.training_loss == pytest.approx(wanted.training_loss, rel=1e-5) and len(chunked_runs) == 4
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
