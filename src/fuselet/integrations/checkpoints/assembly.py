"""Builds a model with no weights, and fills it a layer at a time once all of the checkpoint is checked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from fuselet.formats.format import Format, Shape, Tensors
from fuselet.integrations import layers
from fuselet.integrations.checkpoints import trainable
from fuselet.integrations.checkpoints.folder import FileError, bad_tensor, blaming
from fuselet.nn.packed import PackedModule, pack_module, repack


class Contents(NamedTuple):
    """How to read what a checkpoint holds. What is read may be a view of the file, until it is dropped."""

    dense: dict[str, Callable[[], Tensor]]
    """By the name in the state dict."""
    packed: dict[str, tuple[Format, Callable[[], Tensors]]]
    """By the module's name."""


def model_class(config: Any) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def check_depth(path: Path, layer_count: Any, tensor_count: int) -> None:
    """Before anything loops over the layers."""
    if isinstance(layer_count, int) and layer_count > tensor_count:
        raise FileError(f"{path}: the config has {layer_count} layers, but there are {tensor_count} tensors")


def skeleton(config: Any, dtype: torch.dtype, path: Path) -> Any:
    with blaming(path, "its config makes no model"), torch.device("meta"):
        return model_class(config)._from_config(config, dtype=dtype)


def packed_shape(module: Any) -> Shape | None:
    """The outputs and inputs of a layer that can stay packed."""
    is_embedding = isinstance(module, nn.Embedding) and module.max_norm is None
    if not (is_embedding or isinstance(module, nn.Linear) or layers.is_conv1d(module)):
        return None
    rows, columns = module.weight.shape
    return (columns, rows) if layers.is_conv1d(module) else (rows, columns)


def _tied_names(model: nn.Module) -> list[list[str]]:
    """All the names of each of the state dict's tensors."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return list(names.values())


def _is_packed(name: str, contents: Contents) -> bool:
    return name.endswith(".weight") and name.removesuffix(".weight") in contents.packed


def check_whole(
    model: nn.Module, contents: Contents, path: Path, spelling: Callable[[str], str] = str
) -> None:
    for names in _tied_names(model):
        if not any(name in contents.dense or _is_packed(name, contents) for name in names):
            raise bad_tensor(path, spelling(names[0]), "is missing, though the config has it")


def fill(model: Any, contents: Contents, device: torch.device) -> None:
    _compute_buffers(model, device)
    dtype, groups = model.dtype, _tied_names(model)
    # The largest first: while a tensor is repacked, its bytes in the file count as the process's memory too.
    groups.sort(key=lambda names: -model.get_parameter_or_buffer(names[0]).numel())
    in_float32 = {*(model._keep_in_fp32_modules_strict or ())}
    in_float32.update((model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ())
    for names in transformers.utils.logging.tqdm(groups, desc="Loading weights"):
        given = [name for name in names if name in contents.dense or _is_packed(name, contents)]
        for name in given:
            if name in contents.dense:
                is_wide = any(f".{part}." in f".{name}." for part in in_float32)
                _set_dense(model, name, contents.dense[name](), device, is_wide)
            else:
                format, read = contents.packed[name.removesuffix(".weight")]
                module, tensors = _owner(model, name)[0], read()
                shape = packed_shape(module)
                assert shape is not None
                pack_module(module, format, tensors, repack(format, tensors, shape, dtype, device))
                del tensors
        for name in names:
            _tie(model, name, given[0], is_given=name in given)
    trainable.expand_modules_to_save()
    model.eval()


def _owner(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, own = name.rpartition(".")
    return model.get_submodule(path), own


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Those that no checkpoint holds, such as rotary frequencies."""
    saved = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in saved:
            setattr(*_owner(model, name), torch.empty_like(buffer, device=device))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()


def _set_dense(model: nn.Module, name: str, tensor: Tensor, device: torch.device, is_wide: bool) -> None:
    old = getattr(*_owner(model, name))
    new = torch.empty(old.shape, dtype=torch.float32 if is_wide else old.dtype, device=device).copy_(tensor)
    setattr(
        *_owner(model, name), nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    )


def _tie(model: Any, name: str, source: str, *, is_given: bool) -> None:
    """A tensor that the checkpoint has apart is tied only if it is the same."""
    if name == source:
        return
    (module, own), (other, theirs) = _owner(model, name), _owner(model, source)
    mine, shared = getattr(module, own), getattr(other, theirs)
    if isinstance(shared, Tensor) and (not is_given or (isinstance(mine, Tensor) and mine.equal(shared))):
        setattr(module, own, shared)
        return
    if is_given:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    else:
        assert isinstance(other, PackedModule)
        pack_module(module, other.format, other.kept, shared).is_tied = True
    # transformers can tie only parameters.
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part._tied_weights_keys, part.all_tied_weights_keys = None, {}
