"""Tiny language models of each family, and checks that a patched one decodes as it did before."""

import copy
import importlib.util
import inspect
import sys

import torch

import fuselet
from tiny_models import transformers

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_WINDOW = {"head_dim": 16, "sliding_window": 8}
FAMILIES = {
    "Llama": {},
    "Mistral": _WINDOW,
    "Qwen2": {},
    "Qwen3": {"head_dim": 16},
    "Gemma2": {**_WINDOW, "attn_implementation": "eager", "attn_logit_softcapping": 2.0},
    "Gemma3": {**_WINDOW, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]},
    "Phi3": {},
    "GPT2": {},
    "GPTNeoX": {},
    "Mixtral": {"num_local_experts": 4},
}
CACHE = (
    "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
)


def build(family, device, **settings):
    kind = getattr(transformers, family + ("LMHeadModel" if family == "GPT2" else "ForCausalLM"))
    return kind(kind.config_class(**SIZES | FAMILIES[family] | settings)).to(device).eval()


def renamed_llama(folder, device):
    """From Llama's source, with another name for each class and for the modules in it."""
    source = inspect.getsource(sys.modules[transformers.LlamaModel.__module__])
    source = source.replace("from ...", "from transformers.").replace("@auto_docstring\n", "\n")
    source = source.replace("from .configuration_llama import LlamaConfig", "")
    for old in "Llama self_attn self.mlp q_proj k_proj v_proj o_proj lm_head embed_tokens rotary_emb".split():
        source = source.replace(old, old.title()[::-1] if old == "Llama" else f"{old}_2")
    source = source.replace("self.layers", "self.blocks")
    (path := folder / "renamed.py").write_text(
        f"from transformers import LlamaConfig as amalLConfig\n{source}"
    )
    spec = importlib.util.spec_from_file_location("renamed", path)
    sys.modules["renamed"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.amalLForCausalLM(transformers.LlamaConfig(**SIZES)).to(device).eval()


def prompt(device, rows=1, length=6, *, padded=False):
    ids = torch.randint(
        3, SIZES["vocab_size"], (rows, length), generator=torch.Generator().manual_seed(length)
    )
    mask = (torch.arange(length) >= torch.arange(rows)[:, None] % length * padded).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


class Pair:
    """A model and a patched copy."""

    def __init__(self, plain):
        self.plain, self.patched = plain, copy.deepcopy(plain)
        self.report = fuselet.patch(self.patched)

    def __iter__(self):
        return iter((self.plain, self.patched))

    @property
    def note(self):
        notes = self.report.replaced | self.report.left
        return next(note for name, note in notes.items() if name.endswith(":generate"))

    def generate(self, inputs, *, engages=True, seed=0, **options):
        """Checks the tokens, and that as many random numbers were drawn. Gives both results."""
        results, after = [], []
        for model in self:
            torch.manual_seed(seed)
            results.append(model.generate(**inputs, **{"max_new_tokens": 12, **options}))
            after.append(torch.rand(1, device=model.device).item())
        wanted, got = (getattr(each, "sequences", each) for each in results)
        assert (got.tolist(), got.dtype, got.device) == (wanted.tolist(), wanted.dtype, wanted.device)
        assert after[0] == after[1]
        assert engages is None or ("one executable" in self.note) == engages, self.note
        return results


def same_caches(got, wanted):
    assert type(got) is type(wanted)
    assert got.get_seq_length() == wanted.get_seq_length()
    for ours, theirs in zip(got.layers, wanted.layers, strict=True):
        assert type(ours) is type(theirs)
        torch.testing.assert_close(
            (ours.keys, ours.values), (theirs.keys, theirs.values), rtol=1e-3, atol=1e-3
        )
