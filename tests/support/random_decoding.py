"""A random tiny language model, which generates with random options and is changed between calls.

Its patched copy must give the same tokens and caches. `scripts/fuzz.py --kinds decoding` runs many.
"""

import random
from typing import NamedTuple

import torch

from decoders import CACHE, FAMILIES, SIZES, Pair, build, prompt, same_caches


def _some(model, rng, has):
    return rng.choice([module for module in model.modules() if has(module)] or [torch.nn.Module()])


def _weighted(model, rng):
    return _some(model, rng, lambda module: isinstance(getattr(module, "weight", None), torch.nn.Parameter))


def _layers(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def write(model, rng):
    _weighted(model, rng).weight.data.mul_(-1.2)


def move(model, rng):
    weight = _weighted(model, rng).weight
    weight.data = weight.data.flip(0)


def transpose(model, rng):
    weight = _weighted(model, rng).weight
    weight.data = weight.data.t().contiguous().t() if weight.dim() == 2 else weight.data * 2


def replace(model, rng):
    module = _weighted(model, rng)
    module.weight = torch.nn.Parameter(module.weight.data.roll(1, 0))


def add_bias(model, rng):
    module = _some(model, rng, lambda module: type(module) is torch.nn.Linear)
    module.bias = torch.nn.Parameter(torch.arange(len(module.weight), device=model.device).sin() / 2)


def change_number(model, rng):
    name = rng.choice(["eps", "variance_epsilon", "scaling", "attention_scaling"])
    setattr(_some(model, rng, lambda module: hasattr(module, name)), name, rng.uniform(0.1, 0.5))


def change_activation(model, rng):
    name = rng.choice(["act_fn", "act", "activation_fn"])
    setattr(_some(model, rng, lambda module: hasattr(module, name)), name, torch.nn.Tanh())


def swap(model, rng):
    first, last = _layers(model)[0], _layers(model)[-1]
    first.mlp, last.mlp = last.mlp, first.mlp


def hook(model, rng):
    _weighted(model, rng).register_forward_pre_hook(lambda module, args: args)
    _layers(model)[0].register_forward_pre_hook(lambda module, args: (args[0] * 2, *args[1:]))


def unhook(model, rng):
    for module in model.modules():
        module._forward_pre_hooks.clear()


def train(model, rng):
    """The step does not follow the gradient, whose last bits would differ between the two models."""
    ids = prompt(model.device, 2, 9)["input_ids"]
    model(ids, labels=ids).loss.backward()
    for parameter in model.parameters():
        parameter.grad = parameter.detach().sin()
    torch.optim.SGD(model.parameters(), lr=0.3).step()


def change_attention(model, rng):
    model.set_attn_implementation(rng.choice(["eager", "sdpa" if model._supports_sdpa else "eager"]))


def change_defaults(model, rng):
    model.generation_config.repetition_penalty = rng.choice([1.0, 1.4])


def keep(model, rng):
    pass


CHANGES = [write, move, transpose, replace, add_bias, change_number, change_activation, swap, hook, unhook]
CHANGES += [train, change_attention, change_defaults, keep, keep]


class Session(NamedTuple):
    family: str
    settings: dict
    calls: list
    seed: int


def _settings(rng, family):
    key_heads, layers = rng.choice([1, 2, 3]), rng.randint(1, 3)
    heads, depth = key_heads * rng.choice([1, 2, 3]), rng.choice([8, 16, 24, 40])
    settings = {
        "hidden_size": heads * depth,
        "intermediate_size": rng.choice([8, 40, 96, 136]),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": SIZES["vocab_size"] + rng.choice([0, 1, 37, 1000]),
        "initializer_range": (heads * depth) ** -0.5,
        "tie_word_embeddings": rng.random() < 0.3,
        "attention_bias": rng.random() < 0.3,
        "attn_implementation": rng.choice(
            [FAMILIES[family].get("attn_implementation", "sdpa")] * 2 + ["eager"]
        ),
    }
    drawn = {
        "head_dim": rng.choice([depth, 8, 32]),
        "sliding_window": rng.choice([2, 3, 8, 20, 500]),
        "layer_types": [rng.choice(["sliding_attention", "full_attention"]) for _ in range(layers)],
    }
    return settings | {name: value for name, value in drawn.items() if name in FAMILIES[family]}


def _options(rng):
    choices = {
        "repetition_penalty": [0.8, 1.3],
        "eos_token_id": [7, list(range(10, 18)), list(range(3, 60))],
        "min_new_tokens": [1, 2, 6],
        "pad_token_id": [0, 5],
    }
    options = {"max_new_tokens": rng.choice([1, 2, 3, 9, 20, 40])}
    if rng.random() < 0.5:
        options["do_sample"] = True
        choices |= {"temperature": [0.5, 1.7], "top_k": [0, 1, 5, 2000], "top_p": [0.0, 0.5, 0.95]}
        choices |= {"min_p": [0.05, 0.5], "num_return_sequences": [2]}
    options |= {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.35}
    rare = [{"no_repeat_ngram_size": 2}, {"output_scores": True}, {"suppress_tokens": [4, 9]}]
    return options | rng.choice(rare + [{}] * 12)


def generate(rng):
    family = rng.choice(list(FAMILIES))
    calls = [
        (
            rng.choice(CHANGES).__name__ if number else "keep",
            {"rows": rng.choice([1, 1, 2, 3, 9]), "length": rng.choice([1, 2, 6, 19, 60, 250])},
            rng.choice(["plain", "padded", "continued"]),
            _options(rng),
        )
        for number in range(rng.randint(3, 6))
    ]
    return Session(family, _settings(rng, family), calls, rng.randrange(1000))


def check(session, device):
    torch.manual_seed(session.seed)
    pair, results, has_hooks = Pair(build(session.family, device, **session.settings)), None, False
    for seed, (change, shape, kind, options) in enumerate(session.calls, session.seed):
        for model in pair:
            globals()[change](model, random.Random(seed))
        has_hooks = change == "hook" or (has_hooks and change != "unhook")
        if kind == "continued" and results:
            ids = torch.cat([results[0].sequences] * 2, 1)[:, : results[0].sequences.shape[1] + seed % 3]
            results = _continue(pair, results, ids, seed, options | {"num_return_sequences": 1})
        else:
            inputs = prompt(device, **shape, padded=kind == "padded")
            results = pair.generate(inputs, engages=None, seed=seed, return_dict_in_generate=True, **options)
            is_step = results[0].sequences.shape[1] > shape["length"] + 2  # The first step is only traced.
            assert not is_step or ("one executable" in pair.note) != has_hooks, pair.note
        same_caches(results[1][CACHE], results[0][CACHE])


def _continue(pair, earlier, ids, seed, options):
    """Each model goes on from the cache that it returned."""
    results = []
    for model, result in zip(pair, earlier):
        torch.manual_seed(seed)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), CACHE: result[CACHE]}
        results.append(model.generate(**inputs, return_dict_in_generate=True, **options))
    assert results[1].sequences.tolist() == results[0].sequences.tolist()
    return results
