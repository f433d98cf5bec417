"""The work that grows with the lists' length. `native.py` does the same, and replaces this if it can."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fuselet.records import NamedTuple
from fuselet.runtime import launching, private
from fuselet.runtime.launching import PLAIN_TYPES
from fuselet.runtime.overlap import clash
from fuselet.runtime.private.tensors import bump_versions, is_plain

if TYPE_CHECKING:
    Words = array[int]
else:
    Words = array

Lists = tuple[tuple[Any, ...], ...]
"""Tuples of one length. *Item* `i` is the `i`th entry of each."""

KEEP = -1
SPAN_WORDS = 4


class Walk(NamedTuple):
    """`signature` has all that a trace may depend on in each usable tensor, and the type of anything else.

    Item `i` is described by its words from `offsets[i]` to `offsets[i + 1]`. `addresses` goes item by item,
    and has 0 for what is not a usable tensor.
    """

    digest: int
    signature: bytes
    offsets: Words
    addresses: Words

    def item_signatures(self) -> list[bytes]:
        return [self.signature[8 * start : 8 * stop] for start, stop in itertools.pairwise(self.offsets)]


def is_usable(entry: Any) -> bool:
    """Whether it is a tensor whose every value a kernel finds where the strides say."""
    if not _is_ordinary(entry) or not launching.covers(entry, entry.shape, entry.stride()):
        return False
    return not entry.data_ptr() % entry.itemsize and bool(entry.data_ptr() or not entry.numel())


def _is_ordinary(entry: Any) -> bool:
    return type(entry) in PLAIN_TYPES and entry.device.type in ("cpu", "cuda") and is_plain(entry)


class Walker:
    def walk(self, lists: Lists) -> Walk:
        words, offsets, addresses = array("q"), array("q", [0]), array("q")
        with private.without_function_modes():
            for item in zip(*lists, strict=True):
                for entry in item:
                    usable = is_usable(entry)
                    words.extend((id(type(entry)), *(_describe(entry) if usable else [0])))
                    addresses.append(entry.data_ptr() if usable else 0)
                offsets.append(len(words))
        signature = words.tobytes()
        return Walk(hash(signature), signature, offsets, addresses)

    def gather(self, table: Words, pool: Words, indices: Words) -> None:
        """`table[n] = pool[indices[n]]`, wherever the index is not `KEEP`."""
        for position, index in enumerate(indices):
            if index != KEEP:
                table[position] = pool[index]

    def shift(self, words: Words, start: int, amount: int) -> None:
        """Adds `amount` to the words from `start` on."""
        words[start:] = array("q", [word + amount for word in words[start:]])

    def bump_versions(self, tensors: tuple[torch.Tensor, ...]) -> None:
        """They must be tensors that a walk has found usable."""
        bump_versions(tensors)

    def are_apart(self, spans: Words, pool: Words) -> bool:
        """Whether no written span shares a byte with another. It may reorder `spans`, for the next call.

        A span is a word for the walker's use, its start's index in `pool`, its bytes, and 1 if it is written.
        """
        starts = map(pool.__getitem__, spans[1::SPAN_WORDS])
        found = zip(starts, spans[2::SPAN_WORDS], spans[3::SPAN_WORDS])
        return not clash((start, start + size, written) for start, size, written in found)


def _describe(x: torch.Tensor) -> Sequence[int]:
    kind = private.dispatch_keys(x), id(x.dtype), x.get_device(), x.requires_grad
    return (*kind, x.dim(), *x.shape, *x.stride())
