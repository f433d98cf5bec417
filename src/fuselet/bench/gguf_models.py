"""Writes Llamas of random blocks as GGUF files, with the mix of types that `llama-quantize` would choose."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fuselet.formats.blocks import TYPES

MIXES = ("Q8_0", "Q4_0", "Q4_K_M")

# For rows that are no multiple of 256.
_FALLBACKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}
_DISTINCT_ROWS = 64


def begin(path: Path, shape: dict[str, Any], context: int, epsilon: float) -> Any:
    """A writer that has the settings of a Llama with no vocabulary."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(context)
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(epsilon)
    writer.add_vocab_size(shape["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    return writer


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(shape: dict[str, Any], mix: str, path: Path) -> Path:
    import gguf

    width, inner, depth = shape["hidden_size"], shape["intermediate_size"], shape["num_hidden_layers"]
    keys = width // shape["num_attention_heads"] * shape["num_key_value_heads"]
    writer = begin(path, shape, 8192, 1e-5)

    def matrix(name: str, outputs: int, inputs: int, has_more_bits: bool = False) -> None:
        kind = "Q6_K" if has_more_bits and mix != "Q8_0" else mix.removesuffix("_M")
        kind = _FALLBACKS.get(kind, kind) if inputs % 256 else kind
        blocks = _random_rows(kind, inputs).repeat(outputs // _DISTINCT_ROWS, 1)
        writer.add_tensor(f"{name}.weight", blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])

    matrix("token_embd", shape["vocab_size"], width, shape["tie_word_embeddings"])
    if not shape["tie_word_embeddings"]:
        matrix("output", shape["vocab_size"], width, True)
    writer.add_tensor("output_norm.weight", torch.ones(width).numpy())
    for n in range(depth):
        is_wider = mix == "Q4_K_M" and (not depth // 8 <= n < 7 * depth // 8 or (n - depth // 8) % 3 == 2)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{n}.{name}.weight", torch.ones(width).numpy())
        for name, outputs in {
            "attn_q": width,
            "attn_k": keys,
            "attn_output": width,
            "ffn_gate": inner,
            "ffn_up": inner,
        }.items():
            matrix(f"blk.{n}.{name}", outputs, width)
        matrix(f"blk.{n}.attn_v", keys, width, is_wider)
        matrix(f"blk.{n}.ffn_down", width, inner, is_wider)
    finish(writer)
    return path


def _random_rows(kind: str, inputs: int) -> Tensor:
    """Their float scales are small, and of either sign, so that activations stay finite."""
    format, shape = TYPES[kind](), (_DISTINCT_ROWS, inputs)
    data = torch.randint(256, format.specs(shape)["weight"].shape, dtype=torch.uint8)
    groups = format.unpack({"weight": data}, shape, range(_DISTINCT_ROWS))
    size = 0.05 / (1 << groups.bits) / (1 if groups.super_scales is None else 32)
    arrays = groups.arrays().present().items()
    floats: dict[str, Any] = {name: torch.randn_like(x) * size for name, x in arrays if x.is_floating_point()}
    return format.pack(groups._replace(**floats))["weight"]
