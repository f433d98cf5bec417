"""Formats whose rows are blocks of bytes, each with its own codes and scales, as GGUF's are."""

from __future__ import annotations

import abc
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from fuselet.formats.bits import as_bytes
from fuselet.formats.format import BadTensor, Format, Shape, Spec, Tensors
from fuselet.ops.packed.layout import Groups

TYPES: dict[str, type[Blocks]] = {}
"""By class name, which is how a GGUF file's types are looked up."""

_SAMPLES = 128


class Blocks(Format):
    """A subclass gives its sizes and `decode`. Its only tensor is `weight`, with a row of bytes an output."""

    weights: ClassVar[int]
    """In a block."""
    nbytes: ClassVar[int]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        TYPES[cls.__name__] = cls

    @abc.abstractmethod
    def decode(self, blocks: Tensor) -> Groups:
        """From bytes of shape [blocks, nbytes], to `Groups` with a row for each block."""

    def encode(self, groups: Groups) -> Tensor:
        """The inverse of `decode`. It need not be written if that only moves and flips bits."""
        places, flips = (x.to(groups.codes.device) for x in _sources(type(self)))
        fields = _all_bytes(groups)
        blocks = flips.repeat(len(fields), 1)
        for bit, place in enumerate(places.T):
            blocks ^= (fields[:, place >> 3] >> (place & 7).to(torch.uint8) & 1) << bit
        return blocks

    def round(self, weights: Tensor) -> Groups:
        """For `quantize`: from float32 of shape [blocks, weights], to what `decode` would give."""
        raise TypeError(f"quantize: {type(self).__name__} can be read, but has no `round`")

    def specs(self, shape: Shape) -> dict[str, Spec]:
        if shape[1] % self.weights:
            name = type(self).__name__
            raise BadTensor("weight", f"has rows of {shape[1]}, but {name} has blocks of {self.weights}")
        return {"weight": Spec([torch.uint8], (shape[0], shape[1] // self.weights * self.nbytes))}

    def unpack(self, tensors: Tensors, shape: Shape, rows: range) -> Groups:
        blocks = tensors["weight"][rows.start : rows.stop].reshape(-1, self.nbytes)
        return _with_rows(self.decode(blocks), len(rows))

    def pack(self, groups: Groups) -> dict[str, Tensor]:
        blocks = self.encode(_with_rows(groups, groups.codes.numel() // self.weights))
        return {"weight": blocks.reshape(len(groups.codes), -1)}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return self.pack(_with_rows(self.round(weight.float().reshape(-1, self.weights)), len(weight)))


def _with_rows(groups: Groups, rows: int) -> Groups:
    return Groups._make(x.reshape(rows, -1) if isinstance(x, Tensor) else x for x in groups)


def _all_bytes(groups: Groups) -> Tensor:
    return torch.cat([*map(as_bytes, groups.arrays().present().values())], 1)


@functools.cache
def _sources(kind: type[Blocks]) -> tuple[Tensor, Tensor]:
    """For each bit of each byte of a block, the decoded bit that holds it; and which are flipped.

    It decodes random blocks, and matches the bits that agree, or disagree, in all of them.
    """
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (_SAMPLES, kind.nbytes), generator=generator, dtype=torch.uint8, device="cpu")
    stored, decoded = (
        torch.stack([(x >> bit & 1) * 2.0 - 1 for bit in range(8)], 2).flatten(1).double()
        for x in (blocks, _all_bytes(kind().decode(blocks)))
    )
    agreement = stored.T @ decoded
    best, places = agreement.abs().max(1)
    if (best < _SAMPLES).any():
        raise TypeError(f"{kind.__name__}: `decode` does more than move bits, so it needs an `encode`")
    is_flipped = (agreement.gather(1, places[:, None]) < 0).view(-1, 8)
    return places.view(-1, 8), sum(is_flipped[:, bit].to(torch.uint8) << bit for bit in range(8))  # type: ignore[return-value]
