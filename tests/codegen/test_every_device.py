"""Compiled kernels give the bits of the portable code, whatever instructions their device has."""

import numpy as np
import pytest
import torch

from accuracy import FUNCTIONS, operands
from fuselet import compiler
from fuselet.codegen.elementwise import apply
from fuselet.ir import dtypes
from fuselet.ir.graph import elementwise
from graph_checks import Example, outputs
from lanes import run
from same_bits import assert_same_bits


def launch(formula, tensors, device):
    example, tensors = Example(), [tensor.to(device) for tensor in tensors]
    shape = example.sizes(len(tensors[0]))
    inputs = [example.input(shape, getattr(dtypes, str(t.dtype).removeprefix("torch."))) for t in tensors]
    addresses = {address: tensor.data_ptr() for address, tensor in zip(example.memory, tensors)}
    return [t.cpu() for t in compiler.run(outputs(*formula(*inputs)), example.values | addresses, device)]


def check(op, arrays, device):
    (got,) = launch(lambda *nodes: [elementwise(op, *nodes)], map(torch.tensor, arrays), device)
    expected = run(lambda *values: apply(op, *values), *arrays, lanes=1, features=frozenset())
    assert_same_bits(got.numpy(), expected, arrays)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_math_functions(op, dtype, device):
    check(op, operands(op, dtype, 50_000), device)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", ["div", "remainder", "floor_div", "maximum", "minimum", "nextafter"])
def test_exact_ops(op, dtype, device):
    check(op, operands("hypot", dtype, 50_000), device)


@pytest.mark.parametrize(("op", "low", "high"), [("sigmoid", -3, 0), ("tanh", 0.1, 2)])
def test_division_without_a_range_check(op, low, high, device):
    check(op, [np.linspace(low, high, 2**22, dtype=np.float32)], device)


def test_random_bits(device):
    check("random_bits", list(np.random.default_rng(0).integers(-(2**63), 2**63, (2, 1000))), device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_arithmetic_rounds_as_eager_does(dtype, device):
    a, b = (torch.cat([torch.randperm(2**16) for _ in range(8)]).short().view(dtype) for _ in range(2))

    def formula(a, b):
        product = ((-a.widen()).cast(a.dtype).widen() * b.widen()).cast(a.dtype)
        return [product, (a.widen() + b.widen()).cast(a.dtype), (product.widen() - b.widen()).cast(a.dtype)]

    for got, expected in zip(launch(formula, [a, b], device), [-a * b, a + b, -a * b - b], strict=True):
        assert_same_bits(got.float().numpy(), expected.float().numpy(), [a, b])
