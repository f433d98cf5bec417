import pytest

from fuselet.bench.targets import Score, at_most, faster, within

VALUES = {
    "a/float32": {"ours": 1.0, "peer": 8.0, "floor": 0.5},
    "b/float32": {"ours": 2.0, "peer": 4.0, "floor": 2.0},
    "b/bfloat16": {"peer": 1.0, "floor": 1.0},
}


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        (faster(2, "peer"), Score(2.0, True, 2, "b/float32")),
        (faster(3, "peer"), Score(2.0, False, 2, "b/float32")),
        (faster(3, "peer", mean=True), Score(pytest.approx(4.0), True, 2, None)),
        (faster(3, "peer", "a/*"), Score(8.0, True, 1, "a/float32")),
        (within(1.1, "floor"), Score(2.0, False, 2, "a/float32")),
        (within(1.1, "floor", "b/*"), Score(1.0, True, 1, "b/float32")),
        (at_most(1.5), Score(2.0, False, 2, "b/float32")),
        (faster(1, "absent"), None),
        (faster(1, "peer", "*/bfloat16"), None),
    ],
)
def test_verdict(target, verdict):
    assert target.judge(VALUES, "ours") == verdict


def test_counts_of_zero_can_be_compared():
    assert at_most(0).judge({"a": {"ours": 0.0}}, "ours").met
    assert faster(2, "peer", mean=True).judge({"a": {"ours": 0.0, "peer": 3.0}}, "ours").met
