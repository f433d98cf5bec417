"""Small random models of transformers' architectures."""

import copy

import pytest
import torch

import fuselet

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
LLAMA = {**SIZES, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SPEECH = {"conv_dim": (8, 8), "conv_kernel": (4, 3), "conv_stride": (2, 2), "num_conv_pos_embeddings": 4}


def tokens(length, device, batch=1):
    return torch.arange(batch * length, device=device).view(batch, length) * 7 % 61 + 3


def text(length, device):
    return {"input_ids": tokens(length, device, 2)}


def translation(length, device):
    return {**text(length, device), "decoder_input_ids": tokens(3, device, 2)}


def sound(length, device):
    return {"input_values": torch.randn(2, length * 10, device=device)}


def one_channel(length, device):
    return {"input_values": torch.randn(2, 1, length * 10, device=device)}


# The model's class, its settings, its inputs, and kinds of module that must come to run on kernels.
ARCHITECTURES = {
    "llama": (
        "LlamaForCausalLM",
        LLAMA,
        text,
        {"LlamaRMSNorm", "LlamaMLP", "apply_rotary_pos_emb in LlamaAttention"},
    ),
    "qwen2": (
        "Qwen2ForCausalLM",
        LLAMA,
        text,
        {"Qwen2RMSNorm", "Qwen2MLP", "apply_rotary_pos_emb in Qwen2Attention"},
    ),
    "qwen3": ("Qwen3ForCausalLM", {**LLAMA, "head_dim": 8}, text, {"Qwen3RMSNorm", "Qwen3MLP"}),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**LLAMA, "head_dim": 8},
        text,
        {"Gemma2RMSNorm", "Gemma2MLP", "apply_rotary_pos_emb in Gemma2Attention"},
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 2},
        text,
        {"GPT2MLP", "Conv1D", "LayerNorm", "Embedding"},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "vocab_size": 64,
            "d_model": 32,
            "d_ff": 48,
            "d_kv": 8,
            "num_layers": 2,
            "feed_forward_proj": "gated-gelu",
        },
        translation,
        {"T5LayerNorm", "T5DenseGatedActDense"},
    ),
    "bert": (
        "BertForMaskedLM",
        {**SIZES, "num_attention_heads": 2},
        text,
        {"BertIntermediate", "BertOutput"},
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        {**SIZES, **SPEECH, "num_attention_heads": 2},
        sound,
        {"Wav2Vec2FeedForward", "_WeightNorm"},
    ),
    "encodec": (
        "EncodecModel",
        {
            "hidden_size": 8,
            "num_filters": 4,
            "upsampling_ratios": [4, 2],
            "codebook_size": 16,
            "target_bandwidths": [24.0],
        },
        one_channel,
        {"_WeightNorm"},
    ),
}


def build(name, device):
    kind, settings, inputs, expected = ARCHITECTURES[name]
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**settings)).to(device)
    model.train(name == "encodec")  # It has no dropout, and cuDNN's LSTM has no backward in eval mode.
    return model, lambda length: inputs(length, device), expected


def llama(device, **settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, **settings)).to(device).eval()


def patched_copy(model):
    other = copy.deepcopy(model)
    return other, fuselet.patch(other)


def generate(model, device, length=6, count=6, **options):
    ids = tokens(length, device)
    limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    return model.generate(input_ids=ids, do_sample=False, **limits, **options).tolist()


def same_gradients(model, reference):
    got, wanted = ({name: p.grad for name, p in m.named_parameters()} for m in (model, reference))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)
