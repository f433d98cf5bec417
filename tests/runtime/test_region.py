"""Graphs through the whole runtime: plans, allocation, launches, threads, streams and the profiler."""

import gc
import multiprocessing
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fuselet
from checks import with_python_calls
from fuselet import compiler, counters
from fuselet.ir import graph, reals
from fuselet.ir.dtypes import float32
from fuselet.ir.graph import Buffer, Graph
from fuselet.ir.sizes import Symbol
from fuselet.runtime import kernels
from fuselet.runtime.program import MISSING, ThreadModes

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

ROWS, COLUMNS, ADDRESS, BITS = Symbol("rows", 2), Symbol("columns", 2), Symbol("address"), Symbol("bits")
SHAPE, STRIDES = (ROWS.size, COLUMNS.size), (COLUMNS.size, 1)


def scaled(x, reciprocal):
    return x * graph.scalar(reals.real("div", 1.0, reciprocal)).cast(float32)


def region_of(formula, device):
    x = graph.read(Buffer(float32, SHAPE, STRIDES, ADDRESS.size))
    y = formula(x, reals.real("bits", BITS.size))
    return compiler.compile_graph(
        Graph([(y, Buffer(float32, y.shape, (y.shape[1], 1)))]), torch.device(device)
    )


@pytest.fixture
def fuse(build):
    """A function of a matrix and a float, which runs one region."""

    def make(formula, device):
        region = region_of(formula, device)

        def body(b, x, number):
            b.check_state(ThreadModes.current())
            b.tensor(x, torch.ones(2, 2, device=device), SHAPE, STRIDES, ADDRESS)
            b.bind_float(number, BITS)
            b.commit(lambda args, kwargs: "handled")
            return b.region(region, [x])[0]

        return build(body)

    return make


def whole_numbers(*shape, device="cpu"):
    return torch.randint(-8, 9, shape).float().to(device)


@pytest.mark.parametrize("shape", [(2, 3), (64, 1000), (1500, 1501)])
def test_a_region_gives_a_fresh_tensor(fuse, device, shape):
    run, x = fuse(scaled, device), whole_numbers(*shape, device=device)
    for divisor in (2.0, 0.25):
        y = run(x, divisor)
        assert (y.device, y.stride(), y._version, y._base) == (x.device, x.stride(), 0, None)
        assert torch.equal(y, x / divisor)


def test_a_number_that_python_would_refuse_reaches_the_handler(fuse, device):
    assert fuse(scaled, device)(whole_numbers(2, 2, device=device), 0.0) == "handled"


def test_a_new_size_class_gets_a_new_plan(fuse, device):
    run = fuse(lambda x, _: x.reduce("add", (1,)), device)
    for shape in [(3, 4), (2, 300_000), (5, 4), (3, 300_000)]:
        x = whole_numbers(*shape, device=device)
        assert torch.equal(run(x, 0.0), x.sum(1, keepdim=True))


def test_run_takes_the_values_of_symbols(device):
    x = whole_numbers(3, 4, device=device)
    values = {ROWS: 3, COLUMNS: 4, ADDRESS: x.data_ptr(), BITS: reals.to_bits(0.5)}
    region = region_of(scaled, device)
    assert torch.equal(*region.run(values), x * 2)
    with pytest.raises(OverflowError, match="out of range"):
        region.run(values | {BITS: 0})


@pytest.mark.parametrize("engine", ["native"], indirect=True)
def test_a_new_size_runs_no_python(fuse, device):
    run = fuse(scaled, device)
    first, second = whole_numbers(8, 64, device=device), whole_numbers(11, 64, device=device)
    run(first, 1.0)
    y, calls = with_python_calls(lambda: run(second, 2.0))
    assert calls == ["<lambda>"]
    assert torch.equal(y, second / 2)


def test_calls_leak_nothing(fuse, device):
    run, x = fuse(scaled, device), whole_numbers(300, 2, device=device)
    tracemalloc.start()
    try:
        for _ in range(20):
            run(x, 2.0)
        before = tracemalloc.get_traced_memory()[0]
        for _ in range(500):
            run(x, 2.0)
        assert tracemalloc.get_traced_memory()[0] - before < 4000
    finally:
        tracemalloc.stop()


def test_running_out_of_memory_is_torchs_error(build, device):
    region = compiler.compile_graph(
        Graph([(graph.const(7, float32, (ROWS.size,)), Buffer(float32, (ROWS.size,), (1,)))]),
        torch.device(device),
    )
    sevens = build(lambda b, count: (b.bind_int(count, ROWS), *b.region(region))[1])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"allocate|out of memory"):
            sevens(2**48 if device == "cpu" else 2**38)
        assert sevens(3).tolist() == [7, 7, 7]


def test_threads_compile_and_call_at_once(fuse, device):
    run = fuse(lambda x, number: scaled(x, number) - x.reduce("maximum", (1,)), device)
    inputs = [whole_numbers(rows, 2000, device=device) for rows in (2, 50, 51, 200)]

    def work(x):
        results = [run(x, 0.5) for _ in range(20)]
        return all(torch.equal(y, x * 2 - x.amax(1, keepdim=True)) for y in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, inputs))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_and_compiles_without_the_pool(fuse):
    run, x = fuse(scaled, "cpu"), whole_numbers(256, 1024)
    doubled, moved = run(x, 0.5).tolist(), (x + 3).tolist()

    def child():
        assert run(x, 0.5).tolist() == doubled
        assert fuse(lambda x, _: x + 3, "cpu")(x, 0.0).tolist() == moved

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")
def test_a_large_output_asks_for_huge_pages(fuse):
    run, x = fuse(scaled, "cpu"), torch.ones(3000, 3000)
    run(x, 1.0)
    y = run(x, 1.0)
    middle, inside = y.data_ptr() + y.nbytes // 2, False
    for first, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not first.endswith(":"):
            start, stop = (int(bound, 16) for bound in first.split("-"))
            inside = start <= middle < stop
        elif inside and first == "VmFlags:":
            flags = rest
    assert "hg" in flags


@pytest.mark.filterwarnings("ignore")
def test_kernels_show_in_the_profiler(fuse, device):
    run, x = fuse(scaled, device), whole_numbers(4, 4, device=device)
    run(x, 1.0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(x, 1.0)
        run(x, 1.0)
    assert sum(event.name.startswith("fuse") for event in profile.events()) == 2


def test_a_kernel_stays_loaded_while_a_program_needs_it(fuse, monkeypatch):
    monkeypatch.setattr(kernels, "_entries", {})
    monkeypatch.setattr(kernels, "MOST_LOADED", 1)
    x, runs = whole_numbers(4, 4), [fuse(lambda x, _: -x, "cpu"), fuse(lambda x, _: abs(x), "cpu")]
    runs[0](x, 0.0)
    (entry,) = kernels._entries[kernels.target_for(x.device)].values()
    library = weakref.ref(entry.library)
    del entry
    assert torch.equal(runs[1](x, 0.0), abs(x))
    gc.collect()
    assert torch.equal(runs[0](x, 0.0), -x)
    del runs[0]
    gc.collect()
    assert library() is None


def test_the_same_structure_compiles_once(fuse, device):
    x = whole_numbers(4, 4, device=device)
    fuse(scaled, device)(x, 1.0)
    before = counters.stats()
    assert torch.equal(fuse(scaled, device)(x, 2.0), x / 2)
    after = counters.stats()
    assert (after.compiled, after.loaded) == (before.compiled, before.loaded)
    assert after.compile_seconds > before.compile_seconds


@needs_cuda
@pytest.mark.cuda
def test_a_kernel_waits_on_the_current_stream(fuse):
    run, x, side = fuse(scaled, "cuda"), torch.zeros(64, 64, device="cuda"), torch.cuda.Stream()
    assert run(x.cpu(), 1.0) is MISSING
    run(x, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        y = run(x.fill_(3), 0.5)
    side.synchronize()
    assert y.eq(6).all()


@needs_cuda
@pytest.mark.cuda
def test_a_call_can_be_captured_in_a_cuda_graph(fuse):
    run, x, captured = fuse(scaled, "cuda"), torch.zeros(64, 64, device="cuda"), torch.cuda.CUDAGraph()
    run(x, 1.0)
    with torch.cuda.graph(captured):
        y = run(x, 0.5)
    x.fill_(4)
    captured.replay()
    assert y.eq(8).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.cuda
def test_a_kernel_runs_on_its_tensors_device(fuse):
    run, x = fuse(scaled, "cuda:1"), whole_numbers(4, 4, device="cuda:1")
    assert all(torch.equal(run(x, 2.0), x / 2) for _ in range(2))
    assert run(x.to("cuda:0"), 2.0) is MISSING
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("writes_first", [False, True])
def test_a_check_fails_a_replay_before_its_write(engine, writes_first):
    def put(table, ids, count):
        if writes_first:
            count.add_(1).sort()
        return table.index_fill_(0, ids, 1.0)

    fused, table, count = fuselet.fuse(put), torch.zeros(4), torch.zeros(2)
    for _ in range(3):
        fused(table, torch.tensor([0, 1]), count)
    with pytest.raises(IndexError):
        fused(table, torch.tensor([4, 2]), count)
    assert (table.tolist(), count[0]) == ([1, 1, 0, 0], 4 * writes_first)
    assert fused(table, torch.tensor([3, 3]), count).tolist() == [1, 1, 0, 1]
