"""The options of `generate`, and the loops that users write."""

import copy
import functools

import pytest
import torch

import fuselet
from decoders import CACHE, Pair, build, prompt, same_caches, transformers
from fuselet.integrations.decoding import sampling


@functools.cache
def llama(device):
    torch.manual_seed(0)
    return Pair(build("Llama", device))


def own_loop_calls(monkeypatch):
    calls, choose = [], sampling.Sampler.choose
    monkeypatch.setattr(sampling.Sampler, "choose", lambda *args: calls.append(1) or choose(*args))
    return calls


ENDS = list(range(10, 18))


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3},
        {"eos_token_id": ENDS, "max_new_tokens": 60},
        {"eos_token_id": ENDS, "max_new_tokens": 60, "min_new_tokens": 9},
        {"eos_token_id": ENDS, "max_new_tokens": None, "max_length": 40, "min_length": 11},
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "top_k": 5, "temperature": 1.5, "eos_token_id": ENDS, "max_new_tokens": 60},
        {"do_sample": True, "top_k": 0, "top_p": 0.7},
        {"do_sample": True, "top_k": 80, "top_p": 0.0},
        {"do_sample": True, "top_k": 500, "min_p": 0.1, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_options_give_the_unpatched_tokens(options, monkeypatch, device):
    calls = own_loop_calls(monkeypatch)
    wanted, got = llama(device).generate(
        prompt(device, 3, padded=True), return_dict_in_generate=True, **options
    )
    assert len(calls) == got.sequences.shape[1] - 6
    same_caches(got[CACHE], wanted[CACHE])


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 0.6), (4, 0.6), (4, 0.3), (4, 1.0), (2, 0.0), (6, 0.9)])
def test_equal_scores_get_the_probability_that_transformers_gives_them(top_k, top_p, device):
    scores = torch.tensor([[2.0, 3, 1, 2, 2, 0, 2, 3, 2, 1, 2, 2, 1, -torch.inf]])
    kept = scores if top_k is None else transformers.TopKLogitsWarper(top_k)(None, scores)
    wanted = transformers.TopPLogitsWarper(top_p)(None, kept).softmax(-1)
    rows, settings = scores.to(device).repeat(40_000, 1), sampling.Settings(top_k=top_k, top_p=top_p)
    tokens, _ = sampling.Sampler(settings, True, rows.long(), [], 0).choose(rows)
    drawn = rows.gather(1, tokens)
    for score in range(4):
        assert (drawn == score).float().mean().item() == pytest.approx(
            wanted[scores == score].sum().item(), abs=0.01
        )


def test_probabilities_that_are_not_numbers_raise(device):
    fuselet.patch(model := build("Llama", device))
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        model.generate(**prompt(device, 3), do_sample=True, top_k=0, max_new_tokens=3)


def test_a_padded_batch_of_32_engages_and_a_larger_one_says_why_not(device):
    llama(device).generate(prompt(device, 32, padded=True))
    llama(device).generate(prompt(device, 33, padded=True), engages=False)
    assert "more than 32 rows" in llama(device).note


class Collector:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append((tokens.device.type, tokens.dtype, tokens.tolist()))

    def end(self):
        self.calls.append("end")


def test_a_streamer_gets_the_same_calls(device):
    streamers = Collector(), Collector()
    for model, streamer in zip(llama(device), streamers):
        model.generate(**prompt(device, 3), max_new_tokens=50, eos_token_id=ENDS, streamer=streamer)
    assert streamers[1].calls == streamers[0].calls


@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)]},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 5 == 0]},
        {"output_scores": True, "output_logits": True},
        {"no_repeat_ngram_size": 2, "do_sample": True, "typical_p": 0.8},
    ],
    ids=lambda options: next(iter(options)),
)
def test_transformers_own_loop_gets_the_executable(options, monkeypatch, device):
    calls = own_loop_calls(monkeypatch)
    wanted, got = llama(device).generate(
        prompt(device, 3, padded=True), return_dict_in_generate=True, **options
    )
    assert not calls
    torch.testing.assert_close((got.scores, got.logits), (wanted.scores, wanted.logits), rtol=1e-3, atol=1e-3)
    same_caches(got[CACHE], wanted[CACHE])


def test_stop_strings(device):
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: n for n, word in enumerate(chr(33 + n) for n in range(96))}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer, inputs = transformers.PreTrainedTokenizerFast(tokenizer_object=inner), prompt(device)
    text = tokenizer.decode(llama(device).generate(inputs)[0][0, 10:12])
    assert llama(device).generate(inputs, stop_strings=text, tokenizer=tokenizer)[1].shape[1] <= 12


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
    ],
    ids=str,
)
def test_anything_else_runs_as_before_and_says_why(options, reason, device):
    pair = llama(device)
    pair.generate(prompt(device), engages=False, return_dict_in_generate=True, **options)
    assert reason in pair.note
    assert "decoders.py:" in pair.note
    pair.generate(prompt(device))


def test_the_first_step_is_recorded_at_once(device):
    pair = Pair(build("Llama", device))
    for rows, epsilon in [(1, 1e-6), (2, 1e-6), (2, 0.1), (1, 0.2), (3, 0.3)]:
        for model in pair:
            model.model.norm.variance_epsilon = epsilon
        pair.generate(prompt(device, rows), max_new_tokens=2)


def test_embeddings_as_the_prompt(device):
    pair = llama(device)
    pair.generate({"inputs_embeds": pair.plain.model.embed_tokens(prompt(device)["input_ids"]).detach()})


@pytest.mark.parametrize("family", ["Llama", "Gemma3"])
def test_a_chat_continues_from_the_cache_patched_or_not(family, device):
    pair = Pair(build(family, device))
    wanted, got = pair.generate(prompt(device), return_dict_in_generate=True)
    ids = torch.cat([got.sequences, prompt(device, 1, 3)["input_ids"]], 1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 5}
    expected = pair.plain.generate(**inputs, **{CACHE: wanted[CACHE]})
    for model in pair:
        cache = copy.deepcopy(got[CACHE])
        assert torch.equal(model.generate(**inputs, **{CACHE: cache}), expected)
        same_caches(cache, wanted[CACHE])


@torch.no_grad()
def test_a_users_loop_may_crop_reorder_and_copy_its_cache(device):
    def run(model):
        ids = prompt(device, 3, 30)["input_ids"]
        cache, kept = model(ids[:, :4])[CACHE], []
        for step, token in enumerate(ids[:, 4:].split(1, 1)):
            output = model(token, **{CACHE: cache})
            assert output[CACHE] is cache
            kept += output.logits, cache.layers[1].keys
            if step % 5 == 1:
                cache.crop(-2)
            elif step % 7 == 2:
                cache.reorder_cache(torch.tensor([2, 0, 0], device=device))
            elif step % 6 == 3:
                (fork := copy.copy(cache)).layers = list(map(copy.copy, cache.layers))
                kept.append(model(token - 1, **{CACHE: fork}).logits)
        return kept

    pair = llama(device)
    torch.testing.assert_close(run(pair.patched), run(pair.plain), rtol=1e-3, atol=1e-3)
    assert "one executable" in pair.note


@torch.no_grad()
def test_a_cropped_cache_goes_on_in_place(device):
    def run(model):
        ids = prompt(device, 2, 12)["input_ids"]
        cache, logits, places = model(ids[:, :4])[CACHE], [], set()
        for step, token in enumerate(ids[:, 4:].split(1, 1)):
            logits.append(model(token, **{CACHE: cache}).logits)
            places.add(cache.layers[0].keys.data_ptr())
            if step % 3 == 2:
                cache.crop(-2)
        return logits, places

    (wanted, _), (got, places) = map(run, llama(device))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)
    assert len(places) == 1


@torch.no_grad()
def test_the_mask_of_cropped_tokens_is_forgotten(device):
    def run(model):
        ids, mask = prompt(device, 1, 12).values()
        cache, mask[:, 6:] = model(ids[:, :4])[CACHE], 0
        for n in range(4, 12):
            model(ids[:, n : n + 1], attention_mask=mask[:, : n + 1], **{CACHE: cache})
        cache.crop(-7)
        return model.generate(ids[:, :6], max_new_tokens=12, **{CACHE: cache}).tolist()

    wanted, got = map(run, llama(device))
    assert got == wanted


@torch.no_grad()
def test_a_bad_token_raises_and_leaves_the_cache_as_it_was():
    model, ids = llama("cpu").patched, prompt("cpu")["input_ids"]
    cache = model(ids)[CACHE]
    for _ in range(2):
        model(ids[:, :1], **{CACHE: cache})
    with pytest.raises(IndexError):
        model(torch.tensor([[96]]), **{CACHE: cache})
    assert cache.get_seq_length() == 8


def test_a_position_past_the_table_raises():
    fuselet.patch(model := build("GPT2", "cpu", n_positions=10))
    with pytest.raises(IndexError):
        model.generate(**prompt("cpu"), max_new_tokens=8)


def test_a_new_prompt_length_compiles_nothing(device):
    pair = Pair(build("Llama", device))
    pair.generate(prompt(device, 1, 40))
    before = fuselet.stats()
    for length in (33, 47, 100, 200):
        pair.generate(prompt(device, 1, length))
    assert (fuselet.stats().compiled, fuselet.stats().loaded) == (before.compiled, before.loaded)
