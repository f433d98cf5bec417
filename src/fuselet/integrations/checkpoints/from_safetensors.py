"""Reads a folder of a config and safetensors files."""

from __future__ import annotations

import functools
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from fuselet.formats import methods
from fuselet.formats.format import BadTensor
from fuselet.integrations.checkpoints import assembly, experts
from fuselet.integrations.checkpoints.assembly import Contents
from fuselet.integrations.checkpoints.folder import FileError, Folder, bad_tensor, blaming, read_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Buffers that models once saved, and the scales of a quantised cache.
_UNUSED = r"\.(inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias|[qkv]_scale|[qkv]_zero_point)$"
# Entries by which a config could have transformers fetch code or unpickle a file.
_UNSAFE = re.compile(r"_?(attn|experts)_implementation.*|auto_map|transformers_weights|fusion_config")


class _Stored(NamedTuple):
    path: Path
    name: str
    view: Tensor
    """For checks, which touch few of its pages."""

    def read(self) -> Tensor:
        """Through a mapping of its own, whose pages go when the tensor does."""
        with safetensors.safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)  # type: ignore[no-any-return]


def load(folder: Folder, device: torch.device, dtype: torch.dtype | None) -> Any:
    path = folder.get("config.json", "and no gguf_file is named")
    stored, listing = _tensors(folder)
    settings = _without_unsafe(read_json(path))
    quantization = settings.pop("quantization_config", None)
    if quantization is None and (older := folder.find("quantize_config.json")):
        quantization = {"quant_method": "gptq", **read_json(older)}
    for own in (settings, settings.get("text_config")):
        assembly.check_depth(path, own.get("num_hidden_layers") if isinstance(own, dict) else 0, len(stored))
    with blaming(path, "it is no config of a model that transformers has"):
        if settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise FileError(
                f"{path}: model_type {settings.get('model_type')!r} is not one of transformers' own"
            )
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    config.name_or_path = folder.name
    floats = (each.view.dtype for each in stored.values() if each.view.is_floating_point())
    dtype = dtype or config.dtype or next((each for each in floats if each.itemsize > 1), torch.float32)
    model = assembly.skeleton(config, dtype, path)
    if quantization is None:
        model = _unquantized(model, stored, listing, dtype).to(device)
    else:
        contents = _contents(model, stored, quantization, path)
        assembly.check_whole(model, contents, listing)
        del stored, floats
        assembly.fill(model, contents, device)
        model.config.quantization_config = quantization
    if model.can_generate() and (path := folder.find("generation_config.json")):  # type: ignore[assignment]
        with blaming(path):
            model.generation_config = transformers.GenerationConfig.from_dict(read_json(path))
    return model


def _without_unsafe(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_unsafe(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not _UNSAFE.fullmatch(key)
    }


def _tensors(folder: Folder) -> tuple[dict[str, _Stored], Path]:
    """By their names in the files; and the file that lists them."""
    if (single := folder.find(_SINGLE)) is not None:
        return _in_file(single), single
    index = folder.find(_INDEX) or folder.get(_SINGLE, "and pickled weights are never read")
    with blaming(index):
        homes = dict(read_json(index)["weight_map"])
        shards: dict[str, dict[str, _Stored]] = {}
        for name, file in homes.items():
            if file not in shards and Path(file).name != file:
                raise bad_tensor(index, name, f"is said to be in {file}, which is outside the folder")
            if file not in shards:
                shards[file] = _in_file(folder.get(file, f"and it should hold tensor {name}"))
            if name not in shards[file]:
                raise bad_tensor(Path(folder.name, file), name, f"is missing, though {_INDEX} puts it here")
    return {name: shards[file][name] for name, file in homes.items()}, index


def _in_file(path: Path) -> dict[str, _Stored]:
    try:
        with blaming(path), safetensors.safe_open(path, "pt") as file:
            return {name: _Stored(path, name, file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    except FileError as error:
        raise _cut_tensor(path) or error from error.__cause__


def _cut_tensor(path: Path) -> FileError | None:
    """safetensors refuses a file that is cut short, but does not say where."""
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(start - 8, size, 1 << 27)))
        ends = {
            name: start + each["data_offsets"][1] for name, each in header.items() if name != "__metadata__"
        }
        end, name = min((end, name) for name, end in ends.items() if end > size)
    except (ValueError, TypeError, LookupError, AttributeError):
        return (
            FileError(f"{path}: the file is cut short, or its header's length is wrong")
            if size < start
            else None
        )
    return bad_tensor(path, name, f"ends at byte {end}, but the file is cut short at {size}")


def _renamed(model: Any, stored: Mapping[str, _Stored]) -> dict[str, _Stored]:
    """By the model's names, which differ where transformers has changed them or the file has no head."""
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    prefix = "" if model.base_model is model else model.base_model_prefix + "."
    own = {name.partition(".")[0] for name in model.state_dict()}
    names = (rename_source_key(name, rules, [])[0] for name in stored)
    return {
        name if name.partition(".")[0] in own else prefix + name: x for name, x in zip(names, stored.values())
    }


def _check_dense(stored: _Stored, wanted: Tensor) -> None:
    path, name, view = stored
    if view.shape != wanted.shape:
        raise bad_tensor(
            path, name, f"has shape {tuple(view.shape)} but the config makes it {tuple(wanted.shape)}"
        )
    if wanted.is_floating_point() and not (view.is_floating_point() and view.itemsize > 1):
        raise bad_tensor(path, name, f"is {view.dtype}, but the config does not say how it is quantised")


def _unquantized(empty: Any, stored: Mapping[str, _Stored], listing: Path, dtype: torch.dtype) -> Any:
    """transformers knows how to merge and split its models' tensors. It gets those, and not the folder."""
    wanted = empty.state_dict()
    for name, each in _renamed(empty, stored).items():
        if name in wanted:
            _check_dense(each, wanted[name])
    state = {name: each.view for name, each in stored.items()}
    with blaming(listing, "its tensors do not fit the config"):
        model, report = type(empty).from_pretrained(
            None, config=empty.config, state_dict=state, dtype=dtype, output_loading_info=True
        )
    if report["missing_keys"]:
        raise bad_tensor(listing, min(report["missing_keys"]), "is missing, though the config has it")
    model.name_or_path = model.config.name_or_path = empty.config.name_or_path
    return model


def _contents(model: Any, stored: Mapping[str, _Stored], quantization: Any, config_path: Path) -> Contents:
    with blaming(config_path, "its quantization_config cannot be used"):
        find = methods.finder(quantization)
    left = _renamed(model, stored)
    for name in experts.stacks(model):
        for names in experts.NAMES:
            if any(key.startswith(f"{name}.0.{names[0]}.") for key in left):
                experts.unstack(model, name, names)
                break
    contents, modules = Contents({}, {}), dict(model.named_modules())
    for layer, own in _by_layer(left, modules).items():
        module, views, first = modules[layer], {name: each.view for name, each in own.items()}, min(own)
        shape, kind = (
            assembly.packed_shape(module),
            "Embedding" if isinstance(module, nn.Embedding) else "Linear",
        )
        assert shape is not None
        with blaming(config_path, f"its quantization_config cannot be used for {layer}"):
            try:
                if format := find(layer, kind, views):
                    format.check(views, shape)
            except BadTensor as error:
                path, name, _ = own.get(error.name, own[first])
                name = name if error.name in own else name.removesuffix(first) + error.name
                raise bad_tensor(path, name, error.cause) from None
        if format:
            used = {name: left.pop(f"{layer}.{name}") for name in {*format.specs(shape), *format.kept}}
            contents.packed[layer] = format, functools.partial(_read_all, _without_views(used))
            _drop_spare_bias(module, f"{layer}.bias", left)
    wanted, ignored = model.state_dict(), [_UNUSED, *(model._keys_to_ignore_on_load_unexpected or ())]
    for name, each in left.items():
        if name in wanted and name.removesuffix(".weight") not in contents.packed:
            _check_dense(each, wanted[name])
            contents.dense[name] = each._replace(view=torch.empty(0)).read
        elif not any(re.search(pattern, name) for pattern in ignored):
            raise bad_tensor(each.path, each.name, "has no place in the model that the config describes")
    return contents


def _by_layer(
    stored: Mapping[str, _Stored], modules: Mapping[str, nn.Module]
) -> dict[str, dict[str, _Stored]]:
    """The tensors of each layer that can stay packed. Their own names may have dots in them."""
    found: dict[str, dict[str, _Stored]] = defaultdict(dict)
    for name, each in stored.items():
        layer = name
        while layer not in modules:
            layer = layer.rpartition(".")[0]
        if layer != name and assembly.packed_shape(modules[layer]):
            found[layer][name[len(layer) + 1 :]] = each
    return found


def _drop_spare_bias(module: Any, name: str, left: dict[str, _Stored]) -> None:
    """AutoGPTQ gave every layer a bias, of zeros if it had none."""
    if name in left and getattr(module, "bias", True) is None and not left[name].view.float().any():
        del left[name]


def _without_views(stored: Mapping[str, _Stored]) -> dict[str, _Stored]:
    return {name: each._replace(view=torch.empty(0)) for name, each in stored.items()}


def _read_all(stored: Mapping[str, _Stored]) -> dict[str, Tensor]:
    return {name: each.read() for name, each in stored.items()}
