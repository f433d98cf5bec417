import json
from xml.etree import ElementTree

import pytest

from fuselet.bench import chart, report
from fuselet.bench.meters import WALL_TIME
from fuselet.bench.suite import COMPILE, EAGER, FLOOR, FUSELET, CaseResult, Results, Suite
from fuselet.bench.targets import faster, within

TARGETS = [faster(1.5, EAGER, mean=True), within(1.1, FLOOR), faster(2.5, COMPILE)]
NO_COMPILER = {COMPILE: "failed: no compiler"}
TABLE = Results(
    Suite("forward", "q & k", WALL_TIME, {}, TARGETS),
    [
        CaseResult("gelu", {FLOOR: 1e-6, EAGER: 16e-6, FUSELET: 2e-6}, NO_COMPILER),
        CaseResult("norm", {FLOOR: 0.2, EAGER: 0.1, FUSELET: 0.2}, NO_COMPILER),
    ],
)


def test_text_puts_each_target_beside_what_was_measured():
    assert report.as_text(TABLE).splitlines() == [
        "forward: q & k (wall time)",
        "          floor    eager  torch.compile  fuselet  / floor  vs eager  vs torch.compile",
        "  gelu  1.00 µs  16.0 µs              -  2.00 µs    2.00×     8.00×                 -",
        "  norm   200 ms   100 ms              -   200 ms    1.00×     0.50×                 -",
        "  met      1.5× faster than eager: 2.00×, geometric mean of 2",
        "  MISSED   within 1.1× of the floor: 2.00× at worst, in gelu",
        "  not run  2.5× faster than torch.compile",
        "  ! 2 cases: torch.compile failed: no compiler",
    ]
    assert report.summary([TABLE]) == "1 of 2 measured targets met"


def test_only_fuselets_own_problems_are_failures():
    spoiled = Results(TABLE.suite, [CaseResult("gelu", {EAGER: 1.0}, {FUSELET: "wrong: result 0 differs"})])
    assert (report.failures([TABLE]), report.failures([TABLE, spoiled])) == (0, 1)
    assert "! gelu: fuselet wrong: result 0 differs" in report.as_text(spoiled)


def test_json_holds_figures_and_verdicts():
    [suite] = json.loads(report.as_json([TABLE], "a machine"))["suites"]
    assert suite["rows"][0]["values"][FUSELET] == 2e-6
    assert [t["verdict"] and t["verdict"]["met"] for t in suite["targets"]] == [True, False, None]


@pytest.mark.parametrize(
    ("tables", "labels"),
    [([TABLE], {"gelu", "norm", "8.00×", "0.50×"}), ([TABLE, TABLE], {"q & k", "2.00×"}), ([], set())],
    ids=["cases of one suite", "means of several", "nothing timed"],
)
def test_the_chart_is_well_formed_and_shows_wins_and_losses(tables, labels):
    svg = ElementTree.fromstring(chart.as_svg(tables, "a <machine>"))
    assert labels | {"a <machine>"} <= {element.text for element in svg.iter()}
