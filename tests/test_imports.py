"""Imports are most of a first call's time, and would be a stall in any later call."""

import json
import os
import subprocess
import sys

import pytest

_CALLS = """if True:
    import json, sys, torch
    x, w = torch.randn(8, 64), torch.randn(8, 64, requires_grad=True)
    (w * w).sum().backward()
    imported, before = {}, set(sys.modules)
    def note(stage):
        imported[stage] = sorted(sys.modules.keys() - before)
        before.update(sys.modules)
    import fuselet
    fused = fuselet.fuse(lambda x, y: torch.nn.functional.gelu(x + y), strict=True)
    fused(x, x)
    note("first")
    for rows in (8, 8, 8, 5):
        fused(x[:rows], x[:rows])
    note("later")
    y = fused(w, x)
    note("tracked")
    y.sum().backward()
    note("backward")
    print(json.dumps(imported))
"""

_NOT_FOR_A_MAP = tuple(
    f"fuselet.{name}"
    for name in """api.explain api.foreach capture.blas capture.calls.eager capture.gradients.autograd
    capture.gradients.formula capture.lists capture.losses capture.rules.indexing capture.rules.reducing
    formats integrations ir.packing ir.verifier loops.attention loops.lists loops.product nn ops optim
    runtime.lists schedule.attention schedule.products targets.cpu.kernels.column targets.cpu.kernels.row
    targets.cpu.kernels.scan targets.cpu.kernels.scatter targets.cuda.emit targets.cuda.kernels""".split()
)
_MOST_MODULES = 170


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """What each stage imports, with an empty cache and then with the one that left."""
    settings = {**os.environ, "FUSELET_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    command = [sys.executable, "-c", _CALLS]
    return [json.loads(subprocess.check_output(command, env=settings, timeout=300)) for _ in range(2)]


def test_a_first_map_imports_only_what_it_needs(runs):
    cold, warm = (run["first"] for run in runs)
    assert not [name for name in cold if name.startswith(_NOT_FOR_A_MAP)]
    assert {name.partition(".")[0] for name in cold} - sys.stdlib_module_names <= {
        "bytecode",
        "fuselet",
        "llvmlite",
        "torch",
    }
    assert not {"torch._dynamo", "torch.fx.experimental.symbolic_shapes"} & set(cold)
    assert not {"fuselet.codegen.elementwise", "fuselet.runtime.native.loop"} & set(warm)
    assert sum(name.startswith("fuselet") for name in warm) <= _MOST_MODULES


def test_later_calls_import_nothing(runs):
    for run in runs:
        assert run["later"] == []
        assert not [name for name in run["backward"] if name.startswith("fuselet.capture")]
