import pytest
import torch

import fuselet
from fuselet.bench import functions, workloads
from fuselet.bench.checking import Mismatch
from fuselet.bench.suite import EAGER, FUSELET

BUILDS = [
    *((workloads.forward, fn) for fn in (*functions.DETERMINISTIC, functions.dropout_residual)),
    *((workloads.training, fn) for fn in (*functions.DETERMINISTIC, functions.dropout_layer_norm)),
]


@pytest.mark.parametrize(("build", "fn"), BUILDS, ids=lambda f: f.__name__)
def test_the_check_passes_eager_and_fuselet_and_refuses_other_values(build, fn, device):
    workload = build(fn, (32, 512), torch.bfloat16, torch.device(device))
    for contender in (EAGER, FUSELET):
        workload.check(workload.contenders[contender]()())
    other = build(fn, (32, 512), torch.bfloat16, torch.device(device))
    with pytest.raises(Mismatch):
        workload.check(other.contenders[EAGER]()())


@pytest.mark.parametrize("fn", functions.DETERMINISTIC, ids=lambda f: f.__name__)
def test_each_function_is_one_kernel(fn, device):
    args = functions.arguments(fn, 32, 512, torch.float32, torch.device(device))
    assert len(fuselet.explain(fn)(*args).kernels) == 1


def test_dropout_that_drops_nothing_is_refused():
    workload = workloads.forward(functions.dropout_residual, (32, 512), torch.float32, torch.device("cpu"))
    x, bias, residual = workload.contenders[EAGER]().args
    with pytest.raises(Mismatch, match=r"dropped 0\.0%"):
        workload.check((x + bias) / (1 - functions.DROP_RATE) + residual)


def test_the_floor_counts_each_tensor_once_for_each_pass_that_needs_it():
    grid, cpu = 32 * 512 * 4, torch.device("cpu")
    assert workloads.forward(functions.swiglu, (32, 512), torch.float32, cpu).floor_bytes == 3 * grid
    assert workloads.training(functions.swiglu, (32, 512), torch.float32, cpu).floor_bytes == 8 * grid
