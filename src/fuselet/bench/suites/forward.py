"""Throughput without gradients."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fuselet.bench.functions import DETERMINISTIC, dropout_residual
from fuselet.bench.meters import run_time
from fuselet.bench.suite import COMPILE, FLOOR, Suite
from fuselet.bench.targets import faster, within
from fuselet.bench.workloads import HUGE_PAGES, LARGE, SMALL, forward, grid, label


def suites(device: torch.device) -> Iterator[Suite]:
    meter, shape = run_time(device), LARGE[device.type]
    title, large = f"forward, {label(shape)}", grid(forward, DETERMINISTIC, shape, device)
    if device.type == "cuda":
        yield Suite("forward/large", title, meter, large, [within(1.1, FLOOR)])
    else:
        small = grid(forward, DETERMINISTIC, SMALL, device)
        yield Suite(
            "forward/small", f"forward, {label(SMALL)}", meter, small, [faster(2.5, COMPILE, mean=True)]
        )
        yield Suite("forward/large", title, meter, large, [faster(1.6, COMPILE, mean=True)])
        level = [faster(1, COMPILE, mean=True)]
        yield Suite(
            "forward/huge_pages", f"{title}, huge pages for all", meter, large, level, environment=HUGE_PAGES
        )
    yield Suite(
        "forward/dropout",
        f"bias + dropout + residual, {label(shape)}",
        meter,
        grid(forward, [dropout_residual], shape, device),
        [faster(1.4, COMPILE)] if device.type == "cuda" else [],
    )
