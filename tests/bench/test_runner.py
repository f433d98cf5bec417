from dataclasses import replace

import pytest
import torch

from fuselet.bench import runner
from fuselet.bench.suite import COMPILE, EAGER, FUSELET
from fuselet.bench.suites import discover

CPU = torch.device("cpu")


def names(*patterns):
    return [f"{s.name}/{case}" for s in runner.select(discover(CPU), patterns) for case in s.cases]


def test_patterns_name_whole_parts_in_any_order():
    assert names("bfloat16/rms_norm/forward/large") == ["forward/large/rms_norm/bfloat16"]
    assert names("calls/tiny/lstm*", "startup/cold/first*") == [
        "calls/tiny/lstm_gates",
        "startup/cold/first_function",
    ]
    with pytest.raises(runner.BadChoice, match="no case matches 'rms'"):
        names("calls", "rms")


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_target_covers_a_case_and_suite_names_are_unique(kind):
    suites = discover(torch.device(kind))
    assert len({suite.name for suite in suites}) == len(suites)
    for suite in suites:
        for target in suite.targets:
            values = {case: {FUSELET: 1.0, target.peer: 1.0} for case in suite.cases}
            for pattern in target.cases:
                assert replace(target, cases=(pattern,)).judge(values, FUSELET), (suite.name, pattern)


def test_choosing_peers():
    suites = discover(CPU)
    assert runner.choose_peers(suites, [EAGER], []) == {EAGER}
    assert runner.choose_peers(suites, None, [COMPILE]) == runner.choose_peers(suites, None, []) - {COMPILE}


def test_a_suite_with_settings_runs_in_a_worker_whose_death_is_reported():
    [suite] = runner.select(discover(CPU), ["calls/tiny/swiglu"])
    cases = {**suite.cases, "unknown_to_the_worker": None}
    [table] = runner.run([replace(suite, cases=cases, environment={"FUSELET_DEBUG": "0"})], CPU, {EAGER})
    measured, lost = table.rows
    assert {EAGER, FUSELET} <= set(measured.values)
    assert "unknown_to_the_worker" in lost.problems[FUSELET]
