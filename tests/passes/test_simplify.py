import pytest

from fuselet.ir import ops
from fuselet.ir.dtypes import bfloat16, float32, float64, int32
from fuselet.ir.graph import scalar
from fuselet.passes.simplify import simplify
from graph_checks import Example, outputs

# A formula, and the arithmetic that must be left of it.
CASES = {
    "times one": (lambda x: x * 1, []),
    "plus minus zero": (lambda x: x + -0.0, []),
    "plus zero changes a negative zero": (lambda x: x + 0.0, ["add"]),
    "times zero keeps a NaN": (lambda x: x * 0.0, ["mul"]),
    "a power of two has an exact reciprocal": (lambda x: x / 8, ["mul"]),
    "three has none": (lambda x: x / 3, ["div"]),
    "through a wider type": (lambda x: x.cast(float64).cast(float32), []),
    "through a narrower type": (lambda x: x.cast(bfloat16).cast(float32), ["cast", "cast"]),
    "through an integer": (lambda x: x.cast(int32).cast(float32), ["cast", "cast"]),
    "a repeated value": (lambda x: x.apply("exp").copy() - x.apply("exp"), ["exp", "sub"]),
    "below a maximum": (
        lambda x: (x - x.reduce("maximum", [0])).apply("exp"),
        ["reduce", "sub", "exp_up_to_one"],
    ),
    "above a minimum": (lambda x: (x - x.reduce("minimum", [0])).apply("exp"), ["reduce", "sub", "exp"]),
    "equal numbers stay apart": (
        lambda x: x * scalar(2.0).cast(float32) + scalar(2.0).cast(float32),
        ["scalar", "cast", "mul", "scalar", "cast", "add"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_only_what_keeps_every_bit_is_folded(case):
    formula, left = CASES[case]
    example = Example()
    graph = simplify(outputs(formula(example.input(example.sizes(5)))))
    assert [node.op.name for node in graph.nodes() if node.op not in (ops.INPUT, ops.CONST)] == left
