"""Forward and backward together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from fuselet.bench.contenders import Function
from fuselet.bench.functions import DETERMINISTIC, dropout_layer_norm
from fuselet.bench.meters import WALL_TIME, run_time
from fuselet.bench.suite import COMPILE, EAGER, FLOOR, Suite, Workload
from fuselet.bench.targets import faster, within
from fuselet.bench.workloads import HUGE_PAGES, LARGE, SMALL, TINY, Shape, grid, label, training

_FUNCTIONS = (*DETERMINISTIC, dropout_layer_norm)


def suites(device: torch.device) -> Iterator[Suite]:
    tiny = grid(_without_floor, _FUNCTIONS, TINY, device, [torch.float32])
    targets = [faster(1, EAGER), faster(2.5, COMPILE, mean=True)]
    yield Suite("training/tiny", "forward + backward on 64 elements", WALL_TIME, tiny, targets)

    meter, shape = run_time(device), LARGE[device.type]
    title, large = f"forward + backward, {label(shape)}", grid(training, _FUNCTIONS, shape, device)
    if device.type == "cuda":
        yield Suite("training/large", title, meter, large, [within(1.2, FLOOR), faster(1, COMPILE)])
        return
    small, targets = grid(training, _FUNCTIONS, SMALL, device), [faster(1.8, COMPILE, mean=True)]
    yield Suite("training/small", f"forward + backward, {label(SMALL)}", meter, small, targets)
    yield Suite("training/large", title, meter, large, [faster(1.4, COMPILE, mean=True)])
    yield Suite("training/huge_pages", f"{title}, huge pages for all", meter, large, environment=HUGE_PAGES)


def _without_floor(fn: Function, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    return replace(training(fn, shape, dtype, device), floor_bytes=0)
