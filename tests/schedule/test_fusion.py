"""What shares a kernel, on each target, and what a new size costs."""

import pytest
import torch
import torch.nn.functional as F

import fuselet
from checks import assert_matches_eager
from fuselet import compiler
from fuselet.bench import functions
from fuselet.ir import ops
from fuselet.ir.dtypes import bfloat16, float32
from fuselet.ir.graph import cat, scalar
from fuselet.ir.reals import real, to_bits
from fuselet.passes.autodiff import gradients
from graph_checks import Example, outputs


def residual_layer_norm(x, residual, weight, shift):
    total = x + residual
    return F.layer_norm(total, total.shape[-1:], weight, shift), total


def masked_softmax(scores, mask):
    return (scores * 0.125).masked_fill(mask, -torch.inf).softmax(-1)


def arguments(fn, rows, width, dtype, device="cpu"):
    if fn is residual_layer_norm:
        shapes = [(rows, width), (rows, width), (width,), (width,)]
        return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    if fn is masked_softmax:
        mask = torch.rand(2, 1, rows, width, device=device) < 0.5
        return [torch.randn(2, 3, rows, width, dtype=dtype, device=device), mask]
    return functions.arguments(fn, rows, width, dtype, device)


every_function = pytest.mark.parametrize(
    "fn", [*functions.DETERMINISTIC, residual_layer_norm, masked_softmax]
)


@every_function
@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize(
    ("rows", "width", "dtype"), [(5, 64, torch.float32), (64, 4096, torch.bfloat16)], ids=str
)
def test_one_kernel(fn, target, rows, width, dtype):
    report = fuselet.explain(fn, target=target)(*arguments(fn, rows, width, dtype))
    assert (len(report.kernels), len(report.torch_calls), report.fallback) == (1, 0, None)


@every_function
def test_a_new_leading_size_needs_no_new_plan(fn, device):
    fused = fuselet.fuse(fn, strict=True)
    fused(*arguments(fn, 20, 256, torch.float32, device))
    before = fuselet.stats()
    for rows in (2, 3, 21, 64, 333):
        args = arguments(fn, rows, 256, torch.float32, device)
        torch.testing.assert_close(fused(*args), fn(*args))
    assert fuselet.stats() == before


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("rows", [(37,), (5, 300)], ids=str)
@pytest.mark.parametrize("norm", [False, True])
def test_a_backward_pass_reads_its_inputs_once(norm, rows, dtype, device):
    example = Example()
    shape = example.sizes(*rows, 72)
    inputs = [example.input(each, dtype) for each in (shape, shape[-1:], shape[-1:])]
    for node in inputs:
        node.needs_grad = True
    x, weight, shift = (node.widen() for node in inputs)
    if norm:
        x = x - x.mean([len(rows)])
        x = x / (x * x).mean([len(rows)]).apply("sqrt")
    y = (x * weight + shift).apply("tanh").cast(dtype)
    graph = outputs(*gradients([y], [example.input(shape, dtype)], inputs))
    (first,), *later = example.nests(graph)
    assert len(first.stores) + len(first.partials) == 3
    assert all(nest.kind == "column" and len(nest.accesses) <= 4 for level in later for nest in level)
    example.check(graph, device, tolerance=1e-4)


def test_views_and_cats_make_no_copies():
    example = Example()
    rows, half = example.sizes(6, 10)
    x = example.input((rows, 2 * half))
    swapped = cat([-x.slice(1, half, half), x.slice(1, 0, half)], 1)
    graph = outputs(swapped.reshape((rows, half, 2)).permute((2, 0, 1)) * 2, swapped.sum([1]))
    assert len(example.nests(graph)) == 1
    example.check(graph)


@pytest.mark.parametrize(("rows", "levels"), [(8, 1), (4096, 2)])
def test_a_costly_value_is_computed_ahead_only_for_a_large_broadcast(rows, levels):
    example = Example()
    shape = example.sizes(rows, 64)
    graph = outputs(example.input(shape) * example.input(shape[1:]).apply("cos"))
    assert len(example.nests(graph)) == levels
    example.check(graph)


def test_a_large_contiguous_reshape_neither_divides_nor_copies():
    example = Example()
    shape = example.sizes(700, 31)
    graph = outputs((example.input(shape) + 1).reshape(shape[::-1]) * 2)
    nests = example.nests(graph)
    assert len(nests) == 1
    assert not any(step.op is ops.LOAD_AT for step in nests[-1][0].steps)
    example.check(graph, tolerance=0)


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 512), (torch.float32, 1024)])
def test_logits_that_are_viewed_as_a_matrix_are_not_copied(dtype, width):
    def loss(logits, labels):
        return F.cross_entropy(logits.float().view(-1, 512), labels, reduction="none")

    args = torch.randn(4, 16, width).to(dtype), torch.randint(512, (width // 8,))
    kernels = fuselet.explain(loss)(*args).kernels
    assert {kernel.name for kernel in kernels[:-1]} == {"fused_row"}
    assert_matches_eager(loss, *args)


def regrouped(x):
    return x.T.reshape(x.shape)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: (regrouped(x), regrouped(x) * y, regrouped(x) > 0),
        lambda x, y: (regrouped(x) + y, regrouped(x) + y[0], regrouped(x).amax(1)),
        lambda x, y: regrouped(regrouped(x) + y),
        lambda x, y: regrouped(x - x.amax(1, keepdim=True)) - y.amin(),
        lambda x, y: regrouped(torch.cat([x[1:], y[:1]])).T * 2,
        lambda x, y: (regrouped(x) + y, x.add_(1), y.add_(regrouped(x))),
    ],
    ids=["several", "other users", "twice", "reduced", "joined and turned", "in place"],
)
def test_results_of_a_large_reshape_that_would_divide(fn, device):
    assert_matches_eager(fn, *map(torch.clone, torch.randn(2, 1030, 1021)), device=device, exact=True)


@pytest.mark.parametrize(
    ("rows", "other", "levels"),
    [(7, "number", 1), (700, "number", 1), (700, "alike", 1), (700, "contiguous", 1), (700, "row", 2)],
)
def test_only_a_small_reshape_divides(rows, other, levels):
    example = Example()
    shape = example.sizes(rows, 31)
    x, y = example.input(shape) + 1, example.input(shape)
    others = {"number": 2, "alike": y.permute((1, 0)).reshape(shape), "contiguous": y}
    graph = outputs(x.permute((1, 0)).reshape(shape) * others.get(other, example.input(shape[1:])))
    nests = example.nests(graph)
    assert len(nests) == levels
    assert any(step.op is ops.LOAD_AT for step in nests[-1][0].steps) == (rows == 7)
    example.check(graph, tolerance=0)


@pytest.mark.parametrize(("rows", "kinds"), [(9, [["row"]]), (4096, [["row"], ["map"]])])
def test_a_large_result_that_reads_across_its_rows_is_a_map_of_its_own(rows, kinds, device):
    example = Example()
    shape = example.sizes(rows, 40)
    x, other = example.input(shape), example.input(shape[::-1]).permute((1, 0))
    graph = outputs((x - x.sum([1])) * other)
    assert example.kinds(graph) == kinds
    example.check(graph, device, tolerance=0)


@pytest.mark.parametrize(("width", "first"), [(3, ["column_pieces", "row"]), (40, ["row"])])
def test_many_short_rows_leave_their_column_sums_to_another_nest(width, first):
    example = Example()
    x = example.input(example.sizes(2**16, width))
    graph = outputs(x - x.sum([1]), x.sum([0]))
    assert example.kinds(graph)[0] == first
    example.check(graph, tolerance=0)


@pytest.mark.parametrize("shape", [(40, 5, 7), (600, 3, 2), (33, 2, 64)], ids=str)
def test_many_short_runs_are_added_up_as_columns(shape, device):
    example = Example()
    x = example.input(example.sizes(*shape))
    graph = outputs(x - x.sum([0, 2]))
    assert example.kinds(graph)[0] in (["column"], ["column_pieces"])
    example.check(graph, device, tolerance=0)


def test_a_value_for_each_short_group_is_written_out_so_that_the_loops_join(device):
    example = Example()
    rows, groups, members = example.sizes(2**16, 16, 5)
    x = example.input((rows, groups, members))
    graph = outputs(x * example.input((groups, 1)) - x.reduce("maximum", [0, 2]))
    (last,) = example.nests(graph)[-1]
    assert len(last.kept) == 2
    example.check(graph, device, tolerance=0)


def test_a_map_that_waits_for_partial_sums_finds_its_columns_values_stored(device):
    example = Example()
    shape = example.sizes(2**16, 64)
    x, gain = example.input(shape), example.input(shape[1:])
    bounded = (gain * gain + gain).apply("abs")
    graph = outputs(x * bounded - (x * x * bounded).sum([0]))
    assert example.kinds(graph) == [["column_pieces", "map"], ["column"], ["map"]]
    (last,) = example.nests(graph)[-1]
    assert [step.op for step in last.steps if step.op is not ops.LOAD] == [ops.MUL, ops.SUB]
    example.check(graph, device, tolerance=0)


def test_a_sum_waits_for_another_that_reads_the_same_elements(device):
    example = Example()
    shape = example.sizes(2**16, 64)
    x, angles = example.input(shape), example.input(shape[1:])
    graph = outputs(x.sum([0]), (x * angles.apply("cos")).sum([0]))
    assert example.kinds(graph) == [["map"], ["column_pieces"], ["column", "column"]]
    example.check(graph, device, tolerance=1e-4)


def test_the_launcher_does_the_arithmetic_on_scalars_unless_it_divides_by_zero(device):
    example = Example()
    x = example.input(example.sizes(5))
    chance = scalar(real("bits", example.size(to_bits(0.5))))
    graph = outputs(x * (1 / (1 - chance)).cast(float32))
    assert "div" not in [step.op.name for step in example.nests(graph)[0][0].steps]
    region = compiler.compile_graph(graph, torch.device(device))
    for number in (0.5, 1.0, 0.25):
        example.resize(5, to_bits(number))
        example.check(graph, device, region=region, tolerance=0)


@pytest.mark.parametrize(("count", "levels"), [(50, 1), (400, 2)])
def test_gathered_values_that_all_meet_each_other_are_stored_first(count, levels, device):
    def ranks(x, ids):
        chosen = x[ids]
        return (chosen[:, None] < chosen).sum(1)

    args = torch.randn(1000), torch.randint(1000, (count,))
    _check, *kernels = fuselet.explain(ranks, target="sm_90")(*args).kernels
    assert len(kernels) == levels
    assert_matches_eager(ranks, *args, device=device, exact=True)
