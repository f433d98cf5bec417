"""Inputs, canaries and proofs of launch for the tests of `matmul`, `linear` and `lora`."""

import contextlib

import pytest
import torch

import gpu_emulator
from fuselet.ops import lora, matmul
from marks import needs_cuda

FLOATS = [torch.float16, torch.bfloat16, torch.float32]
CANARY = 77.0
ON_GPU = pytest.param("cuda", marks=[pytest.mark.cuda, needs_cuda])

_BLAS = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::mv", "aten::addmv_", "aten::bmm"}


def forget_programs():
    for operator in (matmul._matmul, matmul.linear, lora._lora):
        operator._fuselet_launcher.clear()


@pytest.fixture
def fresh_programs():
    """For a test that changes a setting, which is read when a kind of call is first seen."""
    forget_programs()
    yield
    forget_programs()


@pytest.fixture(params=["cpu", "emulated", ON_GPU])
def target(request, fresh_programs):
    """A device. "emulated" runs the kernels of a GPU without tensor cores on CPU tensors."""
    with gpu_emulator.emulated() if request.param == "emulated" else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


@contextlib.contextmanager
def launches():
    """Gives a list that fills with the names of the kernels run, and "blas" for torch's products."""
    found = []
    with torch.autograd.profiler.profile() as profile:
        yield found
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if (name := event.name().partition("[")[0]) in ("matmul", "lora", *_BLAS):
            found.append("blas" if name in _BLAS else name)


@contextlib.contextmanager
def only_kernels():
    with launches() as found:
        yield
    assert found and "blas" not in found


def integers(*shape, dtype=torch.float16, device="cpu", most=4):
    """Their sums are exact in float32, in any order, so a result rounded once has one right value."""
    return torch.randint(-most, most + 1, shape).to(device, dtype)


def normal(*shape, dtype=torch.float16, device="cpu"):
    return torch.randn(shape).to(device, dtype)


def exactly(x):
    return x.detach().cpu().double()


def assert_rounded_once(result, exact):
    assert torch.equal(result.cpu(), exact.to(result.dtype))


def assert_accurate(result, exact):
    """To the result's own rounding, plus that of sums in float32."""
    bound = torch.finfo(result.dtype).eps / 2 + 1e-6
    assert (exactly(result) - exact).norm() <= bound * exact.norm()


def framed(x, filling=float("nan"), *, margin=1, step=1, transposed=False):
    """A copy of x inside a larger tensor of `filling`, and that tensor. A margin of 8 keeps x's alignment."""
    if transposed:
        view, frame = framed(x.mT, filling, margin=margin, step=step)
        return view.mT, frame
    frame = x.new_full([size * step + 2 * margin for size in x.shape], filling)
    return frame[tuple(slice(margin, margin + size * step, step) for size in x.shape)].copy_(x), frame


def assert_only_view_changed(view, frame):
    view.fill_(CANARY)
    assert (frame == CANARY).all()
