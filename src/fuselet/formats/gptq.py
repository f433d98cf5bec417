"""GPTQ: codes packed along the inputs, zero points along the outputs, and a group for each input."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fuselet.formats import format as base
from fuselet.formats.bits import as_bytes, bit_fields, join_fields
from fuselet.formats.format import SCALE_DTYPES, Format, Shape, Spec, Tensors, setting
from fuselet.ops.packed.layout import Groups


@dataclasses.dataclass(frozen=True)
class GPTQ(Format):
    bits: int
    group: int | None
    is_first_version: bool = True
    """Its files store each word of zero points less a one in every field."""
    kept: tuple[str, ...] = ("g_idx",)

    @property
    def _ones(self) -> int:
        return self.is_first_version * (0xFFFFFFFF // ((1 << self.bits) - 1))

    def specs(self, shape: Shape) -> dict[str, Spec]:
        (outputs, inputs), groups = shape, base.count_groups(shape[1], self.group)
        return {
            "qweight": Spec([torch.int32], (-(-inputs * self.bits // 32), outputs)),
            "qzeros": Spec([torch.int32], (groups, -(-outputs * self.bits // 32))),
            "scales": Spec(SCALE_DTYPES, (groups, outputs)),
            **dict.fromkeys(self.kept, Spec([torch.int32, torch.int64], (inputs,))),
        }

    def check(self, tensors: Tensors, shape: Shape) -> None:
        super().check(tensors, shape)
        for name in self.kept:
            base.check_group_index(name, tensors[name], self.group)

    def unpack(self, tensors: Tensors, shape: Shape, rows: range) -> Groups:
        part = slice(rows.start, rows.stop)
        codes = bit_fields(as_bytes(tensors["qweight"][:, part].T), self.bits)[:, : shape[1]]
        zeros = bit_fields(as_bytes(tensors["qzeros"] + self._ones), self.bits)[:, part].T
        index = base.reordering(tensors.get("g_idx"), self.group)
        return Groups(
            codes, self.bits, tensors["scales"][:, part].T, zeros, group=self.group, group_index=index
        )

    def pack(self, groups: Groups) -> dict[str, Tensor]:
        assert isinstance(groups.zero, Tensor)
        return {
            "qweight": join_fields(groups.codes, self.bits, torch.int32).T.contiguous(),
            "qzeros": join_fields(groups.zero.T, self.bits, torch.int32) - self._ones,
            "scales": groups.scales.T.contiguous(),
        }


def find(config: Mapping[str, Any], layer: str, kind: str, tensors: Tensors) -> Format | None:
    if "qweight" not in tensors:
        return None
    for pattern, own in (config.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("+:"), layer):
            config = {**config, **own}
            break
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = setting(config, key, ("gptq", "gptq_v2"), "gptq")
    setting(config, "is_marlin_format", [False], False)
    has_index = "g_idx" in tensors or config.get("desc_act")
    bits = setting(config, "bits", (2, 4, 8))
    return GPTQ(bits, base.group_size(config), version == "gptq", ("g_idx",) if has_index else ())
