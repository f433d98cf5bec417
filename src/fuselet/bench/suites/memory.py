"""Memory beyond the inputs. The floor is the outputs; one per cent over it allows for per-row values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from fuselet.bench.checking import size_in_bytes
from fuselet.bench.contenders import Function, three_ways
from fuselet.bench.functions import DETERMINISTIC, arguments, dropout_layer_norm
from fuselet.bench.meters import HELD_MEMORY, PEAK_MEMORY
from fuselet.bench.suite import FLOOR, Suite, Workload
from fuselet.bench.targets import within
from fuselet.bench.workloads import LARGE, SMALL, Shape, forward, grid, label, trainable_arguments


def suites(device: torch.device) -> Iterator[Suite]:
    # These shapes are timed too, so torch.compile finds their kernels in its cache.
    shape = LARGE["cuda"] if device.type == "cuda" else SMALL
    targets = [within(1.01, FLOOR)]
    cases = grid(_inference, DETERMINISTIC, shape, device, [torch.bfloat16])
    yield Suite("memory/forward", f"during a forward call, {label(shape)}", PEAK_MEMORY, cases, targets)
    cases = grid(_before_backward, (*DETERMINISTIC, dropout_layer_norm), shape, device, [torch.bfloat16])
    yield Suite("memory/saved", f"between forward and backward, {label(shape)}", HELD_MEMORY, cases, targets)


def _inference(fn: Function, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    outputs = fn(*arguments(fn, *shape, dtype, device))
    return replace(forward(fn, shape, dtype, device), floor_bytes=size_in_bytes(outputs))


def _before_backward(fn: Function, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    args = trainable_arguments(fn, shape, dtype, device)
    # A random result can be checked only through its gradients, as the training suites do.
    check = (lambda result: None) if fn is dropout_layer_norm else None
    return Workload(three_ways(fn, lambda f: partial(f, *args)), size_in_bytes(fn(*args)), check)
