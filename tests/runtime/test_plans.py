"""A plan of many kernels takes one arena for its temporaries, and on the CPU one parallel region."""

import pytest
import torch

import fuselet
from fuselet.runtime.instructions import Op
from fuselet.runtime.program_cache import ProgramCache


def normalise_by_turns(x):
    for dim in (0, 1, 0, 1, 0, 1):
        x = x / x.sum(dim, keepdim=True).roll(1, 1 - dim)
    return x


def latest_plan(fused):
    program = fused._fuselet_variants.launcher.programs[0]
    (table,) = (value for value in program.frame if isinstance(value, ProgramCache))
    return [op for op, _ in table.programs[0].code]


@pytest.mark.parametrize("rows", [3, 700])
def test_it_has_the_same_bits_as_launches_one_by_one(rows, device):
    fused, x = fuselet.fuse(normalise_by_turns, strict=True), torch.rand(rows, 600, device=device) + 1
    joined = [fused(x) for _ in range(4)][-1]
    ops = latest_plan(fused)
    assert ops.count(Op.ALLOCATE) == 2
    assert ops.count(Op.LAUNCH_CPU) == (device == "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        apart = fused(x)
    assert sum(event.name.startswith("fused_") for event in profile.events()) >= 4
    assert torch.equal(joined, apart)
    torch.testing.assert_close(joined, normalise_by_turns(x))


def test_large_temporaries_are_allocated_as_they_are_needed(device):
    fused, x = fuselet.fuse(normalise_by_turns, strict=True), torch.rand(2, 1 << 21, device=device) + 1
    torch.testing.assert_close(fused(x), normalise_by_turns(x))
    assert latest_plan(fused).count(Op.ALLOCATE) > 2
