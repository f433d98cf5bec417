"""The embedding's gradient against torch's own, and its lookup against `F.embedding`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fuselet
from fuselet.bench.checking import close_to
from fuselet.bench.meters import PEAK_MEMORY, run_time
from fuselet.bench.suite import FLOOR, FUSELET, Suite, Workload
from fuselet.bench.targets import faster, within

TORCH = "torch"
_SHARDS = 4


class EmbeddingCase(NamedTuple):
    rows: int
    width: int
    length: int
    spread: str = "Zipf"
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.rows}×{self.width}, {self.length} {self.spread} ids, {dtype}"

    def ids(self, device: torch.device) -> Tensor:
        """Under Zipf's law the k-th most frequent id has 1/k of the first one's chance."""
        if self.spread == "equal":
            return torch.full((self.length,), self.rows // 2, device=device)
        chances = torch.arange(1.0, self.rows + 1) ** (-1 if self.spread == "Zipf" else 0)
        return torch.randperm(self.rows)[torch.multinomial(chances, self.length, replacement=True)].to(device)

    def random(self, rows: int, device: torch.device) -> Tensor:
        return torch.randn(rows, self.width, dtype=self.dtype, device=device)

    def nbytes(self, rows: int) -> int:
        return rows * self.width * self.dtype.itemsize


GPT2, SMALL_TABLE = EmbeddingCase(50257, 768, 8192), EmbeddingCase(1024, 1024, 65536)
SHARD, LLAMA = EmbeddingCase(16032, 4096, 32768), EmbeddingCase(128256, 4096, 8192)
EXTREMES = [
    *(problem._replace(spread=spread) for spread in ("equal", "uniform") for problem in (GPT2, SMALL_TABLE)),
    *(problem._replace(length=64) for problem in (GPT2, SMALL_TABLE)),
    EmbeddingCase(50257, 128, 10**6),
]


def suites(device: torch.device) -> Iterator[Suite]:
    def suite(name: str, title: str, make: Callable[..., Workload], problems: list[EmbeddingCase]) -> Suite:
        cases = {str(problem): partial(make, problem, device) for problem in problems}
        return Suite(f"embedding/{name}", title, run_time(device), cases, peers=[TORCH])

    if device.type == "cuda":
        usual = [GPT2, SHARD, LLAMA, SMALL_TABLE]
        targets = [
            faster(4, TORCH, str(GPT2), str(SHARD)),
            within(1.1, FLOOR, str(LLAMA)),
            faster(3, TORCH, str(SMALL_TABLE)),
        ]
    else:
        usual = [p._replace(dtype=d) for p in (GPT2, SMALL_TABLE) for d in (torch.float32, torch.bfloat16)]
        targets = [faster(2, TORCH, "*, 8192 Zipf *"), faster(1.2, TORCH, "*, 65536 Zipf *")]
    gradient = suite("gradient", "embedding gradient", _gradient, usual + EXTREMES)
    targets.append(faster(1, TORCH, "* equal *", "* uniform *", "*, 64 *", "*, 1000000 *"))
    yield replace(gradient, targets=targets)
    lookup = suite("lookup", "embedding lookup", _lookup, [*usual, GPT2._replace(length=64)])
    yield replace(lookup, targets=[faster(1, TORCH)])
    shard = suite("shard", f"lookup in one of {_SHARDS} shards, against masking", _shard_lookup, usual)
    yield replace(shard, targets=[faster(2, TORCH)])
    memory = suite("memory", "during an embedding gradient", _gradient_memory, [GPT2])
    yield replace(memory, meter=PEAK_MEMORY, targets=[within(1.05, FLOOR)])


def _gradient(problem: EmbeddingCase, device: torch.device) -> Workload:
    args = grad, ids, rows = problem.random(problem.length, device), problem.ids(device), problem.rows
    contenders = {
        TORCH: lambda: partial(torch.ops.aten.embedding_dense_backward.default, *args, -1, False),
        FUSELET: lambda: partial(fuselet.embedding_backward, *args),
    }
    exact = close_to(lambda: torch.zeros(rows, problem.width, device=device).index_add_(0, ids, grad.float()))
    return Workload(contenders, problem.nbytes(problem.length + rows), exact)


def _gradient_memory(problem: EmbeddingCase, device: torch.device) -> Workload:
    return replace(_gradient(problem, device), floor_bytes=problem.nbytes(problem.rows))


def _lookup(problem: EmbeddingCase, device: torch.device) -> Workload:
    args = problem.ids(device), problem.random(problem.rows, device)
    return Workload(
        {TORCH: lambda: partial(F.embedding, *args), FUSELET: lambda: partial(fuselet.embedding, *args)}
    )


def _shard_lookup(problem: EmbeddingCase, device: torch.device) -> Workload:
    start = problem.rows // _SHARDS
    ids, weight = problem.ids(device), problem.random(start, device)

    def masked() -> Tensor:
        outside = (ids < start) | (ids >= start + len(weight))
        return F.embedding((ids - start).masked_fill_(outside, 0), weight).masked_fill_(outside[:, None], 0)

    return Workload(
        {TORCH: lambda: masked, FUSELET: lambda: partial(fuselet.embedding, ids, weight, start_index=start)}
    )
