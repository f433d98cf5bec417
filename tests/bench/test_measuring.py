import torch

from fuselet.bench.measuring import measure
from fuselet.bench.meters import PEAK_MEMORY
from fuselet.bench.suite import FLOOR, FUSELET, Suite, Workload


def right():
    return lambda: torch.ones(4)


def wrong():
    return lambda: torch.zeros(4)


def broken():
    raise RuntimeError("no C++ compiler\nand a long explanation")


def run(contenders, peers=("first", "second")):
    cases = {"case": lambda: Workload(contenders, floor_bytes=8)}
    suite = Suite("suite", "title", PEAK_MEMORY, cases, peers=("first", "second"))
    return measure(suite, "case", torch.device("cpu"), peers)


def test_a_failing_peer_is_noted_and_the_rest_are_measured():
    row = run({"first": right, "second": broken, FUSELET: right})
    assert row.values == {FLOOR: 8, "first": 16, FUSELET: 16}
    assert row.problems == {"second": "failed: RuntimeError: no C++ compiler"}


def test_a_wrong_fuselet_gets_no_figure_but_a_wrong_peer_does():
    row = run({"first": right, "second": wrong, FUSELET: wrong})
    assert set(row.values) == {FLOOR, "first", "second"}
    assert set(row.problems) == {"second", FUSELET}


def test_the_call_after_the_first_is_the_one_checked():
    def right_only_once():
        results = iter([torch.ones(4)])
        return lambda: next(results, torch.zeros(4))

    assert run({"first": right, FUSELET: right_only_once}).problems[FUSELET].startswith("wrong")


def test_peers_left_out_are_not_made_and_the_check_still_holds():
    row = run({"first": right, "second": broken, FUSELET: wrong}, peers=())
    assert set(row.values) == {FLOOR}
    assert set(row.problems) == {FUSELET}


def test_a_case_whose_package_is_missing_is_noted():
    def case():
        raise ImportError("No module named 'peft'")

    row = measure(Suite("suite", "title", PEAK_MEMORY, {"case": case}), "case", torch.device("cpu"), ())
    assert (row.values, row.problems) == ({}, {"set-up": "failed: ImportError: No module named 'peft'"})
