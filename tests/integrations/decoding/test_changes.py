"""What happens to a model between calls, or during one."""

import concurrent.futures
import copy
import gc
import io
import weakref

import pytest
import torch

import fuselet
from decoders import CACHE, Pair, build, prompt
from fuselet.integrations.decoding.cache import StepCache


def train(model):
    ids = prompt(model.device, 2, 9)["input_ids"]
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def other_weights(model):
    torch.manual_seed(1)
    return build("Llama", model.device).state_dict()


def swap_layers(model):
    layers = model.model.layers
    layers[0].mlp, layers[2].mlp = layers[2].mlp, layers[0].mlp


def replace_layer(model):
    torch.manual_seed(1)
    model.model.layers[1] = build("Llama", model.device).model.layers[1]


def train_with_checkpoints(model):
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    train(model.train())
    model.eval()


def move_weights(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.flip(0)


CHANGES = {
    "training": train,
    "checkpointing": train_with_checkpoints,
    "load_state_dict": lambda model: model.load_state_dict(other_weights(model)),
    "assign": lambda model: model.load_state_dict(other_weights(model), assign=True),
    "data": move_weights,
    "epsilon": lambda model: setattr(model.model.layers[2].input_layernorm, "variance_epsilon", 9.0),
    "rotary": lambda model: setattr(model.model.rotary_emb, "attention_scaling", 0.3),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 2),
    "modules": swap_layers,
    "layer": replace_layer,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_seen(change, device):
    pair, inputs = Pair(build("Llama", device)), prompt(device, 2)
    before = pair.generate(inputs)[0]
    for model in pair:
        CHANGES[change](model)
    assert not torch.equal(pair.generate(inputs)[0], before)


def test_another_dtype_device_attention_or_mode(device):
    pair = Pair(build("Llama", "cpu"))
    pair.generate(prompt("cpu", 2))
    for model in pair:
        model.half().to(device).float()
    pair.generate(prompt(device, 2))
    with torch.inference_mode():
        pair.generate(prompt(device, 2))
    for model in pair:
        model.set_attn_implementation("eager")
    pair.generate(prompt(device, 2))
    for model in pair:
        model.double()
    pair.generate(prompt(device, 2), engages=False)


def test_torch_compile_elsewhere_in_the_process(device):
    torch.compile(torch.sin, backend="eager")(torch.ones(2))  # From now on it tags each new module.
    Pair(build("Llama", device)).generate(prompt(device, 2))


def test_a_hook_runs_for_each_token_until_it_is_removed(device):
    pair, inputs, seen = Pair(build("Llama", device)), prompt(device, 2), []
    pair.generate(inputs)

    def hook(module, args, output):
        seen.append(output.shape)
        return output * 3

    handles = [model.model.layers[1].mlp.register_forward_hook(hook) for model in pair]
    pair.generate(inputs, engages=False)
    assert seen[:12] == seen[12:]
    assert f"{__file__}:{hook.__code__.co_firstlineno}: model.layers.1.mlp has a hook" in pair.note
    for handle in handles:
        handle.remove()
    pair.generate(inputs)


@torch.no_grad()
def test_a_change_in_the_middle_of_a_users_loop_is_seen(device):
    def run(model):
        ids = prompt(device, 2, 12)["input_ids"]
        cache, logits = model(ids[:, :4])[CACHE], []
        for step, token in enumerate(ids[:, 4:].split(1, 1)):
            logits.append(model(token, **{CACHE: cache}).logits)
            if step in (2, 4):
                (move_weights if step == 2 else swap_layers)(model)
        return logits

    pair = Pair(build("Llama", device))
    torch.testing.assert_close(run(pair.patched), run(pair.plain), rtol=1e-3, atol=1e-3)


def test_threads_generate_at_once(device):
    pair = Pair(build("Llama", device))
    prompts = [prompt(device, 2, 4 + n % 6) for n in range(16)]
    wanted = [pair.plain.generate(**inputs, max_new_tokens=20).tolist() for inputs in prompts]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        got = pool.map(lambda inputs: pair.patched.generate(**inputs, max_new_tokens=20).tolist(), prompts)
    assert list(got) == wanted
    assert "one executable" in pair.note


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("method", ["__init__", "load", "feed", "update", "store"])
def test_the_next_call_works_after_an_interruption(method, error, monkeypatch, device):
    pair, inputs = Pair(build("Llama", device, num_hidden_layers=1)), prompt(device, 2)

    def fail(*args, **kwargs):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(StepCache, method, fail)
        with pytest.raises(error):
            pair.patched.generate(**inputs, max_new_tokens=5, return_dict_in_generate=True)
    pair.generate(inputs)


def live_caches():
    gc.collect()
    return sum(type(x) is StepCache for x in gc.get_objects())


@pytest.mark.parametrize("unpatches", [False, True])
def test_memory_is_given_back(unpatches, device):
    before, model = live_caches(), build("Llama", device)
    fuselet.patch(model)
    for rows in (2, 3, 4, 5, 6, 7):
        model.generate(**prompt(device, rows), max_new_tokens=4)
    assert 0 < live_caches() - before <= 4
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    if unpatches:
        fuselet.unpatch(model)
        assert vars(model).keys() == vars(build("Llama", device)).keys()
    else:
        del model
    assert live_caches() == before
    assert (weight() is None) != unpatches


def test_copies_decode_with_their_own_weights_and_pickles_are_plain(device):
    pair, inputs = Pair(build("Llama", device)), prompt(device, 2)
    first = pair.generate(inputs)[0]
    original, pair.patched = pair.patched, copy.deepcopy(pair.patched)
    pair.report = fuselet.patch(pair.patched)
    for model in pair:
        move_weights(model)
    pair.generate(inputs)
    torch.save(original, file := io.BytesIO())
    assert b"fuselet" not in file.getvalue()
    assert torch.equal(original.generate(**inputs, max_new_tokens=12), first)
