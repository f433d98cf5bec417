"""`matmul` and `linear` on their kernels: values, layouts, bounds and bits."""

import itertools

import pytest
import torch

import fuselet
from cpu_variants import beside_guard_page
from product_checks import (
    CANARY,
    FLOATS,
    assert_accurate,
    assert_only_view_changed,
    assert_rounded_once,
    exactly,
    framed,
    integers,
    launches,
    normal,
    only_kernels,
)
from product_checks import fresh_programs as fresh_programs
from product_checks import target as target

NAN, INF = float("nan"), float("inf")
both_layouts = pytest.mark.parametrize("transposed", [False, True], ids=["KN", "NK"])


def stored(w, transposed):
    return w.T.contiguous().T if transposed else w


def half(values, device):
    return torch.tensor(values, dtype=torch.float16, device=device)


def test_out_is_never_read(target):
    out = half([[NAN]], target)
    with only_kernels():
        assert fuselet.matmul(half([[1, 2]], target), half([[3], [4]], target), out=out) is out
    assert out.item() == 11


@pytest.mark.parametrize(("accumulate", "expected"), [(True, 5), (False, 0)])
@pytest.mark.parametrize("rows", [1, 9])
def test_no_depth(target, rows, accumulate, expected):
    out = half([[5, 5]] * rows, target)
    fuselet.matmul(out.new_empty(rows, 0), out.new_empty(0, 2), out=out, accumulate=accumulate)
    assert (out == expected).all()


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (0, 0, 0)])
def test_empty_results(device, shape):
    rows, depth, columns = shape
    result = fuselet.matmul(normal(rows, depth, device=device), normal(depth, columns, device=device))
    assert result.shape == (rows, columns)


@both_layouts
@pytest.mark.parametrize(
    ("x", "weight", "expected"), [([256, 256, -256, -256], 256, 0), ([2048, 1, -2048], 1, 1)]
)
def test_sums_are_float32(target, transposed, x, weight, expected):
    w = stored(half([[weight] * 2] * len(x), target), transposed)
    with only_kernels():
        assert fuselet.matmul(half(x, target), w).tolist() == [expected] * 2


def test_bias_and_out_are_added_before_the_rounding(target):
    x, w = half([[2048, 1]], target), half([[1], [1]], target)
    assert fuselet.linear(x, w.T, half([-2048], target)).item() == 1
    assert fuselet.matmul(x, w, out=half([[-2048]], target), accumulate=True).item() == 1


SHAPES = [
    (257, 32),
    (257, 96),
    (257, 97),
    (1, 1),
    (1, 9),
    (9, 1),
    (64, 64),
    (1160, 40),
    (8200, 8),
    (16392, 3),
]


@both_layouts
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_column_is_written_and_nothing_beyond(target, dtype, transposed):
    for (depth, columns), rows in itertools.product(SHAPES, (1, 3, 8)):
        x, w, before = (
            integers(*shape, dtype=dtype, device=target)
            for shape in [(rows, depth), (depth, columns), (rows, columns)]
        )
        accumulate = rows == 3
        out, frame = framed(before if accumulate else before * NAN, CANARY)
        inputs = framed(x, margin=8)[0], framed(w, margin=8, transposed=transposed)[0]
        with only_kernels():
            fuselet.matmul(*inputs, out=out, accumulate=accumulate)
        assert_rounded_once(out, exactly(x) @ exactly(w) + exactly(before) * accumulate)
        assert_only_view_changed(out, frame)


@both_layouts
def test_every_tail(target, transposed):
    x, w = integers(2, 70, device=target), stored(integers(70, 70, device=target), transposed)
    for size in range(1, 71):
        out, frame = framed(x.new_zeros(2, size), CANARY)
        fuselet.matmul(x[:, : 71 - size], w[: 71 - size, :size], out=out)
        assert_rounded_once(out, exactly(x[:, : 71 - size]) @ exactly(w[: 71 - size, :size]))
        assert_only_view_changed(out, frame)


@both_layouts
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("target", ["cpu", "emulated"], indirect=True)
def test_no_read_leaves_a_tensor(target, side, transposed):
    def guarded(x):
        return beside_guard_page(side, x.flatten()).view(x.shape)

    for rows, (depth, columns) in itertools.product((1, 3, 5), [(1, 2), (3, 5), (8, 8), (17, 33), (40, 7)]):
        x, weight, bias = integers(rows, depth), integers(columns, depth), integers(columns)
        placed = guarded(weight) if transposed else guarded(weight.T).T
        result = fuselet.linear(guarded(x), placed, guarded(bias))
        assert_rounded_once(result, exactly(x) @ exactly(weight).T + exactly(bias))


@both_layouts
@pytest.mark.parametrize("dtype", FLOATS[::2])
@pytest.mark.parametrize("shape", [(4096, 16), (16392, 8), (257, 97)], ids=str)
def test_a_rows_bits_depend_on_nothing_else(target, shape, dtype, transposed):
    x = normal(8, shape[0], dtype=dtype, device=target)
    w = stored(normal(*shape, dtype=dtype, device=target), transposed)
    whole = fuselet.matmul(x, w)
    assert_accurate(whole, exactly(x) @ exactly(w))
    for rows in (slice(7, 8), slice(1, 4), slice(2, 7)):
        assert torch.equal(fuselet.matmul(x[rows], w), whole[rows])
    unaligned = framed(x)[0], framed(w, transposed=transposed)[0]
    assert torch.equal(fuselet.matmul(*unaligned), whole)


@both_layouts
@pytest.mark.parametrize("dtype", FLOATS[::2])
def test_a_columns_bits_do_not_depend_on_the_others(target, dtype, transposed):
    """On a GPU, each of these widths has a schedule of its own."""
    depth = 4104 if target == "cuda" else 2056
    x = normal(1, depth, dtype=dtype, device=target)
    w = stored(normal(depth, 2120 if transposed else 4232, dtype=dtype, device=target), transposed)
    whole = fuselet.matmul(x, w)
    assert_accurate(whole, exactly(x) @ exactly(w))
    for columns in (512, 2104):
        assert torch.equal(fuselet.matmul(x, w[:, :columns]), whole[:, :columns])


@both_layouts
def test_the_thread_count_changes_no_bit(transposed):
    x, w = normal(3, 5000, dtype=torch.float32), stored(normal(5000, 333, dtype=torch.float32), transposed)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(fuselet.matmul(x, w))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


@both_layouts
def test_more_columns_than_one_run(device, transposed):
    x, w = integers(8, 9, device=device), stored(integers(9, 30001, device=device), transposed)
    for rows in (1, 3, 8):
        assert_rounded_once(fuselet.matmul(x[:rows], w), exactly(x[:rows]) @ exactly(w))


@both_layouts
def test_special_values_stay_in_their_row_and_column(target, transposed):
    x, w = integers(3, 21, device=target).abs() + 1, integers(21, 5, device=target).abs() + 1
    x[1, 20], w[20, 4], w[0, 2] = NAN, INF, -INF
    result = fuselet.matmul(x, stored(w, transposed))
    torch.testing.assert_close(exactly(result), exactly(x) @ exactly(w), rtol=0, atol=0, equal_nan=True)


VIEWS = {
    "every other": lambda x: framed(x, step=2)[0],
    "transposed": lambda x: framed(x, transposed=True)[0],
    "unaligned": lambda x: framed(x)[0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("leading", [(5,), (2, 3), (1, 4, 1)], ids=str)
def test_views(target, leading, view):
    x, w, before = (integers(*shape, device=target) for shape in [(*leading, 40), (40, 24), (*leading, 24)])
    out, bias = view(before), view(w)[0]
    with only_kernels():
        assert fuselet.matmul(view(x), view(w), out=out, accumulate=True) is out
        result = fuselet.linear(view(x), view(w.T), bias)
    assert_rounded_once(out, exactly(x) @ exactly(w) + exactly(before))
    assert_rounded_once(result, exactly(x) @ exactly(w) + exactly(bias))
    assert result.is_contiguous()


def test_expanded_inputs(target):
    x, w = integers(1, 1, device=target).expand(3, 20), integers(20, 1, device=target).expand(20, 9)
    assert_rounded_once(fuselet.linear(x, w.T, x[0, :9]), exactly(x) @ exactly(w) + exactly(x[0, :9]))


@both_layouts
def test_weights_are_not_copied(device, transposed):
    x, w = normal(8, 64, device=device), stored(normal(64, 64, device=device), transposed)
    with torch.autograd.profiler.profile() as profile:
        fuselet.matmul(x, w)
    assert not {"aten::copy_", "aten::clone"} & {event.name() for event in profile.kineto_results.events()}


def test_new_sizes_compile_nothing(device):
    def call(rows, depth, columns):
        x, w = integers(rows, depth, device=device), integers(columns, depth, device=device)
        assert_rounded_once(fuselet.linear(x, w), exactly(x) @ exactly(w).T)

    call(5, 64, 64)
    before = fuselet.stats()
    for step in range(1, 12):
        call(5 + step % 4, 64 + 8 * step, 64 + step)
    assert (fuselet.stats().compiled, fuselet.stats().loaded) == (before.compiled, before.loaded)


@pytest.mark.parametrize(
    ("limit", "rows", "expected"),
    [("", 8, "matmul"), ("", 33, "blas"), ("0", 1, "blas"), ("20", 19, "matmul")],
)
def test_the_row_limit(target, monkeypatch, limit, rows, expected):
    monkeypatch.setenv("FUSELET_MATMUL_ROWS", limit)
    x, w = integers(rows, 24, device=target), integers(24, 40, device=target)
    with launches() as found:
        results = fuselet.matmul(x, w), fuselet.linear(x, w.T)
    assert found == [expected] * 2
    for result in results:
        assert_rounded_once(result, exactly(x) @ exactly(w))


@pytest.mark.parametrize("level", ["sse2", "avx2"])
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
@both_layouts
def test_other_instruction_sets(fresh_programs, monkeypatch, level, transposed):
    monkeypatch.setenv("FUSELET_CPU", level)
    x, w = integers(5, 37), stored(integers(37, 45), transposed)
    assert_rounded_once(fuselet.matmul(x, w), exactly(x) @ exactly(w))
