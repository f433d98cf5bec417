"""A row's bits depend on nothing but the row: not on the threads, its address, or the other rows."""

import math
import mmap

import pytest
import torch

from fuselet import compiler
from fuselet.ir import dtypes
from fuselet.ir.graph import read
from graph_checks import Example, outputs


def run(formula, x, *, offset=0):
    """`formula` of a copy of `x` that starts `offset` elements past an aligned address."""
    example = Example()
    x = x.new_empty(offset + x.numel())[offset:].view(x.shape).copy_(x)
    shape = [1 if size == 1 else example.size(size) for size in x.shape]
    buffer = example.buffer(shape, getattr(dtypes, str(x.dtype).removeprefix("torch.")))
    values = example.values | dict.fromkeys(example.memory, x.data_ptr())
    return compiler.run(outputs(*formula(read(buffer).widen())), values, x.device)


def softmax_and_sum(dims):
    def formula(x):
        grown = (x - x.reduce("maximum", dims)).apply("exp")
        return grown / grown.sum(dims), x.sum(dims)

    return formula


def assert_equal(got, expected):
    assert all(torch.equal(a, b) for a, b in zip(got, expected, strict=True))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "row", [(3,), (9,), (16,), (17,), (28,), (77,), (5, 7), (4099,), (140_001,)], ids=str
)
def test_rows(row, dtype, device, threads):
    x = torch.randn(max(5, 40_000 // math.prod(row)), *row, device=device).to(dtype)
    formula = softmax_and_sum(range(1, x.ndim))
    whole = run(formula, x)
    for count in (1, 3, 7):
        threads(count)
        assert_equal(run(formula, x, offset=count), whole)
    for rows in (slice(1, 4), slice(4, 5)):
        assert_equal(run(formula, x[rows]), [each[rows] for each in whole])


@pytest.mark.parametrize("length", [5, 300, 513, 20_000])
def test_columns(length, device, threads):
    x, formula = torch.randn(length, 100, device=device), softmax_and_sum([0])
    whole = run(formula, x)
    for count in (1, 3, 7):
        threads(count)
        assert_equal(run(formula, x, offset=count), whole)
    assert_equal(run(formula, x[:, 31:38]), [each[:, 31:38] for each in whole])


def test_rows_and_the_column_sums_that_they_carry(device, threads):
    def formula(x):
        centred = x - x.mean([1])
        return centred, centred.sum([0])

    x = torch.randn(1500, 72, device=device)
    whole = run(formula, x)
    for count in (1, 3, 7):
        threads(count)
        assert_equal(run(formula, x, offset=count), whole)
    assert torch.equal(run(formula, x[8:9])[0], whole[0][8:9])


@pytest.mark.parametrize("shape", [(1 << 22,), (1 << 20, 4), (4, 1 << 20)], ids=str)
def test_a_long_sum_stays_accurate(shape, device):
    x = torch.rand(shape, device=device) + 1
    dim = shape.index(max(shape))
    (got,) = run(lambda x: [x.sum([dim])], x)
    torch.testing.assert_close(got.double(), x.double().sum(dim, keepdim=True), rtol=2e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_extremes_of_special_values(dtype, dim, device):
    special = torch.tensor([-math.inf, -2, -1e-40, -0.0, 0.0, 1e-40, 2, math.inf, math.nan], dtype=dtype)
    special = torch.cat([special, -special[-1:]])
    pairs = torch.cartesian_prod(special, special)
    rows = pairs[:, :1].repeat(1, 37)
    rows[:, 35] = pairs[:, 1]
    x = (rows if dim else rows.T).to(device)
    extremes = run(lambda x: [x.reduce(kind, [dim]) for kind in ("maximum", "minimum")], x)
    signs = pairs.signbit()
    for got, wanted, sign in zip(extremes, (pairs.amax(1), pairs.amin(1)), (signs.all(1), signs.any(1))):
        torch.testing.assert_close(got.cpu().flatten(), wanted, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.cpu().flatten().signbit()[wanted == 0], sign[wanted == 0])


@pytest.mark.parametrize("shape", [(2**31 + 11,), (2**21 + 1, 1024)], ids=str)
def test_more_than_two_billion_elements(shape, device):
    """On the CPU the input is pages of zeros that nobody has written, which take no memory."""
    example = Example()
    count = math.prod(shape)
    if device == "cpu":
        x = torch.frombuffer(mmap.mmap(-1, count, mmap.MAP_PRIVATE), dtype=torch.int8)
    else:
        x = torch.zeros(count, dtype=torch.int8, device=device)
    x[-1] = 5
    node = example.input(example.sizes(*shape), dtypes.int8)
    graph = outputs(*(node.reduce("maximum", [dim]) for dim in range(node.ndim)))
    for top in compiler.run(graph, example.values | dict.fromkeys(example.memory, x.data_ptr()), device):
        assert top.flatten()[-1] == top.sum() == 5


@pytest.mark.parametrize("width", [3, 100])
def test_long_columns_of_squares_keep_their_range(width, device):
    """A column that float32 cannot hold does not change the bits of those beside it."""

    def squares(x):
        return [x.cast(dtypes.float64).apply("square").sum([0])]

    plain = torch.randn(9001, width, device=device)
    x = plain.clone()
    x[:, 0] *= 1e-30
    x[5000, 2] = 1e30
    (got,), (before,) = run(squares, x), run(squares, plain)
    torch.testing.assert_close(got, x.double().square().sum(0, keepdim=True), rtol=3e-7, atol=0)
    assert got[0, 1] == before[0, 1]


def test_column_sums_have_the_same_bits_whether_or_not_rows_carry_them():
    x = torch.randn(20_000, 16)
    (_, carried), (_, apart) = (run(lambda x: [x.sum([1]), x.sum([0])], each) for each in (x, x[:, :7]))
    assert torch.equal(carried[:, :7], apart)
