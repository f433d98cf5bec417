"""Each gets an error that names the file, the tensor and the cause, before any weight is repacked."""

import json
import random
import shutil

import pytest
import torch

import fuselet
from fuselet.formats import CheckpointError
from fuselet.integrations.checkpoints import assembly
from quantized_files import SCHEMES, edit_config, safetensors, small, write_gguf, write_safetensors

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def refused(monkeypatch):
    def check(message, *args, **kwargs):
        with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=message):
            patch.setattr(assembly, "fill", lambda *_: pytest.fail("the weights were read"))
            fuselet.load(*args, **kwargs)

    return check


def with_item(tensor, index, value):
    tensor[index] = value
    return tensor


@pytest.mark.parametrize(
    ("scheme", "name", "change", "cause"),
    [
        ("gptq", "g_idx", lambda x: with_item(x, 3, 1), "has the group index 1, which is out of range"),
        ("gptq", "g_idx", lambda x: with_item(x, 3, -1), "has the group index -1"),
        ("int4", "weight_g_idx", torch.zeros_like, "puts 64 weights in one group, but the group size is 32"),
        ("gptq", "g_idx", None, "is missing"),
        ("gptq", "qweight", lambda x: x[1:], r"has shape \(7, 96\) but the config makes it \(8, 96\)"),
        ("awq", "qzeros", torch.Tensor.float, "is torch.float32 but must be torch.int32"),
        ("int4", "weight_shape", lambda x: x + 1, r"says \(97, 65\)"),
        ("fp8", "weight_scale", None, "is missing"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda x: x[:-2], "is not a JSON object"),
        ("nf4_nested", "weight.nested_absmax", lambda x: x[1:], "has shape"),
    ],
)
def test_a_bad_tensor(scheme, name, change, cause, tmp_path, refused):
    _, tensors = write_safetensors(tmp_path, scheme)
    old = tensors.pop(f"{UP}.{name}")
    safetensors.save_file(
        tensors | ({f"{UP}.{name}": change(old)} if change else {}), tmp_path / "model.safetensors"
    )
    refused(rf"model\.safetensors: tensor {UP}\.{name} {cause}", tmp_path)


def test_a_config_that_disagrees_or_is_unknown(tmp_path, refused):
    write_safetensors(tmp_path, "awq")
    path, scheme = tmp_path / "config.json", SCHEMES["awq"][1]
    intact = path.read_text()
    for settings, message in [
        (
            {"intermediate_size": 128},
            r"safetensors: tensor .*mlp\.down_proj\.qweight has shape \(96, 8\) but",
        ),
        (
            {"vocab_size": 99},
            r"tensor lm_head\.weight has shape \(100, 64\) but the config makes it \(99, 64\)",
        ),
        ({"num_hidden_layers": 3}, r"tensor model\.layers\.2\..* is missing"),
        ({"num_hidden_layers": 1}, r"tensor model\.layers\.1\..* has no place in the model"),
        ({"num_hidden_layers": 10**9}, "the config has 1000000000 layers"),
        ({"quantization_config": None}, r"tensor .*\.weight is missing"),
        ({"quantization_config": scheme | {"group_size": 16}}, r"tensor .*qzeros has shape"),
        (
            {"quantization_config": scheme | {"version": "gemv"}},
            r"config\.json: .*proj: version is 'gemv' but",
        ),
        (
            {"quantization_config": {"quant_method": "aqlm"}},
            r"config\.json: .*quant_method is 'aqlm' but must",
        ),
    ]:
        path.write_text(intact)
        edit_config(tmp_path, **settings)
        refused(message, tmp_path)


def test_safetensors_that_are_cut_short_or_missing(tmp_path, refused):
    write_safetensors(tmp_path, "awq", shards=2)
    data = (shard := tmp_path / "model-1.safetensors").read_bytes()
    shard.write_bytes(data[:-9])
    refused(
        rf"model-1\.safetensors: tensor \S+ ends at byte {len(data)}, but the file is cut short", tmp_path
    )
    shard.write_bytes(data[:40])
    refused(r"model-1\.safetensors: the file is cut short", tmp_path)
    shard.unlink()
    refused(r"model-1\.safetensors: the file is missing, and it should hold tensor \S+", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../b"}}))
    refused(r"tensor a is said to be in \.\./b, which is outside the folder", tmp_path)


def test_bad_gguf_files(tmp_path, refused):
    data = (path := write_gguf(tmp_path / "m.gguf", small())).read_bytes()
    path.write_bytes(data[:-100])
    refused(r"m\.gguf: tensor output\.weight ends at byte \d+, but the file is cut short", path)
    path.write_bytes(data[:300])
    refused(r"m\.gguf: its GGUF header is damaged or cut short", path)
    kind = data.index(b"blk.1.ffn_up.weight") + len("blk.1.ffn_up.weight") + 4 + 2 * 8
    for number, name in [(16, "IQ2_XXS"), (200, "200")]:
        path.write_bytes(data[:kind] + bytes([number]) + data[kind + 1 :])
        refused(rf"m\.gguf: tensor blk\.1\.ffn_up\.weight has the type {name}, which is not one of", path)
    write_gguf(path, small(), metadata={"feed_forward_length": 128})
    refused(r"tensor blk\.0\.ffn_gate\.weight has shape \(96, 64\) but the config makes it \(128, 64\)", path)
    write_gguf(path, small(), metadata={"block_count": 3})
    refused(r"m\.gguf: tensor blk\.2\.attn_q\.weight is missing", path)
    write_gguf(path, small(), shard_tensors=8)
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    refused(r"m-00003-of-00003\.gguf: the file is missing", tmp_path / "m-00001-of-00003.gguf")
    shutil.copy(tmp_path / "m-00001-of-00003.gguf", path)
    refused(r"m\.gguf: its split\.no and split\.count are \(0, 3\)", path)


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder, a file or a name on the hub"):
        fuselet.load(tmp_path / "nothing")
    with pytest.raises(
        CheckpointError, match=r"config\.json: the file is missing, and no gguf_file is named"
    ):
        fuselet.load(tmp_path)
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        fuselet.load(tmp_path, dtype=torch.int8)
    with pytest.raises(ValueError, match="device is meta"):
        fuselet.load(tmp_path, device="meta")


def damaged(data, header, rng):
    data, at = bytearray(data), rng.randrange(header)
    digits = [n for n in range(header) if data[n] in b"0123456789"]
    match rng.randrange(5):
        case 0:
            del data[rng.choice([at, rng.randrange(len(data))]) :]
        case 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            data[at : at + 4] = rng.choice([b"\xff" * 4, bytes(4), rng.randbytes(4)])
        case 3 if digits:
            data[rng.choice(digits)] = rng.choice(b"0123456789-")
        case _:
            data[rng.randrange(len(data))] = rng.randrange(256)
    return data


def with_odd_value(tree, rng):
    """A JSON value, with one of its entries at any depth replaced."""
    if not isinstance(tree, dict) or not tree or rng.random() < 0.1:
        return rng.choice([None, 0, -1, 3, 1 << 40, 0.5, True, "x", [], {}, [0, 0]])
    key = (
        "quantization_config" if "quantization_config" in tree and rng.random() < 0.6 else rng.choice([*tree])
    )
    return tree | {key: with_odd_value(tree[key], rng)}


def fuzz(folder, scheme, seeds):
    """A damaged checkpoint is refused by name, or loads; and then a packed layer runs."""
    model = small(num_hidden_layers=1)
    if scheme == "gguf":
        location = path = write_gguf(folder / "m.gguf", model)
        header = path.read_bytes().index(b"output.weight", 2000) + 700
    else:
        write_safetensors(location := folder, scheme, model)
        header = int.from_bytes((path := folder / "model.safetensors").read_bytes()[:8], "little")
    files, refusals = {file: file.read_bytes() for file in folder.iterdir()}, 0
    for seed in seeds:
        rng, config = random.Random(seed), folder / "config.json"
        for file, data in files.items():
            file.write_bytes(data)
        if scheme != "gguf" and seed % 2:
            config.write_text(json.dumps(with_odd_value(json.loads(files[config]), rng)))
        else:
            path.write_bytes(damaged(files[path], header, rng))
        try:
            layer = fuselet.load(location).get_submodule("model.layers.0.mlp.down_proj")
        except CheckpointError as error:
            assert str(error).startswith(str(folder)), seed
            refusals += 1
        else:
            assert layer(torch.ones(96, dtype=layer.weight.dtype)).shape == (64,), seed
    return refusals


@pytest.mark.parametrize("scheme", ["gguf", "gptq", "int4", "nf4_nested"])
def test_random_damage(scheme, tmp_path):
    assert fuzz(tmp_path, scheme, range(30)) >= 6
