"""What a fused function meets in a long job: a million calls, Ctrl-C, full memory and the profiler."""

import contextlib
import ctypes
import gc
import importlib
import itertools
import runpy
import sys
import weakref

import pytest
import torch

import fuselet
from fuselet.capture.rules import lookup, registry
from fuselet.runtime import kernels, native
from fuselet.runtime.modes import ThreadModes


def gated(x, scale):
    return (x * scale).sigmoid() * x, x.sum(-1)


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t) for name in ["arena", "a", "b", "c", "mapped", "d", "e", "in_use", "f", "g"]
    )


def held():
    """Python's live blocks, and the bytes that C and the GPU have handed out."""
    gc.collect()
    ask = ctypes.CFUNCTYPE(_MallocInfo)(("mallinfo2", ctypes.CDLL(None)))
    return sys.getallocatedblocks(), ask().in_use + ask().mapped + torch.cuda.memory_allocated()


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("training", [False, True])
def test_a_million_calls_leak_nothing(device, training):
    fused, x = fuselet.fuse(gated, strict=True), torch.ones(2, 3, device=device, requires_grad=training)
    calls = 10**6 if native.load() and device == "cpu" and not training else 5000

    def run(count):
        for step in range(count):
            y, _ = fused(x, scale=step / 2)
            if training:
                torch.autograd.grad(y, x, y)

    run(1500)
    references, before = sys.getrefcount(x), held()
    run(calls)
    blocks, nbytes = (after - first for after, first in zip(held(), before))
    assert (sys.getrefcount(x), blocks < 1000, nbytes < 64_000) == (references, True, True), (blocks, nbytes)


def test_functions_that_come_and_go_leave_nothing_behind(device):
    def use():
        weight = torch.ones(3, device=device, requires_grad=True)
        fused = fuselet.fuse(lambda x: (x * weight).tanh(), strict=True)
        for _ in range(3):
            fused(weight + 1).sum().backward()
        return weakref.ref(weight), weakref.ref(fused)

    for _ in range(5):
        use()
    gc.collect()
    before = len(gc.get_objects())
    for _ in range(30):
        references = use()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert len(gc.get_objects()) - before < 30


@contextlib.contextmanager
def interrupt_after(calls):
    """Raises KeyboardInterrupt where a signal's handler could: on entering a Python function."""
    counter, outer = itertools.count(), sys.gettrace()

    def on_call(frame, event, argument):
        if next(counter) == calls:
            raise KeyboardInterrupt

    sys.settrace(on_call)
    try:
        yield counter
    finally:
        sys.settrace(outer)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_first_call(device, monkeypatch):
    x, state = torch.randn(5, 3, device=device, requires_grad=True), ThreadModes.current()

    def first_call(interrupt_at):
        monkeypatch.setattr(kernels, "_entries", {})
        fused = fuselet.fuse(gated, strict=True)
        with contextlib.suppress(KeyboardInterrupt), interrupt_after(interrupt_at) as counter:
            fused(x, 0.5)
        calls = next(counter)
        assert (ThreadModes.current(), sys.getprofile(), gc.isenabled()) == (state, None, True)
        for _ in range(2):
            torch.testing.assert_close(fused(x, 2.5), gated(x, 2.5))
        return calls

    first_call(-1)
    total = first_call(-1)
    for position in range(0, total, total // 40):
        first_call(position)


def test_a_family_of_rules_can_be_imported_again_after_ctrl_c(monkeypatch):
    families = [
        importlib.import_module(f"{registry.__package__}.{name}") for name in lookup._FAMILIES.split()
    ]
    monkeypatch.setattr(registry, "RULES", dict(registry.RULES))
    for family in families:
        runpy.run_path(family.__file__)
    assert lookup.find(torch.eq).name == "eq"


def test_running_out_of_memory(device):
    fused = fuselet.fuse(lambda x, y: (x + y).relu(), strict=True)
    one, error = torch.ones(1, 1, device=device), RuntimeError if device == "cpu" else torch.OutOfMemoryError
    for _ in range(3):  # While tracing, and then from the program
        with pytest.raises(error, match=r"allocate|out of memory"):
            fused(one.expand(2**23, 1), one.expand(1, 2**23))
        assert fused(one.expand(2, 1), one.expand(1, 3)).tolist() == [[2] * 3] * 2


@pytest.mark.filterwarnings("ignore")
def test_the_profiler_names_the_function_and_its_backward(device):
    fused, x = fuselet.fuse(gated, strict=True), torch.randn(8, 8, device=device, requires_grad=True)
    fused(x, 2.0)[0].sum().backward()
    with torch.profiler.profile() as profile:
        fused(x, 2.0)[0].sum().backward()
        x.grad.cpu()
    names = {event.name for event in profile.events()}
    assert {"fused_row[gated]", "fused_map[gated.backward]"} <= names
    if device == "cuda":
        on_device = {event.name for event in profile.events() if event.device_type.name == "CUDA"}
        assert {"fused_row", "fused_map"} <= on_device
