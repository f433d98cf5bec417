import contextlib

import pytest

import gpu_emulator
from marks import needs_cuda


@pytest.fixture(params=["cpu", "emulated gpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_cuda])])
def place(request):
    with gpu_emulator.emulated() if request.param == "emulated gpu" else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"
