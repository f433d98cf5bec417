"""Moves weights into the layout of `ir.packing` and out of it, and computes their values, in plain torch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import mmap
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.api.fuse import fuse_quietly
from fuselet.capture.primitives import pick_checked
from fuselet.ir.packing import RUN, TILE, Arrays, Encoding

_SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.uint8)
_HUGE_PAGE = 1 << 21

Pick = Callable[[Tensor, Tensor], Tensor]
"""Takes from an array, for some columns, the entries at these indices of its middle dim."""


class Groups(NamedTuple):
    """Rows of quantised weights. Each is `scale * (code - zero) + min`, or `scale * table[code] + min`.

    `codes` is uint8, of shape [rows, K]. The other tensors have shape [rows, groups], and divide K evenly.
    """

    codes: Tensor
    bits: int
    scales: Tensor
    zero: int | Tensor = 0
    """A tensor is uint8."""
    mins: Tensor | None = None
    table: Sequence[float] | None = None
    """For codes of up to 4 bits."""
    super_scales: Tensor | None = None
    """They multiply the scales of several groups, and `super_mins` their mins."""
    super_mins: Tensor | None = None
    is_float8: bool = False
    """Whether the codes are the bits of a float8_e4m3fn."""
    group: int | None = None
    """The weights in a group, if the last is short or there is a `group_index`."""
    group_index: Tensor | None = None
    """The group of each of K's positions, if they are not in order."""

    def arrays(self) -> Arrays:
        zeros = self.zero if isinstance(self.zero, Tensor) else None
        return Arrays(self.codes, self.scales, zeros, self.mins, self.super_scales, self.super_mins)


class Packing(NamedTuple):
    """A matrix as the kernels keep it. Its K is padded to whole groups and runs, and sorted by group."""

    in_features: int
    encoding: Encoding
    fingerprint: str
    """The encoding's `repr`. Of what it gives to torch, a trace guards text, but only an object's type."""
    arrays: Arrays
    dtype: torch.dtype
    """That of the model."""
    levels: Tensor | None = None
    """What each code stands for, if not a whole number."""
    order: Tensor | None = None
    """The input feature at each position, or `in_features` for padding. None if nothing moves."""
    places: Tensor | None = None
    """The position of each input feature."""


def interleave(chunks: Iterable[Groups], rows: int, dtype: torch.dtype, device: torch.device) -> Packing:
    """Of a matrix that comes in chunks of rows. All but the last are a multiple of `TILE`."""
    packing, tile = None, 0
    for groups in chunks:
        packing = packing or _empty(groups, rows, dtype, device)
        count = -(-len(groups.codes) // TILE)
        for name, source in groups.arrays().present().items():
            target, source = getattr(packing.arrays, name)[tile : tile + count], source.to(device)
            if name == "codes":
                source = source if packing.order is None else F.pad(source, (0, 1))[:, packing.order]
                source = _words(source.contiguous().view(torch.int32), packing.encoding)
            missing = 0, target.shape[1] - source.shape[1], 0, count * TILE - len(source)
            target.copy_((F.pad(source, missing) if any(missing) else source).unflatten(0, (count, TILE)).mT)
        tile += count
    assert packing is not None
    return packing


def _empty(groups: Groups, rows: int, dtype: torch.dtype, device: torch.device) -> Packing:
    encoding, features = _encoding(groups), groups.codes.shape[1]
    whole = math.lcm(RUN, encoding.group, encoding.super_group or 1)
    depth = -(-groups.scales.shape[1] * encoding.group // whole) * whole
    order = places = levels = None
    if groups.group_index is not None or depth != features:
        places = _places(groups.group_index, features, encoding.group).to(device)
        order = places.new_full((depth,), features).index_put_((places,), torch.arange(features).to(places))
    if encoding.is_float8:
        levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)
    elif encoding.table:
        levels = torch.tensor(encoding.table, dtype=torch.float32, device=device)
    arrays = {
        name: _for_streaming(
            (-(-rows // TILE), encoding.count(name, depth), TILE),
            torch.int32 if name == "codes" else source.dtype,
            device,
        )
        for name, source in groups.arrays().present().items()
    }
    return Packing(
        features, encoding, sys.intern(repr(encoding)), Arrays(**arrays), dtype, levels, order, places
    )


def _for_streaming(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every token reads all of it. In huge pages, that misses the TLB far less often."""
    nbytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or nbytes < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Linux may be built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape).detach()


def _encoding(groups: Groups) -> Encoding:
    _check(groups)
    features, count = groups.codes.shape[1], groups.scales.shape[1]
    group = -(-features // RUN) * RUN if count == 1 else groups.group or features // count
    encoding = Encoding(
        groups.bits,
        group,
        zero=0 if isinstance(groups.zero, Tensor) else groups.zero,
        table=None if groups.table is None else tuple(map(float, groups.table)),
        is_float8=groups.is_float8,
        arrays=tuple(groups.arrays().present()),
    )
    if groups.super_scales is not None:
        encoding = dataclasses.replace(encoding, super_group=features // groups.super_scales.shape[1])
    return encoding


def _check(groups: Groups) -> None:
    """For formats that users write."""
    (codes, scales, zeros, mins, super_scales, super_mins), bits = groups.arrays(), groups.bits
    given = groups.arrays().present()
    if not all(isinstance(x, Tensor) and x.dim() == 2 and len(x) == len(codes) for x in given.values()):
        raise ValueError("Groups: each tensor must have two dims, and as many rows as the codes")
    factors = [x for x in (scales, mins, super_scales, super_mins) if x is not None]
    features, count = codes.shape[1], scales.shape[1]
    has_levels = groups.table is not None or groups.is_float8
    rules = {
        "bits must be from 1 to 8": bits in range(1, 9) and (bits == 8 or not groups.is_float8),
        "codes and zero points must be uint8": all(
            x is None or x.dtype == torch.uint8 for x in (codes, zeros)
        ),
        "the codes must fit their bits": int(codes.max()).bit_length() <= bits,
        "a zero point must be from 0 to 255": zeros is not None or groups.zero in range(256),
        f"scales and mins must be one of {_SCALE_DTYPES}": all(x.dtype in _SCALE_DTYPES for x in factors),
        "the groups must divide K": count > 0
        and (-(-features // groups.group) == count if groups.group else features % count == 0),
        "zero points and mins must have the scales' shape": all(
            x is None or x.shape == scales.shape for x in (zeros, mins)
        ),
        "super-groups must divide the groups": super_scales is None or count % super_scales.shape[1] == 0,
        "super_mins need mins, and super_scales of their shape": super_mins is None
        or (mins is not None and super_scales is not None and super_mins.shape == super_scales.shape),
        "a table must have an entry for each code, of up to 4 bits": groups.table is None
        or len(groups.table) == 1 << bits <= 16,
        "a table's levels must be finite": groups.table is None or all(map(math.isfinite, groups.table)),
        "a table or float8 takes no zero point": not has_levels or (zeros is None and groups.zero == 0),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError(f"Groups: {broken[0]}")


def _places(group_index: Tensor | None, features: int, group: int) -> Tensor:
    """Each group's features follow one another, in their own order."""
    positions = torch.arange(features)
    if group_index is None:
        return positions.int()
    groups, order = group_index.cpu().long().sort(stable=True)
    rank = positions - torch.searchsorted(groups, groups)
    return positions.scatter(0, order, groups * group + rank).int()


@fuse_quietly
def _words(quads: Tensor, encoding: Encoding) -> Tensor:
    """From int32s that each hold four codes, a byte each, to the words of each run."""
    quads, words = quads.unflatten(1, (-1, RUN // 4)), [[] for _ in range(encoding.bits)]  # type: ignore[var-annotated]
    for plane in encoding.planes:
        mask = (1 << plane.width) - 1
        for k in range(RUN):
            word, shift = plane.place(k)
            words[word].append((quads[..., k // 4] >> (k % 4 * 8 + plane.low) & mask) << shift)
    return torch.stack([functools.reduce(torch.bitwise_or, fields) for fields in words], -1).flatten(1)


def _positions(packing: Packing) -> Tensor:
    if packing.places is not None:
        return packing.places
    return torch.arange(packing.in_features, dtype=torch.int32, device=packing.arrays.codes.device)


def _codes(packing: Packing, pick: Pick, spread: Callable[[Tensor], Tensor]) -> Tensor:
    k, encoding, fields = _positions(packing), packing.encoding, []
    for plane in encoding.planes:
        word, shift = plane.place(k)
        words = pick(packing.arrays.codes, (k >> 5) * encoding.bits + word)
        fields.append((words >> spread(shift) & (1 << plane.width) - 1) << plane.low)
    return functools.reduce(torch.bitwise_or, fields)


def _values(packing: Packing, pick: Pick, spread: Callable[[Tensor], Tensor]) -> Tensor:
    """In float32. `spread` lines a vector along K up with what `pick` gives."""
    arrays, encoding, codes = packing.arrays, packing.encoding, _codes(packing, pick, spread)
    k = _positions(packing)
    group = k // encoding.group

    def factor(own: Tensor, shared: Tensor | None) -> Tensor:
        value = pick(own, group).float()
        return value if shared is None else pick(shared, k // encoding.super_group).float() * value

    if packing.levels is not None:
        levels = pick_checked(packing.levels, codes)
    else:
        levels = (codes - (encoding.zero if arrays.zeros is None else pick(arrays.zeros, group))).float()
    weights = factor(arrays.scales, arrays.super_scales) * levels
    return weights if arrays.mins is None else weights + factor(arrays.mins, arrays.super_mins)


@fuse_quietly
def transposed_values(packing: Packing, first: int, stop: int, dtype: torch.dtype) -> Tensor:
    """The weights of the tiles from `first` to `stop`, as a matrix of shape [K, columns]."""
    pick = functools.partial(_in_tiles, first, stop)
    return _values(packing, pick, _along_tiles).to(dtype).contiguous().flatten(1)


def _in_tiles(first: int, stop: int | None, array: Tensor, at: Tensor) -> Tensor:
    return pick_checked(array[first:stop].transpose(0, 1), at)


def _along_tiles(vector: Tensor) -> Tensor:
    return vector[:, None, None]


def row_values(packing: Packing, rows: Tensor) -> Tensor:
    """The float32 weights of a vector of `rows`."""
    tile, column = rows // TILE, (rows & (TILE - 1))[:, None, None]

    def pick(array: Tensor, at: Tensor) -> Tensor:
        own = pick_checked(array, tile).gather(2, column.expand(-1, array.shape[1], 1)).squeeze(2)
        return pick_checked(own.T, at).T

    return _values(packing, pick, lambda vector: vector)


@fuse_quietly
def _all_codes(packing: Packing) -> Tensor:
    codes = _codes(packing, functools.partial(_in_tiles, 0, None), _along_tiles)
    return codes.to(torch.uint8).transpose(0, 1)


def deinterleave(packing: Packing, rows: int) -> Groups:
    """What `interleave` took, but for the group index."""
    encoding, features = packing.encoding, packing.in_features
    arrays = packing.arrays._replace(codes=_all_codes(packing)).present()
    lengths = {"codes": 1, "super_scales": encoding.super_group, "super_mins": encoding.super_group}
    found = {
        name: array.mT.flatten(0, 1)[:rows, : -(-features // lengths.get(name, encoding.group))].contiguous()
        for name, array in arrays.items()
    }
    zero = found.pop("zeros", encoding.zero)
    return Groups(**found, bits=encoding.bits, zero=zero, table=encoding.table, is_float8=encoding.is_float8)
