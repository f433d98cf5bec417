"""The CPU's `topk` kernel, on rows that defeat its threshold, between guard pages."""

import math

import pytest
import torch

import fuselet
from cpu_variants import beside_guard_page
from fuselet.targets.cpu.loading import LEVELS, CpuLoader

DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def rows_of(length, dtype):
    """Random, in order, all ties, and with the large values in a few of the groups."""
    counting, info = torch.arange(length), (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    rows = [torch.randint(120, (length,)), counting // 9, (length - counting) // 9]
    rows = [row.to(dtype) for row in (*rows, torch.where(counting % 32 < 2, counting // 9, 0))]
    special = [
        info.min,
        info.max,
        *([math.nan, -math.nan, math.inf, -math.inf, -0.0, 0.0] * dtype.is_floating_point),
    ]
    rows += [torch.full((length,), value, dtype=dtype) for value in special[:3]]
    return torch.stack([*rows, torch.tensor(special, dtype=dtype)[torch.randint(len(special), (length,))]])


def best(x, k, largest):
    return x.topk(k, largest=largest).indices


def check(dtype, largest):
    fused = fuselet.fuse(best, strict=True)
    for k, lengths in [(9, (9, 31, 32, 33, 63, 64, 65, 700)), (64, (64, 193, 225, 255, 256, 257, 1050))]:
        for x in (rows_of(length, dtype) for length in lengths):
            wanted = x.argsort(descending=largest, stable=True)[:, :k]
            for side in ("start", "end"):
                assert torch.equal(fused(beside_guard_page(side, x.flatten()).view_as(x), k, largest), wanted)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_is_the_start_of_a_stable_sort(dtype, largest):
    check(dtype, largest)


@pytest.mark.parametrize("level", LEVELS)
def test_each_instruction_set(level, monkeypatch):
    kernels = fuselet.explain(best, target=level)(torch.randn(3, 100), 9, True).kernels
    assert kernels[0].name == "topk" and kernels[0].assembly
    if CpuLoader(level).runs_here:
        monkeypatch.setenv("FUSELET_CPU", level)
        check(torch.bfloat16, True)
        check(torch.int64, False)
