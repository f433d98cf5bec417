"""Losses over a large vocabulary, and a graph network's gather, scale and sum."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fuselet
from fuselet.bench.meters import PEAK_MEMORY, Call, run_time
from fuselet.bench.suite import COMPILE, EAGER, FLOOR, FUSELET, Suite, Workload
from fuselet.bench.targets import faster, within

_VOCABULARY, _NODES, _WIDTH = 128256, 100_000, 64
LOSS, LABELS, EDGES = "cross-entropy, forward and backward", "log_softmax, gather", "gather, scale, index_add"


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def log_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, labels[:, None])


def messages(x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add_(0, targets, x[sources] * weights[:, None])


def suites(device: torch.device) -> Iterator[Suite]:
    on_gpu = device.type == "cuda"
    rows, edges = (4096, 2_000_000) if on_gpu else (256, 500_000)
    loss = {f"{LOSS}, {rows}×{_VOCABULARY}": partial(_loss, rows, device)}
    cases = loss | {
        f"{LABELS}, {rows}×{_VOCABULARY}": partial(_labels, rows, device),
        f"{EDGES}, {edges} edges": partial(_edges, edges, device),
    }
    targets = [faster(1.5, COMPILE), faster(1.5, EAGER)]
    if on_gpu:
        targets = [
            faster(1.15, COMPILE, f"{LOSS}*"),
            within(1.2, FLOOR, f"{LABELS}*"),
            faster(1, COMPILE, f"{EDGES}*"),
        ]
    yield Suite("indexing/time", "losses, gathers and scatters", run_time(device), cases, targets)
    memory = {name: partial(_loss_memory, rows, device) for name in loss}
    yield Suite("indexing/memory", "during a cross-entropy", PEAK_MEMORY, memory, [within(1.01, FLOOR)])


def _workload(fn: Callable[..., Tensor], use: Callable[[Any], Call], floor_bytes: int = 0) -> Workload:
    makers = {EAGER: lambda: use(fn), COMPILE: lambda: use(torch.compile(fn, dynamic=False))}
    return Workload(makers | {FUSELET: lambda: use(fuselet.fuse(fn, strict=True))}, floor_bytes)


def _logits(rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    logits = torch.randn(rows, _VOCABULARY, dtype=torch.bfloat16, device=device)
    return logits, torch.randint(_VOCABULARY, (rows,), device=device)


def _loss(rows: int, device: torch.device) -> Workload:
    logits, labels = _logits(rows, device)
    logits.requires_grad_()
    return _workload(
        cross_entropy, lambda fn: lambda: torch.autograd.grad(fn(logits, labels), logits), 3 * logits.nbytes
    )


def _loss_memory(rows: int, device: torch.device) -> Workload:
    return replace(_loss(rows, device), floor_bytes=rows * _VOCABULARY * torch.bfloat16.itemsize)


def _labels(rows: int, device: torch.device) -> Workload:
    logits, labels = _logits(rows, device)
    return _workload(log_probabilities, lambda fn: partial(fn, logits, labels), logits.nbytes)


def _edges(count: int, device: torch.device) -> Workload:
    x, weights = torch.randn(_NODES, _WIDTH, device=device), torch.rand(count, device=device)
    ends = [torch.randint(_NODES, (count,), device=device) for _ in range(2)]
    return _workload(messages, lambda fn: partial(fn, x, *ends, weights))
