import pytest

from fuselet import compiler
from fuselet.ir import ops
from fuselet.ir.dtypes import float16, float32, int32
from fuselet.ir.graph import Buffer, Graph, Node, cat
from fuselet.ir.verifier import verify
from graph_checks import Example, outputs

FAULTS = {
    "wrong arity": lambda x, y: Node(ops.ADD, [x], x.dtype, x.shape),
    "mixed dtypes": lambda x, y: Node(ops.ADD, [x, x.cast(int32)], x.dtype, x.shape),
    "narrow type": lambda x, y: Node(ops.NEG, [x.cast(float16)], float16, x.shape),
    "only a literal 1": lambda x, y: x + y,
    "number of elements": lambda x, y: x.reshape(y.shape),
    "inside its source": lambda x, y: x.slice(1, 1, x.shape[1]),
    "each dim once": lambda x, y: x.permute([0, 0]),
    "pieces must fill": lambda x, y: cat([x, y], 0),
    "no sub reduction": lambda x, y: x.reduce("sub", [0]),
}


@pytest.mark.parametrize("rule", FAULTS)
def test_a_bad_node_is_named(rule):
    example = Example()
    rows, narrow, wide = example.sizes(3, 4, 5)
    graph = outputs(FAULTS[rule](example.input((rows, narrow)), example.input((rows, wide))))
    with pytest.raises(AssertionError, match=rf"at %\d = \w+: .*{rule}"):
        verify(graph, example.values)


def test_a_write_may_not_be_broadcast():
    example = Example()
    x = example.input(example.sizes(3))
    with pytest.raises(AssertionError, match="output 0: a written buffer must not be broadcast"):
        verify(Graph([(x, Buffer(float32, x.shape, (0,)))]), example.values)


def test_sizes_that_agree_in_the_example_pass():
    example = Example()
    x, y = (example.input(example.sizes(3)) for _ in range(2))
    example.check(outputs(x + y))


def test_debugging_verifies_every_graph(monkeypatch):
    monkeypatch.setenv("FUSELET_DEBUG", "1")
    example = Example()
    x = example.input(example.sizes(3))
    with pytest.raises(AssertionError, match="inside its source"):
        compiler.run(outputs(x.slice(0, 2, 2)), example.values | dict.fromkeys(example.memory, 0), "cpu")
