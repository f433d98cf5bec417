"""A GGUF file's config: what transformers makes of the metadata, and what it leaves out."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fuselet.formats import CheckpointError
from fuselet.integrations.checkpoints.folder import bad_tensor
from fuselet.integrations.checkpoints.gguf_file import Header

ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_LEFT_OUT = {
    "rope.freq_base": "rope_theta",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
# As in llama.cpp, the models of 27B are told by their depth. They alone scale queries by width over heads.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


def config_of(header: Header) -> Any:
    architecture, tensors = header.metadata["general.architecture"], header.tensors
    own = {key.removeprefix(architecture + "."): value for key, value in header.metadata.items()}
    own.setdefault("vocab_size", own.get("tokenizer.ggml.tokens") or tensors["token_embd.weight"].shape[0])
    settings = _by_transformers(header, {f"{architecture}.vocab_size": own["vocab_size"]})
    settings = {name: own[key] for key, name in _LEFT_OUT.items() if own.get(key)} | settings
    settings = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | settings
    settings["vocab_size"] = own["vocab_size"]
    if architecture in ("llama", "qwen3", "qwen3moe"):
        settings["attention_bias"] = "blk.0.attn_output.bias" in tensors
    if architecture == "llama":
        settings["mlp_bias"] = "blk.0.ffn_down.bias" in tensors
    if architecture == "llama" and own.get("expert_count"):
        settings.update(model_type="mixtral", num_local_experts=own["expert_count"])
        settings["num_experts_per_tok"] = own["expert_used_count"]
    if architecture == "gpt2":
        settings.update(n_positions=own["context_length"], n_inner=own["feed_forward_length"])
    if architecture in ("phi3", "stablelm", "nemotron", *_LAYERS_OF_27B):
        width = own["embedding_length"] // own["attention.head_count"]
        if architecture not in _LAYERS_OF_27B:
            settings["partial_rotary_factor"] = own["rope.dimension_count"] / width
        else:
            is_27b = own["block_count"] == _LAYERS_OF_27B[architecture]
            settings["query_pre_attn_scalar"] = width if is_27b else settings["head_dim"]
            settings.setdefault("final_logit_softcapping", None)
    if scaling := _rotary_scaling(header, own):
        settings["rope_scaling"] = scaling
        if scaling["rope_type"] == "longrope":
            settings["original_max_position_embeddings"] = own["rope.scaling.original_context_length"]
    config = transformers.AutoConfig.for_model(**settings)
    if "rope_freqs.weight" in tensors:
        _check_frequencies(header, config)
    return config


def _by_transformers(header: Header, more: dict[str, Any]) -> dict[str, Any]:
    """It is given a copy of the header without the vocabulary, which it would take many seconds to read."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "header.gguf")
        writer = gguf.GGUFWriter(path, header.metadata["general.architecture"])
        for key, value in (header.metadata | more).items():
            is_skipped = key in ("general.architecture", "general.alignment") or value in ("", [])
            if not is_skipped and (not key.startswith("tokenizer.") or key.endswith("_id")):
                kind = gguf.GGUFValueType.INT64 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for name in header.tensors:
            if not name.startswith("blk.") or name.startswith("blk.0."):
                writer.add_tensor(name, np.zeros(1, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        settings: dict[str, Any] = load_gguf_checkpoint(path)["config"]
    return settings


def _rotary_scaling(header: Header, own: dict[str, Any]) -> dict[str, Any] | None:
    frequencies, long, short = (header.tensors.get(name) for name in ROTARY_TENSORS)
    if frequencies:
        # Llama 3's are stored only as a factor for each frequency. All its releases have these bounds.
        bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        return {"rope_type": "llama3", "factor": frequencies.values().max().item(), **bounds}
    if long and short:
        factors = {"long_factor": long.values().tolist(), "short_factor": short.values().tolist()}
        return {"rope_type": "longrope", **factors}
    # As in llama.cpp, older files give a linear scaling by its factor alone.
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    kind = own.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise CheckpointError(f"rope.scaling.type is {kind!r}, which is not supported")
    if kind == "none" or not factor:
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = own["rope.scaling.original_context_length"]
        for key, name in (("beta_fast",) * 2, ("beta_slow",) * 2, ("attn_factor", "attention_factor")):
            if f"rope.scaling.yarn_{key}" in own:
                scaling[name] = own[f"rope.scaling.yarn_{key}"]
    return scaling


def _check_frequencies(header: Header, config: Any) -> None:
    stored = header.tensors["rope_freqs.weight"]
    if stored.shape == (config.head_dim // 2,):
        plain = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, config.head_dim, 2) / config.head_dim
        )
        if torch.allclose(
            plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0], stored.values().float(), rtol=1e-4
        ):
            return
    raise bad_tensor(stored.path, stored.name, "scales the rotary frequencies in a way that is not Llama 3's")
