"""Code for instruction sets other than the host's best: run where the host can, and otherwise compiled."""

import pytest

from fuselet import compiler
from fuselet.targets.cpu.loading import LEVELS, CpuLoader
from random_graphs import RandomGraph, check_seed

SEEDS = range(1000, 1016)


@pytest.mark.parametrize("level", LEVELS)
def test_random_graphs(level, monkeypatch):
    if CpuLoader(level).runs_here:
        monkeypatch.setenv("FUSELET_CPU", level)
        for seed in SEEDS:
            check_seed(seed, "cpu")
        return
    assembly = ""
    for drawn in map(RandomGraph, SEEDS):
        hints = drawn.example.values | dict.fromkeys(drawn.example.memory, 0)
        assembly += "".join(kernel.assembly for kernel in compiler.kernels(drawn.graph, hints, level))
    assert {"avx512": "zmm", "avx2": "ymm", "sse2": "xmm", "neon": ".4s"}[level] in assembly
