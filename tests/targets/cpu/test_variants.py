"""Each special kernel is chosen for its shapes, gives the general kernel's bits, and compiles everywhere."""

import pytest
import torch

from cpu_variants import cpu_region
from fuselet import compiler
from fuselet.ir.dtypes import float64
from fuselet.targets.cpu import planning
from fuselet.targets.cpu.loading import LEVELS
from graph_checks import Example, outputs


def softmax(x):
    grown = (x - x.reduce("maximum", [1])).apply("exp")
    return grown / grown.sum([1])


def squares(x):
    return x.cast(float64).apply("square").sum([1])


def stepped(x):
    return x[..., ::2]


# The input's shape, a view of it, the formula, and what the first nest's kernel must have.
CASES = {
    "flat": ((6000, 3), None, lambda x: x + x.slice(0, 0, 1), "flat"),
    "short rows": ((2000, 9), None, softmax, "short_rows"),
    "channels to the front": ((2, 3001, 3), None, lambda x: x.permute([0, 2, 1]), "strips"),
    "channels to the back": ((2, 7, 3001), None, lambda x: x.permute([0, 2, 1]), "strips"),
    "small matrices": ((2001, 3, 3), None, lambda x: x.permute([0, 2, 1]) + x, "strips"),
    "a middle dim": ((101, 70, 3), None, softmax, "strips"),
    "a long middle dim": ((11, 1001, 3), None, squares, "strips"),
    "crossed operands": ((1, 150, 150), None, lambda x: softmax(x * x.permute([0, 2, 1])), "strips"),
    "stepped rows": ((101, 400), stepped, softmax, "strips"),
    "long stepped rows": ((21, 2002), stepped, softmax, "strips"),
    "one stepped row": ((1, 40_002), stepped, softmax, "pieces_in_lanes"),
    "three columns": ((2, 9001, 3), None, squares, "pieces_in_lanes"),
    "three columns, in whole pieces": ((1, 256 * 33, 3), None, softmax, "pieces_in_lanes"),
}


def prepare(case):
    shape, view, formula, _ = CASES[case]
    x, example = (view or torch.clone)(torch.randn(shape)), Example()
    sizes = [1 if size == 1 else example.size(size) for size in x.shape]
    strides = [example.size(stride) for stride in x.stride()] if view else None
    graph = outputs(formula(example.input(sizes, strides=strides)))
    return x, graph, example.values | dict.fromkeys(example.memory, x.data_ptr())


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_the_general_kernels(case):
    _x, graph, values = prepare(case)
    (special,), (general,) = (cpu_region(graph, options).run(values) for options in ({}, {"large": 1 << 40}))
    assert torch.equal(special, general)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_is_chosen_and_compiles(case, level):
    _x, graph, values = prepare(case)
    machine = compiler.target_for(level)
    kernel = planning.plan(graph, values, machine.features).launches[0].kernel
    (body,), _ = kernel.key
    assert ("strips" if body.strips else body.variant) == CASES[case][-1]
    assert machine.compile(kernel.emit())
