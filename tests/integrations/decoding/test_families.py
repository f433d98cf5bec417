"""Whole steps on each family of model, dtype and adapter."""

import copy
import inspect
import sys

import pytest
import torch

import fuselet
from decoders import CACHE, FAMILIES, Pair, build, prompt, renamed_llama, same_caches, transformers


@pytest.mark.parametrize("family", FAMILIES)
def test_gives_the_unpatched_tokens_and_cache(family, device):
    pair = Pair(build(family, device))
    wanted, got = pair.generate(prompt(device, 2, padded=True), return_dict_in_generate=True)
    assert (type(got), list(got)) == (type(wanted), list(wanted))
    same_caches(got[CACHE], wanted[CACHE])


@pytest.mark.parametrize("family", ["Qwen3", "Gemma3", "Phi3", "GPT2", "GPTNeoX", "Mixtral"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_half_precision_with_an_adapter_on_attention(family, device):
    peft = pytest.importorskip("peft")
    options = peft.LoraConfig(
        r=4, target_modules=r".*att(n|ention)\.(\w+_proj|dense)", init_lora_weights=False
    )
    pair = Pair(peft.get_peft_model(build(family, device).half(), options).eval())
    ids = prompt(device, 2, 24)["input_ids"]
    exact = logits_of(copy.deepcopy(pair.plain).float(), ids)
    theirs, ours = ((logits_of(model, ids) - exact).norm(dim=-1).median() for model in pair)
    assert "one executable" in pair.note
    assert ours < 1.15 * theirs


def test_needs_no_known_names(tmp_path, device):
    Pair(renamed_llama(tmp_path, device)).generate(prompt(device, 2))


def test_weights_mapped_from_a_file_at_an_odd_byte():
    pair = Pair(build("GPT2", "cpu"))
    for x in pair.patched.parameters():
        x.data = (
            torch.frombuffer(bytearray(x.nbytes + 3), dtype=x.dtype, offset=3).view(x.shape).copy_(x.data)
        )
    pair.report = fuselet.patch(pair.patched)
    pair.generate(prompt("cpu", 2))
    assert pair.patched.lm_head.weight is pair.patched.transformer.wte.weight


def test_layers_of_one_kind_share_their_traces(device):
    def traces(layers):
        before = fuselet.stats().traces
        Pair(build("Llama", device, num_hidden_layers=layers)).generate(prompt(device, 2))
        return fuselet.stats().traces - before

    traces(2)
    assert traces(9) == traces(3)


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Gemma3"])
def test_the_cache_grows_with_the_text(family, device):
    pair = Pair(build(family, device, max_position_embeddings=1 << 20))
    wanted, got = pair.generate(
        prompt(device, 2, 380, padded=True), max_new_tokens=400, return_dict_in_generate=True
    )
    same_caches(got[CACHE], wanted[CACHE])


def test_a_window_that_only_the_cache_applies(device):
    Pair(build("Llama", device, sliding_window=4)).generate(prompt(device, 2))


def test_long_rope_changes_its_frequencies_on_the_way(device):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    lengths = {"max_position_embeddings": 32, "original_max_position_embeddings": 10}
    pair = Pair(build("Phi3", device, rope_parameters=rope, **lengths))
    # Older versions choose the frequencies in Python.
    engages = "torch.where(seq_len" in inspect.getsource(transformers.modeling_rope_utils) or None
    for length in (6, 14, 6):
        pair.generate(prompt(device, 2, length), engages=engages)


def logits_of(model, ids, cache=None):
    """Of each token after the fourth, from a loop of the user's own."""
    with torch.no_grad():
        cache = cache or model(ids[:, :4])[CACHE]
        return torch.cat([model(token, **{CACHE: cache}).logits for token in ids[:, 4:].split(1, 1)], 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["Llama", "Gemma2", "GPT2"])
def test_halves_are_as_close_to_float32_as_unpatched(family, dtype, device):
    pair, ids = Pair(build(family, device).to(dtype)), prompt(device, 2, 40)["input_ids"]
    exact = logits_of(copy.deepcopy(pair.plain).float(), ids)
    theirs, ours = ((logits_of(model, ids) - exact).norm() for model in pair)
    assert "one executable" in pair.note
    assert ours < 1.15 * theirs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sequence_has_the_same_bits_alone_and_in_a_batch(dtype, device):
    pair, ids = Pair(build("Llama", device).to(dtype)), prompt(device, 32, 8)["input_ids"]
    with torch.no_grad():
        cache = pair.plain(ids[:, :4])[CACHE]
    (alone := copy.deepcopy(cache)).batch_select_indices(torch.tensor([5], device=device))
    together = logits_of(pair.patched, ids, cache)
    assert "one executable" in pair.note
    assert torch.equal(logits_of(pair.patched, ids[5:6], alone), together[5:6])


@pytest.mark.filterwarnings("ignore:Already unmerged")
def test_adapters_can_be_switched_disabled_and_merged(device):
    peft = pytest.importorskip("peft")
    model = build("Llama", device)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    )
    model.add_adapter("other", peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False))
    pair, inputs = Pair(model.eval()), prompt(device, 2)
    texts = [pair.generate(inputs)[0].tolist()]
    with pair.plain.disable_adapter(), pair.patched.disable_adapter():
        texts.append(pair.generate(inputs)[0].tolist())
    for change in (
        lambda m: m.set_adapter("other"),
        lambda m: m.merge_adapter(),
        lambda m: m.unmerge_adapter(),
    ):
        for each in pair:
            change(each)
        texts.append(pair.generate(inputs)[0].tolist())
    assert texts[0] != texts[1] != texts[2] != texts[0]


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("method", ["PrefixTuningConfig", "PromptTuningConfig"])
def test_learned_prompts(method, device):
    peft = pytest.importorskip("peft")
    config = getattr(peft, method)(num_virtual_tokens=4, task_type="CAUSAL_LM")
    model = peft.get_peft_model(build("Llama", "cpu"), config).to(device).eval()
    Pair(model).generate(prompt(device, 2, padded=True))


class Sorting(torch.nn.Module):
    def forward(self, x):
        return x + x.sort().values


def test_a_step_with_a_torch_call_is_still_replayed(device):
    model = build("Llama", device)
    model.model.layers[1].mlp.act_fn = Sorting()
    pair = Pair(model)
    pair.generate(prompt(device, 2), engages=False)
    assert "one replay a token" in pair.note
    assert f"{__file__}:{Sorting.forward.__code__.co_firstlineno + 1}: sort" in pair.note


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls**0.1


def test_a_model_that_keeps_state_in_python_runs_its_own_forward(device):
    model = build("Llama", device)
    model.model.layers[1].mlp.act_fn = Counting()
    pair = Pair(model)
    pair.generate(prompt(device, 2), engages=False)
    assert "it changes" in pair.note
    assert [each.model.layers[1].mlp.act_fn.calls for each in pair] == [12, 12]


@pytest.mark.parametrize("sorts", [False, True])
def test_a_write_before_the_layers_is_made_once_a_token(sorts, device):
    class Embedding(torch.nn.Embedding):
        def forward(self, ids):
            self.calls += 1
            x = super().forward(ids) * self.calls
            return x.sort().values if sorts else x

    model = build("Llama", device, num_hidden_layers=1)
    model.model.embed_tokens.__class__ = Embedding
    model.model.embed_tokens.register_buffer("calls", torch.zeros(1, device=device))
    pair = Pair(model)
    pair.generate(prompt(device, 2), engages=not sorts)
    assert [each.model.embed_tokens.calls.item() for each in pair] == [12, 12]


def test_other_versions_of_transformers_keep_their_own_loop(monkeypatch, device):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.0")
    pair = Pair(build("Llama", device))
    pair.generate(prompt(device, 2), engages=False)
    assert "transformers is 4.57.0" in pair.note
