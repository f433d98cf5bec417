"""Fused functions among threads, streams, forks and spawned workers."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fuselet
from fuselet.runtime import kernels


def normalized(x, scale):
    return (x - x.mean(-1, keepdim=True)).tanh() * scale


def gradient(fn, x, scale):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(fn(x, scale).square().sum(), x)[0]


@pytest.fixture
def restless():
    """Python switches threads as often as it can."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.filterwarnings("error::fuselet.FallbackWarning")
def test_threads_trace_compile_call_and_differentiate_at_once(device, restless):
    shared, start = fuselet.fuse(normalized, strict=True), threading.Barrier(6)

    def work(number):
        own = fuselet.fuse(lambda x, scale: shared(x, scale) + number, strict=True)
        x = torch.randn(3 + 200 * (number % 2), 70, device=device)
        start.wait()
        for step in range(10):
            scale = number + step / 4
            with torch.inference_mode(step % 2 == 0):
                torch.testing.assert_close(own(x, scale), normalized(x, scale) + number)
            torch.testing.assert_close(
                gradient(shared, x, scale), gradient(normalized, x, scale), rtol=1e-4, atol=1e-3
            )

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_backward_may_run_on_another_thread_and_call_fused_code_there(device):
    fused = fuselet.fuse(normalized, strict=True)

    def through_a_hook(fn):
        x = torch.linspace(-2, 2, 120, device=device).view(3, 40).requires_grad_()
        x.register_hook(lambda grad: fn(grad, 3.0))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fn(x, 2.0).square().sum().backward).result()
        return x.grad

    for _ in range(3):
        torch.testing.assert_close(through_a_hook(fused), through_a_hook(normalized), rtol=1e-4, atol=1e-4)


_FIRST_USE = """if True:
    import threading, torch, fuselet
    from concurrent.futures import ThreadPoolExecutor
    start, x = threading.Barrier(4), torch.arange(6.0).view(2, 3)
    uses = [
        lambda: torch.equal(fuselet.fuse(lambda x: x + 1, strict=True)(x), x + 1),
        lambda: torch.equal(fuselet.fuse(lambda x: x.sum(1), strict=True)(x), x.sum(1)),
        lambda: torch.equal(fuselet.matmul(x, x.T), x @ x.T),
        lambda: torch.equal(fuselet.embedding(torch.tensor([1]), x), x[1:]),
    ]
    def work(use):
        start.wait()
        return all(use() for _ in range(4))
    assert all(ThreadPoolExecutor(4).map(work, uses))
    assert fuselet.stats().compiled >= 4
"""


def test_threads_may_be_the_first_to_import_and_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELET_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", _FIRST_USE], check=True, timeout=300)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.cuda
def test_two_streams_share_no_scratch_memory():
    fused = fuselet.fuse(lambda x: x - x.sum(0) - x.sum(), strict=True)
    inputs = [torch.randint(-2, 3, (20_000, 100), device="cuda").float() for _ in range(2)]
    streams, results = [torch.cuda.Stream() for _ in inputs], [[], []]
    torch.cuda.synchronize()
    for _ in range(20):
        for stream, x, found in zip(streams, inputs, results):
            with torch.cuda.stream(stream):
                found.append(fused(x))
    torch.cuda.synchronize()
    for x, found in zip(inputs, results):
        assert all(torch.equal(y, x - x.sum(0) - x.sum()) for y in found)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(method):
    # A spawned worker unpickles this, so it is made of what any process can import.
    collate = fuselet.fuse(torch.special.expit, strict=True)
    data = torch.randn(4, 300, 400)
    expected = [collate(x) for x in data]  # This starts the thread pool, which a fork loses.
    workers = 2 if method == "fork" else 1
    options = {"num_workers": workers, "multiprocessing_context": method, "timeout": 300}
    batches = DataLoader(data, batch_size=None, collate_fn=collate, **options)
    assert all(torch.equal(y, wanted) for y, wanted in zip(batches, expected, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_compiles():
    compiling = threading.Event()

    def compile_slowly():
        with kernels.llvm_lock:
            compiling.set()
            threading.Event().wait(0.2)

    def child():
        assert fuselet.fuse(lambda x: x * x - 41, strict=True)(torch.ones(3)).tolist() == [-40] * 3

    thread = threading.Thread(target=compile_slowly)
    thread.start()
    compiling.wait()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    thread.join()
    assert process.exitcode == 0


_FORK_AT_ONCE = """if True:
    import os, signal, sys, threading, torch
    from fuselet import fuse
    if (child := os.fork()) == 0:
        signal.alarm(60)
        double, x, calls = fuse(lambda x: x * 2, strict=True), torch.ones(2), []
        double(x)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
        y = double(x)
        os._exit(len(calls) + (y.tolist() != [2, 2]) + threading.active_count() - 1)
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_fork_while_the_launcher_compiles_and_then_a_second_call_is_native(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELET_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FUSELET_LAUNCHER", raising=False)
    subprocess.run([sys.executable, "-c", _FORK_AT_ONCE], check=True, timeout=300)


_FORK_IN_AN_IMPORT = """if True:
    import gc, os, signal, sys, threading, torch, fuselet
    importing, forked, parent = threading.Event(), threading.Event(), os.getpid()
    def stall(event, args):
        if event == "exec" and os.getpid() == parent and "{module}" in getattr(args[0], "co_filename", ""):
            importing.set()
            forked.wait()
    def use():
        assert fuselet.fuse(lambda x: x * 3, strict=True)(torch.ones(2)).tolist() == [3, 3]
    sys.addaudithook(stall)
    threading.Thread(target=use).start()
    assert importing.wait(120)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        use()
        os._exit(0 if gc.isenabled() else 1)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("module", ["capture/tracer.py", "cpu/planning.py", "bytecode/instr.py"])
def test_a_fork_while_another_thread_imports_the_compiler(module):
    subprocess.run([sys.executable, "-c", _FORK_IN_AN_IMPORT.format(module=module)], check=True, timeout=300)


_ONE_POOL = """if True:
    import os, torch, fuselet
    torch.set_num_threads(3)
    x, w = torch.ones(4, 1024), torch.ones(4096, 1024)
    fused = fuselet.fuse(lambda x, w: (x.relu() @ w.T, w + 1), strict=True)
    fuselet.fuse(torch.neg)(x[0])
    w.add(1)
    before = os.listdir("/proc/self/task")
    assert all(y.eq(value).all() for _ in range(2) for y, value in zip(fused(x, w), (1024, 2)))
    assert set(os.listdir("/proc/self/task")) <= set(before), "a second pool was started"
"""


def test_kernels_share_an_openmp_runtime_that_is_preloaded(tmp_path, monkeypatch):
    """A copy of torch's under another name stands in for Intel's."""
    path = next(
        line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libgomp" in line
    )
    (other := tmp_path / "libxomp.so").write_bytes(Path(path).read_bytes().replace(b"libgomp", b"libxomp"))
    monkeypatch.setenv("LD_PRELOAD", str(other))
    subprocess.run([sys.executable, "-c", _ONE_POOL], check=True, timeout=300)
