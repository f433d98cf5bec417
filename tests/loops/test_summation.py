"""Every instruction set sums in one order. Code for one that the host lacks is compiled for the host."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fuselet
from fuselet import compiler
from fuselet.targets.cpu.loading import LEVELS
from fuselet.targets.cpu.target import CpuTarget
from product_checks import forget_programs, only_kernels


def results_with(level, compute, monkeypatch):
    if CpuTarget(level).runs_here:
        monkeypatch.setenv("FUSELET_CPU", level)
    else:
        monkeypatch.delenv("FUSELET_CPU", raising=False)
    load = compiler._plan_and_load

    def load_as_level(plan_for, *rest):
        return load(lambda hints, _: plan_for(hints, CpuTarget(level)), *rest)

    forget_programs()
    with mock.patch.object(compiler, "_plan_and_load", load_as_level):
        results = compute()
    forget_programs()
    return results


def assert_same_bits(levels, compute, monkeypatch):
    first, *others = (results_with(level, compute, monkeypatch) for level in levels)
    for level, results in zip(levels[1:], others):
        for number, (a, b) in enumerate(zip(first, results, strict=True)):
            assert torch.equal(a, b), f"result {number} differs between {levels[0]} and {level}"


def runnable(levels):
    """Code for x86 levels holds x86 intrinsics."""
    return [level for level in levels if level in ("sse2", "neon") or CpuTarget("avx2").runs_here]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_reductions(dtype, monkeypatch):
    shapes = [(5, 7), (5, 45), (3, 2048 + 104), (1, 140_001), (1200, 19), (700, 27), (700, 70)]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]

    def reductions(x):
        return x.sum(1), (x / 256 + 1).prod(1), x.sum(0), x.norm(dim=1), F.layer_norm(x, x.shape[1:])

    def compute():
        fused = fuselet.fuse(lambda x: reductions(x))
        return [result for x in inputs for result in fused(x)]

    assert_same_bits(runnable(LEVELS), compute, monkeypatch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_products(dtype, monkeypatch):
    """SSE2 is left out, since it has no FMA."""
    depths = (3, 8, 13, 28, 333, 4096 + 41)
    weights = [torch.randn(301, depth).to(dtype) for depth in depths]
    cases = [(torch.randn(rows, w.shape[1]).to(dtype), w) for rows in (1, 2, 3, 7) for w in weights]

    def compute():
        with only_kernels():
            return [fuselet.matmul(x, laid) for x, w in cases for laid in (w.T, w.T.contiguous())]

    levels = [level for level in LEVELS if level != "sse2"]
    assert_same_bits(runnable(levels), compute, monkeypatch)
