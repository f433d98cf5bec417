"""The metadata and the tensors of a GGUF file, split or not, checked against its size."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from fuselet.formats.blocks import TYPES
from fuselet.integrations.checkpoints.folder import FileError, Folder, bad_tensor, blaming

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_LONGEST_KEPT = 4096


class Stored(NamedTuple):
    path: Path
    name: str
    type: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def read(self) -> Tensor:
        """Floats, or rows of bytes. It has a mapping of its own, whose pages go when the tensor does."""
        data = torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.offset, self.nbytes))
        return data.view(FLOATS.get(self.type, torch.uint8)).view(*self.shape[:-1], -1)

    def values(self) -> Tensor:
        """For a small tensor that does not stay packed."""
        if self.type in FLOATS:
            return self.read()
        return torch.from_numpy(gguf.dequantize(self.read().numpy(), gguf.GGMLQuantizationType[self.type]))


class Header(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    """An array of strings, or a long one of numbers, is given as its length."""
    tensors: dict[str, Stored]


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """`gguf` makes NumPy arrays for every token, which takes many seconds, and does not name a bad tensor."""

    def _get_field_parts(self, offset: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(offset, raw_type)
        data = memoryview(self.data)
        (kind, count), end = struct.unpack_from("<IQ", data, offset), offset + 12
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        elif count <= _LONGEST_KEPT:
            return super()._get_field_parts(offset, raw_type)
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return end - offset, [np.array([count], np.uint64)], [0], [gguf.GGUFValueType.UINT64]

    def _build_tensors(self, start: int, fields: Sequence[Any]) -> None:
        described = ((each.name, *each.parts[3:]) for each in fields)
        self.entries = [(name, dims.tolist(), kind.item(), at.item()) for name, dims, kind, at in described]


def read(folder: Folder, name: str) -> Header:
    names = [name]
    if split := _SHARD.fullmatch(name):
        names = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(max(int(split[2]), 1))]
    role = f"and it is one of {len(names)} shards" if split else "though it is the gguf_file"
    first, *others = [_read_one(path) for path in [folder.get(each, role) for each in names]]
    for number, (path, metadata, tensors) in enumerate([first, *others]):
        said = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if said != (number, len(names)):
            raise FileError(
                f"{path}: its split.no and split.count are {said}, which is not what its name says"
            )
        if number and (twice := first.tensors.keys() & tensors):
            raise bad_tensor(path, min(twice), "is in two shards")
        first.tensors.update(tensors)
    return first


def _read_one(path: Path) -> Header:
    with blaming(path, "its GGUF header is damaged or cut short"), np.errstate(over="raise"):
        reader = _Reader(path)
        metadata = {
            key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")
        }
        start, alignment, size = int(reader.data_offset), int(reader.alignment), len(reader.data)
    if reader.byte_order != "I":
        raise FileError(f"{path}: its byte order is not this machine's")
    tensors, end = {}, start
    for name, dims, number, offset in sorted(reader.entries, key=lambda entry: entry[3]):
        stored = _stored(path, name, tuple(reversed(dims)), number, start + offset)
        if name in tensors:
            raise bad_tensor(path, name, "is there twice")
        if offset % alignment or stored.offset < end:
            raise bad_tensor(
                path, name, f"starts at byte {stored.offset}, unaligned or inside another tensor"
            )
        tensors[name], end = stored, stored.offset + stored.nbytes
        if end > size:
            raise bad_tensor(path, name, f"ends at byte {end}, but the file is cut short at {size}")
    return Header(path, metadata, tensors)


def _stored(path: Path, name: str, shape: tuple[int, ...], number: int, offset: int) -> Stored:
    kind = next((each.name for each in gguf.GGMLQuantizationType if each == number), str(number))
    if kind not in FLOATS and kind not in TYPES:
        raise bad_tensor(
            path, name, f"has the type {kind}, which is not one of {', '.join([*FLOATS, *TYPES])}"
        )
    weights, nbytes = (
        (1, FLOATS[kind].itemsize) if kind in FLOATS else (TYPES[kind].weights, TYPES[kind].nbytes)
    )
    if not shape or 0 in shape or shape[-1] % weights:
        raise bad_tensor(path, name, f"has shape {shape}, whose rows are not whole blocks of {kind}")
    return Stored(path, name, kind, shape, offset, math.prod(shape) // weights * nbytes)
