"""The CUDA kernels of `matmul` and `lora`, under NVIDIA's sanitizer."""

import sanitizer

EVERY_KERNEL = """
import itertools, torch, fuselet

def make(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype).cuda()

shapes = [(3, 257, 97), (8, 136, 40), (5, 4104, 24), (2, 16392, 8)]
cases = [*itertools.product(shapes, [torch.float16]), (shapes[2], torch.float32)]
for (rows, depth, columns), dtype in cases:
    x, w = make(rows, depth, dtype=dtype), make(depth, columns, dtype=dtype)
    results = fuselet.matmul(x, w), fuselet.linear(x, w.view(columns, depth), make(columns, dtype=dtype))
    assert all(result.cpu().min() >= depth * 0.99 for result in results)
ids = torch.tensor([1, -1, 2, 2**40, 0]).cuda()
for depth, rank in [(257, 3), (1160, 16), (1160, 56), (64, 72)]:
    x, a, b = make(5, depth), make(2, rank, depth), make(2, 97, rank)
    out = fuselet.lora(x, a, b, scale=make(2), adapter_ids=ids)
    assert fuselet.lora(x, a[1], b[1], out=out, accumulate=True).cpu().min() > 0
"""


@sanitizer.each_tool
def test_compute_sanitizer_finds_nothing(tool):
    sanitizer.assert_finds_nothing(tool, EVERY_KERNEL)
