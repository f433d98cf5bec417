"""Huge graphs are cut into nests of bounded size, with little computed twice, and without recursion."""

import pytest

from fuselet.ir.dtypes import int32
from fuselet.ir.graph import cat
from graph_checks import Example, outputs


def chain(new, count):
    x = y = new(8, 24)
    for step in range(count // 2):
        x, y = y, x * y + step
    return [x, y]


def many_inputs(new, count):
    return [sum((new(8, 24) for _ in range(count // 2)), new(8, 24))]


def many_outputs(new, count):
    values = [new(8, 24)]
    for _ in range(count // 2):
        values.append(values[-1] * 3)
    return values


def norms(new, count):
    x = new(8, 24)
    for _ in range(count // 3):
        x = x * x.reduce("maximum", [1]) - x
    return [x]


def recurrence(new, count):
    x = new(count // 2, 24)
    states = [x.slice(0, 0, 1)]
    for step in range(1, count // 2):
        states.append(states[-1] + x.slice(0, step, 1))
    return [cat(states, 0)]


def stencil(new, count):
    x = new(count)
    for length in range(count - 1, count - count // 3, -1):
        x = x.slice(0, 0, length) + x.slice(0, 1, length)
    return [x]


every_graph = pytest.mark.parametrize("build", [chain, many_inputs, many_outputs, norms, recurrence, stencil])


def built(build, count):
    example = Example()
    return example, outputs(*build(lambda *shape: example.input(shape, int32), count))


@every_graph
def test_the_code_grows_in_step_with_the_graph(build):
    example, graph = built(build, 3000)
    lengths = [len(nest.steps) for level in example.nests(graph) for nest in level]
    assert max(lengths) < 4200 and sum(lengths) < 16 * 3000


@every_graph
def test_a_graph_that_is_cut_gives_the_same_values(build, device):
    example, graph = built(build, 280)
    example.check(graph, device)
