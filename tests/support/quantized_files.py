"""Writes small checkpoints in each public format, with code that shares nothing with fuselet's."""

import copy
import json
import math
from functools import partial

import numpy as np
import pytest
import torch

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def small(kind="Llama", **settings):
    model_class = getattr(transformers, f"{kind}ForCausalLM")
    config = model_class.config_class(
        **{**SIZES, **HEADS, "initializer_range": 0.1, "pad_token_id": 0} | settings
    )
    model = model_class(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)
    return model


def _words(fields, bits, order=None):
    """Along the last dim, the first in the lowest bits."""
    count = 32 // bits
    padded = np.pad(fields.numpy().astype(np.uint32), [(0, 0), (0, -fields.shape[1] % count)])
    grouped = padded.reshape(len(fields), -1, count)[..., order or slice(None)]
    return torch.tensor((grouped << np.arange(0, 32, bits)).sum(-1).astype(np.uint32).view(np.int32))


def _affine(shape, bits, group, index=None):
    """Random codes, zero points and scales, and the weights that they stand for."""
    index = torch.arange(shape[1]) // group if index is None else index
    grid = shape[0], math.ceil(shape[1] / group)
    codes, zeros = torch.randint(1 << bits, shape), torch.randint(1, 1 << bits, grid)
    scales = ((torch.rand(grid) + 0.5) / (4 << bits)).half()
    return codes, zeros, scales, (codes - zeros[:, index]) * scales[:, index].float()


def _gptq(shape, bits, group, is_shuffled, less):
    index = (torch.randperm(shape[1]) if is_shuffled else torch.arange(shape[1])) // group
    codes, zeros, scales, values = _affine(shape, bits, group, index)
    tensors = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - less, bits), "scales": scales.T}
    return tensors | {"g_idx": index.int()}, values


def _awq(shape):
    (codes, zeros, scales, values), order = _affine(shape, 4, 32), [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": _words(codes.T, 4, order),
        "qzeros": _words(zeros.T, 4, order),
        "scales": scales.T,
    }, values


def _compressed_int4(shape):
    signed, scales, index = (
        torch.randint(-8, 8, shape),
        torch.rand(shape[0], shape[1] // 32) / 32,
        torch.randperm(shape[1]) // 32,
    )
    tensors = {"weight_packed": _words(signed + 8, 4), "weight_scale": scales, "weight_g_idx": index.int()}
    return tensors | {"weight_shape": torch.tensor(shape)}, signed * scales[:, index]


def _compressed_int8(shape):
    signed, zeros = (torch.randint(-128, 128, size, dtype=torch.int8) for size in (shape, (shape[0], 1)))
    scales = (torch.rand(shape[0], 1) / 512).bfloat16()
    tensors = {
        "weight": signed,
        "weight_scale": scales,
        "weight_zero_point": zeros,
        "input_scale": torch.ones(1),
    }
    return tensors, (signed.float() - zeros) * scales.float()


def _compressed_fp8(shape, block):
    codes = torch.randn(shape).mul(50).to(torch.float8_e4m3fn)
    scales = torch.rand([math.ceil(size / block) for size in shape] if block else [1]) / 256
    spread = (
        scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: shape[0], : shape[1]]
        if block
        else scales
    )
    return {"weight": codes, "weight_scale": scales}, codes.float() * spread


def _nf4(shape, is_nested):
    count, levels = math.prod(shape), torch.linspace(-1.5, 1.5, 16).sin()
    codes, absmax = torch.randint(16, (count,), dtype=torch.uint8), torch.rand(math.ceil(count / 64)) / 4
    state, tensors = {"quant_type": "nf4", "blocksize": 64, "shape": list(shape)}, {"weight.absmax": absmax}
    if is_nested:
        picks, table = torch.randint(256, absmax.shape), torch.linspace(-1, 1, 256) ** 3
        shared = torch.rand(math.ceil(len(absmax) / 32)) / 16
        absmax = table[picks] * shared.repeat_interleave(32)[: len(picks)] + 0.15
        tensors = {
            "weight.absmax": picks.byte(),
            "weight.nested_absmax": shared,
            "weight.nested_quant_map": table,
        }
        state |= {"nested_blocksize": 32, "nested_offset": 0.15}
    tensors["weight.quant_state.bitsandbytes__nf4"] = torch.tensor([*json.dumps(state).encode()]).byte()
    tensors |= {"weight": (codes[::2] << 4 | codes[1::2])[:, None], "weight.quant_map": levels}
    return tensors, (levels[codes.long()] * absmax.repeat_interleave(64)[:count]).view(shape)


def _compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


_FLOAT8 = partial(_compressed, "float-quantized", type="float", num_bits=8)
_BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}

# A layer's writer, and the config. The 96 inputs of a down projection end in a short group, or block.
SCHEMES = {
    "gptq": (
        partial(_gptq, bits=4, group=64, is_shuffled=True, less=1),
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True},
    ),
    "gptq_v2": (
        partial(_gptq, bits=8, group=96, is_shuffled=False, less=0),
        {"quant_method": "gptq", "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
    ),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "int4": (_compressed_int4, _compressed("pack-quantized", num_bits=4, strategy="group", group_size=32)),
    "int8": (_compressed_int8, _compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False)),
    "fp8": (partial(_compressed_fp8, block=None), _FLOAT8(strategy="tensor")),
    "fp8_blocks": (partial(_compressed_fp8, block=64), _FLOAT8(strategy="block", block_structure=[64, 64])),
    "nf4": (partial(_nf4, is_nested=False), _BNB),
    "nf4_nested": (partial(_nf4, is_nested=True), _BNB),
}


def write_safetensors(folder, scheme, model=None, shards=1):
    """Gives the float32 expansion, and the file's tensors."""
    model, (write, quantization) = model or small(), SCHEMES[scheme]
    model.save_pretrained(folder)
    tensors = safetensors.load_file(folder / "model.safetensors")
    expanded = {name: tensor.clone() for name, tensor in tensors.items()}
    for name in [
        name for name in tensors if name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))
    ]:
        own, expanded[name] = write(tuple(tensors.pop(name).shape))
        tensors |= {name.removesuffix("weight") + key: x.contiguous() for key, x in own.items()}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    config = copy.deepcopy(model.config)
    reference = type(model).from_pretrained(None, config=config, state_dict=expanded)
    edit_config(folder, quantization_config=quantization)
    (folder / "model.safetensors").unlink()
    files = [f"model-{n}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    homes = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        safetensors.save_file({name: x for name, x in tensors.items() if homes[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return reference, tensors


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def write_gguf(path, model, types=("Q8_0", "Q4_0", "Q5_1"), metadata=(), tensors=(), shard_tensors=0):
    """The matrices take the `types` in turn, and `model` takes their rounded values."""
    gguf, config = pytest.importorskip("gguf"), model.config
    architecture = {"mixtral": "llama"}.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    writer.add_token_list([f"token{n}" for n in range(config.vocab_size)])
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": model.model.layers[0].self_attn.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": config.rope_parameters["rope_theta"],
    }
    for key, value in (settings | dict(metadata)).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for number, (name, weight) in enumerate(_gguf_tensors(model, names)):
        kind = gguf.GGMLQuantizationType[types[number % len(types)] if weight.dim() > 1 else "F32"]
        data = gguf.quantize(weight.numpy() + ("norm" in name and architecture == "gemma2"), kind)
        if weight.dim() > 1:
            weight.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            half = settings["attention.key_length"] // 2
            data = data.reshape(-1, 2, half, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(name, data, raw_dtype=kind)
    for name, values in dict(tensors).items():
        writer.add_tensor(name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _gguf_tensors(model, names):
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            yield names.get_name(name, [".weight", ".bias"]), parameter.data
            continue
        parts = ["gate", "up"] if name.endswith("gate_up_proj") else ["down"]
        for part, stack in zip(parts, parameter.data.chunk(len(parts), 1)):
            yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", stack


def packed_layers(model):
    from fuselet.nn.packed import PackedModule

    return {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}


def assert_same_logits(model, reference, length=12):
    ids = torch.randint(100, (2, length))
    with torch.no_grad():
        ours, theirs = (each(input_ids=ids.to(each.device)).logits.cpu() for each in (model, reference))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def assert_same_bytes(ours, theirs):
    def described(tensors):
        return {
            k: (x.dtype, x.shape, x.cpu().flatten().view(torch.uint8).tolist()) for k, x in tensors.items()
        }

    assert described(ours) == described(theirs)
