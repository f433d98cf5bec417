"""AWQ: codes and zero points of 4 bits, packed along the outputs in an interleaved order."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fuselet.formats import format as base
from fuselet.formats.bits import as_bytes, bit_fields, join_fields
from fuselet.formats.format import SCALE_DTYPES, BadTensor, Format, Shape, Spec, Tensors, setting
from fuselet.ops.packed.layout import Groups


def _rows(words: Tensor, rows: range) -> Tensor:
    """A word holds outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    fields = bit_fields(as_bytes(words[:, rows.start // 8 : rows.stop // 8].T), 4)
    return torch.unflatten(fields, 1, (-1, 2, 4)).permute(0, 3, 2, 1).flatten(0, 2)


def _words(rows: Tensor) -> Tensor:
    return join_fields(rows.unflatten(0, (-1, 4, 2)).permute(3, 0, 2, 1).flatten(1), 4, torch.int32)


@dataclasses.dataclass(frozen=True)
class AWQ(Format):
    group: int | None

    def specs(self, shape: Shape) -> dict[str, Spec]:
        (outputs, inputs), groups = shape, base.count_groups(shape[1], self.group)
        if outputs % 8:
            raise BadTensor("qweight", f"packs outputs by eights, but the config gives the layer {outputs}")
        return {
            "qweight": Spec([torch.int32], (inputs, outputs // 8)),
            "qzeros": Spec([torch.int32], (groups, outputs // 8)),
            "scales": Spec(SCALE_DTYPES, (groups, outputs)),
        }

    def unpack(self, tensors: Tensors, shape: Shape, rows: range) -> Groups:
        codes, zeros = _rows(tensors["qweight"], rows), _rows(tensors["qzeros"], rows)
        return Groups(codes, 4, tensors["scales"][:, rows.start : rows.stop].T, zeros, group=self.group)

    def pack(self, groups: Groups) -> dict[str, Tensor]:
        assert isinstance(groups.zero, Tensor)
        scales = groups.scales.T.contiguous()
        return {"qweight": _words(groups.codes), "qzeros": _words(groups.zero), "scales": scales}


def find(config: Mapping[str, Any], layer: str, kind: str, tensors: Tensors) -> Format | None:
    if "qweight" not in tensors:
        return None
    setting(config, "bits", [4])
    setting(config, "zero_point", [True], True)
    for key in ("version", "format", "checkpoint_format"):
        setting(config, key, ["gemm"], "gemm")
    return AWQ(base.group_size(config))
