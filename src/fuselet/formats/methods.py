"""The formats of safetensors checkpoints, by the `quant_method` in their configs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from fuselet.formats import awq, compressed_tensors, gptq, nf4
from fuselet.formats.blocks import TYPES
from fuselet.formats.format import BadTensor, Format, Tensors, setting

Finder = Callable[[str, str, Tensors], Format | None]
"""From a layer's name, its class's name and its tensors, to its format, or None if it is not quantised."""


def blocks_config(formats: Mapping[str, Format]) -> dict[str, Any]:
    """Blocks have no public form in safetensors, so this one is fuselet's own."""
    return {"quant_method": "fuselet", "types": {name: type(each).__name__ for name, each in formats.items()}}


def _find_blocks(config: Mapping[str, Any], layer: str, kind: str, tensors: Tensors) -> Format | None:
    if (name := config["types"].get(layer)) is not None and name not in TYPES:
        raise BadTensor("weight", f"has the type {name}, which is not one of {', '.join(TYPES)}")
    return None if name is None else TYPES[name]()


_METHODS = {
    "gptq": gptq.find,
    "awq": awq.find,
    "compressed-tensors": compressed_tensors.find,
    "bitsandbytes": nf4.find,
    "fuselet": _find_blocks,
}


def finder(config: Mapping[str, Any]) -> Finder:
    default = "bitsandbytes" if "load_in_4bit" in config else None
    return functools.partial(_METHODS[setting(config, "quant_method", _METHODS, default)], config)
