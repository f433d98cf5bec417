"""The code for older cards and drivers, which a newer driver compiles. Each card runs this as a script."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fuselet
from fuselet.targets.cuda import driver
from marks import needs_cuda
from packed_weights import packed
from transformer_parts import feed_forward


def check(device):
    def make(*shape):
        return torch.randn(shape, device=device).div(shape[-1] ** 0.5).bfloat16()

    def assert_close(result, exact):
        assert (result - exact).norm() <= 0.01 * exact.norm()

    x, w, heads = make(3, 4096), make(16, 4096), make(1, 2, 700, 64)
    ids = torch.randint(3, (5000,), device=device)
    for fn, *args in [
        (lambda x: F.gelu(x + 1).softmax(1) * x.cumsum(1), x),
        (lambda x: x.softmax(1) * x.sum(0), make(2, 40000)),
        (lambda x, y: x.index_add(0, ids, y), make(3, 8), make(5000, 8)),
        (feed_forward, x, x[0], w, -w, w.view(4096, 16)),
        (fuselet.lora, x, w, w.view(4096, 16)),
        (lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True), make(1, 8, 1, 64), heads),
    ]:
        assert_close(fuselet.fuse(fn, strict=True)(*args), fn(*(arg.double() for arg in args)))
    weight, values = packed("q4_k", 40, 4096, x.dtype, device)
    assert_close(fuselet.fuse(lambda x: F.linear(x, weight), strict=True)(x), x.float() @ values.T)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize(("capability", "version"), [(70, 11000), (80, 11000), (89, 11080)])
def test_their_code_gives_the_right_values(capability, version):
    if driver.capability(0) < capability:
        pytest.skip("an older card")
    command = [sys.executable, __file__, str(capability), str(version)]
    paths = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=paths, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    driver.capability, driver.version = lambda index: int(sys.argv[1]), lambda: int(sys.argv[2])
    check("cuda")
