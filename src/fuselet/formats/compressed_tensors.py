"""compressed-tensors: signed integers, packed into words or not, and float8."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fuselet.formats import format as base
from fuselet.formats.bits import as_bytes, bit_fields, join_fields
from fuselet.formats.format import (
    POSITIVE,
    SCALE_DTYPES,
    BadTensor,
    CheckpointError,
    Format,
    Shape,
    Spec,
    Tensors,
    setting,
)
from fuselet.ops.packed.layout import Groups

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# Activations are not quantised, so their scales are only carried along.
_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")


@dataclasses.dataclass(frozen=True)
class CompressedTensors(Format):
    """A scale serves `height` outputs by `group` inputs. None stands for all of them."""

    bits: int
    group: int | None
    height: int | None = 1
    is_symmetric: bool = True
    is_packed: bool = True
    """In words, with half the range added to each number."""
    is_float8: bool = False
    extras: tuple[str, ...] = ()

    @property
    def kept(self) -> tuple[str, ...]:  # type: ignore[override]
        shared = ("weight_scale", "weight_zero_point")[: 2 - self.is_symmetric] * (self.height != 1)
        return (*shared, *["weight_shape"] * self.is_packed, *self.extras)

    def specs(self, shape: Shape) -> dict[str, Spec]:
        outputs, inputs = shape
        rows, groups = base.count_groups(outputs, self.height), base.count_groups(inputs, self.group)
        grid = (1,) if self.height is None else (rows, groups)
        found = {"weight_scale": Spec(SCALE_DTYPES, grid)}
        if self.is_packed:
            found["weight_packed"] = Spec([torch.int32], (outputs, -(-inputs * self.bits // 32)))
            found["weight_shape"] = Spec([torch.int64, torch.int32], (2,))
        else:
            found["weight"] = Spec([torch.float8_e4m3fn if self.is_float8 else torch.int8], shape)
        if not self.is_symmetric:
            words = Spec([torch.int32], (-(-rows * self.bits // 32), groups))
            found["weight_zero_point"] = words if self._packs_zeros else Spec([torch.int8], grid)
        if "weight_g_idx" in self.extras:
            found["weight_g_idx"] = Spec([torch.int32, torch.int64], (inputs,))
        return found

    @property
    def _packs_zeros(self) -> bool:
        return self.is_packed and self.height == 1

    def check(self, tensors: Tensors, shape: Shape) -> None:
        super().check({name: x.reshape(1) if x.dim() == 0 else x for name, x in tensors.items()}, shape)
        if self.is_packed and (said := tuple(tensors["weight_shape"].tolist())) != shape:
            raise BadTensor("weight_shape", f"says {said} but the config makes it {shape}")
        if (index := _group_index(tensors)) is not None:
            base.check_group_index("weight_g_idx", index, self.group)

    def unpack(self, tensors: Tensors, shape: Shape, rows: range) -> Groups:
        part, scales = slice(rows.start, rows.stop), torch.atleast_2d(tensors["weight_scale"])
        own = torch.arange(rows.start, rows.stop, device=scales.device) // (self.height or shape[0])
        bits = self.bits if self.is_packed else 8
        zero: Any = 0 if self.is_float8 else 1 << bits - 1
        if self.is_packed:
            codes = bit_fields(as_bytes(tensors["weight_packed"][part]), bits)[:, : shape[1]]
        else:
            codes = as_bytes(tensors["weight"][part]) ^ zero
        if not self.is_symmetric and self._packs_zeros:
            zero = bit_fields(as_bytes(tensors["weight_zero_point"].T), bits)[:, part].T
        elif not self.is_symmetric:
            zero = torch.atleast_2d(tensors["weight_zero_point"])[own].view(torch.uint8) + zero
        index = base.reordering(_group_index(tensors), self.group)
        return Groups(
            codes, bits, scales[own], zero, is_float8=self.is_float8, group=self.group, group_index=index
        )

    def pack(self, groups: Groups) -> dict[str, Tensor]:
        found, zeros = {"weight_scale": groups.scales}, groups.zero
        if self.is_packed:
            found["weight_packed"] = join_fields(groups.codes, self.bits, torch.int32)
        elif self.is_float8:
            found["weight"] = groups.codes.view(torch.float8_e4m3fn)
        else:
            found["weight"] = (groups.codes ^ 128).view(torch.int8)
        if isinstance(zeros, Tensor) and self._packs_zeros:
            found["weight_zero_point"] = join_fields(zeros.T, self.bits, torch.int32).T.contiguous()
        elif isinstance(zeros, Tensor):
            found["weight_zero_point"] = (zeros ^ 128).view(torch.int8)
        return found

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """For packed integers, whose groups divide a row."""
        values, top = weight.float().unflatten(1, (-1, self.group or weight.shape[1])), (1 << self.bits) - 1
        low, high = values.amin(2, keepdim=True).clamp(max=0), values.amax(2, keepdim=True).clamp(min=0)
        step = torch.maximum(-low, high) / (top // 2) if self.is_symmetric else high / top - low / top
        dtype = weight.dtype if weight.dtype in SCALE_DTYPES else torch.float32
        kind = torch.finfo(dtype)
        scales = step.clamp(min=kind.tiny * kind.eps if dtype == torch.float16 else kind.tiny).to(dtype)
        zeros: Any = top // 2 + 1 if self.is_symmetric else (-low / scales).round().clamp(max=top)
        codes = (values / scales).round_().add_(zeros).clamp_(0, top).to(torch.uint8).flatten(1)
        zeros = zeros if self.is_symmetric else zeros[..., 0].to(torch.uint8)
        tensors = self.pack(Groups(codes, self.bits, scales[..., 0], zeros))
        return tensors | {"weight_shape": torch.tensor(weight.shape)}


def _group_index(tensors: Tensors) -> Tensor | None:
    """One that was never filled in holds -1 throughout."""
    index = tensors.get("weight_g_idx")
    return None if index is None or bool((index == -1).all()) else index


def for_rounding(bits: int, inputs: int) -> CompressedTensors:
    """8 bits with a scale for each row; or 4 with zero points, in the largest usual group that divides it."""
    if bits == 8:
        return CompressedTensors(8, None)
    return CompressedTensors(4, next((n for n in (128, 64, 32) if inputs % n == 0), None), is_symmetric=False)


def config_of(layers: Mapping[str, CompressedTensors], ignored: list[str]) -> dict[str, Any]:
    """For the formats of `for_rounding`. The commonest is that of every linear layer that no other names."""
    names: dict[CompressedTensors, list[str]] = {}
    for name, own in layers.items():
        names.setdefault(own, []).append(name)
    groups = {
        f"group_{number}": {
            "targets": names[own] if number else ["Linear"],
            "format": "pack-quantized",
            "weights": {
                "type": "int",
                "num_bits": own.bits,
                "symmetric": own.is_symmetric,
                "strategy": "group" if own.group else "channel",
                "group_size": own.group,
            },
        }
        for number, own in enumerate(sorted(names, key=lambda own: -len(names[own])))
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
    }


def _scheme(config: Mapping[str, Any], layer: str, kind: str) -> Any:
    """A target that names the layer comes before a pattern, and a pattern before a class."""
    targets = {target: group for group in config["config_groups"].values() for target in group["targets"]}
    patterns = (each for each in sorted(targets) if each.startswith("re:") and re.match(each[3:], layer))
    found = next((targets[target] for target in (layer, *patterns, kind) if target in targets), None)
    if not found or not found.get("weights"):
        raise BadTensor("weight_scale", "belongs to a layer that no group of the config quantises")
    return found


def find(config: Mapping[str, Any], layer: str, kind: str, tensors: Tensors) -> Format | None:
    if (
        config.get("transform_config")
        or (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    ):
        raise CheckpointError("it has transforms or sparse storage, which are not supported")
    is_whole = "weight" in tensors and tensors["weight"].element_size() > 1
    if "weight_packed" not in tensors and (is_whole or "weight" not in tensors):
        return None
    scheme = _scheme(config, layer, kind)
    layout, weights = (
        setting(scheme if scheme.get("format") else config, "format", _LAYOUTS),
        scheme["weights"],
    )
    is_float8, is_packed = setting(weights, "type", ("int", "float"), "int") == "float", layout == _LAYOUTS[0]
    bits = setting(weights, "num_bits", [8] if is_float8 else (2, 4, 8), 8)
    is_symmetric = setting(weights, "symmetric", [True] if is_float8 else (True, False), True)
    if is_float8 and is_packed:
        raise CheckpointError("it packs floats into words, which is not supported")
    strategy = setting(weights, "strategy", ("tensor", "channel", "group", "block"))
    height, group = None if strategy == "tensor" else 1, None
    if strategy == "group":
        group = base.group_size(weights)
    elif strategy == "block":
        sides = weights["block_structure"]
        height, group = (setting({"block_structure": side}, "block_structure", POSITIVE) for side in sides)
    extras = tuple(name for name in ("weight_g_idx", *_OF_ACTIVATIONS) if name in tensors)
    return CompressedTensors(bits, group, height, is_symmetric, is_packed, is_float8, extras)
