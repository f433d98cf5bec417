"""Attention for one query row, 32 heads over 8. The keys and values are in no cache."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.bench.checking import close_to, size_in_bytes
from fuselet.bench.contenders import rotating, three_ways
from fuselet.bench.meters import run_time
from fuselet.bench.suite import EAGER, FLOOR, Suite, Workload
from fuselet.bench.targets import at_most, faster, within

_ROTATED_BYTES = 300_000_000
# The keys, the width of a head, and how many of the keys the mask lets through.
_CASES = {
    "512 keys, 64 wide": (512, 64, None),
    "4096 keys": (4096, 128, None),
    "32768 keys": (32768, 128, None),
    "512 of 32768 keys": (32768, 128, 512),
}


def suites(device: torch.device) -> Iterator[Suite]:
    on_gpu = [at_most(4.5e-6, "512 keys*"), at_most(10e-6, "4096 keys"), within(1.12, FLOOR, "32768 keys")]
    goals = on_gpu if device.type == "cuda" else [faster(1.5, EAGER)]
    cases = {name: partial(_decoding, *sizes, device) for name, sizes in _CASES.items()}
    yield Suite("attention/decode", "one query row, bfloat16", run_time(device), cases, goals, [EAGER])


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def _decoding(keys: int, depth: int, used: int | None, device: torch.device) -> Workload:
    q, k, v = (
        torch.randn(1, *shape, depth, device=device).bfloat16() for shape in ((32, 1), (8, keys), (8, keys))
    )
    mask = [torch.arange(keys, device=device)[None] < used] if used else []
    sets = [(q, k.clone(), v.clone(), *mask) for _ in range(_ROTATED_BYTES // size_in_bytes([k, v]))]
    check = close_to(lambda: _attend(q.float(), k.float(), v.float(), *mask))
    moved = size_in_bytes([k[:, :, :used], v[:, :, :used]])
    return Workload(three_ways(_attend, partial(rotating, argument_sets=sets)), moved, check)
