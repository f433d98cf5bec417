"""Matches a GGUF file's tensors to a transformers model's."""

from __future__ import annotations

import functools
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as conversions

from fuselet.formats import methods
from fuselet.formats.blocks import TYPES
from fuselet.integrations import layers
from fuselet.integrations.checkpoints import assembly, experts, gguf_config, gguf_file
from fuselet.integrations.checkpoints.assembly import Contents
from fuselet.integrations.checkpoints.folder import Folder, bad_tensor, blaming
from fuselet.integrations.checkpoints.gguf_file import FLOATS, Header, Stored


def load(folder: Folder, name: str, device: torch.device, dtype: torch.dtype | None) -> Any:
    header = gguf_file.read(folder, name)
    architecture = header.metadata.get("general.architecture")
    assembly.check_depth(header.path, header.metadata.get(f"{architecture}.block_count"), len(header.tensors))
    with blaming(header.path, "its metadata makes no config"):
        config = gguf_config.config_of(header)
    config.name_or_path = folder.name
    model = assembly.skeleton(config, dtype or _dtype(header), header.path)
    contents = _contents(model, header)
    assembly.fill(model, contents, device)
    if contents.packed:
        model.config.quantization_config = methods.blocks_config(
            {k: v[0] for k, v in contents.packed.items()}
        )
    ends = (header.metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    if len(ids := [*dict.fromkeys(end for end in ends if type(end) is int)]) > 1 and model.can_generate():
        model.generation_config.eos_token_id = ids
    return model


def _dtype(header: Header) -> torch.dtype:
    """Norms are float32 in every file."""
    kinds = {stored.type for stored in header.tensors.values()} - {"F32"}
    return torch.float32 if not kinds else torch.float16 if kinds == {"F16"} else torch.bfloat16


def _contents(model: Any, header: Header) -> Contents:
    architecture = header.metadata["general.architecture"]
    kind = conversions.TENSOR_PROCESSORS.get(architecture, conversions.TensorProcessor)
    processor = kind(config={**model.config.to_dict(), "hidden_size": model.config.hidden_size})
    with blaming(header.path, "transformers cannot name its tensors"):
        names = _names(model, processor, architecture)
    placed = _unstacked_experts(model, left := dict(header.tensors))
    for stored in left.values():
        if stored.name in names:
            placed[names[stored.name]] = stored
        elif stored.name not in gguf_config.ROTARY_TENSORS:
            raise bad_tensor(stored.path, stored.name, "has no place in the model that the config describes")
    contents, wanted = Contents({}, {}), model.state_dict()
    for name, stored in placed.items():
        if name not in wanted:
            raise bad_tensor(stored.path, stored.name, "holds experts of a kind that is not supported")
        layer, _, own = name.rpartition(".")
        module = model.get_submodule(layer)
        matrix = assembly.packed_shape(module) if own == "weight" else None
        shape = matrix or tuple(wanted[name].shape)
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            raise bad_tensor(
                stored.path, stored.name, f"has shape {stored.shape} but the config makes it {shape}"
            )
        if matrix and stored.type not in FLOATS and stored.shape[-1] == matrix[1]:
            read = functools.partial(_read_packed, stored._replace(shape=matrix), processor, module)
            contents.packed[layer] = TYPES[stored.type](), read
        elif matrix:
            contents.dense[name] = functools.partial(
                _read_matrix, stored._replace(shape=matrix), processor, module
            )
        else:
            contents.dense[name] = functools.partial(_read_other, stored, processor, shape)
    spellings = {ours: theirs for theirs, ours in names.items()}
    assembly.check_whole(model, contents, header.path, lambda name: spellings.get(name, name))
    return contents


def _names(model: Any, processor: Any, architecture: str) -> dict[str, str]:
    """The model's name for each of GGUF's, whose table knows some names only without the base's prefix.

    transformers would ask every submodule, and build the table anew for each, which takes seconds.
    """
    names: dict[str, str] = {}
    for part, prefix in ((model.base_model, model.base_model_prefix + "."), (model, "")):
        whole = types.SimpleNamespace(config=model.config, state_dict=part.state_dict, named_children=tuple)
        names |= conversions.get_gguf_hf_weights_map(
            whole, processor, architecture, qual_name=prefix * (part is not model)
        )
    return names


def _unstacked_experts(model: Any, left: dict[str, Stored]) -> dict[str, Stored]:
    """Takes the stacks of experts out of `left`, and gives each expert's matrices by the model's names."""
    placed = {}
    for name in experts.stacks(model):
        experts.unstack(model, name, experts.NAMES[0])
        count, layer = len(model.get_submodule(name)), next(filter(str.isdigit, name.split(".")))
        for part in experts.NAMES[0]:
            if stack := left.pop(f"blk.{layer}.ffn_{part.removesuffix('_proj')}_exps.weight", None):
                if len(stack.shape) != 3 or stack.shape[0] != count:
                    raise bad_tensor(stack.path, stack.name, f"has shape {stack.shape}, not {count} experts")
                one = stack._replace(shape=stack.shape[1:], nbytes=stack.nbytes // count)
                for number in range(count):
                    placed[f"{name}.{number}.{part}.weight"] = one._replace(
                        offset=one.offset + number * one.nbytes
                    )
    return placed


def _in_model_order(rows: Tensor, stored: Stored, processor: Any, module: Any) -> Tensor:
    """GGUF permutes the rows of q and k. To see how, transformers converts a matrix of row numbers."""
    if not stored.name.startswith("blk.") or "_exps" in stored.name or layers.is_conv1d(module):
        return rows
    numbers = np.broadcast_to(np.arange(len(rows), dtype=np.int32)[:, None], stored.shape)
    moved = processor.process(weights=numbers, name=stored.name).weights
    return rows if moved is numbers else rows[torch.tensor(moved.reshape(stored.shape)[:, 0])]


def _read_packed(stored: Stored, processor: Any, module: Any) -> dict[str, Tensor]:
    return {"weight": _in_model_order(stored.read(), stored, processor, module)}


def _read_matrix(stored: Stored, processor: Any, module: Any) -> Tensor:
    rows = _in_model_order(stored.values(), stored, processor, module)
    return rows.T if layers.is_conv1d(module) else rows


def _read_other(stored: Stored, processor: Any, shape: tuple[int, ...]) -> Tensor:
    values = processor.process(weights=stored.values().float().numpy(), name=stored.name).weights
    return torch.from_numpy(values).reshape(shape)
