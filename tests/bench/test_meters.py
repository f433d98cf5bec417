from functools import partial

import pytest
import torch

from fuselet.bench.meters import HELD_MEMORY, PEAK_MEMORY, PYTHON_CALLS, SELF_TIMED, Meter, run_time


def read(meter, call, device):
    return meter.sampler(call, torch.device(device))()


def test_memory_meters_tell_temporaries_from_what_is_kept(device):
    x = torch.randn(1024, device=device)
    assert read(PEAK_MEMORY, lambda: (x + 1).sin(), device) == 8192
    assert read(HELD_MEMORY, lambda: (x + 1).sin(), device) == 4096
    x.requires_grad_()
    assert read(HELD_MEMORY, lambda: (x + 1).sin(), device) == 8192


def test_python_calls_are_counted():
    x = torch.ones(1)
    assert read(PYTHON_CALLS, partial(torch.add, x, x), "cpu") == 0
    assert read(PYTHON_CALLS, lambda: torch.add(x, x), "cpu") == 1


def test_run_time_does_the_work_again_for_each_sample(device):
    count = torch.zeros(1, dtype=torch.int64, device=device)
    sample = run_time(torch.device(device)).sampler(partial(count.add_, 1), torch.device(device))
    before = count.item()
    assert sample() > 0
    assert count.item() > before


def test_contenders_take_turns_and_outliers_are_ignored():
    order = []

    def sampler(name, values):
        values = iter(values)
        return lambda: order.append(name) or next(values)

    meter = Meter("test", "seconds", SELF_TIMED.sampler, rounds=3)
    samplers = {"a": sampler("a", [1, 100, 2]), "b": sampler("b", [5, 4, 0])}
    assert meter.medians(samplers) == {"a": 2, "b": 4}
    assert "".join(order) == "abbaab"


@pytest.mark.parametrize("meter", [PEAK_MEMORY, HELD_MEMORY])
def test_a_memory_floor_is_the_bytes_given(meter):
    assert meter.floor(123, torch.device("cpu"))() == 123
