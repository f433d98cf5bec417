"""bitsandbytes' NF4 and FP4: a table of 16 levels, in blocks that run on from row to row."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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

# Quantiles of the normal distribution, from the QLoRA paper.
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
_STATE = "weight.quant_state.bitsandbytes__"


def _swapped(data: Tensor) -> Tensor:
    """The first of two weights is in the high nibble."""
    return data >> 4 | data << 4


@dataclasses.dataclass(frozen=True)
class NF4(Format):
    block: int = 64
    nested_block: int | None = None
    """With double quantisation, so many blocks' scales are bytes that share a scale of their own."""
    storage: torch.dtype = torch.uint8
    kind: str = "nf4"

    @property
    def kept(self) -> tuple[str, ...]:  # type: ignore[override]
        nested = ("weight.absmax", "weight.nested_absmax", "weight.nested_quant_map")
        return ("weight.quant_map", _STATE + self.kind, *(nested if self.nested_block else ()))

    def specs(self, shape: Shape) -> dict[str, Spec]:
        count, floats = math.prod(shape), [torch.float32]
        blocks = -(-count // self.block)
        found = {
            "weight": Spec([self.storage], (-(-count // (2 * self.storage.itemsize)), 1)),
            "weight.absmax": Spec([torch.uint8] if self.nested_block else floats, (blocks,)),
            "weight.quant_map": Spec(floats, (16,)),
        }
        if self.nested_block:
            found["weight.nested_absmax"] = Spec(floats, (-(-blocks // self.nested_block),))
            found["weight.nested_quant_map"] = Spec(floats, (256,))
        return found

    def check(self, tensors: Tensors, shape: Shape) -> None:
        name, state = _STATE + self.kind, _state(tensors, self.kind)
        if state.get("shape") != list(shape):
            raise BadTensor(name, f"gives the shape {state.get('shape')} but the config makes it {shape}")
        if (state.get("blocksize"), state.get("nested_blocksize")) != (self.block, self.nested_block):
            raise BadTensor(name, f"gives other blocks than the layer's {self.block} and {self.nested_block}")
        if self.nested_block and type(state.get("nested_offset")) not in (int, float):
            raise BadTensor(name, "has no nested_offset")
        super().check(tensors, shape)
        if not tensors["weight.quant_map"].isfinite().all():
            raise BadTensor("weight.quant_map", "has levels that are not finite")

    def unpack(self, tensors: Tensors, shape: Shape, rows: range) -> Groups:
        start, stop, absmax = rows.start * shape[1], rows.stop * shape[1], tensors["weight.absmax"]
        data = as_bytes(tensors["weight"].flatten())[start // 2 : -(-stop // 2)]
        codes = bit_fields(_swapped(data), 4)[: stop - start].view(len(rows), -1)
        # A group is a stretch that crosses neither a row's end nor a block's.
        blocks = torch.arange(start, stop, math.gcd(shape[1], self.block), device=absmax.device) // self.block
        scales = absmax[blocks]
        if self.nested_block:
            shared = tensors["weight.nested_absmax"][blocks // self.nested_block]
            offset = _state(tensors, self.kind)["nested_offset"]
            scales = tensors["weight.nested_quant_map"][scales.long()] * shared + offset
        return Groups(codes, 4, scales.view(len(rows), -1), table=tensors["weight.quant_map"].tolist())

    def pack(self, groups: Groups) -> dict[str, Tensor]:
        codes = F.pad(groups.codes.flatten(), (0, groups.codes.numel() % 2), value=_LEVELS.index(0))
        data = _swapped(join_fields(codes, 4, self.storage).view(torch.uint8)).view(self.storage)
        in_block = self.block // math.gcd(groups.codes.shape[1], self.block)
        return {"weight": data[:, None], "weight.absmax": groups.scales.flatten()[::in_block].contiguous()}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """Without double quantisation."""
        count, levels = weight.numel(), torch.tensor(_LEVELS, dtype=torch.float32, device=weight.device)
        blocks = F.pad(weight.float().flatten(), (0, -count % self.block)).view(-1, self.block)
        absmax = blocks.abs().amax(1, keepdim=True)
        scaled = blocks / absmax.where(absmax > 0, 1)
        codes = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8)
        dtype = str(weight.dtype).removeprefix("torch.")
        state = {"quant_type": "nf4", "blocksize": self.block, "dtype": dtype, "shape": list(weight.shape)}
        return {
            "weight": _swapped(join_fields(codes.flatten()[: count + count % 2], 4))[:, None],
            "weight.absmax": absmax.flatten(),
            "weight.quant_map": levels,
            _STATE + "nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
        }


def _state(tensors: Tensors, kind: str) -> dict[str, Any]:
    name = _STATE + kind
    if name not in tensors:
        raise BadTensor(name, "is missing")
    try:
        return dict(json.loads(bytes(tensors[name].tolist())))
    except (ValueError, TypeError) as error:
        raise BadTensor(name, f"is not a JSON object: {error}") from None


def config_of(dtype: torch.dtype, ignored: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."),
        "llm_int8_skip_modules": ignored,
    }


def find(config: Mapping[str, Any], layer: str, kind: str, tensors: Tensors) -> Format | None:
    setting(config, "load_in_8bit", [False], False)
    levels = setting(config, "bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")
    if not any(name.startswith("weight.") for name in tensors):
        return None
    state = _state(tensors, levels)
    try:
        block = setting(state, "blocksize", POSITIVE)
        nested = setting(state, "nested_blocksize", POSITIVE) if "nested_blocksize" in state else None
    except CheckpointError as error:
        raise BadTensor(_STATE + levels, f"is wrong: {error}") from None
    storage = tensors["weight"].dtype if "weight" in tensors else None
    return NF4(block, nested, storage if storage in SCALE_DTYPES else torch.uint8, levels)
