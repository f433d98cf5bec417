"""`quantize`: packs a loaded model's linear layers in place."""

from __future__ import annotations

import collections
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fuselet.formats import compressed_tensors, methods, nf4
from fuselet.formats.blocks import Blocks
from fuselet.formats.format import BadTensor, Format
from fuselet.integrations import layers, peft
from fuselet.integrations.checkpoints import experts, trainable
from fuselet.integrations.patching import patch
from fuselet.nn.packed import PackedModule, pack_module, repack

_Model = TypeVar("_Model", bound=nn.Module)

_NAMES = ("int8", "int4", "nf4")


def quantize(model: _Model, format: str | Blocks) -> _Model:
    """Rounds the linear layers' weights to the nearest that `format` has, packs them, and patches the model.

    `format` is "int8", "int4", "nf4", or a `Blocks` of the caller's own. As is usual, the embedding, the
    output head and adapters stay as they are. `save_pretrained` then writes the format's public layout.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize: model is a {type(model).__name__} but must be a torch.nn.Module")
    if not isinstance(format, Blocks) and format not in _NAMES:
        raise ValueError(f"quantize: format is {format!r} but must be 'int8', 'int4', 'nf4' or a Blocks")
    root: Any = model
    root = root.get_base_model() if hasattr(root, "get_base_model") else root
    stacks = _stacks(root)
    chosen, ignored = _layers(root, stacks)
    formats = {name: _format_for(format, name, _matrix(module)) for name, module in chosen.items()}
    dtype = next(iter(chosen.values())).weight.dtype
    for name, unstacked in stacks.items():
        root.set_submodule(name, unstacked)
    with torch.inference_mode(False), torch.no_grad():
        for name, module in chosen.items():
            weight = _matrix(module)
            tensors, (outputs, inputs) = formats[name].quantize(weight), weight.shape
            packed = repack(formats[name], tensors, (outputs, inputs), weight.dtype, weight.device)
            pack_module(module, formats[name], tensors, packed)
    if hasattr(root, "save_pretrained"):
        if hasattr(root, "base_model_prefix") and not hasattr(root, root.base_model_prefix):
            # A base model may share its config with a model around it.
            prefix = root.base_model_prefix + "."
            formats |= {prefix + name: each for name, each in formats.items()}
            ignored += ["lm_head", *(prefix + name for name in ignored)]
        root.config.quantization_config = _config(format, formats, ignored, dtype)
    trainable.expand_modules_to_save()
    patch(model)
    return model


def _stacks(model: Any) -> dict[str, nn.Module]:
    """What replaces each stack of experts, unless an adapter changes its weights."""
    names = [name for name in experts.stacks(model) if name and not name.endswith(".base_layer")]
    parts = experts.saved_names(model) if names else experts.NAMES[0]
    return {name: experts.as_layers(model.get_submodule(name), parts) for name in names}


def _layers(model: Any, stacks: dict[str, nn.Module]) -> tuple[dict[str, Any], list[str]]:
    """Those to pack, and the names of the other linear layers. The names are as without adapters."""
    named = [*model.named_modules(), *(x for k, v in stacks.items() for x in v.named_modules(prefix=k))]
    owners = collections.Counter(id(each) for _, module in named for each in module.parameters(False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    adapted = [module for module in model.modules() if peft.is_adapter_layer(module)]
    skipped = {part for each in adapted for part in each.modules() if part is not each.base_layer}
    chosen, ignored = {}, []
    for name, module in named:
        if isinstance(module, PackedModule):
            raise ValueError(f"quantize: {name or 'the model'} is packed already")
        if module in skipped or not (isinstance(module, nn.Linear) or layers.is_conv1d(module)):
            continue
        # A subclass, or a layer whose weight is computed or shared, does more with it than multiply.
        is_plain = type(module) is nn.Linear or layers.is_conv1d(module)
        is_plain = is_plain and layers.has_plain_weights(module) and owners[id(module.weight)] == 1
        if is_plain and module.weight.numel() and module not in (head, getattr(head, "base_layer", None)):
            chosen[name.removesuffix(".base_layer")] = module
        else:
            ignored.append(name.removesuffix(".base_layer"))
    if not chosen:
        raise ValueError(f"quantize: the {type(model).__name__} has no plain linear layer to pack")
    return chosen, ignored


def _matrix(module: Any) -> Tensor:
    weight: Tensor = module.weight.detach()
    return weight.T if layers.is_conv1d(module) else weight


def _format_for(format: str | Blocks, name: str, weight: Tensor) -> Format:
    """It also checks the layer, so that a model is packed wholly or not at all."""
    if weight.is_meta or not torch.stack(weight.aminmax()).float().isfinite().all():
        raise ValueError(
            f"quantize: {name}.weight has {'no values' if weight.is_meta else 'NaN or infinity'}"
        )
    if isinstance(format, str):
        return (
            nf4.NF4() if format == "nf4" else compressed_tensors.for_rounding(int(format[3]), weight.shape[1])
        )
    try:
        format.specs((weight.shape[0], weight.shape[1]))
    except BadTensor as error:
        raise ValueError(f"quantize: {name}.{error}") from None
    return format


def _config(format: str | Blocks, formats: Any, ignored: list[str], dtype: torch.dtype) -> dict[str, Any]:
    if isinstance(format, Blocks):
        return methods.blocks_config(formats)
    return (
        nf4.config_of(dtype, ignored) if format == "nf4" else compressed_tensors.config_of(formats, ignored)
    )
