"""Runs a script under each of the tools of NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest

from conftest import needs_cuda

_MARKS = [
    pytest.mark.cuda,
    needs_cuda,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer"),
]
each_tool = pytest.mark.parametrize(
    "tool", [pytest.param(tool, marks=_MARKS) for tool in ("memcheck", "initcheck", "racecheck", "synccheck")]
)


def assert_finds_nothing(tool, script):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", script]
    exact_allocations = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=exact_allocations, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-3000:]
