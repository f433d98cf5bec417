"""The block types of GGUF files."""

from __future__ import annotations

import torch
from torch import Tensor

from fuselet.formats.bits import bit_fields, read
from fuselet.formats.blocks import Blocks
from fuselet.ops.packed.layout import Groups

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # doubled


def _negated(half: Tensor) -> Tensor:
    """K-quants subtract their mins."""
    return (read(half, torch.int16) ^ -0x8000).view(torch.float16)


def _less_32(low: Tensor, high: Tensor) -> Tensor:
    """Scales of 6 bits, from their low 4 and their high 2."""
    return (low | high << 4).view(torch.int8) - 32


def _with_k_scales(codes: Tensor, bits: int, blocks: Tensor) -> Groups:
    """Eight scales and mins of 6 bits take 12 bytes. The last four keep their top bits above the first."""
    scale, least, scales, mins, rest = blocks[:, :16].split([2, 2, 4, 4, 4], 1)
    return Groups(
        codes,
        bits,
        torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1),
        mins=torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4], 1),
        super_scales=read(scale),
        super_mins=_negated(least),
    )


class Q8_0(Blocks):
    weights, nbytes = 32, 34

    def decode(self, blocks: Tensor) -> Groups:
        scale, codes = blocks.split([2, 32], 1)
        return Groups(read(codes, torch.uint8) ^ 128, 8, read(scale), zero=128)


class Q4_0(Blocks):
    weights, nbytes = 32, 18

    def decode(self, blocks: Tensor) -> Groups:
        scale, codes = blocks.split([2, 16], 1)
        return Groups(bit_fields(codes, 4, 16), 4, read(scale), zero=8)


class Q4_1(Blocks):
    weights, nbytes = 32, 20

    def decode(self, blocks: Tensor) -> Groups:
        scale, least, codes = blocks.split([2, 2, 16], 1)
        return Groups(bit_fields(codes, 4, 16), 4, read(scale), mins=read(least))


class Q5_0(Blocks):
    weights, nbytes = 32, 22

    def decode(self, blocks: Tensor) -> Groups:
        scale, high, low = blocks.split([2, 4, 16], 1)
        return Groups(bit_fields(low, 4, 16) | bit_fields(high, 1) << 4, 5, read(scale), zero=16)


class Q5_1(Blocks):
    weights, nbytes = 32, 24

    def decode(self, blocks: Tensor) -> Groups:
        scale, least, high, low = blocks.split([2, 2, 4, 16], 1)
        return Groups(bit_fields(low, 4, 16) | bit_fields(high, 1) << 4, 5, read(scale), mins=read(least))


class Q2_K(Blocks):
    weights, nbytes = 256, 84

    def decode(self, blocks: Tensor) -> Groups:
        both, codes, scale, least = blocks.split([16, 64, 2, 2], 1)
        shared = {"super_scales": read(scale), "super_mins": _negated(least)}
        return Groups(bit_fields(codes, 2, 32), 2, both & 15, mins=both >> 4, **shared)  # type: ignore[arg-type]


class Q3_K(Blocks):
    weights, nbytes = 256, 110

    def decode(self, blocks: Tensor) -> Groups:
        high, low, low_scales, high_scales, scale = blocks.split([32, 64, 8, 4, 2], 1)
        codes = bit_fields(low, 2, 32) | bit_fields(high, 1, 32) << 2
        scales = _less_32(bit_fields(low_scales, 4, 8), bit_fields(high_scales, 2, 4))
        return Groups(codes, 3, scales, zero=4, super_scales=read(scale))


class Q4_K(Blocks):
    weights, nbytes = 256, 144

    def decode(self, blocks: Tensor) -> Groups:
        return _with_k_scales(bit_fields(blocks[:, 16:], 4, 32), 4, blocks)


class Q5_K(Blocks):
    weights, nbytes = 256, 176

    def decode(self, blocks: Tensor) -> Groups:
        _, high, low = blocks.split([16, 32, 128], 1)
        return _with_k_scales(bit_fields(low, 4, 32) | bit_fields(high, 1, 32) << 4, 5, blocks)


class Q6_K(Blocks):
    weights, nbytes = 256, 210

    def decode(self, blocks: Tensor) -> Groups:
        low, high, scales, scale = blocks.split([128, 64, 16, 2], 1)
        codes = bit_fields(low, 4, 64) | bit_fields(high, 2, 32) << 4
        return Groups(codes, 6, read(scales, torch.int8), zero=32, super_scales=read(scale))


class IQ4_NL(Blocks):
    weights, nbytes = 32, 18

    def decode(self, blocks: Tensor) -> Groups:
        scale, codes = blocks.split([2, 16], 1)
        return Groups(bit_fields(codes, 4, 16), 4, read(scale), table=_NONLINEAR)


class IQ4_XS(Blocks):
    weights, nbytes = 256, 136

    def decode(self, blocks: Tensor) -> Groups:
        scale, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], 1)
        scales = _less_32(bit_fields(low_scales, 4), bit_fields(high_scales, 2))
        return Groups(bit_fields(codes, 4, 16), 4, scales, table=_NONLINEAR, super_scales=read(scale))


class MXFP4(Blocks):
    weights, nbytes = 32, 17

    def decode(self, blocks: Tensor) -> Groups:
        """The scale is 2 ** (exponent - 128), which a bfloat16 holds. The two smallest are subnormal."""
        exponent, codes = blocks[:, :1].short(), blocks[:, 1:]
        scale = torch.where(exponent < 2, 32 << exponent, exponent - 1 << 7).view(torch.bfloat16)
        return Groups(bit_fields(codes, 4, 16), 4, scale, table=_E2M1)

    def encode(self, groups: Groups) -> Tensor:
        bits, (low, high) = groups.scales.view(torch.int16), groups.codes.chunk(2, 1)
        exponent = torch.where(bits < 128, bits >> 6, (bits >> 7) + 1)
        return torch.cat([exponent.to(torch.uint8), low | high << 4], 1)
