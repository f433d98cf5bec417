"""Every kind of kernel, at every length of its last vector. A stray access ends the process."""

import pytest

from cpu_variants import AS_IF_LARGE, SPECIAL_KERNELS, check_between_guard_pages
from fuselet.ir.dtypes import bfloat16, float16, float32, float64, int8
from fuselet.ir.graph import Graph, cat
from graph_checks import Example, outputs

LENGTHS = [*range(2, 36), 63, 64, 65, 67]
ROWS = 9


def centred(x, dim):
    shifted = x - x.reduce("maximum", [dim])
    return [shifted + shifted.sum([dim]), shifted.sum([dim])]


def with_column_sums(x):
    rows, _ = centred(x, 1)
    return [rows, rows.sum([0])]


def triples(new, n):
    """Rows of three, whose stride is not known when the kernel is compiled."""
    return new(n, 5).slice(1, 2, 3)


def every(step, x):
    length = (x.shape[1] + abs(step) - 1) // abs(step)
    return x.slice(1, 0 if step > 0 else x.shape[1] - 1, length, step)


# From a maker of inputs and the sizes (rows, length), to the results and the planner's options.
KERNELS = {
    "map": lambda new, r, n: ([new(r, n) + new(n) * new(r, 1)], {}),
    "flat map": lambda new, r, n: ([cat([new(r, n) + new(n) * new(r, 1), new(r, n)], 1)], SPECIAL_KERNELS),
    "transposing map": lambda new, r, n: ([new(r, n) + new(n, r).permute([1, 0])], {}),
    "transposing map, across": lambda new, r, n: ([new(n, r) + new(r, n).permute([1, 0])], {}),
    "transposed store": lambda new, r, n: ([(x := new(r, n) + 1), x.permute([1, 0])], {}),
    "steps": lambda new, r, n: ([every(step, new(r, n)) for step in (-1, 2, 3, -4, 5)], {}),
    "scans": lambda new, r, n: ([new(r, n).widen().scan("add", dim, dim > 0) for dim in (0, 1)], {}),
    "rows": lambda new, r, n: (centred(new(r, n), 1), {}),
    "short rows": lambda new, r, n: (centred(new(r, n), 1) + centred(new(n, r), 1), SPECIAL_KERNELS),
    "rows of a cat": lambda new, r, n: (centred(cat([new(r, n), new(r, 3), new(r, n)], 1), 1), {}),
    "rows with column sums": lambda new, r, n: (with_column_sums(new(r, n)), {}),
    "columns": lambda new, r, n: (centred(new(r, n), 0), SPECIAL_KERNELS),
    "pieces": lambda new, r, n: (centred(new(r, n), 0) + centred(new(r, n), 1), AS_IF_LARGE),
    "short lines": lambda new, r, n: ([new(r, n + 1).slice(1, 1, n)], SPECIAL_KERNELS),
    "map in strips": lambda new, r, n: ([cat([triples(new, n), new(n, 2)], 1)], SPECIAL_KERNELS),
    "map in strips, across": lambda new, r, n: ([triples(new, n).permute([1, 0])], SPECIAL_KERNELS),
    "columns in strips": lambda new, r, n: (centred(new(n, r, 3), 1), SPECIAL_KERNELS),
    "stepped rows": lambda new, r, n: (centred(new(n, r, 5).slice(2, 4, 1), 1), SPECIAL_KERNELS),
    "pieces in strips": lambda new, r, n: (centred(new(n, r, 3), 1), AS_IF_LARGE),
    "pieces in lanes": lambda new, r, n: ([(x := triples(new, n) + 1), x.sum([0])], AS_IF_LARGE),
    "gather": lambda new, r, n: ([new(r, n).permute([1, 0]).reshape([r, n]) + 1], {}),
}


@pytest.mark.parametrize("dtype", [int8, bfloat16, float16, float32, float64], ids=str)
@pytest.mark.parametrize("kernel", KERNELS)
def test_no_access_leaves_its_tensor(kernel, dtype):
    example = Example()
    results, options = KERNELS[kernel](
        lambda *shape: example.input(shape, dtype).widen(), *example.sizes(2, 2)
    )
    graph = outputs(*(node.cast(dtype) for node in results))
    if dtype in (bfloat16, float64):
        # Kernels that overwrite memory end their loops in another way.
        graph = Graph([(node, example.buffer(node.shape, dtype)) for node, _ in graph.outputs])
    for length in LENGTHS if dtype in (float32, bfloat16) else LENGTHS[::9]:
        example.resize(ROWS, length)
        check_between_guard_pages(example, graph, options, tolerance=0)
